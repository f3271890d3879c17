"""`solve`, against torchdiffeq."""

import sys
import types
from functools import partial

import pytest
import torch
from torch import nn
from torchdiffeq import odeint

import fastflow
from fastflow.integrations import captures

NAMES = {"euler": "euler", "heun": "heun2"}


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3))
        self.calls, self.shift = 0, 0.0

    def forward(self, t, x):
        self.calls += 1
        return self.net(x) * (1 + t.sin()) + self.shift


@pytest.mark.parametrize("solver", NAMES)
@pytest.mark.parametrize("times", [[0, 0.1, 0.5, 1.7], [2, 1.5, -0.3], [0.5]])
@pytest.mark.parametrize("dtype, error", [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_values_and_gradients_match(solver, times, dtype, error):
    f, x = Field().to(dtype), torch.randn(5, 4, 3, dtype=dtype, requires_grad=True)
    t = torch.tensor(times, dtype=dtype, requires_grad=True)
    theirs = odeint(f, x, t, method=NAMES[solver])
    for given, inputs in ((t, [x, t, *f.parameters()]), (times, [x, *f.parameters()])):
        ours = fastflow.solve(f, x, given, solver=solver)
        torch.testing.assert_close(ours, theirs, rtol=error, atol=error)
        if len(times) > 1:
            slopes = [
                torch.autograd.grad(path.square().mean(), inputs, retain_graph=True)
                for path in (ours, theirs)
            ]
            torch.testing.assert_close(*slopes, rtol=error, atol=error)


@pytest.mark.parametrize("solver, calls", [("euler", 8), ("heun", 16)])
def test_steps_divide_each_interval(solver, calls):
    f, x, t = Field(), torch.randn(5, 3), torch.tensor([1.0, 0.5, 0.0])
    ours = fastflow.solve(f, x, t, solver=solver, steps=4)
    assert f.calls == calls
    torch.testing.assert_close(
        ours, odeint(f, x, t, method=NAMES[solver], options={"step_size": 0.125})
    )


def test_a_flow_with_its_log_density():
    net = Field()

    def f(t, state):
        with torch.enable_grad():
            x = state[0].requires_grad_()
            velocity = net(t, x)
            rows = [
                torch.autograd.grad(velocity[:, i].sum(), x, retain_graph=True)[0] for i in range(3)
            ]
        return velocity, -sum(row[:, i] for i, row in enumerate(rows))  # without the state's axis

    start, t = (torch.randn(5, 3), torch.zeros(5, 1)), torch.linspace(1, 0, 12)
    with torch.no_grad():
        theirs = odeint(f, start, t, method="heun2")
        torch.testing.assert_close(fastflow.solve(f, start, t), theirs)
        torch.testing.assert_close(
            fastflow.solve(f, start, t, solver="dopri5"), theirs, rtol=0, atol=0.01
        )
    assert not start[0].requires_grad


def test_a_complex_state_and_a_single_step():
    x = torch.ones(2, dtype=torch.complex128)
    turned = fastflow.solve(lambda t, x: 1j * x, x, [0, torch.pi], steps=1000)
    torch.testing.assert_close(turned[-1], -x, rtol=0, atol=1e-4)
    assert fastflow.solve(lambda t, x: t, torch.zeros(2), [2, 5], solver="single")[-1].tolist() == [
        6,
        6,
    ]


def test_a_function_of_one_draw_is_mapped():
    condition, x = torch.randn(4, 2), torch.randn(6, 4, 1)

    def f(t, x):
        return torch.cat([x, condition], dim=1).sin().sum(dim=1, keepdim=True)

    t = torch.linspace(0, 1, 4)
    theirs = torch.stack([odeint(f, draw, t, method="heun2") for draw in x], dim=1)
    torch.testing.assert_close(fastflow.solve(f, x, t, vmap=True), theirs)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"t": [0, 1, 1]}, "strictly"),
        ({"t": [0, torch.inf]}, "finite"),
        ({"x": torch.ones(2, dtype=torch.int64)}, "floating-point"),
        ({"f": lambda t, x: x[:, None]}, r"gave \[2, 1\] for a state of \[2\]"),
        ({"f": lambda t, x: x[:1], "x": (torch.ones(2),) * 2}, "for a state of"),
        ({"solver": "rk4"}, "unknown solver"),
        ({"solver": "single", "t": [0, 1, 2]}, "two times"),
        ({"solver": "dopri5", "steps": 3}, "its own steps"),
        ({"steps": 0}, "positive"),
        ({"graph": True}, "one CUDA device"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastflow.solve(**{"f": lambda t, x: x, "x": torch.ones(2), "t": [0, 1]} | changes)


def test_what_a_graph_depends_on():
    net, condition = Field(), torch.ones(2, 3)

    def key(times=(0.0, 1.0)):
        return captures.Reads(partial(lambda t, x: net(t, x) + condition, torch.tensor(times))).key

    keys = [key()]
    condition.mul_(2)  # a graph reads these where they are
    net.net[0].weight.data.zero_()
    assert key() == keys[0]
    keys.append(key((0.0, 2.0)))
    old, condition = condition, condition.clone()
    keys.append(key())
    for change in (net.eval, net.double, lambda: setattr(net, "shift", old)):
        change()
        keys.append(key())
    assert len(set(keys)) == len(keys)


GAIN = 1.0


def test_a_graph_depends_on_what_helpers_classes_and_modules_hold(monkeypatch):
    settings, half = types.ModuleType("settings"), torch.tensor(0.5)
    settings.scale = 1.0

    class Drift:
        rate = 1.0

        def __call__(self, t, x):
            return self.drift(x) * half

        def drift(self, x):
            return GAIN * self.rate * settings.scale * x

    f = Drift()
    keys = [captures.Reads(f).key]
    assert captures.Reads(f).key == keys[0]
    for place, name in ((sys.modules[__name__], "GAIN"), (Drift, "rate"), (settings, "scale")):
        monkeypatch.setattr(place, name, 2.0)
        keys.append(captures.Reads(f).key)
    assert len(set(keys)) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("solver", NAMES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_graph_follows_new_states_weights_and_times(solver, autocast):
    f, kept = Field().cuda(), []

    def check(t, captures):
        x, before = torch.randn(5, 3, device="cuda"), f.calls
        with torch.no_grad(), torch.autocast("cuda", enabled=autocast):
            ours = fastflow.solve(f, x, t, solver=solver, steps=3, graph=True)
            assert (f.calls > before) == captures
            calls = f.calls
            kept.append((ours, fastflow.solve(f, x, t, solver=solver, steps=3)))
            f.calls = calls

    check([0, 1], captures=True)
    check([0, 1], captures=False)
    f.net[0].weight.data.mul_(2)
    check([0, 1], captures=False)
    f.shift = torch.ones(3, device="cuda")
    check([0, 1], captures=True)
    check([1, 0.5, 0], captures=True)
    for ours, eager in kept:
        torch.testing.assert_close(ours, eager)


@pytest.mark.gpu
def test_a_graph_takes_tuples_and_refuses_gradients():
    net, x = Field().cuda(), (torch.randn(5, 3, device="cuda"), torch.zeros(5, device="cuda"))

    def f(t, state):
        return net(t, state[0]), state[0].sum(dim=1)

    with pytest.raises(ValueError, match="no gradients"):
        fastflow.solve(f, x, [0, 1], graph=True)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            ours = fastflow.solve(f, x, [0, 1], graph=True)
    torch.testing.assert_close(ours, fastflow.solve(f, x, [0, 1]))
