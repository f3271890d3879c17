"""Tells images that are unlike a model's data, by the classifier's view of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastflow.common.seeds import seeded
from fastflow.head.reader import Tap, read_taps, write_taps

# Early layers tell texture and colour. The features stand for the last, which a classifier that
# was tuned on few classes has taught to ignore all else.
MOST_TAPS = 3
COMPONENTS = 32  # principal ones, of each layer. More found no more, and each call reads them all.
ROWS_EACH = 8  # for a component, so that none is a few images' own
USUAL_LENGTH = 0.95  # the quantile of the rows' lengths that none passes, in finding components
LEAST_VARIANCE = 1e-4  # of a direction, as a share of their mean, or rounding would decide
LEAST_SPREAD = 1e-2  # of a distance or a log-length, for the same reason
LENGTH_WEIGHT = 0.2  # beside a distance: a length tells only what is far too strong or too weak
TINY = 1e-12  # for a layer that is all zeros
# NumPy starts an operation in a third of torch's time. On more rows its BLAS would wake threads.
FEW_ROWS = 4


class Terms(NamedTuple):
    """The statistics in the form that takes the fewest operations, as arrays or as tensors."""

    scale: Any  # [channels]
    layer: Any  # [channels, layers]: 1 where the channel is the layer's
    gain: Any  # [layers, channels]
    mean: Any
    basis: Any
    length: Any  # [layers]: the usual logarithm
    weights: Any  # [2 × layers]
    offset: Any


class FoldedFamiliarity:
    """For rows that start with the features and end with the taps."""

    def __init__(self, layers: list[slice], terms: Terms) -> None:
        self.layers, self.terms = layers, terms
        self.means = layers[-1].stop - layers[0].stop

    @cached_property
    def arrays(self) -> Terms:
        return Terms(*(term.numpy() for term in self.terms))

    def __call__(self, rows: Tensor) -> Tensor:
        """[images]: the novelty. It cannot be traced, as `novelty` can."""
        if rows.shape[0] > FEW_ROWS or not self.terms.scale.is_cpu:
            return self.novelty(rows.detach())
        with np.errstate(all="ignore"):  # NaN is an answer
            found = self.measures(rows.float().numpy(force=True), self.arrays, np)
            return torch.from_numpy(found @ self.arrays.weights - self.arrays.offset)

    def novelty(self, rows: Tensor) -> Tensor:
        terms = self.terms
        with torch.autocast(terms.scale.device.type, enabled=False):
            return (self.measures(rows, terms, torch) * terms.weights).sum(1) - terms.offset

    def measures(self, rows: Any, terms: Terms, xp: Any) -> Any:
        """[images, 2 × layers]: the distance of each layer's direction, and that of its length."""
        join = np.concatenate if xp is np else torch.cat
        x: Any = rows[:, self.layers[0]]
        x = join([x, _root(rows[:, -self.means :], xp)], 1) if self.means else x
        x = (x if xp is np else x.to(terms.scale)) * terms.scale
        length = xp.sqrt((x * x) @ terms.layer + TINY)
        x = x * (xp.reciprocal(length) @ terms.gain) - terms.mean
        along = join([x[:, own] @ terms.basis[own] for own in self.layers], 1)
        taken = (along * along).reshape(-1, len(self.layers), COMPONENTS).sum(2)
        distance = xp.sqrt(abs((x * x) @ terms.layer - taken))
        return join([distance, abs(xp.log(length) - terms.length)], 1)


