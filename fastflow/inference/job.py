"""A call's options, settled once: how the head and classifier run, and which threshold holds."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastflow.backends.adaptive import Adaptive
from fastflow.common.tensors import slices
from fastflow.common.thresholds import Calibration
from fastflow.common.weight_cache import WeightCache, weight_cache
from fastflow.engines.base import Shape
from fastflow.engines.runner import Runner
from fastflow.head.familiarity import FoldedFamiliarity
from fastflow.head.noise import Noise, noise_of, noise_source
from fastflow.head.reader import FoldedReader
from fastflow.head.rows import Encoded, apply_reader, as_rows
from fastflow.model.model import Model
from fastflow.sampler.draw import CALL_IMAGES, Batch, draw
from fastflow.sampler.options import Options, Precision
from fastflow.sampler.plans import plan
from fastflow.sampler.result import Decision, Result
from fastflow.sampler.scores import FROM_DRAWS, PER_DRAW

NO_TAPS = (
    "these features lack the taps that tell what is familiar: take them from model.encode, or "
    "calibrate on features like these"
)


class Job:
    """Takes `sample`'s options. The weights are read once, so they must not change during a job.

    Called with features and logits, it gives their result.
    """

    def __init__(
        self,
        model: Model,
        n: int | None = None,
        solver: str | None = None,
        steps: int | None = None,
        seed: int | None = None,
        noise: Noise = "shared",
        backend: str = "auto",
        precision: str = "auto",
        keep_draws: bool = False,
    ) -> None:
        self.model, self.noise, self.keep_draws = require_model(model), noise, keep_draws
        self.shares_noise = isinstance(noise, str) and noise == "shared"
        if not (seed is None or isinstance(noise, str)):
            raise ValueError("seed= does nothing when noise= is a tensor: pass only one of them")
        self.options = Options.resolve(
            model.default_solver, model.calibration, n, solver, steps, seed
        )
        self.head = model.head
        self.precision = Precision.resolve(precision, backend, self.head)
        self.head_weights = weight_cache(self.head)
        self.plan = plan(
            self.head_weights, self.options.solver, self.options.steps, backend, self.precision.head
        )

    def runner(self, count: int, shape: Shape | None = None) -> Runner:
        """For `count` images, of `shape` if that is not the one that preprocessing makes."""
        weights, precision = None, self.precision.classifier
        if self.model.calibration:
            weights = self.classifier_weights  # to read them once
            # Such a score moves in jumps, so no margin says which images are near its threshold.
            if precision and getattr(self.decision, "score", None) in FROM_DRAWS:
                precision = "float32"
        return Runner(self.model, count, precision, shape, weights)

    def __call__(self, features: Any, logits: Any, score: str | None = None) -> Result:
        """`score` is one to keep even without the draws."""
        rows = as_rows(self.head, features, logits)
        if (count := rows.features.shape[0]) <= CALL_IMAGES:
            return self.draw(self.read(rows), count, score)
        parts = (Encoded(*(t[part] for t in rows)) for part in slices(count, CALL_IMAGES))
        return self.draw(map(self.read, parts), count, score)

    def with_exact_head(self) -> "Job":
        """The same job with a UNet that is not narrowed."""
        made = self.plan.provenance
        if not (made.unet and made.head_precision == "half"):
            return self
        job = copy.copy(self)
        job.plan = plan(self.head_weights, made.solver, self.options.steps, "auto", "float32")
        return job

    def with_shared_noise(self) -> "Job":
        """The same job for any few of its images, which keeps no draws."""
        job = copy.copy(self)
        job.noise, job.shares_noise, job.keep_draws = "shared", True, False
        return job

    def read(self, rows: Encoded) -> Batch:
        """`read_rows` for what `as_rows` gave, by a reader that is folded once for all jobs."""
        folded = None if self.head.reader is None else self.head_weights.get("reader", self._fold)
        whole = rows.features.shape[1] == self.head.input_width
        novelty = self.novelty(rows.features) if whole else None
        return Batch(*apply_reader(self.head, folded, rows), None, novelty)

    def novelty(self, features: Tensor) -> Tensor | None:
        """For features that the last of the head's taps follow."""
        if self.head.familiarity is None:
            return None
        return self.head_weights.get("familiarity", self._fold_familiarity)(features)

    @torch.inference_mode(False)
    def _fold_familiarity(self) -> FoldedFamiliarity:
        assert self.head.familiarity is not None
        self.head_weights.seal()
        return self.head.familiarity.fold()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _fold(self) -> FoldedReader:
        assert self.head.reader is not None
        self.head_weights.seal()
        return self.head.reader.fold()

    def draw(
        self,
        batches: Batch | Iterable[Batch],
        count: int,
        score: str | None = None,
        rows: Sequence[int] | None = None,
    ) -> Result:
        """With `rows`, the batches hold those alone of `count` images."""
        model, planned, (n, _, _, seed) = self.model, self.plan, self.options
        decision = self.decision
        score = score or (decision.score if isinstance(decision, Calibration) else "")
        noise = noise_source(self.noise, count, n, model.space.width, seed, planned.device)
        if rows is not None:
            noise, count = noise if self.shares_noise else noise_of(noise, rows), len(rows)
        wanted = score if score in PER_DRAW else None
        novelties: list[Tensor | None] = []
        if isinstance(batches, Batch):
            novelties.append(batches.novelty)
        else:
            batches = _noting(batches, novelties)
        found = draw(self.head, planned, batches, count, n, noise, self.keep_draws, wanted)
        provenance = planned.provenance
        if type(planned.backend) is Adaptive:
            provenance = replace(provenance, nfe=planned.backend.nfe)
        scores = {} if found.score is None else {score: found.score}
        result = Result(
            model.attributes, provenance, decision, found.probs, found.draws, found.votes, scores
        )
        known = [own for own in novelties if own is not None]
        if len(known) == len(novelties) == 1:
            result.novelty = known[0]
        elif self.head.familiarity is not None and len(known) < len(novelties):
            result.novelty = NO_TAPS
        elif self.head.familiarity is not None:
            result.novelty = torch.cat(known or [found.probs[:, 0]])  # which has no rows
        return result

    @cached_property
    def classifier_weights(self) -> WeightCache:
        return self.model.classifier_cache()

    def digests(self) -> dict[str, str]:
        """Of all the weights that the results come from."""
        digests = {"head": self.head_weights.digest()}
        if self.model.classifier is not None:
            digests["classifier"] = self.classifier_weights.digest()
        return digests

    @cached_property
    def decision(self) -> Decision:
        """The model's thresholds, or why they do not hold for this job."""
        calibration = self.model.calibration
        if calibration is None:
            return "the model has no threshold: set one with fastflow.calibrate"
        if self.options._asdict() != calibration.options or not self.shares_noise:
            usual = ", ".join(f"{name}={value!r}" for name, value in calibration.options.items())
            holds = f"the threshold holds only for {usual} and shared noise"
            return f"{holds}: use those, or calibrate again"
        if self.digests() != calibration.weights:
            return "the model's weights have changed since its threshold was set: calibrate again"
        return calibration


def _noting(batches: Iterable[Batch], novelties: list[Tensor | None]) -> Iterator[Batch]:
    for batch in batches:
        novelties.append(batch.novelty)
        yield batch


def require_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"the model must be a fastflow.Model, not {type(model).__name__}: wrap a classifier "
            "with fastflow.Model(classifier, classes=[...])"
        )
    return model
