"""How sure the model is of an image's label, in several ways. Higher always means surer."""

import math

import torch
from torch import Tensor

from fastflow.head.space import Space

SCORES = ("confidence", "entropy", "votes", "interval", "ttest")
FROM_DRAWS = SCORES[2:]

SORTED_VALUES = 2**22  # how many values `quantiles` sorts at a time


def check_score(name: str) -> None:
    if name not in SCORES:
        raise ValueError(f"unknown score {name!r}: choose from {', '.join(SCORES)}")


def count_votes(space: Space, draws: Tensor) -> Tensor:
    def share(part: Tensor) -> Tensor:
        # All prototypes have one length, so the nearest is the one at the largest coordinate.
        top, nearest = part.max(dim=2)
        # A draw that is NaN makes the row NaN.
        counts = torch.zeros_like(part[:, 0]).scatter_add(1, nearest, top * 0 + 1)
        return counts / counts.sum(dim=1, keepdim=True)

    return space.map(share, draws)


def quantiles(space: Space, draws: Tensor, level: float) -> Tensor:
    """[images, state, 2]: the bounds of the central `level` of the draws, as probabilities."""
    last = int(draws.shape[1]) - 1

    def bounds(part: Tensor) -> Tensor:
        # torch.quantile would do, but has no ONNX form.
        rising, found = space.to_probs(part).sort(dim=1).values, []
        for place in (last * (1 - level) / 2, last * (1 + level) / 2):
            low, high = rising[:, math.floor(place)], rising[:, math.ceil(place)]
            found.append(low + place % 1 * (high - low) + 0 * rising[:, last])  # NaN sorts last
        return torch.stack(found, dim=2)

    # A tracer passes a subclass, and must see one part whatever the batch.
    if type(draws) is not Tensor or draws.numel() <= SORTED_VALUES:
        return bounds(draws)
    return torch.cat(list(map(bounds, draws.split(max(1, SORTED_VALUES // draws[0].numel())))))


def score(name: str, space: Space, probs: Tensor, draws: Tensor | None) -> Tensor:
    """[images, attributes]. The scores in FROM_DRAWS need the draws."""
    parts = probs.split(space.sizes, dim=1)
    if name == "confidence":
        return torch.stack([part.amax(dim=1) for part in parts], dim=1)
    if name == "entropy":
        return torch.stack(
            [(part * part.clamp(min=1e-30).log()).sum(dim=1) for part in parts], dim=1
        )
    assert draws is not None
    pairs = zip(parts, draws.split(space.sizes, dim=2), strict=True)
    return torch.stack([_from_draws(name, *pair) for pair in pairs], dim=1)


def _from_draws(name: str, probs: Tensor, draws: Tensor) -> Tensor:
    space, top = Space((int(probs.shape[1]),)), probs.topk(2, dim=1).indices
    if name == "votes":
        return count_votes(space, draws).gather(1, top[:, :1])[:, 0]
    if name == "interval":
        low, high = quantiles(space, draws, 0.95).unbind(dim=2)
        return (low - high).gather(1, top[:, :1])[:, 0]
    # CARD's paired test of the two likeliest classes. Its p-value would round to 0, so t stands in.
    n = int(draws.shape[1])
    best, second = space.to_probs(draws).gather(2, top[:, None].expand(-1, n, -1)).unbind(dim=2)
    gaps = best - second
    variance = (gaps - gaps.mean(dim=1, keepdim=True)).square().sum(dim=1) / max(1, n - 1)
    # The floor keeps rounding from ranking images whose draws all agree.
    return gaps.mean(dim=1) / (variance.clamp(min=1e-4) / n).sqrt()