class Familiarity(nn.Module):
    """Gives each image's novelty, less its `limit`: an image is familiar at zero and below.

    The layers are the features and the signed square root of each tap's channel means. Each has a
    length, and a direction with a Mahalanobis distance: a variance for each principal component and
    one for the rest. The novelty is a mean of those measures, each 0 at its median and 1 at its
    95th percentile.
    """

    deviation: Tensor
    rest: Tensor  # the deviation of each layer's direction, outside its components
    mean: Tensor
    basis: Tensor  # [channels, COMPONENTS], each scaled by what it takes off the distance
    length: Tensor
    median: Tensor
    spread: Tensor
    limit: Tensor
    false_alarms: Tensor  # the share of images like the data's above the limit, negated if off
    from_fit: Tensor

    def __init__(self, features: int, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.taps = tuple(taps)
        self.sizes = (features, *(tap.width for tap in taps))
        self.width = sum(self.sizes[1:])  # of its taps
        channels, layers = sum(self.sizes), len(self.sizes)
        with torch.inference_mode(False), torch.device("cpu"):
            buffers = {
                "deviation": torch.ones(channels),
                "rest": torch.ones(layers),
                "mean": torch.zeros(channels),
                "basis": torch.zeros(channels, COMPONENTS),
                "length": torch.zeros(layers),
                "median": torch.zeros(2 * layers),
                "spread": torch.ones(2 * layers),
                "limit": torch.zeros(1),
                "false_alarms": torch.zeros(1),
                "from_fit": torch.zeros(1, dtype=torch.bool),
            }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @classmethod
    def shaped_for(cls, state: Mapping[str, Tensor], features: int) -> "Familiarity":
        """One that can load `state`, and is no larger."""
        taps, _ = read_taps(state["_extra_state"], "the test of familiarity")
        channels = features + sum(tap.width for tap in taps)
        if len(taps) > MOST_TAPS or state["basis"].shape != (channels, COMPONENTS):
            raise ValueError("the test of familiarity does not fit its taps and features")
        return cls(features, taps)

    @classmethod
    @torch.no_grad()
    def learn(cls, features: int, taps: Sequence[Tap], rows: Tensor) -> "Familiarity":
        """From the features and then the taps of images like those to come. It has no limit yet."""
        test = cls(features, taps)
        for i, part in enumerate(test._layers()):
            x = rows[:, part].cpu().double()
            x = _root(x, torch) if i else x
            squares = x.square().mean(dim=0)
            # A few huge channels, as transformers have, are tamed, and a dead one stays small.
            test.deviation[part] = (squares + squares.mean() + TINY).sqrt()
            x = x / test.deviation[part]
            length = (x.square().sum(dim=1) + TINY).sqrt()
            x = x / length[:, None]
            centre = x.mean(dim=0)
            rest, basis = _components(x - centre)
            test.length[i], test.rest[i] = length.log().median(), rest
            test.mean[part], test.basis[part, : basis.shape[1]] = centre / rest, basis
        folded = test.fold()
        measures = folded.measures(rows, folded.terms, torch)
        levels = measures.new_tensor([0.5, 0.95])
        test.median[:], high = measures.quantile(levels, dim=0)
        test.spread[:] = (high - test.median).clamp(min=LEAST_SPREAD)
        return test

    def forward(self, rows: Tensor) -> Tensor:
        return self.fold().novelty(rows)

    def fold(self) -> FoldedFamiliarity:
        layer = torch.block_diag(*(self.mean.new_ones(size, 1) for size in self.sizes)).float()
        count = len(self.sizes)
        weights = torch.cat([layer.new_full([count], w) for w in (1, LENGTH_WEIGHT)])
        weights = weights / weights.sum() / self.spread
        scale, offset = 1 / self.deviation.float(), (weights * self.median).sum() + self.limit
        offset = offset.masked_fill(self.false_alarms <= 0, torch.inf)
        gain = (layer / self.rest).T.contiguous()
        terms = scale, layer, gain, self.mean, self.basis, self.length, weights, offset
        return FoldedFamiliarity(self._layers(), Terms(*(term.float() for term in terms)))

    def _layers(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(accumulate(self.sizes, initial=0))]

    def get_extra_state(self) -> Tensor:
        return write_taps(self.taps)

    def set_extra_state(self, state: Tensor) -> None:
        """The head has read it by now, to give this test its shape."""

    def extra_repr(self) -> str:
        return ", ".join(["the features", *(tap.layer for tap in self.taps)])


def _root(means: Any, xp: Any) -> Any:
    """Channel means are skewed, and their long tails would set the limit."""
    return xp.sign(means) * xp.sqrt(abs(means))


def _components(x: Tensor) -> tuple[Tensor, Tensor]:
    """The deviation outside the principal components of centred rows, and `basis` for those."""
    rows, channels = x.shape
    count = min(COMPONENTS, rows // ROWS_EACH, channels // 2)
    # An unusual image would be a component by itself, which would then hold that image.
    lengths = x.norm(dim=1, keepdim=True).clamp(min=TINY)
    tamed = x * (lengths.quantile(USUAL_LENGTH) / lengths).clamp(max=1)
    with seeded(0):
        *_, vectors = torch.svd_lowrank(tamed, min(2 * COMPONENTS, rows, channels), niter=4)
    vectors = vectors[:, :count]
    variances, total = (x @ vectors).square().mean(dim=0), x.square().sum() / rows
    least = (LEAST_VARIANCE * total).clamp(min=1e-7) / channels
    rest = ((total - variances.sum()) / (channels - count)).clamp(min=least)
    return rest.sqrt(), vectors * (1 - rest / variances.clamp(min=rest)).sqrt()
