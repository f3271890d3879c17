"""Sets validation images aside."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch.utils.data import DataLoader, Subset

from fastflow.common.labels import listed, spelling
from fastflow.inputs.datasets import (
    LabelledFiles,
    LabelledImages,
    Location,
    label_columns,
    read_labelled_files,
)
from fastflow.model.model import Model
from fastflow.training.scan import scan
from fastflow.training.settings import Settings

VAL_SHARE = 0.15


def hold_out(
    model: Model,
    train: Any,
    val: Any,
    label: str | Sequence[str] | None,
    file: str | None,
    root: Location | None,
    subject: str | None,
    settings: Settings,
) -> tuple[LabelledImages, LabelledImages, list[int]]:
    """`fit`'s two sets, and the rows of `train` that became the second if there was no `val`."""

    def read(data: Any) -> tuple[LabelledImages, list[Hashable]]:
        if subject is None:
            return LabelledImages(data, model.attributes, label, file, root), []
        if not isinstance(data, LabelledFiles):
            if not (isinstance(data, str | os.PathLike) or hasattr(data, "columns")):
                raise ValueError("subject names a column, and only a table has columns")
            columns = [*label_columns(label, model.attributes), subject]
            data = read_labelled_files(data, columns, file, root)
        cells = data.columns[subject]
        if "" in cells:
            raise ValueError(f"{data.paths[cells.index('')]} has no {subject!r}")
        return LabelledImages(data, model.attributes, label), list(map(spelling, cells))

    images, subjects = read(train)
    if val is not None:
        val_images, val_subjects = read(val)
        if shared := set(subjects) & set(val_subjects):
            raise ValueError(f"val shares subjects with the training data: {listed(list(shared))}")
        return images, val_images, []
    if isinstance(images.source, DataLoader) or images.rows is None:
        raise ValueError("a DataLoader or an iterable data set cannot be split: pass val")
    digests, labels = scan(model, images, settings)
    # Without subjects, copies of one image still stay on one side.
    sides = split_rows(
        labels[:, 0].tolist(), subjects or digests.tolist(), VAL_SHARE, settings.seed
    )
    first, second = (
        LabelledImages(Subset(images.source, rows), model.attributes) for rows in sides
    )
    return first, second, sides[1]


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
