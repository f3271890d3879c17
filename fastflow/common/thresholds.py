"""Where to reject. An image is accepted if its score is above the threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

COVERAGE = 0.94  # unless users choose: the acceptance rate at which the paper reports its gain
# The acceptance rates that a risk is tested at: 5%, 10%, ... 100%. Each takes a share of delta.
RATES = 20
# A threshold stays this far from the score that set it, as a share of that score's distance from 0
# or 1, and some float32 steps more. Images that tie with it then stay on one side in every backend.
CLEARANCE, ROUNDING = 4e-3, 3e-7
MOST_GROWTH = 1e4  # of the data, past which more images are no remedy


@dataclass(frozen=True)
class Calibration:
    """A model's thresholds, and all that they were set for."""

    score: str
    thresholds: list[float | None]  # one for each attribute; None accepts everything
    options: dict[str, Any]  # n, solver, steps and seed
    target: dict[str, float]  # coverage, or risk and delta; and perhaps sets
    images: list[int]  # how many each threshold was set on
    coverage: list[float]  # the share of those that it accepts
    weights: dict[str, str]  # digests of the head and the classifier
    set_limits: list[float] | None = None  # a class is in a set if its probability is above this
    groups: list[str] = field(default_factory=list)  # the columns in whose groups the target holds
    subjects: bool = False  # whether each subject counted once
    unfamiliar: float | None = None  # the share of the images, if that test is part of `accepted`

    def select(self, attribute: int) -> "Calibration":
        names = ("thresholds", "images", "coverage", "set_limits")
        lists = {name: getattr(self, name) for name in names}
        return replace(self, **{k: v and v[attribute : attribute + 1] for k, v in lists.items()})


class Sample(NamedTuple):
    """Rows on which a promise must hold."""

    rows: np.ndarray
    group: str = ""  # its name, unless it is everyone
    unit: str = "images"  # what a row stands for


def clearance(scores: ArrayLike) -> np.ndarray:
    finite = np.nan_to_num(scores, posinf=0, neginf=0)
    return CLEARANCE * np.minimum(np.abs(finite), np.abs(1 - finite)) + ROUNDING


def for_coverage(scores: np.ndarray, coverage: ArrayLike) -> np.ndarray:
    """A threshold that accepts `coverage` of the scores, and any more that tie with the last."""
    rising = np.append(-np.inf, np.sort(scores))
    last = rising[-np.ceil(np.multiply(coverage, len(scores)) - 1e-9).astype(int).clip(min=1)]
    below = rising[np.searchsorted(rising, last, side="left").clip(min=1) - 1]
    # Halfway, so that rounding moves neither across it, unless no number lies between them.
    middle = (last + below) / 2
    return np.where(middle < last, middle, below)


