"""A UNet with nothing to add is skipped by every backend, and the answers are those with it."""

import copy
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import fastflow
from fastflow.backends import Cpu, Reference, qualify
from fastflow.common.weight_cache import weight_cache
from fastflow.head import program
from fastflow.head.methods import METHODS
from fastflow.head.solvers import schedule
from fastflow.sampler.draw import call_size
from fastflow.sampler.log_probs import log_probs
from fastflow.sampler.plans import plan
from tests.backends.test_backends import (
    CPU_ROUTES,
    TOLERANCE,
    assert_refused_or_nan,
    every_route,
)
from tests.heads import random_inputs, random_model

every_cpu_route = pytest.mark.parametrize("route", CPU_ROUTES, ids=str)
needs_extension = pytest.mark.skipif(not CPU_ROUTES, reason="needs the C++ extension")
HEUN = {"solver": "heun", "steps": 2}


def silent_model(sizes=(3,), features=37, **options):
    model = random_model(sizes, features, **options)
    qualify.silence(model.head)
    return model


cached_model = cache(silent_model)


def through_the_unet(call, model, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "needs_unet", lambda head: True)
        return call(copy.deepcopy(model), *arguments, **options)


def check(route, model, images, n, **options):
    """Every precision is held to float32's tolerance."""
    inputs = random_inputs(model, images)
    result = route.sample(model, *inputs, n=n, **options)
    exact = through_the_unet(
        fastflow.sample_features, model, *inputs, n, precision="float64", **options
    )
    assert exact.unet and not result.unet
    assert (result.nfe, result.provenance.spread) == (exact.nfe, exact.provenance.spread)
    assert result.draws.shape == exact.draws.shape
    assert (result.probs.cpu() - exact.probs).abs().max() <= 1e-6
    limit = 2 * TOLERANCE["float32"] * max(1, exact.draws.abs().max())
    assert (result.draws.cpu() - exact.draws).abs().max() <= limit


@every_route
@pytest.mark.parametrize(
    "solver, steps",
    [("single", None), ("euler", 1), ("euler", 3), ("heun", 2), ("heun", 18), ("multirate", 6)],
)
def test_solvers(route, solver, steps):
    check(route, cached_model((2, 3)), 2, 7, solver=solver, steps=steps)


@every_route
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("noise", ["shared", "independent"])
def test_methods(route, method, steps, noise):
    model = cached_model((2, 3, 4), method=method)
    check(route, model, 3, 13, solver="euler", steps=steps, noise=noise)


@every_route
@pytest.mark.parametrize("images, n", [(1, 1), (1, 99), (1, 101), (19, 1), (5, 17), (261, 3)])
@pytest.mark.parametrize("options", [{}, HEUN], ids=["single", "heun"])
def test_batch_shapes(route, images, n, options):
    check(route, cached_model(), images, n, noise="independent", **options)


@every_route
@pytest.mark.parametrize("sizes", [(2,), (17,), (33, 2), (128,), (2,) * 13, (4, 4, 4)], ids=str)
def test_state_widths(route, sizes):
    for options in ({}, HEUN):
        check(route, cached_model(sizes, 1), 2, 19, **options)


@every_cpu_route
@pytest.mark.parametrize("sizes", [(159,), (160,), (3, 161, 2), (1000,)], ids=str)
def test_classes_across_the_lanes(route, sizes):
    for options in ({}, HEUN):
        check(route, cached_model(sizes, 70), 2, 19, **options)
    check(route, cached_model(sizes, 70, method="vp"), 2, 19, solver="euler", steps=2)


@pytest.mark.parametrize("method", ["ccfm", "edm"])
def test_dopri5_and_trajectories(method):
    model = overflowing(method=method)
    plain, inputs = cached_model(method=method), random_inputs(model, 2)
    options = {"n": 4, "solver": "dopri5", "precision": "float64"}
    result = fastflow.sample_features(model, *inputs, **options)
    exact = through_the_unet(fastflow.sample_features, plain, *inputs, **options)
    assert exact.unet and not result.unet and result.nfe == exact.nfe
    torch.testing.assert_close((result.draws, result.probs), (exact.draws, exact.probs))
    paths = fastflow.trajectories_features(model, *inputs, 4)
    expected = through_the_unet(fastflow.trajectories_features, plain, *inputs, 4)
    torch.testing.assert_close(paths.states, expected.states)


