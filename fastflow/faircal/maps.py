"""What a fitted calibrator computes: from a cosine and two clusters to a probability."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastflow.faircal import native

EDGE = 1e-7  # how near p comes to 0 and 1: about the rounding of a float32 cosine
EMPTY = 1e-9  # added to each size, so that two empty clusters count alike
CHUNK = 1 << 16  # pairs at once, so that the intermediate values stay in a CPU's cache


def logs(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """ln p and ln(1 − p), for p = (cosine + 1)/2."""
    p = cosines.to(torch.float64, copy=True).add_(1).mul_(0.5).clamp_(EDGE, 1 - EDGE)
    return p.log(), p.neg_().add_(1).log_()


def pick(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.reshape(-1)).view(index.shape)


@dataclass(frozen=True)
class Maps:
    """One map for each cluster, or one for all of them after an offset for each. All float64."""

    values: Tensor  # [maps, 3]: beta's a, b and c. With knots, [maps, knots] probabilities.
    sizes: Tensor  # [clusters]
    knots: Tensor | None = None  # values of ln p − ln(1 − p)
    offsets: Tensor | None = None  # [clusters]

    def to(self, device: torch.device) -> "Maps":
        return Maps(**{name: t.to(device) for name, t in vars(self).items() if t is not None})

    def __call__(self, cosines: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """`first` and `second` are the images' clusters, and broadcast against `cosines`."""
        if self.offsets is not None:
            cosines = shifted(cosines, first, second, self.offsets)
        inputs = self._inputs(cosines)
        if len(self.values) == 1:
            return self._apply(*inputs, first.new_zeros(1))
        sizes = self.sizes + EMPTY
        own, other = pick(sizes, first), pick(sizes, second)
        total = self._apply(*inputs, first).mul_(own) + self._apply(*inputs, second).mul_(other)
        return total.div_(own + other)

    def listed(self, cosines: Tensor, sides: Tensor, out: Tensor | None = None) -> Tensor:
        """The same for any number of pairs and their [2, pairs] clusters, in bounded memory."""
        found = torch.from_numpy(np.empty(len(cosines))) if out is None else out
        plain = self.knots is None and self.offsets is None and cosines.dtype == torch.float32
        if plain and (kernels := native.scorer(cosines)):
            table = torch.column_stack([self.values, self.sizes + EMPTY]).numpy()
            couples = sides.T.contiguous() if len(table) > 1 else sides.new_zeros(len(found), 2)
            kernels.beta(table, EDGE, cosines.numpy(), couples.numpy(), found.numpy())
            return found
        step, maps = CHUNK if cosines.is_cpu else 64 * CHUNK, self.to(cosines.device)
        for own, *part in zip(*(t.split(step) for t in (found, cosines, *sides)), strict=True):
            own.copy_(maps(*part))
        return found

    def _inputs(self, cosines: Tensor) -> tuple[Tensor, Tensor]:
        """The two logarithms. With knots, the knot below and the share of the way to the next."""
        log_p, log_q = logs(cosines)
        if (knots := self.knots) is None:
            return log_p, log_q
        odds = log_p.sub_(log_q).clamp_(knots[0], knots[-1])
        below = torch.searchsorted(knots[1:-1], odds, right=True)
        return below, (odds - pick(knots, below)) / pick(knots.diff(), below)

    def _apply(self, x: Tensor, y: Tensor, cluster: Tensor) -> Tensor:
        if self.knots is None:
            a, b, c = (pick(column, cluster) for column in self.values.T.contiguous())
            return torch.addcmul(c, a, x).addcmul_(b, y, value=-1).sigmoid_()
        cells, table = x + cluster * len(self.knots), self.values.reshape(-1)
        return pick(table, cells).lerp_(pick(table, cells + 1), y)


def shifted(cosines: Tensor, first: Tensor, second: Tensor, offsets: Tensor) -> Tensor:
    """Less the mean of two offsets, and scaled so that it stays between −1 and 1."""
    total = pick(offsets, first) + pick(offsets, second)
    return torch.sub(cosines, total, alpha=0.5).div_(1 + offsets.abs().max())
