"""The solver that holds the UNet's output while the anchor steps."""

import json

import pytest
import torch

import fastflow
from fastflow.backends.reference import Field
from fastflow.head.methods import METHODS
from fastflow.head.solvers import schedule
from tests.backends.test_backends import CPU_ROUTES, cached_model, check, every_route
from tests.heads import random_inputs, random_model

every_method = pytest.mark.parametrize("method", METHODS)


def sample(model, **options):
    return fastflow.sample_features(model, *random_inputs(model, 2), 5, **options)


@every_method
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_steps_are_the_evaluations_of_the_unet(method, classes):
    for steps in range(1, 42):
        table = schedule(METHODS[method](True), "multirate", steps, [classes])
        assert table.fresh.sum() == steps and table.fresh[0] == 1
        assert 35 <= len(table.level) <= max(36, steps + 1)


@every_method
def test_nfe_counts_the_unet_and_probs_are_heuns(method, monkeypatch):
    model, calls, net = cached_model((2, 3), 37, method=method), [], Field.net
    monkeypatch.setattr(Field, "net", lambda *args: calls.append(1) or net(*args))
    result = sample(model, solver="multirate", backend="torch")
    assert (result.solver, result.nfe, len(calls)) == ("multirate", 6, 6)
    assert torch.equal(result.probs, sample(model, solver="heun", backend="torch").probs)


@every_method
def test_with_nothing_to_hold_it_is_heun(method):
    model = cached_model((2, 3), 37, method=method)
    heun = sample(model, solver="heun")
    assert torch.equal(sample(model, solver="multirate", steps=heun.nfe).draws, heun.draws)


@every_method
def test_a_constant_net_is_held_without_error(method):
    model = random_model((2, 3), 37, method=method)
    torch.nn.init.zeros_(model.head.out.weight)
    held = sample(model, solver="multirate", steps=1, precision="float64")
    heun = sample(model, solver="heun", precision="float64")
    assert held.unet and torch.equal(held.draws, heun.draws)
    assert torch.equal(held.votes, heun.votes)  # one evaluation gives real draws


@every_route
@pytest.mark.parametrize("method, steps", [("ccfm", 1), ("ccfm", 3), ("edm", 3)])
def test_every_backend(route, method, steps):
    check(route, cached_model((2, 3), 37, method=method), 2, 7, solver="multirate", steps=steps)


@pytest.mark.parametrize("route", CPU_ROUTES, ids=str)
@pytest.mark.parametrize("sizes", [(2,) * 13, (33, 2, 7), (200,)], ids=str)
def test_state_widths_and_ragged_tiles(route, sizes):
    # Over a whole path, a draw between two classes magnifies the rounding.
    check(route, cached_model(sizes, 16), 3, 37, solver="multirate", slack=20)


@pytest.mark.parametrize("anchored, solver", [(True, "multirate"), (False, "heun")])
def test_it_is_the_default_for_draws_if_there_is_an_anchor(anchored, solver, tmp_path):
    random_model((2,), 8, method="vp", anchored=anchored).save(tmp_path)
    assert sample(fastflow.load(tmp_path)).solver == solver
    model = random_model((2,), 8, anchored=anchored)
    data = *random_inputs(model, 20), torch.arange(20) % 2
    fastflow.calibrate(model, data, coverage=1, score="votes", n=5, progress=False)
    assert sample(model).solver == solver


def test_a_saved_default_that_is_no_solver_is_refused(tmp_path):
    random_model((2,), 8).save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"default_solver": []}))
    with pytest.raises(ValueError, match="damaged: its field 'default_solver'"):
        fastflow.load(tmp_path)


def test_it_needs_an_anchor():
    with pytest.raises(ValueError, match=r'anchored=False\): use solver="heun"'):
        sample(cached_model((2,), 37, anchored=False), solver="multirate")
    with pytest.raises(ValueError, match="needs the anchor"):
        fastflow.solve(lambda t, x: x, torch.ones(2), torch.tensor([0.0, 1]), solver="multirate")


@pytest.mark.parametrize("method", ["ccfm", "ve"])
def test_paths_have_the_anchors_steps_and_end_in_the_draws(method):
    model = cached_model((2, 3), 37, method=method)
    paths = fastflow.trajectories_features(model, *random_inputs(model, 2), 5, solver="multirate")
    assert len(paths.levels) == paths.states.shape[2] == 19
    draws = sample(model, solver="multirate", backend="torch").draws
    torch.testing.assert_close(paths.states[:, :, -1], draws)


@pytest.mark.parametrize("method", METHODS)
def test_attributes_that_settle_far_apart_each_get_their_evaluations(method):
    small, similar, mixed = (
        schedule(METHODS[method](True), "multirate", None, sizes).fresh
        for sizes in ([2], [2, 9], [100, 2, 2])
    )
    assert (similar.sum(), mixed.sum()) == (6, 11) and (mixed >= small).all()


def test_a_default_solver_that_cannot_run_is_refused():
    model = random_model(method="edm", anchored=False)
    for solver in ("Heun", "single", "multirate"):
        with pytest.raises(ValueError, match="solver"):
            model.default_solver = solver
    assert model.default_solver == "heun"
