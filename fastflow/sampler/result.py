"""What sampling returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastflow.common.labels import listed
from fastflow.common.thresholds import Calibration
from fastflow.head.space import Space
from fastflow.sampler import scores

if TYPE_CHECKING:
    import pandas

Decision = Calibration | str  # the thresholds that hold for a result, or why none do
UNTESTED = "the model has not learnt what its images look like: fit or calibrate it on 100 or more"
REASONS = ("", "doubtful", "unfamiliar")  # why an image is rejected, if it is
SEPARATOR = "|"  # of the classes of a set, in a table


@dataclass(frozen=True)
class Provenance:
    """How a result was made."""

    backend: str
    head_precision: str
    solver: str
    nfe: int  # the solver's evaluations of the UNet for each draw, even if it is skipped
    spread: bool  # whether the draws are samples of the label, and not its mean
    engine: str | None = None  # what ran the classifier, if it ran
    classifier_precision: str | None = None
    unet: bool = True  # whether the UNet ran: it is skipped when it has nothing to add
    reruns: int = 0  # images near a boundary, which the classifier ran again in a wider type

    @property
    def precision(self) -> str:
        """The classifier's where it was narrowed to half or int8, and otherwise the head's."""
        narrowed = self.classifier_precision in ("half", "int8")
        return (narrowed and self.classifier_precision) or self.head_precision


class Result:
    """Probabilities, labels and draws for a batch of images. Tensors are on the model's device.

    With several attributes, their columns stand side by side and `result["age"]` selects one.
    `files` has each row's file name, or is None if no image had one.
    """

    files: list[str | None] | None = None
    # [images]: how far each is past the limit of what is familiar. Or why that is not known.
    novelty: Tensor | str = UNTESTED

    def __init__(
        self,
        attributes: Mapping[str, Sequence[str]],
        provenance: Provenance,
        decision: Decision,
        probs: Tensor,
        draws: Tensor | None,
        votes: Tensor | None,
        known_scores: dict[str, Tensor],
    ) -> None:
        self.attributes = attributes
        self.provenance = provenance
        self.probs = probs
        self._draws = draws
        self._votes = votes
        self.decision = decision
        self._scores = known_scores

    @property
    def backend(self) -> str:
        return self.provenance.backend

    @property
    def engine(self) -> str | None:
        return self.provenance.engine

    @property
    def precision(self) -> str:
        return self.provenance.precision

    @property
    def head_precision(self) -> str:
        return self.provenance.head_precision

    @property
    def classifier_precision(self) -> str | None:
        return self.provenance.classifier_precision

    @property
    def solver(self) -> str:
        return self.provenance.solver

    @property
    def nfe(self) -> int:
        return self.provenance.nfe

    @property
    def unet(self) -> bool:
        """Whether the UNet ran. An anchored head whose output layer is all zeros skips it."""
        return self.provenance.unet

    @property
    def reruns(self) -> int:
        """How many images were near a boundary, and so ran again in a wider type."""
        return self.provenance.reruns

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
        return self.score("confidence")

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
            self._votes = scores.shares(self._space, scores.count_votes(self._space, self.draws))
        return self._votes

    def interval(self, level: float = 0.95) -> Tensor:
        """[images, classes, 2]: the bounds of the central `level` of draws, as probabilities."""
        self._need_spread("an interval")
        if not 0 < level < 1:
            raise ValueError(f"the level must lie between 0 and 1, not {level!r}")
        return scores.quantiles(self._space, self.draws, level)

    def score(self, name: str = "confidence") -> Tensor:
        """How sure each label is, where higher is surer.

        "confidence", "entropy" (negated), or from real draws "votes", "interval" (the 95%
        interval's width, negated) and "ttest" (the paired t of the two likeliest classes).
        """
        scores.check_score(name)
        if name in scores.FROM_DRAWS:
            self._need_spread(f"the score {name!r}")
        if name == "votes":
            return scores.vote_score(self._space, self.probs, self.votes).squeeze(1)
        if name not in self._scores:
            draws = self.draws if name in scores.FROM_DRAWS else None
            self._scores[name] = scores.score(name, self._space, self.probs, draws)
        return self._scores[name].squeeze(1)

    @property
    def calibration(self) -> Calibration | None:
        """The model's thresholds, if they hold for this result."""
        return self.decision if isinstance(self.decision, Calibration) else None

    @property
    def familiar(self) -> Tensor:
        """[images]: whether each looks like the model's data."""
        if isinstance(self.novelty, str):
            raise ValueError(self.novelty)
        return self.novelty <= 0

    @property
    def accepted(self) -> Tensor:
        """Whether the image is familiar and its label passes the threshold. NaN never does."""
        decision = self._decided()
        score = self.score(decision.score).reshape(-1, len(self.attributes))
        passed = [
            ~own.isnan() if limit is None else own > _rounded_down(limit, own.dtype)
            for own, limit in zip(score.T, decision.thresholds, strict=True)
        ]
        found = torch.stack(passed, dim=1)
        if decision.unfamiliar is not None:
            found = found & self.familiar[:, None]
        return found.squeeze(1)

    @property
    def reasons(self) -> Tensor:
        """Like `accepted`, as indices of `REASONS`: 0 is accepted, 1 doubtful and 2 unfamiliar."""
        found = (~self.accepted).reshape(-1, len(self.attributes)).long()
        if self._decided().unfamiliar is not None:
            found = found + (~self.familiar).long()[:, None]
        return found.squeeze(1)

    @property
    def sets(self) -> Tensor:
        """[images, classes]: each image's prediction set. It always holds the label."""
        if (limits := self._decided().set_limits) is None:
            raise ValueError("the model has no sets: use fastflow.calibrate(..., sets=0.9)")
        parts = self.probs.split(self._space.sizes, dim=1)
        found = [
            (own >= _rounded_down(limit, own.dtype)) | (own >= own.amax(dim=1, keepdim=True))
            for own, limit in zip(parts, limits, strict=True)
        ]
        return torch.cat(found, dim=1)

    def columns(self) -> dict[str, list[object]]:
        """label, confidence, p_<class>, accepted, reason, set and familiar, where they are known.

        Several attributes prefix their names to all but the last.
        """
        table: dict[str, list[object]] = {}
        familiar = None if isinstance(self.novelty, str) else self.familiar.tolist()
        decision = self.calibration
        for attribute, classes in self.attributes.items():
            one = self[attribute]
            prefix = f"{attribute}_" if len(self.attributes) > 1 else ""
            table[f"{prefix}label"] = list(one._names())
            table[f"{prefix}confidence"] = one.confidence.tolist()
            for name, probs in zip(classes, one.probs.T.tolist(), strict=True):
                table[f"{prefix}p_{name}"] = probs
            if decision and (decision.unfamiliar is None or familiar is not None):
                table[f"{prefix}accepted"] = one.accepted.tolist()
                table[f"{prefix}reason"] = [REASONS[index] for index in one.reasons.tolist()]
            if decision and decision.set_limits:
                sets = one.sets.tolist()
                table[f"{prefix}set"] = [SEPARATOR.join(compress(classes, own)) for own in sets]
        return table if familiar is None else table | {"familiar": familiar}

    def to_pandas(self) -> "pandas.DataFrame":
        """`columns`, after a column `file` if there are `files`."""
        import pandas

        return pandas.DataFrame(({"file": self.files} if self.files else {}) | self.columns())

    def replace_rows(self, rows: Sequence[int], other: "Result") -> None:
        """With those of a result that was made in the same way, before either has been read."""
        pairs: list[tuple[object, object]] = [
            (self.probs, other.probs),
            (self._draws, other._draws),
        ]
        pairs += [
            (self._votes, other._votes),
            (self.novelty, other.novelty),
            *((v, other._scores[k]) for k, v in self._scores.items()),
        ]
        for own, new in pairs:
            if isinstance(own, Tensor) and isinstance(new, Tensor):
                own[list(rows)] = new

    def __getitem__(self, attribute: str) -> "Result":
        if attribute not in self.attributes:
            raise KeyError(f"no attribute {attribute!r}: there is {listed(list(self.attributes))}")
        index = list(self.attributes).index(attribute)
        draws, votes = (
            None if tensor is None else tensor.split(self._space.sizes, dim=-1)[index]
            for tensor in (self._draws, self._votes)
        )
        probs = self.probs.split(self._space.sizes, dim=-1)[index]
        known = {name: score[:, index, None] for name, score in self._scores.items()}
        decision = self.calibration.select(index) if self.calibration else self.decision
        one = {attribute: self.attributes[attribute]}
        result = Result(one, self.provenance, decision, probs, draws, votes, known)
        result.files, result.novelty = self.files, self.novelty
        return result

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

    def _decided(self) -> Calibration:
        if isinstance(self.decision, str):
            raise ValueError(self.decision)
        return self.decision

    def _names(self) -> list[str | None]:
        (classes,) = self.attributes.values()
        return [classes[index] if index >= 0 else None for index in self.labels.tolist()]

    def _need_spread(self, what: str) -> None:
        if not self.provenance.spread:
            raise ValueError(
                f"one step takes every draw of an anchored head to the mean label, so {what} would "
                'show no doubt at all: sample with solver="multirate"'
            )


def _rounded_down(limit: float, dtype: torch.dtype) -> Tensor:
    """Rounded to the nearest, a threshold could land on the score just above it."""
    near = torch.tensor(limit, dtype=dtype, device="cpu")
    return near if near.item() <= limit else near.nextafter(near.new_tensor(-torch.inf))