def for_risk(
    scores: np.ndarray,
    wrong: np.ndarray,
    risk: float,
    delta: float,
    samples: Sequence[Sample] = (),
    ranked: np.ndarray | None = None,
) -> float:
    """The lowest threshold with an error rate of at most `risk`, with probability 1 − `delta`.

    The candidates are just above the scores at fixed ranks, among the rows `ranked`. Given such a
    score, the images above it are an independent sample of those that it would accept, so their
    errors are binomial and have an exact Clopper-Pearson bound. The union bound covers the
    candidates. The samples take no share of `delta`: a candidate must pass in all of them, so a bad
    one has passed in the one where it is bad. A score of −inf is never accepted.
    """
    samples = samples or [Sample(np.arange(len(scores)))]
    falling = np.append(-np.sort(-(scores if ranked is None else scores[ranked])), -np.inf)
    candidates = falling[np.arange(1, RATES + 1) * (len(falling) - 1) // RATES]
    candidates = candidates + clearance(candidates)
    # Where rounding could decide, a wrong answer counts as accepted and a right one does not.
    above = (scores + np.where(wrong, 0.5, -0.5) * clearance(scores))[:, None] > candidates
    accepted = np.array([above[own.rows].sum(axis=0) for own in samples])
    mistakes = np.array([above[own.rows[wrong[own.rows]]].sum(axis=0) for own in samples])
    bounds = upper_bound(mistakes, accepted, delta / RATES)
    if (passed := (bounds <= risk).all(axis=0)).any():
        return float(candidates[passed].min())
    raise ValueError(
        f"no threshold can promise a risk of {risk:.3g} from these {len(scores)} images: the "
        f"lowest that one can promise is {bounds.max(axis=0).min():.3g}. "
        + _shortfall(samples, mistakes, accepted, risk, delta / RATES)
    )


def upper_bound(mistakes: np.ndarray, trials: np.ndarray, level: float) -> np.ndarray:
    """Clopper and Pearson's, which the true rate is above with a probability of at most `level`."""
    from scipy.special import betaincinv

    some = mistakes < trials
    return np.where(
        some, betaincinv(mistakes + 1, np.where(some, trials - mistakes, 1), 1 - level), 1
    )


def _shortfall(
    samples: Sequence[Sample], mistakes: np.ndarray, accepted: np.ndarray, risk: float, level: float
) -> str:
    """Who falls short, at the threshold that more images like these would prove soonest."""
    low, high = np.ones(accepted.shape), np.full(accepted.shape, MOST_GROWTH)
    for _ in range(12):
        middle = np.sqrt(low * high)
        enough = upper_bound(mistakes * middle, accepted * middle, level) <= risk
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    growth = np.where(upper_bound(mistakes, accepted, level) <= risk, 1, high)
    best = np.lexsort((growth.max(axis=0), (growth == MOST_GROWTH).sum(axis=0)))[0]
    said: dict[str, str] = {}
    for i in np.argsort(-growth[:, best], kind="stable"):
        own, factor, count = samples[i], growth[i, best], len(samples[i].rows)
        name = f"the group {own.group!r}" if own.group else "the data"
        if factor == MOST_GROWTH and accepted[i, best]:
            found = f"{mistakes[i, best]} of its {accepted[i, best]} accepted {own.unit} are wrong"
            said.setdefault(name, f"{name} needs a better model, as {found}")
        elif factor == MOST_GROWTH:
            said.setdefault(name, f"{name} has {count} {own.unit}, and none that it would accept")
        elif factor > 1:
            needed = _rounded_up(count * factor)
            said.setdefault(name, f"{name} has {count} {own.unit} and needs about {needed:,}")
    more = f"; and {len(said) - 3} more groups fall short" * (len(said) > 3)
    text = "; ".join([*said.values()][:3]) + more
    return f"{text[0].upper()}{text[1:]}. Allow more risk, or add images"


def _rounded_up(count: float) -> int:
    """To two digits."""
    step = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(math.ceil(count / step) * step)


def for_sets(scores: np.ndarray, level: float, samples: Sequence[Sample] = ()) -> float:
    """A limit that a new image's score is above with a probability of `level`, in every sample.

    It is split conformal prediction: a new score is as likely to take one rank as another.
    """
    lowest = 1.0
    for own in samples or [Sample(np.arange(len(scores)))]:
        if not (rank := conformal_rank(len(own.rows), 1 - level)):
            name = f"the group {own.group!r}" if own.group else "the data"
            raise ValueError(
                f"{name} has {len(own.rows)} {own.unit}, and sets of {level:g} need "
                f"{math.ceil(level / (1 - level) - 1e-9)}. Ask for less, or add images"
            )
        lowest = min(lowest, np.sort(scores[own.rows])[rank - 1])
    return max(0.0, float(lowest - clearance(lowest)))


def conformal_rank(count: int, share: float) -> int:
    """The last rank among `count` values that at most `share` of new ones come before."""
    return min(count, math.floor((count + 1) * share + 1e-9))


def allowed(impostors: int, fpr: ArrayLike) -> np.ndarray:
    """How many false matches a false-positive rate allows."""
    return np.floor(np.multiply(fpr, impostors) + 1e-9).astype(int).clip(max=max(impostors - 1, 0))


def for_false_positives(rising: np.ndarray, fpr: ArrayLike) -> np.ndarray:
    """The lowest threshold that at most `fpr` of the impostors' sorted scores are above."""
    return rising[-1 - allowed(len(rising), fpr)]
