"""Scores, thresholds and the guarantee."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

import fastflow
from fastflow.common import thresholds
from fastflow.sampler.scores import SCORES
from tests.heads import random_inputs, random_model
from tests.models import PREPROCESS, TinyNet, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:training the head did not lower")


def labelled(model, count, seed):
    """Rows whose labels follow the model's own probabilities."""
    features, logits = random_inputs(model, count, seed)
    probs = fastflow.sample_features(model, features, logits, n=4).probs
    labels = [torch.multinomial(part, 1) for part in probs.split(model.space.sizes, dim=1)]
    return features, logits, torch.cat(labels, dim=1)


def test_the_scores():
    model = random_model((3,), 8)
    result = fastflow.sample_features(model, *random_inputs(model, 6), n=40, solver="heun")
    rows, top = torch.arange(6), result.probs.topk(2).indices
    draws = model.space.to_probs(result.draws)
    test = stats.ttest_rel(draws[rows, :, top[:, 0]], draws[rows, :, top[:, 1]], axis=1)
    low, high = np.quantile(draws[rows, :, top[:, 0]], [0.025, 0.975], axis=1)
    expected = {
        "confidence": result.probs.amax(dim=1),
        "entropy": -stats.entropy(result.probs, axis=1),
        "votes": result.votes[rows, result.labels],
        "interval": low - high,
        "ttest": test.statistic,
    }
    assert set(expected) == set(SCORES)
    for name, values in expected.items():
        np.testing.assert_allclose(result.score(name), values, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("score", ["votes", "interval", "ttest"])
def test_a_score_of_draws_needs_real_draws(score):
    model = random_model((2,), 8)
    with pytest.raises(ValueError, match='solver="multirate"'):
        fastflow.calibrate(model, labelled(model, 20, 0), score=score, solver="single")
    assert model.calibration is None


@pytest.mark.filterwarnings("ignore:many images share")
@pytest.mark.parametrize("score", SCORES)
def test_coverage_with_every_score_and_attribute(score, tmp_path):
    model = random_model((2, 3), 8)
    data = labelled(model, 200, 1)
    done = fastflow.calibrate(model, data, coverage=0.8, score=score, n=30, solver="heun", steps=4)
    model.save(tmp_path)
    for keep_draws in (True, False):
        result = fastflow.sample_features(fastflow.load(tmp_path), *data[:2], keep_draws=keep_draws)
        assert (result.solver, result.nfe) == ("heun", 8)
        assert result.accepted.float().mean(dim=0).tolist() == pytest.approx(done.coverage)
        assert torch.equal(result["attribute1"].accepted, result.accepted[:, 1])
    # Those two scores have ties, which are accepted together.
    assert all(
        0.8 <= rate <= (1 if score in ("votes", "interval") else 0.8) for rate in done.coverage
    )
    assert result.to_pandas()["attribute0_accepted"].tolist() == result.accepted[:, 0].tolist()


def test_thresholds_with_ties_and_neighbouring_floats():
    scores = np.array([3.0, 2, 2, 1])
    assert [(scores > thresholds.for_coverage(scores, c)).sum() for c in (0.25, 0.5, 1)] == [
        1,
        3,
        4,
    ]
    close = np.array([1.0, np.nextafter(1.0, 0)])
    assert (close > thresholds.for_coverage(close, 0.5)).tolist() == [True, False]


# The chance of an error at each of 50 equally likely scores. The last two are the hard cases: just
# above the risk everywhere, and with errors among the surest images.
LEVELS = np.linspace(0, 1, 50)
ERRORS = {
    "falling": 0.4 * (1 - LEVELS) ** 3,
    "flat": np.full(50, 0.0501),
    "overconfident": np.where(LEVELS > 0.9, 0.2, 0.02 + 0.1 * (1 - LEVELS) ** 4),
}


@pytest.mark.parametrize("world", ERRORS)
@pytest.mark.parametrize("delta", [0.05, 0.3])
def test_the_guarantee_holds_in_repeated_simulation(world, delta):
    rng, error = np.random.default_rng(0), ERRORS[world]
    broken, coverages = 0, []
    for _ in range(1000):
        levels = rng.integers(50, size=1000)
        try:
            limit = thresholds.for_risk(
                LEVELS[levels], rng.random(1000) < error[levels], 0.05, delta
            )
        except ValueError:
            continue
        broken += error[limit < LEVELS].mean() > 0.05
        coverages.append((limit < LEVELS).mean())
    assert broken / 1000 <= delta
    if world == "falling":  # where 80% could be accepted with full knowledge
        assert len(coverages) > 980 and np.mean(coverages) > 0.55


def test_a_risk_is_met_on_new_data_or_refused():
    model = random_model((2,), 8)
    fastflow.calibrate(model, labelled(model, 3000, 1), risk=0.1, n=4)
    features, logits, labels = labelled(model, 3000, 2)
    result = fastflow.sample_features(model, features, logits)
    assert 0.1 < result.accepted.float().mean() < 0.9
    assert (result.labels != labels[:, 0])[result.accepted].float().mean() < 0.1
    with pytest.raises(ValueError, match=r"no threshold can promise a risk of 0\.01 from these 50"):
        fastflow.calibrate(model, labelled(model, 50, 3), risk=0.01)


def test_the_data_that_fit_used_is_refused_also_after_loading(photos, tmp_path):
    model = fastflow.Model(TinyNet(), ["blue", "red"], preprocess=PREPROCESS)
    fastflow.fit(model, photos / "train", photos / "val", steps=5, progress=False)
    model.save(tmp_path)
    model, options = fastflow.load(tmp_path, TinyNet()), {"label": "colour", "progress": False}
    for data, target in (("val", {"risk": 0.3}), ("train", {"risk": 0.3}), ("train", {})):
        with pytest.raises(ValueError, match="were used by fit"):
            fastflow.calibrate(model, photos / f"{data}.csv", **target, **options)
    assert fastflow.calibrate(model, photos / "val.csv", coverage=0.5, **options).coverage == [0.5]


def test_more_training_clears_the_threshold():
    model = random_model((2,), 8)
    train, val = labelled(model, 50, 1), labelled(model, 50, 2)
    fastflow.calibrate(model, val)
    fastflow.fit_features(model, train, val, steps=1, progress=False)
    assert model.calibration is None
    with pytest.raises(ValueError, match="were used by fit"):
        fastflow.calibrate(model, val, risk=0.4)


def test_accepted_raises_where_the_threshold_does_not_hold(photos):
    def refuses(model, message, **options):
        result = fastflow.sample(model, photos / "val", **options)
        assert "accepted" not in result.to_pandas()
        with pytest.raises(ValueError, match=message):
            _ = result.accepted

    model = tiny_model()
    refuses(model, "no threshold")
    fastflow.calibrate(model, photos / "val", coverage=1, n=20, progress=False)
    assert fastflow.sample(copy.deepcopy(model), photos / "val", 20, backend="torch").accepted.all()
    for options in ({"n": 21}, {"seed": 1}, {"solver": "heun"}, {"noise": "independent"}):
        refuses(model, "holds only for n=20", **options)
    for part in ("head.out", "classifier.fc"):
        changed = copy.deepcopy(model)
        assert fastflow.sample(changed, photos / "val").accepted.all()
        changed.get_submodule(part).bias.detach().add_(1)
        refuses(changed, "weights have changed")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"coverage": 94}, "coverage must lie between"),
        ({"risk": 0.1, "delta": 0}, "delta must lie between"),
        ({"risk": 0.1, "coverage": 0.9}, "not both"),
        ({"score": "margin"}, "unknown score"),
    ],
)
def test_bad_targets_are_named(options, message):
    model = random_model((2,), 8)
    with pytest.raises(ValueError, match=message):
        fastflow.calibrate(model, labelled(model, 9, 0), **options)
