"""The space that labels live in: one block of columns per attribute, one column per class."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Space:
    """Class k of K is the prototype (e_k − 1/K)·K/√(K−1), which has mean 0 and variance 1."""

    sizes: tuple[int, ...]

    @cached_property
    def width(self) -> int:
        return sum(self.sizes)

    @cached_property
    def short_width(self) -> int:
        """The number of logits when each two-class attribute has a single one."""
        return sum(1 if size == 2 else size for size in self.sizes)

    def map(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function` to each attribute's columns and join the results."""
        if len(self.sizes) == 1:
            return function(x)
        return torch.cat([function(part) for part in x.split(self.sizes, dim=-1)], dim=-1)

    def softmax(self, z: Tensor) -> Tensor:
        return self.map(lambda part: part.softmax(dim=-1), z)

    def log_softmax(self, z: Tensor) -> Tensor:
        return self.map(lambda part: part.log_softmax(dim=-1), z)

    def per_column(self, values: Tensor) -> Tensor:
        """Repeat each attribute's value for each of its classes."""
        parts = zip(values.split(1, dim=-1), self.sizes, strict=True)
        return torch.cat([part.expand(*values.shape[:-1], size) for part, size in parts], dim=-1)

    def spread(self, x: Tensor) -> Tensor:
        """x·K/√(K−1): up to a constant per attribute, the product of x with each prototype."""
        return self.map(lambda part: part * _spread(part), x)

    def to_state(self, probs: Tensor) -> Tensor:
        """The mean prototype under `probs`."""
        return self.map(lambda part: (part - 1 / part.shape[-1]) * _spread(part), probs)

    def to_probs(self, state: Tensor) -> Tensor:
        """The inverse of `to_state`. A state off the simplex is clipped to it."""

        def invert(part: Tensor) -> Tensor:
            centred = part - part.mean(dim=-1, keepdim=True)
            probs = (centred / _spread(part) + 1 / part.shape[-1]).clamp(min=0)
            return probs / probs.sum(dim=-1, keepdim=True)

        return self.map(invert, state)

    def one_hot(self, labels: Tensor) -> Tensor:
        """[rows, attributes] indices as [rows, width] flags. A missing label, −1, sets none."""
        pairs = zip(labels.unbind(dim=-1), self.sizes, strict=True)
        return torch.cat([functional.one_hot(y + 1, size + 1)[..., 1:] for y, size in pairs], -1)

    def widen(self, logits: Tensor) -> Tensor:
        """One logit per class, from a classifier that may give two classes a single sigmoid."""
        if logits.ndim == 1:
            logits = logits[:, None]
        if logits.ndim == 2 and logits.shape[1] == self.width:
            return logits
        if logits.ndim != 2 or logits.shape[1] != self.short_width:
            raise ValueError(
                f"the logits have shape {list(logits.shape)}, but the model's {self.width} classes "
                f"need [images, {self.width}]"
            )
        parts = logits.split([1 if size == 2 else size for size in self.sizes], dim=1)
        return torch.cat([functional.pad(p, (1, 0)) if p.shape[1] == 1 else p for p in parts], 1)


def _spread(part: Tensor) -> float:
    return part.shape[-1] / math.sqrt(part.shape[-1] - 1)
