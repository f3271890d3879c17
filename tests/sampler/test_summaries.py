"""`keep_draws=False` under a threshold on the draws, and options that would do nothing."""

import weakref

import pytest
import torch

import fastflow
from fastflow.inference.job import Job
from fastflow.sampler import draw
from fastflow.sampler.scores import FROM_DRAWS
from tests.heads import random_inputs, random_model
from tests.models import tiny_model


@pytest.mark.parametrize("score", FROM_DRAWS)
@pytest.mark.parametrize("noise", ["shared", "independent", "given"])
@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("held", [50, 100, 10**6])
def test_scores_are_those_of_the_kept_draws(monkeypatch, score, noise, anchored, held):
    model = random_model((3, 2, 4), 12, anchored=anchored)
    inputs = random_inputs(model, 3)
    monkeypatch.setattr(draw, "CALL_VALUES", 7 * 9)
    monkeypatch.setattr(draw, "HELD_VALUES", held)
    monkeypatch.setattr("fastflow.head.noise.CACHED_VALUES", 0)
    if noise == "given":
        noise = torch.randn(3, 50, 9, generator=torch.Generator().manual_seed(0))
    kept, summary = (
        Job(model, 50, "heun", 2, noise=noise, keep_draws=keep)(*inputs, score)
        for keep in (True, False)
    )
    assert torch.equal(summary.probs, kept.probs) and torch.equal(summary.votes, kept.votes)
    rounding = 1e-6 if score == "ttest" else 0
    torch.testing.assert_close(summary.score(score), kept.score(score), rtol=rounding, atol=0)
    with pytest.raises(ValueError, match="no draws"):
        summary.interval()


@pytest.mark.parametrize("score", FROM_DRAWS)
def test_a_threshold_on_many_draws_holds_few_at_a_time(monkeypatch, score):
    model = random_model((30,), 12)
    inputs = random_inputs(model, 4)
    monkeypatch.setattr(draw, "CALL_VALUES", 10 * 30)
    monkeypatch.setattr(draw, "HELD_VALUES", 1000)
    options = {"score": score, "n": 200, "steps": 2, "coverage": 0.5}
    fastflow.calibrate(model, (*inputs, torch.arange(4)), **options)
    expected = fastflow.sample_features(model, *inputs).accepted
    backend = type(Job(model).plan.backend)
    run, made, alive = backend.run, [], []

    def watched(*arguments):
        alive.append(sum(part() is not None for part in made))
        output = run(*arguments)
        made.append(weakref.ref(output[0]))
        return output

    monkeypatch.setattr(backend, "run", watched)
    monkeypatch.setattr(draw, "MAX_KEPT_VALUES", 1000)
    result = fastflow.sample_features(model, *inputs, keep_draws=False)
    assert torch.equal(result.accepted, expected) and expected.any() and not expected.all()
    assert len(alive) >= 80 and max(alive) <= 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"steps": 5}, "single-step"),
        ({"solver": "dopri5", "steps": 5}, "its own steps"),
        ({"noise": torch.zeros(100, 2), "seed": 0}, "seed= does nothing"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, message):
    model = tiny_model()
    with pytest.raises(ValueError, match=message):
        fastflow.sample(model, "unread.jpg", **options)
    with pytest.raises(ValueError, match=message):
        fastflow.sample_features(model, *random_inputs(model, 1), **options)


@pytest.mark.parametrize(
    "options", [{"noise": "independent"}, {"backend": "cpu"}, {"solver": "single"}, {"seed": -1}]
)
def test_trajectories_refuse_an_option_before_reading(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fastflow.trajectories(tiny_model(), "unread.jpg", **options)
