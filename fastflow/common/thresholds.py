"""Where to reject. An image is accepted if its score is above the threshold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

COVERAGE = 0.94  # unless users choose: the acceptance rate at which the paper reports its gain
# The acceptance rates that a risk is tested at: 5%, 10%, ... 100%. Each takes a share of delta.
RATES = 20


@dataclass(frozen=True)
class Calibration:
    """A model's thresholds, and all that they were set for."""

    score: str
    thresholds: list[float | None]  # one for each attribute; None accepts everything
    options: dict[str, Any]  # n, solver, steps and seed
    target: dict[str, float]  # coverage, or risk and delta
    images: list[int]  # how many each threshold was set on
    coverage: list[float]  # the share of those that it accepts
    weights: dict[str, str]  # digests of the head and the classifier


def for_coverage(scores: np.ndarray, coverage: ArrayLike) -> np.ndarray:
    """A threshold that accepts `coverage` of the scores, and any more that tie with the last."""
    rising = np.append(-np.inf, np.sort(scores))
    last = rising[-np.ceil(np.multiply(coverage, len(scores)) - 1e-9).astype(int).clip(min=1)]
    below = rising[np.searchsorted(rising, last, side="left") - 1]
    # Halfway, so that rounding moves neither across it, unless no number lies between them.
    middle = (last + below) / 2
    return np.where(middle < last, middle, below)


def for_risk(scores: np.ndarray, wrong: np.ndarray, risk: float, delta: float) -> float:
    """The lowest threshold whose error rate is at most `risk`, with probability 1 − `delta`.

    The candidates are the scores at fixed ranks. Given such a score, the images above it are an
    independent sample of those that it would accept, so their errors are binomial and have an exact
    Clopper-Pearson bound. The union bound makes all the candidates' bounds hold at once.
    """
    from scipy.special import betaincinv

    order = np.argsort(-scores, kind="stable")
    ranked, errors = np.append(scores[order], -np.inf), np.append(0, wrong[order].cumsum())
    candidates = ranked[np.arange(1, RATES + 1) * len(scores) // RATES]
    accepted = np.searchsorted(-ranked, -candidates, side="left")
    mistakes = errors[accepted]
    bounds = np.ones(RATES)
    some = mistakes < accepted
    bounds[some] = betaincinv(mistakes[some] + 1, (accepted - mistakes)[some], 1 - delta / RATES)
    if not (bounds <= risk).any():
        raise ValueError(
            f"no threshold can promise a risk of {risk:.3g} from these {len(scores)} images: the "
            f"lowest that one can promise is {bounds.min():.3g}. Allow more risk, or add images"
        )
    return float(candidates[bounds <= risk].min())


def allowed(impostors: int, fpr: ArrayLike) -> np.ndarray:
    """How many false matches a false-positive rate allows."""
    return np.floor(np.multiply(fpr, impostors) + 1e-9).astype(int).clip(max=max(impostors - 1, 0))


def for_false_positives(rising: np.ndarray, fpr: ArrayLike) -> np.ndarray:
    """The lowest threshold that at most `fpr` of the impostors' sorted scores are above."""
    return rising[-1 - allowed(len(rising), fpr)]
