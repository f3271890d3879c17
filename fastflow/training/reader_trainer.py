"""Fits readers of several shapes, and keeps the smallest that does as well as any."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.head.network import LOWEST_LOG_PRIOR, Head
from fastflow.head.reader import GRIDS, Reader, Tap, run_layers
from fastflow.inference.encoded import EncodedSet
from fastflow.training import mlp
from fastflow.training.design import Design, Scaling, all_rows, spaced, standardise
from fastflow.training.evidence import Gain
from fastflow.training.ridge import Layers, Offset, Ridge
from fastflow.training.stacking import Stack, Stacker

# Shapes are compared on no more images than this. The chosen one then gets all, with their views.
SEARCH_IMAGES = 12_000
VAL_VALUES, LEAST_VAL_IMAGES = 2**21, 4000  # of the logits that are stacked at each try
# Penalties are in rows, so that one suits any number of them. They fall by thirds from the first.
STRONGEST, PENALTY_STEP, MOST_PENALTIES = 30.0, 3.0, 12
MLP_WEIGHTS = 2**19  # in its first layer, which each call of `sample` reads
MLP_PATIENCE = 6  # checks
FOLDS = 4

Taps = tuple[Tap, ...]


@dataclass(frozen=True)
class Shape:
    taps: Taps
    hidden: bool = False
    # Whether it learns only what the classifier gets wrong. That wins where the classifier knows
    # more than these images can teach, and finds nothing if it was trained on them.
    residual: bool = False


@dataclass(frozen=True)
class Candidate:
    shape: Shape
    strength: float  # the penalty, or the MLP's number of checks
    scaling: Scaling
    layers: Layers
    stack: Stack

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.layers.weights)


def fit_reader(
    head: Head, train: EncodedSet, val: EncodedSet, seed: int, progress: bool
) -> tuple[Gain, Reader | None, Tensor | None]:
    """For a head that has its temperature: the best reader's gain, and the reader if that is real.

    Last come its logits for all views of `train`, for the UNet to start from.
    """
    with tqdm(desc="reader", unit="fit", disable=not progress) as bar:
        search = _Search(head, train, val, seed, bar)
        best = search.run()
        if not (gain := search.gain(best)).real:
            return gain, None, None
        return gain, search.reader(best), search.training_logits(best)


class _Search:
    def __init__(
        self, head: Head, train: EncodedSet, val: EncodedSet, seed: int, bar: tqdm
    ) -> None:
        self.head, self.train, self.val, self.seed, self.bar = head, train, val, seed, bar
        self.space, self.device = head.space, head.temperature.device
        self.rows = spaced(all_rows(train, 1), SEARCH_IMAGES)
        self.val_rows = spaced(all_rows(val), max(LEAST_VAL_IMAGES, VAL_VALUES // head.space.width))
        known = val.labels[self.val_rows], val.shares()[self.val_rows]
        self.stacker = Stacker(head.space, self.log_prior(val, self.val_rows), *known)
        self.alone, self.shares = self.stacker(None), known[1]
        self.found: list[Candidate] = []

    def run(self) -> Candidate:
        cached, penalty = self.train.taps, STRONGEST
        layouts = [tuple(t._replace(grid=min(t.grid, grid)) for t in cached) for grid in GRIDS]
        for taps in dict.fromkeys([(), *layouts]):
            penalty = min(STRONGEST, PENALTY_STEP * self.add(Shape(taps), penalty).strength)
        for taps in dict.fromkeys([(), self.best().shape.taps, cached]):
            self.add(Shape(taps, residual=True), STRONGEST * PENALTY_STEP)
        # Each tap in turn, from the last, which the features already have the most of.
        for layer in reversed([tap[:2] for tap in self.choice().shape.taps]):
            kept = self.choice()
            if len(fewer := [t for t in kept.shape.taps if t[:2] != layer]) < len(kept.shape.taps):
                self.add(replace(kept.shape, taps=tuple(fewer)), kept.strength, once=True)
        extra = MLP_WEIGHTS // mlp.HIDDEN - self.head.feature_width
        small = [taps for taps in layouts if sum(tap.width for tap in taps) <= extra]
        for taps in dict.fromkeys([(), *small[-1:]]):
            self.add(Shape(taps, hidden=True))
        chosen, everything = self.choice(), all_rows(self.train)
        if len(everything) == len(self.rows):
            return chosen
        whole = self.best_of(chosen.shape, everything, chosen.strength * PENALTY_STEP)
        return min(whole, chosen, key=lambda one: (not self.gain(one).real, one.stack.loss))

    def add(self, shape: Shape, penalty: float = 0, once: bool = False) -> Candidate:
        self.found.append(self.best_of(shape, self.rows, penalty, once))
        return self.found[-1]

    def best(self) -> Candidate:
        return min(self.found, key=lambda candidate: candidate.stack.loss)

    def gain(self, candidate: Candidate) -> Gain:
        """Over the classifier alone, which has one fitted number fewer for each attribute."""
        losses = self.alone.losses, candidate.stack.losses
        return Gain.of(*losses, self.shares, fitted=len(self.space.sizes))

    def choice(self) -> Candidate:
        """The smallest within a standard error of the best. It has evidence if the best has."""
        best = self.best()

        def is_close(candidate: Candidate) -> bool:
            gap = Gain.of(candidate.stack.losses, best.stack.losses, self.shares)
            return gap.mean <= gap.error and self.gain(candidate).real == self.gain(best).real

        return min(filter(is_close, self.found), key=lambda one: (one.size, one.stack.loss))

    def best_of(self, shape: Shape, rows: Tensor, penalty: float, once: bool = False) -> Candidate:
        """Of one shape, as the penalty falls or as the MLP trains."""
        scaling = standardise(self.train, shape.taps)
        design = Design(self.train, shape.taps, scaling, rows, self.device)
        val = Design(self.val, shape.taps, scaling, self.val_rows, self.device)
        fits: Iterable[tuple[float, Layers]]
        if shape.hidden:
            epoch = mlp.checks_in_epoch(design)
            patience, most = max(MLP_PATIENCE, 2 * epoch), max(60, 30 * epoch)
            fits = zip(count(1), mlp.train_mlp(self.space, design, self.seed))
        else:
            patience, most = 1, 1 if once else MOST_PENALTIES
            fits = self.path(shape, design, penalty)
        best, waited = None, 0
        for strength, layers in islice(fits, most):
            stack = self.stacker(torch.cat([run_layers(x, *layers) for _, x in val]))
            # Progress too small to matter does not keep the search going.
            enough = 0.995 if shape.hidden else 0.9999
            waited = 0 if best is None or stack.loss < enough * best.stack.loss else waited + 1
            if best is None or stack.loss < best.stack.loss:
                best = Candidate(shape, strength, scaling, layers, stack)
            self.bar.update()
            if waited >= patience:
                break
        assert best is not None
        return best

    def path(self, shape: Shape, design: Design, penalty: float) -> Iterator[tuple[float, Layers]]:
        offset: Offset | None = None
        if shape.residual:
            offset = lambda rows: self.log_prior(self.train, rows)  # noqa: E731
        ridge = Ridge(self.space, design, offset)
        while True:
            yield penalty, ridge.fit(penalty / len(design.rows))
            penalty /= PENALTY_STEP

    def log_prior(self, data: EncodedSet, rows: Tensor) -> Tensor:
        logits = data.logits[rows // len(data.labels), rows % len(data.labels)]
        return self.head.log_prior(logits.to(self.device)).clamp(min=LOWEST_LOG_PRIOR)

    def reader(self, candidate: Candidate) -> Reader:
        hidden, head = mlp.HIDDEN * candidate.shape.hidden, self.head
        reader = Reader(head.feature_width, candidate.shape.taps, self.space.width, hidden)
        stack, layers = candidate.stack, candidate.layers
        state = {"layout": reader.layout, **candidate.scaling._asdict(), "gain": stack.gain}
        state["scale"] = stack.scale * self.space.per_column(head.temperature)
        for name, tensors in layers._asdict().items():
            state |= {f"{name}.{i}": tensor for i, tensor in enumerate(tensors)}
        reader.load_state_dict(state)
        return reader.to(self.device)

    def training_logits(self, best: Candidate) -> Tensor:
        """On its own training images the reader makes few errors, and not the real ones.

        The UNet learns from errors how attributes go together, so with several, each image is read
        by a reader that was fitted without it.
        """
        train, shape, rows = self.train, best.shape, all_rows(self.train)
        reader, found = self.reader(best), torch.empty_like(train.logits).flatten(0, 1)
        crossed = len(self.space.sizes) > 1 and len(train.labels) >= FOLDS
        images = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
        folds = images.repeat(len(train.logits)) % (FOLDS if crossed else 1)
        for fold in folds.unique():
            layers = best.layers
            if crossed:
                others = Design(train, shape.taps, best.scaling, rows[folds != fold], self.device)
                layers = self.refit(best, others)
            held = Design(train, shape.taps, best.scaling, rows[folds == fold], self.device)
            for part, x in held.stream():
                own = train.logits.flatten(0, 1)[part].to(self.device)
                found[part] = (own * reader.gain + run_layers(x, *layers) * reader.scale).cpu()
        return found.view(train.logits.shape)

    def refit(self, like: Candidate, design: Design) -> Layers:
        self.bar.update()
        if like.shape.hidden:
            checks = mlp.train_mlp(self.space, design, self.seed)
            return next(islice(checks, math.ceil(like.strength) - 1, None))
        return next(self.path(like.shape, design, like.strength))[1]
