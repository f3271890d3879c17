"""The splits of a data set: which names are theirs, and which of them a call takes."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

from fastflow.common.labels import listed, spelling

Split = str | int | Sequence[str | int] | None

ALL = "all"
ROLES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "pred", "extra", "calibration"), "other"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


def role(name: str) -> str | None:
    """What `valid`, `seg_train`, `PublicTest` or `test-00000-of-00002` is for."""
    words = (word.lower().removesuffix("set") for word in WORD.findall(name))
    return next(filter(None, map(ROLES.get, words)), None)


def with_role(names: Sequence[str], wanted: str) -> list[str]:
    """Beside a plain `train`, neither `trainval` nor `not_train` is for training."""
    found = [name for name in names if role(name) == wanted]
    return [name for name in found if name.lower() in ROLES.keys() - {"trainval"}] or found


def are_splits(names: Collection[str]) -> bool:
    """`train` beside `bus` is a class, and so are `bullet train` and `test tube` among others."""
    roles = [own for own in map(role, names) if own]
    plain = {ROLES.get(name.lower()) for name in names} - {None, "other"}
    return len(plain) > 1 or (len(set(roles)) > 1 and 2 * len(roles) > len(names))


def has_split(names: Collection[str]) -> bool:
    """For names that cannot be classes, where `train` makes a split of `ood` too."""
    return len({*map(role, names)}) > 1 and bool({*map(role, names)} - {None, "other"})


def split_level(
    folders: Collection[tuple[str, ...]], test: Callable[[Collection[str]], bool] = are_splits
) -> int | None:
    """How deep the splits lie among these paths: train/cat, cat/train or archive/train/cat."""
    for level in range(3):
        if test({path[level] for path in folders if len(path) > level}):
            return level
    return None


def choose(names: Sequence[str], asked: Split, roles: Sequence[str], source: str) -> list[str]:
    """The splits that were `asked` for, or else those of the first of `roles` that there is."""
    if asked is None:
        if len(names) < 2:
            return list(names)
        for wanted in roles:
            if found := with_role(names, wanted):
                return found
        if "train" in roles or any(map(role, names)):
            raise ValueError(
                f"{source} has the splits {listed(names)}, and none is called {roles[0]}: choose "
                f"with split= (--split), which may be {ALL!r}"
            )
        return list(names)
    chosen = []
    for own in map(str, asked if isinstance(asked, list | tuple) else [asked]):
        found = [name for name in names if spelling(name) == spelling(own)]
        found = found or (list(names) if own == ALL else with_role(names, ROLES.get(own, "")))
        if not found:
            raise ValueError(f"{source} has no split {own!r}: it has {listed(names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def announce(names: Sequence[str], uses: Mapping[str, Sequence[str]], source: str) -> None:
    """Say what becomes of each split, for a caller who did not choose."""
    if len(names) > 1:
        left = [name for name in names if not any(name in own for own in uses.values())]
        told = [f"{use} {listed(own)}" for use, own in {**uses, "leaving out": left}.items() if own]
        warnings.warn(
            f"{source} has splits: {'; '.join(told)}. Choose others with split= (--split)",
            stacklevel=1,
        )
