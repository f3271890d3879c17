"""Answers for many image files, some of which may be unreadable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastflow.inputs.images import ImageError, in_parallel, read_image, slices
from fastflow.model import Model
from fastflow.sampling import sample


@dataclass(frozen=True)
class Answers:
    """One entry for each file of a batch. A file that failed has None in every column."""

    columns: dict[str, list[Any]]
    errors: list[str | None]


def header(model: Model, **options: Any) -> list[str]:
    """The names of the columns."""
    return list(sample(model, [], keep_draws=False, **options).columns())


def answers(model: Model, paths: Sequence[str | Path], **options: Any) -> Iterator[Answers]:
    """For the files in order, a batch at a time. The options are those of `sample`."""
    preprocess = model.preprocess
    if preprocess is None:
        raise ValueError("the model has no classifier or no preprocessing, so it takes no files")

    def read(path: Path) -> Tensor | ImageError:
        try:
            return read_image(path, preprocess)
        except ImageError as error:
            return error

    for part in slices(len(paths), 4 * model.batch_size()):
        images = in_parallel(read, paths[part])
        good = [image for image in images if isinstance(image, Tensor)]
        batch: Any = preprocess.normalise(torch.stack(good).to(model.device)) if good else []
        found = sample(model, batch, keep_draws=False, **options).columns()
        columns = {}
        for name, cells in found.items():
            rest = iter(cells)
            columns[name] = [next(rest) if isinstance(i, Tensor) else None for i in images]
        yield Answers(columns, [None if isinstance(i, Tensor) else str(i) for i in images])