def overflowing(**options):
    model = silent_model(**options)
    with torch.no_grad():
        for block in model.head.blocks:
            block.norm.weight *= 1e12
    return model


@every_route
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_unet_does_not_run(route):
    model = overflowing()
    inputs = random_inputs(model, 3)
    found, expected = (route.sample(m, *inputs, n=5, **HEUN) for m in (model, cached_model()))
    assert torch.equal(found.draws, expected.draws) and torch.equal(found.probs, expected.probs)
    through_the_unet(
        lambda model: assert_refused_or_nan(route, model, *inputs, OverflowError, "overflowed"),
        model,
    )


@every_route
def test_a_bias_alone_or_a_plain_head_is_not_skipped(route):
    model = silent_model()
    features, logits = random_inputs(model, 2)
    with torch.no_grad():
        model.head.out.bias[1] = 2
    result = route.sample(model, features, logits, n=5)
    expected = (model.head.log_prior(logits) + model.head.out.bias).softmax(dim=1)
    assert result.unet and (result.probs.cpu() - expected).abs().max() < 1e-5

    noise = torch.randn(5, 3)
    result = route.sample(cached_model(anchored=False), features, logits, n=5, noise=noise)
    assert result.unet and torch.equal(result.draws[0].cpu(), noise)


def test_an_edit_of_the_weights_ends_the_skip_and_another_resumes_it():
    model = silent_model()
    inputs = random_inputs(model, 2)
    before = fastflow.sample_features(model, *inputs)
    with torch.no_grad():
        model.head.out.weight[1] = 0.01
    edited = fastflow.sample_features(model, *inputs)
    assert edited.unet and (edited.probs - before.probs).abs().max() > 0.01
    qualify.silence(model.head)
    after = fastflow.sample_features(model, *inputs)
    assert not (before.unet or after.unet) and torch.equal(after.draws, before.draws)


@pytest.mark.parametrize("name", ["temperature", "blocks.2.linear.weight"])
def test_weights_that_are_not_numbers_are_refused_even_if_unused(name):
    model = silent_model()
    model.head.state_dict()[name][0] = torch.inf
    with pytest.raises(ValueError, match="weights hold NaN or infinity"):
        fastflow.sample_features(model, *random_inputs(model, 1))


def test_gradients_reach_an_output_layer_of_zeros():
    model = silent_model().eval()
    features, logits = random_inputs(model, 2)
    log_probs(model.head, features, logits, (4, "single", None, 0), False)[:, 0].sum().backward()
    assert model.head.out.weight.grad.any() and model.head.out.bias.grad.all()


@every_route
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method, sizes", [("ccfm", (2,)), ("vp", (37, 2))])
@pytest.mark.parametrize("name", ["features", "logits"])
def test_a_bad_row_never_gets_a_label(route, method, sizes, name):
    model = cached_model(sizes, 70, method=method)
    for value, column in ((torch.nan, 1), (torch.inf, 0), (torch.nan, -1), (torch.inf, -1)):
        inputs = dict(zip(("features", "logits"), random_inputs(model, 3), strict=True))
        inputs[name][1, column] = value
        if route.device == "cpu":
            with pytest.raises(ValueError, match=f"image 1: its {name}"):
                route.sample(model, *inputs.values(), n=5, solver="euler", steps=1)
        else:
            probs = route.sample(model, *inputs.values(), n=5).probs
            assert probs.isnan().any(dim=1).tolist() == [False, True, False]


