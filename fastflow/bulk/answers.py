"""Answers for many image files, some of which may be unreadable."""

import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastflow.inference.job import Job
from fastflow.inference.reruns import Reruns
from fastflow.inputs.images import decode_files, read_ahead
from fastflow.inputs.sources import describe
from fastflow.model.model import Model


@dataclass(frozen=True)
class Answers:
    """One entry for each file of a batch. A file that failed has None in every column."""

    columns: dict[str, list[Any]]
    errors: list[str | None]


def column_types(job: Job) -> dict[str, type]:
    """From one made-up answer, before any image is read."""
    model = job.model
    if model.classifier is None or model.preprocess is None:
        raise ValueError("the model has no classifier or no preprocessing, so it takes no files")
    result = job(torch.zeros(1, model.head.input_width), torch.zeros(1, model.space.width))
    if model.calibration and not result.calibration:
        warnings.warn(f"there is no accepted column, as {result.decision}", stacklevel=1)
    return {name: type(cells[0]) for name, cells in result.columns().items()}


def answers(
    model: Model, paths: Sequence[str | Path | bytes], *, workers: int = 0, **options: Any
) -> Generator[Answers, None, None]:
    """For the files in order, a batch at a time. The options are `sample`'s."""
    assert model.preprocess is not None
    job, done = Job(model, **options), 0
    runner = job.runner(len(paths))
    reruns = Reruns(job, runner)
    none = [torch.empty(0, width) for width in (model.head.input_width, model.space.width)]
    read = partial(decode_files, preprocess=model.preprocess, pinned=runner.on_gpu and not workers)
    for pixels, errors in read_ahead(read, paths, runner.size, workers):
        features, logits = runner(pixels) if len(pixels) else none
        # One image that the classifier fails on must not take the others with it.
        both = torch.cat([features.float(), model.space.softmax(logits.float())], dim=1)
        good = np.isfinite(both.cpu().numpy()).all(axis=1)
        if not good.all():
            pixels, features, logits = pixels[good], features[good], logits[good]
        reruns.settle(result := job(features, logits), pixels)
        found = result.columns()
        rows, usable, table = zip(*found.values(), strict=True), iter(good), []
        for i, error in enumerate(errors):
            row = next(rows) if error is None and next(usable) else (None,)
            if None in row:
                errors[i] = error or f"the image {describe(paths[done + i])} gave NaN"
                row = (None,) * len(found)
            table.append(row)
        done += len(errors)
        yield Answers(dict(zip(found, map(list, zip(*table, strict=True)), strict=True)), errors)
