"""Short runs of bench/soundness.py. Each check must also catch a mutant that cuts its corner."""

import numpy as np
import pytest
from scipy import stats

from bench import soundness
from fastflow.audit import intervals, shortfalls
from fastflow.audit.intervals import Changes, Rates
from fastflow.faircal.uncertainty import People


def test_the_test_is_fishers():
    rng = np.random.default_rng(0)
    counts = rng.choice([1, 3, 40, 2000, 300_000], (2, 60))
    own, rest = (Rates(rng.binomial(n, 0.8) * 1.0, n * 1.0) for n in counts)
    exact = stats.hypergeom.cdf(own.hits, counts.sum(axis=0), own.hits + rest.hits, own.count)
    expected = np.where(own.value < rest.value, exact, 1)
    np.testing.assert_allclose(shortfalls.fisher(own, rest), expected, rtol=1e-6)


def test_findings_are_rarely_false_and_usually_found(monkeypatch):
    fair = soundness.fair([180] * 14)
    assert soundness.finding_rates(fair, 200)[0] <= 0.05
    assert soundness.finding_rates(soundness.one_worse(fair), 30)[1] > 0.6
    monkeypatch.setattr(shortfalls, "holm", lambda p_values: p_values)
    assert soundness.finding_rates(fair, 30)[0] > 0.15


SPREADS = {
    "worst": (lambda rates: intervals.extremes(rates)[0], np.min),
    "best": (lambda rates: intervals.extremes(rates)[1], np.max),
    "gap": (lambda rates: intervals.gap(rates[:, None]), np.ptp),
    "ser": (intervals.lowest_over_highest, lambda true: true.min() / true.max()),
    "std": (intervals.deviation, np.std),
    "average": (intervals.average, np.mean),
}


def coverage(name, sizes, true, runs=100):
    """How often the interval holds the truth, and its mean width."""
    rng, (interval, truth) = np.random.default_rng(0), SPREADS[name]
    sizes, true = np.broadcast_arrays(sizes, true)
    _, low, high = np.array(
        [interval(Rates(rng.binomial(sizes, true), sizes)) for _ in range(runs)]
    ).T
    return np.mean((low - 1e-9 <= truth(true)) & (truth(true) <= high + 1e-9)), np.mean(high - low)


@pytest.mark.parametrize("name", SPREADS)
def test_spreads_hold_the_truth_and_are_not_vacuous(name):
    assert coverage(name, [180] * 40, 0.88)[0] >= 0.92
    assert coverage(name, [2, 3, 5, 30, 1000], [0.6, 0.9, 0.99, 0.8, 0.85])[0] >= 0.92
    held, width = coverage(name, 1000, np.linspace(0.7, 0.95, 6))
    assert held >= 0.92 and width < 0.1


@pytest.mark.parametrize("name", ["worst", "best", "gap", "ser"])
def test_extremes_must_allow_for_the_number_of_groups(name, monkeypatch):
    monkeypatch.setattr(intervals, "tail_among", lambda count: intervals.TAIL)
    assert coverage(name, [180] * 40, 0.88, runs=30)[0] < 0.8


def test_std_has_no_room_to_spare(monkeypatch):
    monkeypatch.setattr(intervals, "TAIL", 0.4)
    assert coverage("std", 180, np.linspace(0.8, 0.9, 40), runs=30)[0] < 0.8


def test_every_interval_of_a_report(monkeypatch):
    world = soundness.fair([5, 10, 30, 100, 200], error=0.05, prevalence=0.1)

    def by_group(runs):
        held = soundness.interval_record(world, runs, resamples=40).coverage()
        assert np.mean(list(held.values())) > 0.85
        return {key[1:]: own for key, own in held.items() if key[0] == "group"}

    assert min(by_group(30).values()) > 0.88

    def wald(value, variance, *_):
        return intervals.Interval(value, value - 2 * variance**0.5, value + 2 * variance**0.5)

    def plain_change(own):
        spread = intervals.ratio(own.wins + own.losses, own.count**2)
        return wald(intervals.ratio(own.wins - own.losses, own.count), spread)

    monkeypatch.setattr(intervals, "mean_loss", wald)
    monkeypatch.setattr(Changes, "interval", plain_change)
    mutant = by_group(10)
    assert mutant["a", "brier"] < 0.88 and mutant["a - b", "true_positive_rate"] < 0.88


def test_faircals_intervals_allow_for_pairs_that_share_people(monkeypatch):
    def by_group():
        held = soundness.faircal_record(40, [0, 0.3, 0.6], 25, population=100_000).coverage()
        return {key[1]: own for key, own in held.items() if key[0] == "group"}

    assert min(by_group().values()) > 0.88
    monkeypatch.setattr(People, "inflation", lambda *_: 1.0)
    assert by_group()["fpr@1%"] < 0.8
