"""`solve`, against torchdiffeq."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchdiffeq import odeint

import fastflow
from fastflow.integrations import ode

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


class TracingRecorder:
    """Like a CUDA graph, a trace runs no Python of the function's and reads tensors in place."""

    def __init__(self, device):
        pass

    def record(self, run):
        trace = make_fx(lambda: run())()
        outputs = trace()
        return lambda: [old.copy_(new) for old, new in zip(outputs, trace(), strict=True)], outputs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(ode, "_graphs", {})
    if request.param == "cpu":
        monkeypatch.setattr(ode, "GPU", "cpu")
        monkeypatch.setattr(ode, "Recorder", TracingRecorder)
        monkeypatch.setattr(torch.cuda, "Event", Mock)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return request.param


@pytest.mark.parametrize("solver", NAMES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_graph_follows_states_and_updates_in_place(device, solver, autocast):
    net, kept = Field().to(device), []

    def captures(f=net, t=(0, 1), draws=5, autocast=autocast, **changes):
        x, before = torch.randn(draws, 3, device=device), net.calls
        options = {"solver": solver, "steps": 3} | changes
        with torch.no_grad(), torch.autocast(device, enabled=autocast):
            ours = fastflow.solve(f, x, t, graph=True, **options)
            called = net.calls > before
            kept.append((ours, fastflow.solve(f, x, t, **options)))
        return called

    assert captures() and not captures()
    net.net[0].weight.data.mul_(2)
    assert not captures()
    assert captures(net.forward) and not captures(net.forward)
    changes = {"t": (1, 0.5), "draws": 4, "autocast": not autocast, "steps": 2, "vmap": True}
    for name, value in changes.items():
        assert captures(**{name: value}) and not captures(), name
    for ours, eager in kept:
        torch.testing.assert_close(ours, eager)


@torch.no_grad()
def test_python_values_and_names_are_fixed_until_a_new_function_is_given(device):
    gain, shift = 2, torch.ones(3, device=device)

    def f(t, x):
        return gain * shift

    def end(f):
        return fastflow.solve(f, torch.zeros(3, device=device), [0, 1], graph=True)[-1].tolist()

    assert end(f) == [2] * 3
    gain, shift = 3, shift * 5
    litter = [torch.full((3,), 9.0, device=device) for _ in range(100)]  # takes any freed memory
    assert end(f) == [2] * 3
    assert end(partial(f)) == [15] * 3
    del litter


@torch.no_grad()
def test_each_new_lambda_has_its_own_graph_and_few_are_kept(device):
    x, functions = torch.zeros(1, device=device), weakref.WeakSet()

    def end(slope):
        functions.add(f := lambda t, x: torch.full_like(x, slope))
        return fastflow.solve(f, x, [0, 1], graph=True)[-1].item()

    assert [end(slope) for slope in range(12)] == list(range(12))
    gc.collect()
    assert len(functions) == ode.MAX_GRAPHS


@pytest.mark.parametrize("wrap", [partial, partial(torch.compile, backend="eager", fullgraph=True)])
@torch.no_grad()
def test_a_graph_keeps_the_memory_that_it_reads_and_no_intermediates(device, monkeypatch, wrap):
    if device == "cpu":  # a trace would keep that memory itself
        monkeypatch.setattr(TracingRecorder, "record", lambda _, run: (Mock(), run()))
    tensors = [torch.ones(2, device=device) for _ in range(3)]
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]

    def f(t, x):
        return torch.add(tensors[0], other=tensors[1]) + torch.cat([tensors[2]])

    fastflow.solve(wrap(f), torch.ones(2, device=device), [0, 1], steps=20, graph=True)
    tensors[0].data = torch.zeros(2, device=device)
    tensors.clear()
    assert all(storage() is not None for storage in memory)
    (graph,) = ode._graphs.values()
    assert sum(tensor.ndim for tensor in graph.operands) == 4  # those three and the state


def test_a_graph_takes_tuples_and_refuses_gradients(device):
    net = Field().to(device)
    x = torch.randn(5, 3, device=device), torch.zeros(5, device=device)

    def f(t, state):
        return net(t, state[0]), state[0].sum(dim=1)

    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            ours = fastflow.solve(f, x, [0, 1], graph=True)
        with pytest.raises(ValueError, match="no gradients"):
            fastflow.solve(f, x, [0, 1], graph=True)
    torch.testing.assert_close(ours, fastflow.solve(f, x, [0, 1]))
    net.requires_grad_(False)
    torch.testing.assert_close(fastflow.solve(f, x, [0, 1], graph=True), ours)
    with pytest.raises(ValueError, match="no gradients"):
        fastflow.solve(f, x, torch.tensor([0.0, 1.0], requires_grad=True), graph=True)
