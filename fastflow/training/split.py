"""Sets validation images aside."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from fastflow.common.labels import listed
from fastflow.inference.labelled import subject_cells
from fastflow.inputs import splits
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.exports import LabelledFiles, Reader, is_export
from fastflow.inputs.splits import Split
from fastflow.model.model import Model
from fastflow.training.scan import scan
from fastflow.training.settings import Settings

VAL_SHARE = 0.15


def read_sets(reader: Reader, train: Any, val: Any, val_split: Split) -> tuple[Any, Any]:
    """The data to train on, and `val` or else the data's own val split, if it has one."""
    source = reader.open(train) if is_export(train) else None
    chosen = reader.choose(source, ["train"]) if source else []
    other = source if val is None else reader.open(val) if is_export(val) else None
    names, held = other.splits if other else [], []
    if val_split is not None:
        if other is None or names == [""]:
            raise ValueError("val_split= (--val-split) has no effect without data that has splits")
        held = splits.choose(names, val_split, [], other.name)
        if other is source and (shared := [name for name in held if name in chosen]):
            raise ValueError(f"the split {listed(shared)} cannot both train and validate")
    elif val is None:
        held = [name for name in splits.with_role(names, "val") if name not in chosen]
    elif other:
        held = names if len(names) == 1 else splits.with_role(names, "val")
        if not held:
            raise ValueError(
                f"{other.name} has the splits {listed(names)}, and none is called val: choose with "
                "val_split= (--val-split)"
            )
        splits.announce(names, {"validating on": held}, other.name)
    reader_chose = reader.split is None or (val is None and held and val_split is None)
    if source and reader_chose:
        uses = {"training on": chosen, "validating on": held if val is None else []}
        splits.announce(source.splits, uses, source.name)
    sets = source.take(chosen) if source else train, other.take(held) if other and held else val
    reader.refuse_unused()
    return sets


def hold_out(
    model: Model, train: Any, val: Any, subject: Any, settings: Settings
) -> tuple[LabelledImages, LabelledImages, list[int]]:
    """`fit`'s two sets from what `read_sets` gave, and the rows that were set aside for val."""
    images = LabelledImages(train, model.attributes, model.preprocess)
    if val is not None:
        if subject is not None and not isinstance(subject, str):
            raise ValueError("beside val, subject must name a column that both sets have")
        if shared := sorted(set(subject_cells(train, subject)) & set(subject_cells(val, subject))):
            raise ValueError(f"val shares subjects with the training data: {listed(shared)}")
        return images, LabelledImages(val, model.attributes, model.preprocess), []
    if isinstance(images.source, DataLoader) or images.rows is None:
        raise ValueError("a DataLoader or an iterable data set cannot be split: pass val")
    subjects = subject_cells(train, subject)
    if subjects and len(subjects) != images.count:
        raise ValueError(f"subject has {len(subjects)} values, for {images.count} images")
    digests, labels = scan(model, images, settings)
    # Without subjects, copies of one image still stay on one side.
    kept, held = split_rows(
        labels[:, 0].tolist(), subjects or digests.tolist(), VAL_SHARE, settings.seed
    )
    rows = [train.rows[row] for row in held] if isinstance(train, LabelledFiles) else held
    return images.subset(kept), images.subset(held), rows


def split_rows(
    labels: Sequence[int], subjects: Sequence[Hashable], share: float, seed: int
) -> tuple[list[int], list[int]]:
    """Rows for training and for validation, with about `share` of each class in the second.

    All rows of one subject go to one side, and every class keeps some rows for training.
    scikit-learn's `StratifiedGroupKFold` takes only shares of 1/k, and refuses small classes.
    """
    groups = defaultdict(list)
    for row, subject in enumerate(subjects):
        groups[subject].append(row)
    shuffled = list(groups.values())
    random.Random(seed).shuffle(shuffled)
    totals = Counter(labels)
    taken: Counter[int] = Counter()
    held_out = set()
    for rows in shuffled:
        counts = Counter(labels[row] for row in rows)
        ((main, _),) = counts.most_common(1)
        leaves_some = all(taken[label] + count < totals[label] for label, count in counts.items())
        if leaves_some and taken[main] < share * totals[main]:
            taken += counts
            held_out.update(rows)
    if not held_out:
        raise ValueError("there are too few images or subjects to set some aside: pass val (--val)")
    return [row for row in range(len(labels)) if row not in held_out], sorted(held_out)
