"""Each promise in repeated simulation, beside a mutant that breaks it."""

import numpy as np
import pytest
import torch

import fastflow
from fastflow.common import thresholds
from fastflow.inference.population import Population

RISK, DELTA, RUNS = 0.1, 0.1, 100
GRID = np.linspace(0, 1, 2001)


def broken_share(world, error, population):
    """Of the runs, those whose threshold lets in too many errors, and those that found one."""
    rng, broken, promised = np.random.default_rng(0), 0, 0
    for _ in range(RUNS):
        scores, wrong, *facts = world(rng)
        samples, ranked = population(*facts).samples(np.ones(len(scores), bool))
        try:
            limit = thresholds.for_risk(scores, wrong, RISK, DELTA, samples, ranked)
        except ValueError:
            continue
        promised += 1
        broken += error(GRID[limit < GRID]).mean() > RISK
    return broken / RUNS, promised / RUNS


def falling(scores):
    return 0.6 * (1 - scores) ** 2


def test_a_risk_holds_in_every_group():
    def world(rng):
        scores, few = rng.random(2000), rng.random(2000) < 0.25
        wrong = rng.random(2000) < falling(scores) * np.where(few, 1, 0.1)
        return scores, wrong, np.arange(2000), np.where(few, "few", "many")

    broken, promised = broken_share(world, falling, lambda d, g: Population(d, [], {"g": g}))
    assert broken <= DELTA and promised > 0.8
    assert broken_share(world, falling, lambda d, g: Population(d, [], {}))[0] > 0.9


@pytest.mark.parametrize("alike", ["copies", "subjects"])
def test_related_rows_count_once(alike):
    def world(rng):
        scores = rng.random(150)
        wrong = rng.random(150) < falling(scores) + 0.03
        return scores.repeat(20), wrong.repeat(20), np.arange(150).repeat(20)

    def error(scores):
        return falling(scores) + 0.03

    digests = np.random.default_rng(0).permutation(3000)
    knowing = {
        "copies": lambda ids: Population(ids, [], {}),
        "subjects": lambda ids: Population(digests, list(ids), {}),
    }
    assert broken_share(world, error, knowing[alike])[0] <= DELTA
    assert broken_share(world, error, lambda _: Population(digests, [], {}))[0] > 2 * DELTA


def test_scores_that_tie_with_the_threshold_stay_out_under_rounding(monkeypatch):
    def admits_the_ties(seed):
        rng = np.random.default_rng(seed)
        tied = rng.random(1000) < 0.25
        scores = np.where(tied, 0.7, rng.uniform(0.9, 1, 1000))
        limit = thresholds.for_risk(scores, rng.random(1000) < tied / 2, 0.05, 0.05)
        assert limit < 0.9
        return limit < 0.7 + 1e-7

    assert not any(map(admits_the_ties, range(20)))
    monkeypatch.setattr(thresholds, "clearance", np.zeros_like)
    assert all(map(admits_the_ties, range(20)))


def test_sets_cover_in_every_group(monkeypatch):
    def coverage(cells):
        """The small group's scores are uniform, so it is 1 less the limit."""
        rng, rows = np.random.default_rng(0), np.arange(220)
        samples, _ = Population(rows, [], cells).samples(rows >= 0)
        scores = (rng.random(220) ** np.where(rows < 20, 1, 0.1) for _ in range(1000))
        return 1 - np.mean([thresholds.for_sets(own, 0.9, samples) for own in scores])

    cells = {"g": ["few"] * 20 + ["many"] * 200}
    assert 0.895 < coverage(cells) < 0.915
    assert coverage({}) < 0.5
    monkeypatch.setattr(thresholds, "conformal_rank", lambda n, share: round(n * share) + 1)
    assert coverage(cells) < 0.88


def rows(count, seed, sure=3.0):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(count, 3, generator=generator) * sure
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    return torch.randn(count, 8, generator=generator), logits, labels


@pytest.fixture
def model():
    return fastflow.Model.from_features(8, ["a", "b", "c"])


def test_risk_and_sets_through_calibrate_a_file_and_a_table(model, tmp_path):
    def world(count, seed):
        return (*map(torch.cat, zip(rows(count, seed, 6), rows(count, seed + 1, 2), strict=True)),)

    groups = {"site": ["easy"] * 2000 + ["hard"] * 2000}
    done = fastflow.calibrate(model, world(2000, 0), risk=0.15, sets=0.9, groups=groups, n=2)
    model.save(tmp_path)
    assert '"groups": ["site"]' in (tmp_path / "README.md").read_text()
    features, logits, labels = world(3000, 2)
    result = fastflow.sample_features(loaded := fastflow.load(tmp_path), features, logits)
    assert loaded.calibration == done
    assert 0.88 < result.sets[torch.arange(6000), labels][3000:].float().mean() < 0.92
    assert result.sets[torch.arange(6000), result.labels].all()
    assert 0.05 < (result.labels != labels)[3000:][result.accepted[3000:]].float().mean() < 0.15
    names = ["|".join(np.array([*"abc"])[own]) for own in result.sets.numpy()]
    assert result.columns()["set"] == names


@pytest.mark.parametrize("seed", range(8))
def test_a_placeholder_keeps_its_weight(model, seed):
    features, logits, _ = rows(600, seed, 9)
    labels = logits.argmax(1)
    features[:150], logits[:150], labels[:150] = features[0].clone(), torch.eye(3)[0] * 2, 1
    fastflow.calibrate(model, (features, logits, labels), risk=0.1, n=2)
    assert not fastflow.sample_features(model, features[:1], logits[:1], backend="torch").accepted


def test_a_group_that_falls_short_is_named_with_the_images_that_it_needs(model):
    features, logits, _ = rows(1030, 0)
    data, groups = (features, logits, logits.argmax(1)), {"site": ["a"] * 1000 + ["b"] * 30}
    with pytest.raises(ValueError, match="group 'b' has 30 images and needs about 120"):
        fastflow.calibrate(model, data, risk=0.05, groups=groups, false_alarms=0, n=2)
    with pytest.raises(ValueError, match=r"group 'b' has 30 images, and sets of 0\.99 need 99"):
        fastflow.calibrate(model, data, sets=0.99, groups=groups, n=2)
    with pytest.raises(ValueError, match="has 10 subjects and needs about"):
        fastflow.calibrate(model, data, risk=0.05, subject=np.arange(1030) % 10, n=2)
    with pytest.raises(ValueError, match="groups has no effect without risk or sets"):
        fastflow.calibrate(model, data, groups=groups)
    assert model.calibration is model.head.familiarity is None


def test_a_class_that_is_nearly_all_rejected_is_named(model):
    labels = torch.arange(300) % 3
    logits = torch.eye(3)[labels] * torch.where(labels == 2, 1, 5)[:, None] + torch.rand(300, 3)
    with pytest.warns(UserWarning, match="rejects nearly all images of '?c"):
        fastflow.calibrate(model, (torch.randn(300, 8), logits, labels), coverage=0.6, n=2)
