"""Keeps a narrow classifier's decisions those of float32, by running doubtful images again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastflow.common.tensors import slices
from fastflow.engines.measured import Measured
from fastflow.engines.runner import Runner
from fastflow.head.noise import noise_source
from fastflow.head.rows import Encoded, as_rows
from fastflow.inference.job import Job
from fastflow.sampler.boundaries import Margins
from fastflow.sampler.draw import Batch, draw
from fastflow.sampler.result import Provenance, Result

# The margin in log-odds, as a multiple of the root mean square error on the probes. Real images err
# about as much as the probes, and the worst of them five times that. int8 is asked for by
# name, for its speed, and takes the smaller margin.
MARGINS = {"half": 10, "int8": 5}
MOST_MOVED = 0.02  # that a probability may, unless int8 was asked for
# A probe's error grows with its logits. One whose logits deviate by more than this is like no image
# near a boundary, and counts as if they did not.
USUAL_LOGITS = 5
SCREEN_DRAWS = 32  # for the head's own share of the error

Reader = Callable[[list[int]], Tensor]  # some rows of a job, as `read_batch` gives them


class Reruns:
    """For one job and the runner of its classifier. `rows` are the images that ran again."""

    def __init__(self, job: Job, runner: Runner) -> None:
        self.job, self.runner = job, runner
        self.rows: list[int] = []
        self.done = 0

    def settle(self, result: Result, pixels: Tensor | Reader) -> None:
        """Replaces the doubtful rows. `pixels` is what the classifier took, or reads that."""
        if rows := self._doubtful(result):
            job = self.job.with_exact_head()
            batches = (job.read(as_rows(job.head, *part)) for part in self._again(pixels, rows))
            result.replace_rows(rows, job.draw(batches, len(result), rows=rows))

    def __call__(self, pixels: Tensor) -> Encoded:
        """The features and logits, with those of doubtful images from a wider type."""
        found, job = self.runner(pixels), self.job
        if self.runner.rounding is None or not all(t.isfinite().all() for t in found):
            self.done += len(pixels)
        elif rows := self._doubtful(job.with_shared_noise()(*found)):
            found = found.with_rows(rows, Encoded.join(self._again(pixels, rows)))
        return found

    def sign(self, provenance: Provenance) -> Provenance:
        """With how the classifier ran."""
        engine, precision, count = self.runner.engine, self.runner.precision, len(self.rows)
        return replace(provenance, engine=engine, classifier_precision=precision, reruns=count)

    def _doubtful(self, result: Result) -> list[int]:
        job, rounding, first = self.job, self.runner.rounding, self.done
        self.done += len(result)
        if rounding is None:
            return []
        if (margins := rounding.margins.get(job.plan.backend)) is None:
            int8 = self.runner.asked == "int8"
            factor, most = (MARGINS["int8"], math.inf) if int8 else (MARGINS["half"], MOST_MOVED)
            sizes, novelty = _errors(job, rounding) * factor, _novelty_error(job, rounding) * factor
            margins = Margins(job.head.space, sizes, most, novelty)
            rounding.margins[job.plan.backend] = margins
        near = margins.near(result.probs.numpy(force=True), result.calibration)
        if isinstance(result.novelty, Tensor):
            near |= np.abs(result.novelty.numpy(force=True)) <= margins.novelty
        rows = near.nonzero()[0].tolist()
        self.rows += (first + row for row in rows)
        return rows

    def _again(self, pixels: Tensor | Reader, rows: list[int]) -> Iterator[Encoded]:
        read = pixels.__getitem__ if isinstance(pixels, Tensor) else pixels
        wide = Reruns(self.job, self.runner.wider(len(rows)))
        return (wide(read(rows[part])) for part in slices(len(rows), self.runner.size))


def _novelty_error(job: Job, rounding: Measured) -> float:
    """The root mean square."""
    right, found = job.novelty(rounding.right.features), job.novelty(rounding.found.features)
    if right is None or found is None or right.isneginf().all():  # a test with no limit
        return 0
    return (found - right).square().mean().sqrt().nan_to_num(math.inf, math.inf).item()


@torch.no_grad()
def _errors(job: Job, rounding: Measured) -> np.ndarray:
    """For each attribute, the root mean square error of a pair of classes' log-odds.

    It is the anchor's or the whole head's, whichever is larger.
    """
    head, found = job.head, []
    for encoded, planned in (
        (rounding.right, job.with_exact_head().plan),
        (rounding.found, job.plan),
    ):
        batch: Batch = job.read(as_rows(head, *encoded))
        count = len(batch.logits)
        noise = noise_source("shared", count, SCREEN_DRAWS, head.space.width, 0, planned.device)
        try:
            probs = draw(head, planned, batch, count, SCREEN_DRAWS, noise, False, None).probs
        except (ValueError, OverflowError):  # NaN
            return np.full(len(head.space.sizes), math.inf)
        both = head.log_prior(batch.logits).clamp(min=-1e30), (probs + 1e-6).log()
        found.append(torch.stack([one.double().cpu() for one in both]))
    right, errors = found[0], []
    for own, moved in zip(
        *(t.split(head.space.sizes, 2) for t in (right, found[1] - right)), strict=True
    ):
        size = (own[0].std(dim=1) / USUAL_LOGITS).clamp(min=1)
        errors.append((2 * (moved.var(dim=2) / size**2).mean(dim=1).max()).sqrt().item())
    return np.nan_to_num(errors, nan=math.inf, posinf=math.inf)