@every_route
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_draw_that_overflows_never_gets_a_label(route):
    model, noise = cached_model(method="edm"), torch.randn(3, 5, 3)
    noise[1, 2, 0] = 3e38
    if route.device == "cpu":
        with pytest.raises(OverflowError, match="image 1"):
            route.sample(model, *random_inputs(model, 3), n=5, noise=noise, **HEUN)
    else:
        probs = route.sample(model, *random_inputs(model, 3), n=5, noise=noise, **HEUN).probs
        assert probs.isnan().any(dim=1).tolist() == [False, True, False]


@every_route
@pytest.mark.parametrize("classes", [2, 37])
def test_extreme_inputs_are_answers(route, classes):
    model = cached_model((classes,))
    features, logits = random_inputs(model, 3)
    logits[0, 0], logits[1, 1], features[2] = -torch.inf, -torch.inf, 3e38
    logits[2] *= 1e30
    result = route.sample(model, features, logits, n=8, **HEUN)
    assert result.probs[0, 0] == result.probs[1, 1] == 0 and result.draws.isfinite().all()
    assert (result.probs.cpu() - model.head.log_prior(logits).exp()).abs().max() < 1e-6


@pytest.mark.parametrize("method, draws", [("ccfm", 1), ("vp", 50)])
def test_no_draws_are_made_for_a_result_that_does_not_depend_on_them(method, draws, monkeypatch):
    model, made, run = cached_model(method=method), [], Reference.run
    inputs, options = random_inputs(model, 3), {"solver": "euler", "steps": 1, "backend": "torch"}
    whole = fastflow.sample_features(model, *inputs, 50, **options)
    monkeypatch.setattr(Reference, "run", lambda *a: made.append(len(a[-1])) or run(*a))
    brief = fastflow.sample_features(model, *inputs, 50, keep_draws=False, **options)
    assert made == [draws]
    torch.testing.assert_close(brief.probs, whole.probs, rtol=0, atol=1e-6)


def cpu_backend(model, solver, steps=None):
    steps = schedule(model.method, solver, steps, model.space.sizes)
    return Cpu(program.fold(model.head, steps), torch.device("cpu"), "float32")


@needs_extension
@pytest.mark.parametrize("method, steps", [("ccfm", 1), ("ccfm", 3), ("vp", 3)])
def test_an_image_gets_the_same_bits_in_any_batch_and_on_any_threads(method, steps):
    model = cached_model((2, 5, 40, 170), method=method)
    sampler = cpu_backend(model, "euler", steps).sampler
    features, logits = (tensor.numpy() for tensor in random_inputs(model, 9))
    noise = torch.randn(21, model.space.width).numpy()
    alone = sampler.run(features[4:5], logits[4:5], noise, 1)
    for threads in (1, 2, 5):
        together = sampler.run(features, logits, noise, threads)
        assert (together[0][4] == alone[0]).all() and (together[1][4] == alone[1]).all()


@needs_extension
@pytest.mark.parametrize(
    "solver, images, threads", [("single", 32, 1), ("heun", 1, 1), ("heun", 1024, 8)]
)
def test_threads_wake_only_for_enough_work(solver, images, threads, monkeypatch):
    model, asked = cached_model((2,)), []
    backend = cpu_backend(model, solver)
    run = backend.sampler.run
    backend.sampler = SimpleNamespace(run=lambda *a: asked.append(a[-1]) or run(*a[:-1], 1))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    backend.run(*random_inputs(model, images), torch.randn(100, 2))
    assert asked == [threads]


@needs_extension
def test_calls_are_larger_without_the_unet_but_still_bounded_in_time():
    def images(model, steps):
        return call_size(plan(weight_cache(model.head), "heun", steps, "cpu", "auto"), 2, 100)[0]

    assert images(random_model((2,), 4), 18) < 32 and images(cached_model((2,)), 18) >= 1024
    assert images(cached_model((2,)), 4000) < 256


def test_an_export_holds_no_weights_of_the_unet(tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    report = fastflow.export(overflowing(), tmp_path / "head.onnx", 8, **HEUN)
    assert report.inputs == ["features", "logits"] and report.probs_error < 1e-6
    # The UNet's smallest hidden layer alone has 131 kB.
    assert (tmp_path / "head.onnx").stat().st_size < 30_000
