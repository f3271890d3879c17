"""Cuts a job into calls of a backend that are bounded in memory and time, and joins the answers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastflow.backends.base import Output
from fastflow.common.checks import MAX_KEPT_VALUES
from fastflow.common.tensors import slices
from fastflow.head.network import Head
from fastflow.head.noise import Source
from fastflow.head.rows import check_values
from fastflow.head.space import Space
from fastflow.sampler.plans import Plan
from fastflow.sampler.scores import count_votes, per_draw, score, shares, summarise

CALL_IMAGES = 4096
CALL_VALUES = 2**21  # of draws: 8 MB, of which a call makes a few copies
HELD_VALUES = 2**23  # of one image's draws, for its score: 32 MB
CPU_CALL_EVALUATIONS = 2**16  # of the UNet: a fraction of a second, so that Ctrl-C is heard
LEAST_DRAWS = 256  # at once, however long the solver, or threads would stand idle


class Batch(NamedTuple):
    features: Tensor
    logits: Tensor
    output: Output | None = None  # the backend's, if it has run with the classifier
    novelty: Tensor | None = None  # as in a result


class Drawn(NamedTuple):
    probs: Tensor
    draws: Tensor | None = None
    votes: Tensor | None = None
    score: Tensor | None = None


def call_size(planned: Plan, width: int, n: int) -> tuple[int, int]:
    """The most images, and the most draws of each, in one call of the backend."""
    draws = max(1, CALL_VALUES // width)
    if planned.on_cpu:
        draws = min(draws, max(LEAST_DRAWS, int(CPU_CALL_EVALUATIONS / planned.cost)))
    return min(CALL_IMAGES, max(1, draws // n)), draws


def draw(
    head: Head,
    planned: Plan,
    batches: Batch | Iterable[Batch],
    count: int,
    n: int,
    noise: Source,
    keep_draws: bool,
    wanted: str | None,
) -> Drawn:
    """The probs, with the draws or else with their votes and the `wanted` "interval" or "ttest"."""
    space = head.space
    if not (keep_draws or planned.provenance.spread or planned.mean_needs_draws):
        n = 1  # nothing that is kept depends on the draws
    limit, at_once = call_size(planned, space.width, n)
    if keep_draws and isinstance(batches, Batch) and 0 < count <= limit and n <= at_once:
        # One call needs no joining, and a server's request is short enough for that to show.
        features, logits = _place(batches.features, planned), _place(batches.logits, planned)
        drawn, mean, _ = _run(head, planned, features, logits, noise, slice(0, count), slice(0, n))
        return Drawn(_probs(head, mean), drawn)
    spans = list(slices(n, at_once))
    if keep_draws and count * n * space.width > MAX_KEPT_VALUES:
        raise ValueError(
            f"{count:,} images × {n:,} draws × {space.width:,} classes is more than the limit of "
            f"{MAX_KEPT_VALUES:,} numbers in one result: pass keep_draws=False, or fewer at a time"
        )
    summarises = not keep_draws and planned.provenance.spread
    scored = wanted if summarises else None
    holds = scored and (len(spans) == 1 or n * space.width <= HELD_VALUES)
    found: dict[str, Tensor] = {}

    def add(name: str, part: Tensor, rows: slice, span: slice) -> None:
        """Draws go to their place, and a summary is added to what the other spans gave."""
        if rows.stop - rows.start == count and len(spans) == 1:
            found[name] = part
            return
        if name not in found:
            found[name] = (
                part.new_empty(count, n, space.width)
                if name == "draws"
                else part.new_zeros(count, *part.shape[1:])
            )
        if name == "draws":
            found[name][rows, span] = part
        else:
            found[name][rows] += part * ((span.stop - span.start) / n) if name == "mean" else part

    done = 0
    for batch in [batches] if isinstance(batches, Batch) else batches:
        size = batch.features.shape[0]
        for part in slices(size, limit):
            rows = slice(done + part.start, done + part.stop)
            features, logits = batch[:2] if size <= limit else (t[part] for t in batch[:2])
            features, logits = _place(features, planned), _place(logits, planned)
            held = []
            for span in spans:
                drawn, mean, _ = batch.output or _run(
                    head, planned, features, logits, noise, rows, span
                )
                add("mean", mean, rows, span)
                if keep_draws:
                    add("draws", drawn, rows, span)
                elif summarises:
                    add("votes", count_votes(space, drawn), rows, span)
                    if holds:
                        held.append(drawn)
            if scored:
                probs = _probs(head, found["mean"][rows])
                if holds:
                    own = score(scored, space, probs, torch.cat(held, dim=1))
                else:
                    again = partial(_run, head, planned, features, logits, noise, rows)
                    own = _score_in_passes(scored, space, probs, again, spans)
                add("score", own, rows, spans[0])
        done += size
    if not count:
        none = torch.empty(0, n, space.width, dtype=planned.dtype, device=planned.device)
        found = {"mean": none[:, 0], "draws": none}
    elif summarises:
        found["votes"] = shares(space, found["votes"])
    return Drawn(_probs(head, found.pop("mean")), **found)


def _run(
    head: Head,
    planned: Plan,
    features: Tensor,
    logits: Tensor,
    noise: Source,
    rows: slice,
    span: slice,
) -> Output:
    """One call of the backend."""
    start = _place(noise(rows, span), planned)
    output = _, mean, failed = planned.backend.run(features, logits, start)
    if failed:
        check_values(head, features, logits, rows.start)
        image = rows.start + int(mean.sum(dim=1).isfinite().int().argmin())
        precision = planned.provenance.head_precision
        raise OverflowError(f"image {image}: the head overflowed in {precision}")
    return output


def _score_in_passes(
    name: str, space: Space, probs: Tensor, run: Callable[[slice], Output], spans: list[slice]
) -> Tensor:
    """Of one image whose draws are too many to hold, so that they are made again.

    Its likeliest classes are known by now, so an attribute needs just one number of each draw.
    """
    n, parts, found = spans[-1].stop, probs.split(space.sizes, dim=1), []
    for group in slices(len(parts), max(1, HELD_VALUES // n)):
        values = probs.new_empty(len(parts[group]), 1, n)
        for span in spans:
            own = run(span)[0].split(space.sizes, dim=2)[group]
            values[..., span] = torch.stack(list(map(partial(per_draw, name), parts[group], own)))
        found += [summarise(name, row) for row in values]
    return torch.stack(found, dim=1)


def _probs(head: Head, mean: Tensor) -> Tensor:
    return mean if head.method.anchored else head.space.to_probs(mean)


def _place(tensor: Tensor, planned: Plan) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is not planned.dtype or tensor.device != planned.device:
        tensor = tensor.to(planned.device, planned.dtype)
    return tensor.contiguous()
