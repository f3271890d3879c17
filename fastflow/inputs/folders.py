"""Labels that a folder gives: its subfolders' names, or UTKFace's file names. And its splits."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastflow.common.labels import listed, spelling
from fastflow.inputs.splits import role, split_level

UTK_NAME = re.compile(r"(\d{1,3})_([01])_([0-4])_\d{8,}\b.*")  # age_gender_race_stamp
UTK_FOLDER = re.compile(r"(crop_)?part\d|utk.*", re.IGNORECASE)  # as its archives unpack
UTK_COLUMNS = ("age", "gender", "race")
MAX_SPLITS = 4
GENDERS = ("Male", "Female")
RACES = ("White", "Black", "Asian", "Indian", "Others")


def sort_images(
    folder: Path, paths: Sequence[Path], classes: Sequence[str]
) -> dict[Path, tuple[str, str]]:
    """Each image's split and class, as far as its subfolders give them. `classes` may be empty."""
    depth = len(folder.parts)
    places = {path: path.parts[depth:-1] for path in paths}
    folders = set(places.values())
    tops = {own[0] for own in folders if own}
    level = split_level(folders)
    if level is None and len(tops) == 1 and role(*tops) and max(map(len, folders)) > 1:
        level = 0
    known = len(tops) > 1 and {*map(spelling, tops)} <= {*map(spelling, classes)}
    if level is None and not known:
        _check_no_split(folder, folders)
    if level is None or (known and level == 0):
        return {path: ("", "".join(own[:1])) for path, own in places.items()}
    above = {own[:level] for own in folders if len(own) > level}
    start = next((i for i in range(level) if len({own[i] for own in above}) > 1), level)
    if start < level and (inner := _shared_subfolders(folders, level + 1, start)):
        raise ValueError(
            f"the classes in {folder} could be {listed(sorted({own[start] for own in above}))} or "
            f"{listed(inner)}: pass one of the first as the folder, or list the images in a table"
        )

    def sort(own: tuple[str, ...]) -> tuple[str, str]:
        if len(own) <= level:
            return "", ""
        split, below = own[level], own[level + 1 :]
        # Archives unpack to seg_train/seg_train/forest, or train/images/forest.
        # But train/train beside train/bus is a class.
        wrapped = len(below) > 1 and below[0].lower() in (split.lower(), "images")
        return split, "".join((own[start:level] + below[wrapped:])[:1])

    found = {own: sort(own) for own in folders}
    return {path: found[own] for path, own in places.items()}


def _shared_subfolders(folders: set[tuple[str, ...]], depth: int, under: int) -> list[str]:
    """The names at `depth`, if each folder at `under` holds the same few, as it would classes."""
    found = defaultdict(set)
    for own in folders:
        if len(own) > depth:
            found[own[under]].add(own[depth])
    first, *others = [*found.values()] or [set()]
    return sorted(first) if len(first) > 1 and others and all(o == first for o in others) else []


def _check_no_split(folder: Path, folders: set[tuple[str, ...]]) -> None:
    """A split among class folders holds those classes again, or alone has subfolders.

    A few folders that all hold the same subfolders may be splits, as `train` and `ood` are.
    """
    tops, nested = {own[0] for own in folders if own}, {own[:2] for own in folders if len(own) > 1}
    alike = len(tops) <= MAX_SPLITS and _shared_subfolders(folders, 1, 0)
    for top, inner in sorted(nested):
        alone = len(nested) > 1 and all(own[0] == top for own in nested)
        if role(top) and (inner in tops - {top} or alone or alike):
            raise ValueError(
                f"{top!r} in {folder} looks like a split, and {listed(sorted(tops - {top}))} like "
                "classes: pass one split's folder, or list the images in a table"
            )


def read_folder(
    folder: Path, images: Mapping[Path, str], columns: Sequence[str]
) -> tuple[list[Path], dict[str, list[str]]]:
    """Those of the `images`, given with their subfolders, that have each of `columns`."""
    paths, classes = list(images), {path: own for path, own in images.items() if own}
    fields = {path: own for path in paths if (own := _utk_fields(path.name))}
    named = 2 * len(fields) > len(paths)
    sorted_by_hand = any(not UTK_FOLDER.fullmatch(name) for name in classes.values())

    sources = {}
    for name in columns:
        if sorted_by_hand and name == columns[0]:
            sources[name] = classes
        elif named and name.lower() in UTK_COLUMNS:
            sources[name] = _field(fields, name)
        elif named:
            raise ValueError(
                f"the file names in {folder} give {listed(UTK_COLUMNS)}, and no {name!r}"
            )
        elif classes and name == columns[0]:
            sources[name] = classes
        elif classes:
            raise ValueError(f"the folder {folder} gives one label: {listed(columns)} need a table")
        else:
            raise ValueError(
                f"{next(iter(paths), folder / '_').parent} needs one subfolder of images per "
                "class, file names like UTKFace's, or a table of labels"
            )
    first = columns[0]
    utk = named and first.lower() in UTK_COLUMNS
    if utk and sources[first] is classes and not _follows(classes, _field(fields, first)):
        raise ValueError(
            f"{first!r} could come from the subfolders of {folder} or from its file names, and "
            "they disagree: give one subfolder for the names, or another label for the subfolders"
        )
    kept = [path for path in paths if all(path in source for source in sources.values())]
    if left := sorted(set(paths) - set(kept)):
        in_name = any(source is not classes for source in sources.values())
        why = "are not named age_gender_race_stamp" if in_name else "are in no class's subfolder"
        shown = listed([path.relative_to(folder) for path in left])
        warnings.warn(
            f"{len(left)} images in {folder} {why}, and are left out: {shown}", stacklevel=2
        )
    return kept, {name: [source[path] for path in kept] for name, source in sources.items()}


def _utk_fields(name: str) -> tuple[str, str, str] | None:
    if not (match := UTK_NAME.fullmatch(name)):
        return None
    return str(int(match[1])), GENDERS[int(match[2])], RACES[int(match[3])]


def _field(fields: dict[Path, tuple[str, str, str]], name: str) -> dict[Path, str]:
    return {path: own[UTK_COLUMNS.index(name.lower())] for path, own in fields.items()}


def _follows(classes: dict[Path, str], values: dict[Path, str]) -> bool:
    """Whether subfolders sort images by these values, as age ranges do and cameras do not."""
    counts = Counter((values[path], own) for path, own in classes.items() if path in values)
    usual = {value: own for (value, own), _ in reversed(counts.most_common())}
    agree = sum(counts[pair] for pair in usual.items())
    return set(usual.values()) == set(classes.values()) and agree >= 0.9 * counts.total()
