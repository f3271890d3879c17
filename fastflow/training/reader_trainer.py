"""Fits readers of several shapes, and keeps the smallest that does as well as any."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.head.network import LOWEST_LOG_PRIOR, Head
from fastflow.head.reader import GRIDS, Reader, Tap, run_layers
from fastflow.inference.encoded import EncodedSet
from fastflow.training import mlp, parallel
from fastflow.training.design import Design, Scaling, all_rows, spaced, standardise
from fastflow.training.evidence import Gain
from fastflow.training.ridge import Layers, Ridge
from fastflow.training.settings import Settings
from fastflow.training.stacking import Stack, Stacker

# Shapes are compared on no more images than this. The chosen one then gets all, with their views.
SEARCH_IMAGES = 12_000
VAL_VALUES, LEAST_VAL_IMAGES = 2**21, 4000  # of the logits that are stacked at each try
# Penalties are in rows, so that one suits any number of them. They fall by thirds from the first.
STRONGEST, WEAKEST, PENALTY_STEP = 30.0, 1e-4, 3.0
NOTICEABLE = 0.003  # of the loss
MLP_WEIGHTS = 2**19  # in its first layer, which each call of `sample` reads
RIDGE_PATIENCE, MLP_PATIENCE = 2, 6  # penalties, and checks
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
    head: Head, train: EncodedSet, val: EncodedSet, settings: Settings, all_taps: bool
) -> tuple[Gain, Reader | None, Tensor | None]:
    """For a head that has its temperature: the best reader's gain, and the reader if it has one.

    It corrects only the attributes whose own gain is real. Last come its logits for all views of
    `train`, for the UNet to start from. With `all_taps` it reads the cached taps as they are.
    """
    shown = settings.progress and parallel.is_main()
    with tqdm(desc="reader", unit="fit", disable=not shown) as bar:
        search = _Search(head, train, val, settings.seed, bar)
        best = search.run(all_taps)
        proven, alone = search.proven(best), search.alone.losses
        kept = best.stack.losses.where(proven | ~proven.any(), alone)
        fitted = int(proven.sum()) or len(proven)
        gain = Gain.of(alone.sum(dim=1), kept.sum(dim=1), search.shares, fitted)
        if not proven.any():
            return gain, None, None
        reader = search.reader(best, proven)
        return gain, reader, search.training_logits(best, reader)


class _Search:
    def __init__(
        self, head: Head, train: EncodedSet, val: EncodedSet, seed: int, bar: tqdm
    ) -> None:
        self.head, self.train, self.val, self.seed, self.bar = head, train, val, seed, bar
        self.space, self.device = head.space, head.temperature.device
        self.rows = spaced(all_rows(train, 1), SEARCH_IMAGES)
        self.val_rows = spaced(all_rows(val), max(LEAST_VAL_IMAGES, VAL_VALUES // head.space.width))
        self.shares, labels = val.shares()[self.val_rows], val.labels[self.val_rows]
        self.stacker = Stacker(head.space, self.log_prior(val, self.val_rows), labels, self.shares)
        self.alone = self.stacker(None)
        self.found: list[Candidate] = []

    def run(self, all_taps: bool) -> Candidate:
        cached, penalty = self.train.taps, STRONGEST
        grids = (tuple(t._replace(grid=min(t.grid, grid)) for t in cached) for grid in GRIDS)
        layouts = [cached] if all_taps else list(dict.fromkeys([(), *grids]))
        for taps in layouts:
            found = self.add(Shape(taps), penalty)
            if self.proven(found).any():
                penalty = min(STRONGEST, PENALTY_STEP**2 * found.strength)
        for taps in dict.fromkeys([layouts[0], self.best().shape.taps, cached]):
            self.add(Shape(taps, residual=True), STRONGEST * PENALTY_STEP)
        # Each tap in turn, from the last, which the features already have the most of.
        for layer in [] if all_taps else [tap[:2] for tap in self.choice().shape.taps][::-1]:
            kept = self.choice()
            if len(fewer := [t for t in kept.shape.taps if t[:2] != layer]) < len(kept.shape.taps):
                self.add(replace(kept.shape, taps=tuple(fewer)), kept.strength, once=True)
        extra = MLP_WEIGHTS // mlp.HIDDEN - self.head.feature_width
        small = [taps for taps in layouts if sum(tap.width for tap in taps) <= max(extra, 0)]
        for taps in dict.fromkeys(small[:1] + small[-1:]):
            self.add(Shape(taps, hidden=True))
        chosen, everything = self.choice(), all_rows(self.train)
        if len(everything) == len(self.rows) or not self.proven(chosen).any():
            return chosen
        whole = self.best_of(chosen.shape, everything, chosen.strength * PENALTY_STEP)
        return min(whole, chosen, key=lambda one: (not self.proven(one).any(), one.stack.loss))

    def add(self, shape: Shape, penalty: float = 0, once: bool = False) -> Candidate:
        self.found.append(self.best_of(shape, self.rows, penalty, once))
        return self.found[-1]

    def best(self) -> Candidate:
        return min(self.found, key=lambda candidate: candidate.stack.loss)

    def proven(self, candidate: Candidate) -> Tensor:
        """For each attribute, whether it beats the classifier, which has one number fewer."""
        pairs = zip(self.alone.losses.T, candidate.stack.losses.T, strict=True)
        return torch.tensor([Gain.of(*pair, self.shares, 1).real for pair in pairs], device="cpu")

    def choice(self) -> Candidate:
        """The smallest within a standard error of the best. It has evidence if the best has."""
        best = self.best()
        losses, proven = best.stack.losses.sum(dim=1), self.proven(best).any()

        def is_close(candidate: Candidate) -> bool:
            gap = Gain.of(candidate.stack.losses.sum(dim=1), losses, self.shares)
            return gap.mean <= gap.error and bool(self.proven(candidate).any() == proven)

        return min(filter(is_close, self.found), key=lambda one: (one.size, one.stack.loss))

    def best_of(self, shape: Shape, rows: Tensor, penalty: float, once: bool = False) -> Candidate:
        """Of one shape, as the penalty falls or as the MLP trains."""
        scaling = standardise(self.train, shape.taps)
        design = Design(self.train, shape.taps, scaling, rows, self.device)
        val = Design(self.val, shape.taps, scaling, self.val_rows, self.device)

        def scored(strength: float, layers: Layers) -> Candidate:
            self.bar.update()
            stack = self.stacker(torch.cat([run_layers(x, *layers) for _, x in val]))
            return Candidate(shape, strength, scaling, layers, stack)

        best, waited = None, 0
        if shape.hidden:
            epoch, checks = (
                mlp.checks_in_epoch(design),
                mlp.train_mlp(self.space, design, self.seed),
            )
            for check, layers in enumerate(islice(checks, max(60, 30 * epoch)), 1):
                best, waited = _better(best, scored(check, layers), waited)
                if waited >= max(MLP_PATIENCE, 2 * epoch):
                    break
        else:
            ridge = self.ridge(shape, design)
            while best is None or penalty >= WEAKEST:
                latest = scored(penalty, ridge.fit(penalty / len(rows)))
                best, waited = _better(best, latest, waited)
                # A strong penalty sees only the largest directions, which the logits may have.
                flat = best.stack.loss > (1 - NOTICEABLE) * self.alone.loss
                risen = latest.stack.loss > (1 + NOTICEABLE) * best.stack.loss
                if once or (not flat and (risen or waited >= RIDGE_PATIENCE)):
                    break
                penalty /= PENALTY_STEP ** (2 if flat else 1)
        assert best is not None
        return best

    def ridge(self, shape: Shape, design: Design) -> Ridge:
        offset = partial(self.log_prior, self.train) if shape.residual else None
        return Ridge(self.space, design, offset)

    def log_prior(self, data: EncodedSet, rows: Tensor) -> Tensor:
        return self.head.log_prior(self.logits(data, rows)).clamp(min=LOWEST_LOG_PRIOR)

    def logits(self, data: EncodedSet, rows: Tensor) -> Tensor:
        return data.logits[rows // len(data.labels), rows % len(data.labels)].to(self.device)

    def reader(self, candidate: Candidate, proven: Tensor) -> Reader:
        hidden, head, space = mlp.HIDDEN * candidate.shape.hidden, self.head, self.space
        reader = Reader(head.feature_width, candidate.shape.taps, space.width, hidden).float()
        stack, corrected = candidate.stack, space.per_column(proven.to(self.device))
        state = reader.state_dict() | candidate.scaling._asdict()
        state |= {"gain": stack.gain.where(corrected, 1), "scale": stack.scale * corrected}
        state["temperature"] = space.per_column(head.temperature)
        for name, tensors in candidate.layers._asdict().items():
            state |= {f"{name}.{i}": tensor for i, tensor in enumerate(tensors)}
        reader.load_state_dict(state)
        return reader.to(self.device)

    def training_logits(self, best: Candidate, reader: Reader) -> Tensor:
        """On its own training images the reader makes few errors, and not the real ones.

        The UNet learns from errors how attributes go together, so with several, each image is read
        by a reader that was fitted without it.
        """
        train, shape, rows = self.train, best.shape, all_rows(self.train)
        found = train.logits.new_empty(len(rows), self.space.width)
        crossed = len(self.space.sizes) > 1 and len(train.labels) >= FOLDS
        generator = torch.Generator().manual_seed(0)
        images = torch.randperm(len(train.labels), generator=generator, device="cpu")
        folds = images.repeat(len(train.logits)) % (FOLDS if crossed else 1)
        for fold in folds.unique():
            layers = best.layers
            if crossed:
                others = Design(train, shape.taps, best.scaling, rows[folds != fold], self.device)
                layers = self.refit(best, others)
            held = Design(train, shape.taps, best.scaling, rows[folds == fold], self.device)
            for part, x in held.stream():
                added = run_layers(x, *layers) * reader.scale * reader.temperature
                found[part] = (self.logits(train, part) * reader.gain + added).cpu()
        return found.view(train.logits.shape)

    def refit(self, like: Candidate, design: Design) -> Layers:
        self.bar.update()
        if like.shape.hidden:
            checks = mlp.train_mlp(self.space, design, self.seed)
            return next(islice(checks, int(like.strength) - 1, None))
        return self.ridge(like.shape, design).fit(like.strength / len(design.rows))


def _better(best: Candidate | None, latest: Candidate, waited: int) -> tuple[Candidate, int]:
    """The better one, and for how many tries there has been no progress worth going on for."""
    if best is None:
        return latest, 0
    progress = latest.stack.loss < (1 - NOTICEABLE) * best.stack.loss
    return min(best, latest, key=lambda one: one.stack.loss), 0 if progress else waited + 1
