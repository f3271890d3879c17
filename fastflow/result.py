"""What sampling returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastflow.classes import listed
from fastflow.space import Space

if TYPE_CHECKING:
    import pandas

SORTED_VALUES = 2**22  # how many values `interval` sorts at a time


@dataclass(frozen=True)
class Settings:
    """How a result was made."""

    backend: str
    precision: str
    solver: str
    nfe: int  # evaluations of the head for each draw
    spread: bool  # whether the draws are samples of the label, and not its mean


class Result:
    """Probabilities, labels and draws for a batch of images. Tensors are on the model's device.

    With several attributes, their columns stand side by side and `result["age"]` selects one.
    """

    def __init__(
        self,
        attributes: Mapping[str, Sequence[str]],
        settings: Settings,
        probs: Tensor,
        draws: Tensor | None,
        votes: Tensor | None = None,
    ) -> None:
        self.attributes = attributes
        self.settings = settings
        self.probs = probs
        self._draws = draws
        self._votes = votes

    @property
    def backend(self) -> str:
        return self.settings.backend

    @property
    def precision(self) -> str:
        return self.settings.precision

    @property
    def solver(self) -> str:
        return self.settings.solver

    @property
    def nfe(self) -> int:
        return self.settings.nfe

    @property
    def labels(self) -> Tensor:
        """The index of the most probable class, or −1 where `probs` is NaN."""

        def best(probs: Tensor) -> Tensor:
            top, index = probs.max(dim=1, keepdim=True)
            return index.masked_fill(top.isnan(), -1)

        return self._space.map(best, self.probs).squeeze(1)

    @property
    def label_names(self) -> list[str | None] | dict[str, list[str | None]]:
        names = {attribute: self[attribute]._names() for attribute in self.attributes}
        return names if len(names) > 1 else next(iter(names.values()))

    @property
    def confidence(self) -> Tensor:
        """The probability of the most probable class."""
        return self._space.map(lambda probs: probs.amax(dim=1, keepdim=True), self.probs).squeeze(1)

    @property
    def draws(self) -> Tensor:
        """[images, n, state]: where each draw ended."""
        if self._draws is None:
            raise ValueError("this result has no draws: sample with keep_draws=True")
        return self._draws

    @property
    def votes(self) -> Tensor:
        """[images, classes]: the share of draws nearest each class."""
        self._need_spread("votes")
        if self._votes is None:
            self._votes = count_votes(self._space, self.draws)
        return self._votes

    def interval(self, level: float = 0.95) -> Tensor:
        """[images, classes, 2]: the bounds of the central `level` of draws, as probabilities."""
        self._need_spread("an interval")
        if not 0 < level < 1:
            raise ValueError(f"the level must lie between 0 and 1, not {level!r}")
        draws = self.draws
        if not len(draws):
            return draws.new_empty(0, draws.shape[2], 2)
        tails = draws.new_tensor([(1 - level) / 2, (1 + level) / 2])
        parts = draws.split(max(1, SORTED_VALUES // draws[0].numel()))
        bounds = [self._space.to_probs(part).quantile(tails, dim=1) for part in parts]
        return torch.cat(bounds, dim=1).permute(1, 2, 0)

    def columns(self) -> dict[str, list[object]]:
        """label, confidence and p_<class>, each after its attribute's name if there are several."""
        table: dict[str, list[object]] = {}
        for attribute, classes in self.attributes.items():
            one = self[attribute]
            prefix = f"{attribute}_" if len(self.attributes) > 1 else ""
            table[f"{prefix}label"] = list(one._names())
            table[f"{prefix}confidence"] = one.confidence.tolist()
            for name, probs in zip(classes, one.probs.T.tolist(), strict=True):
                table[f"{prefix}p_{name}"] = probs
        return table

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.columns())

    def __getitem__(self, attribute: str) -> "Result":
        if attribute not in self.attributes:
            raise KeyError(f"no attribute {attribute!r}: there is {listed(list(self.attributes))}")
        index = list(self.attributes).index(attribute)
        draws, votes = (
            None if tensor is None else tensor.split(self._space.sizes, dim=-1)[index]
            for tensor in (self._draws, self._votes)
        )
        probs = self.probs.split(self._space.sizes, dim=-1)[index]
        return Result({attribute: self.attributes[attribute]}, self.settings, probs, draws, votes)

    def __len__(self) -> int:
        return len(self.probs)

    def __repr__(self) -> str:
        return (
            f"Result({len(self)} images, solver={self.solver!r}, backend={self.backend!r}, "
            f"precision={self.precision!r})"
        )

    @property
    def _space(self) -> Space:
        return Space(tuple(map(len, self.attributes.values())))

    def _names(self) -> list[str | None]:
        (classes,) = self.attributes.values()
        return [classes[index] if index >= 0 else None for index in self.labels.tolist()]

    def _need_spread(self, what: str) -> None:
        if not self.settings.spread:
            raise ValueError(
                f"one step takes every draw of an anchored head to the mean label, so {what} would "
                'show no doubt at all: sample with solver="heun"'
            )


def count_votes(space: Space, draws: Tensor) -> Tensor:
    def share(part: Tensor) -> Tensor:
        # All prototypes have one length, so the nearest is the one at the largest coordinate.
        top, nearest = part.max(dim=2)
        counts = part.new_zeros(len(part), part.shape[2])
        counts.scatter_add_(1, nearest, top * 0 + 1)  # a draw that is NaN makes the row NaN
        return counts / counts.sum(dim=1, keepdim=True)

    return space.map(share, draws)
