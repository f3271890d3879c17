"""How sure the model is of an image's label, in several ways. Higher always means surer."""

import math

import torch
from torch import Tensor

from fastflow.head.space import Space

SCORES = ("confidence", "entropy", "votes", "interval", "ttest")
FROM_DRAWS = SCORES[2:]
PER_DRAW = SCORES[3:]  # those that counts of the draws do not give

SORTED_VALUES = 2**22  # of draws, in one step of a score or an interval


def check_score(name: str) -> None:
    if name not in SCORES:
        raise ValueError(f"unknown score {name!r}: choose from {', '.join(SCORES)}")


def count_votes(space: Space, draws: Tensor) -> Tensor:
    """[images, state]: how many draws are nearest each class."""

    def count(part: Tensor) -> Tensor:
        # All prototypes have one length, so the nearest is the one at the largest coordinate.
        top, nearest = part.max(dim=2)
        # A draw that is NaN makes the row NaN.
        return torch.zeros_like(part[:, 0]).scatter_add(1, nearest, top * 0 + 1)

    return space.map(count, draws)


def shares(space: Space, counts: Tensor) -> Tensor:
    return space.map(lambda part: part / part.sum(dim=1, keepdim=True), counts)


def quantiles(space: Space, draws: Tensor, level: float) -> Tensor:
    """[images, state, 2]: the bounds of the central `level` of the draws, as probabilities."""
    if _is_large(draws):
        pieces = draws.split(_images_at_once(draws))
        return torch.cat([quantiles(space, piece, level) for piece in pieces])
    return _bounds(space.to_probs(draws), level)


def _is_large(draws: Tensor) -> bool:
    # A tracer passes a subclass, and must see one part whatever the batch.
    return type(draws) is Tensor and len(draws) > 1 and draws.numel() > SORTED_VALUES


def _images_at_once(draws: Tensor) -> int:
    return max(1, SORTED_VALUES // draws[0].numel())


def _bounds(values: Tensor, level: float) -> Tensor:
    # torch.quantile would do, but has no ONNX form.
    rising, last, found = values.sort(dim=1).values, int(values.shape[1]) - 1, []
    for place in (last * (1 - level) / 2, last * (1 + level) / 2):
        low, high = rising[:, math.floor(place)], rising[:, math.ceil(place)]
        found.append(low + place % 1 * (high - low) + 0 * rising[:, last])  # NaN sorts last
    return torch.stack(found, dim=-1)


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
    if name == "votes":
        return vote_score(space, probs, shares(space, count_votes(space, draws)))
    if _is_large(draws):
        pieces = zip(*(t.split(_images_at_once(draws)) for t in (probs, draws)), strict=True)
        return torch.cat([score(name, space, *piece) for piece in pieces])
    pairs = zip(parts, draws.split(space.sizes, dim=2), strict=True)
    return torch.stack([summarise(name, per_draw(name, *pair)) for pair in pairs], dim=1)


def vote_score(space: Space, probs: Tensor, votes: Tensor) -> Tensor:
    pairs = zip(probs.split(space.sizes, dim=1), votes.split(space.sizes, dim=1), strict=True)
    return torch.cat([own.gather(1, _likeliest(part)[:, :1]) for part, own in pairs], dim=1)


def per_draw(name: str, probs: Tensor, draws: Tensor) -> Tensor:
    """[images, n]: the one number that "interval" or "ttest" needs of an attribute's draw."""
    top = _likeliest(probs)[:, None].expand(-1, int(draws.shape[1]), -1)
    best, second = Space((int(probs.shape[1]),)).to_probs(draws).gather(2, top).unbind(dim=2)
    return best if name == "interval" else best - second


def summarise(name: str, values: Tensor) -> Tensor:
    """[images]: the score, from what `per_draw` gives for all draws."""
    if name == "interval":
        low, high = _bounds(values, 0.95).unbind(dim=1)
        return low - high
    # CARD's paired test of the two likeliest classes. Its p-value would round to 0, so t stands in.
    n = int(values.shape[1])
    variance = (values - values.mean(dim=1, keepdim=True)).square().sum(dim=1) / max(1, n - 1)
    # The floor keeps rounding from ranking images whose draws all agree.
    return values.mean(dim=1) / (variance.clamp(min=1e-4) / n).sqrt()


def _likeliest(probs: Tensor) -> Tensor:
    return probs.topk(2, dim=1).indices
