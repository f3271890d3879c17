"""The diffusion methods, the adaptive solver and the paths."""

import math

import pytest
import torch

import fastflow
from fastflow.head.methods import METHODS
from tests.heads import random_inputs, random_model
from tests.models import tiny_model

DIFFUSIONS = ["vp", "ve", "edm"]


def published(name, sigma):
    """c_skip, c_out and c_in from table 1 of Karras et al., for data of deviation 1."""
    root = math.sqrt(sigma**2 + 1)
    return {
        "vp": (1, -sigma, 1 / root),
        "ve": (1, sigma, 1),
        "edm": (root**-2, sigma / root, 1 / root),
    }[name]


def sigmas(name, steps):
    u = torch.arange(steps, dtype=torch.float64) / (steps - 1)
    t = 1 + u * (1e-3 - 1)
    schedule = {
        "vp": ((9.95 * t**2 + 0.1 * t).exp() - 1).sqrt(),
        "ve": 100 * 0.0002**u,
        "edm": (80 ** (1 / 7) * (1 - u) + 0.002 ** (1 / 7) * u) ** 7,
    }[name]
    return [*schedule.tolist(), 0.0]


@pytest.mark.parametrize("name", DIFFUSIONS)
@pytest.mark.parametrize("anchored", [True, False])
@torch.no_grad()
def test_heun_follows_edms_algorithm(name, anchored):
    model = random_model((3,), 9, method=name, anchored=anchored).double()
    features, logits = (t.double().expand(5, -1) for t in random_inputs(model, 1))
    prior = (logits / model.head.temperature).softmax(dim=1)
    prototypes = model.space.to_state(torch.eye(3, dtype=torch.float64))

    def slope(x, sigma):
        level = torch.full((5, 1), sigma, dtype=torch.float64)
        net = model.head(x, level, features, prior)
        skip, out, scale = published(name, sigma)
        if anchored:
            denoised = (prior.log() + x @ prototypes.T / sigma**2 + net).softmax(dim=1) @ prototypes
        else:
            assert model.method.input_scale(level)[0].item() == pytest.approx(scale)
            denoised = skip * x + out * net
        return (x - denoised) / sigma

    noise, levels = torch.randn(5, 3, dtype=torch.float64), sigmas(name, 18)
    x = levels[0] * noise + (prior @ prototypes if anchored else 0)
    for sigma, after in zip(levels[:-1], levels[1:], strict=True):  # noqa: RUF007
        d = slope(x, sigma)
        if after > 0:
            d = (d + slope(x + (after - sigma) * d, after)) / 2
        x = x + (after - sigma) * d
    result = fastflow.sample_features(
        model, features[:1], logits[:1], n=5, solver="heun", noise=noise
    )
    assert (result.solver, result.nfe) == ("heun", 35)
    torch.testing.assert_close(result.draws[0], x, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("solver, n", [("heun", 4096), ("multirate", 4096), ("dopri5", 512)])
def test_draws_reproduce_the_classifier_when_net_is_zero(name, solver, n):
    model = fastflow.Model.from_features(4, {"a": ["x", "y"], "b": ["u", "v", "w"]}, method=name)
    prior = torch.tensor([[0.3, 0.7, 0.1, 0.25, 0.65]])
    result = fastflow.sample_features(model, torch.randn(1, 4), prior.log(), n, solver=solver)
    assert (result.probs - prior).abs().max() < 1e-3
    assert (result.votes - prior).abs().max() < 0.02


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_the_single_step_is_refused(name):
    model = random_model((2,), 4, method=name)
    with pytest.raises(ValueError, match=f'{name} is a diffusion method: use solver="multirate"'):
        fastflow.sample_features(model, *random_inputs(model, 1), solver="single")


@pytest.mark.parametrize("name, anchored", [("ccfm", True), ("ccfm", False), ("edm", True)])
def test_dopri5_is_where_small_steps_lead_and_counts_its_work(name, anchored, monkeypatch):
    from fastflow.backends.reference import Field

    model = random_model((3,), 9, method=name, anchored=anchored)
    inputs, calls, slope = random_inputs(model, 2), [], Field.slope
    fine = fastflow.sample_features(
        model, *inputs, n=4, solver="heun", steps=400, precision="float32"
    )
    monkeypatch.setattr(Field, "slope", lambda *arguments: calls.append(1) or slope(*arguments))
    result = fastflow.sample_features(model, *inputs, n=4, solver="dopri5")
    assert (result.backend, result.nfe) == ("torch", len(calls))
    torch.testing.assert_close(result.draws, fine.draws, rtol=0, atol=0.01)
    torch.testing.assert_close(result.probs, fine.probs, rtol=0, atol=0.01)


def test_dopri5_refuses_what_it_cannot_do():
    model = random_model((2,), 4)
    features, logits = random_inputs(model, 2)
    for options in ({"backend": "cpu"}, {"steps": 5}):
        with pytest.raises(ValueError, match="dopri5 picks its own steps"):
            fastflow.sample_features(model, features, logits, solver="dopri5", **options)
    features[1] = torch.nan
    with pytest.raises(ValueError, match="image 1: its features hold NaN"):
        fastflow.sample_features(model, features, logits, n=2, solver="dopri5")


@pytest.mark.parametrize("conditioning, ignored", [("prediction", 0), ("features", 1)])
def test_an_ablated_head_ignores_one_input(conditioning, ignored):
    model = random_model((3,), 9, conditioning=conditioning)
    inputs, others = random_inputs(model, 2), random_inputs(model, 2, seed=1)
    expected = fastflow.sample_features(model, *inputs).probs
    for changed in (0, 1):
        mixed = [(others if i == changed else inputs)[i] for i in (0, 1)]
        assert torch.equal(fastflow.sample_features(model, *mixed).probs, expected) == (
            changed == ignored
        )


def test_paths_run_from_the_noise_to_the_draws(tmp_path):
    images, paths = torch.randn(2, 3, 16, 16), []
    for name in METHODS:
        model = tiny_model(("$a_", "_b"), method=name)
        paths.append(fastflow.trajectories(model, images, n=6, steps=5))
        assert paths[-1].states.shape == (2, 6, 6, 2) and len(paths[-1].levels) == 6
        draws = fastflow.sample(model, images, n=6, solver="heun", steps=5, backend="torch").draws
        torch.testing.assert_close(paths[-1].states[:, :, -1], draws)
    figure = fastflow.plot_trajectories(paths, image=1)
    figure.savefig(tmp_path / "paths.png")
    assert [len(axes.lines) for axes in figure.axes] == [6] * 4
