"""Packed copies of a head, kept between calls for as long as its weights stay the same."""

import weakref
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from operator import attrgetter

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastflow import backends
from fastflow.backends.adaptive import Adaptive
from fastflow.backends.base import Backend
from fastflow.head import Head
from fastflow.program import fold
from fastflow.result import Settings
from fastflow.solvers import schedule
from fastflow.weights import digest

MAX_PLANS = 8  # for each head; one takes a few megabytes
ADAPTIVE_NFE = 100  # a guess that sizes the batches, until dopri5 has counted

_version = attrgetter("_version")


@dataclass(frozen=True)
class Plan:
    backend: Backend
    settings: Settings
    device: torch.device
    dtype: torch.dtype

    @cached_property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"


class _Snapshot:
    """Tells in a few microseconds, with no device sync, whether a module's weights have changed."""

    def __init__(self, module: nn.Module) -> None:
        self.slots = [
            s.values() for m in module.modules() for s in (m._parameters, m._buffers) if s
        ]
        self.addresses = self._addresses()
        # Holding the storage keeps its address from being used again for other weights.
        self.held = [t.detach() for t in chain(*self.slots) if t is not None]
        self.counted = [t for t in self.held if not t.is_inference()]
        # Writes through `.data` or NumPy count no version, but on a CPU the values can be read.
        on_cpu = [t for t in self.held if t.is_cpu and t.is_contiguous()]
        self.probes = [t.view(-1)[:16].view(torch.uint8).numpy().data for t in on_cpu]
        self.contents = self._contents()
        self.digest: str | None = None
        self.plans: dict[tuple[object, ...], Plan] = {}
        _watch_optimisers()

    def is_current(self) -> bool:
        # In this order: a probe must not be read once its memory has moved.
        return self._addresses() == self.addresses and self._contents() == self.contents

    def _addresses(self) -> list[int]:
        return [t.data_ptr() for t in chain(*self.slots) if t is not None]

    def _contents(self) -> object:
        return list(map(_version, self.counted)), b"".join(self.probes)


@cache
def _watch_optimisers() -> None:
    """A fused optimiser writes to weights without counting a version."""

    def forget(optimiser: torch.optim.Optimizer, *_: object) -> None:
        stepped = {id(p) for group in optimiser.param_groups for p in group["params"]}
        for module in list(_snapshots):
            if not stepped.isdisjoint(map(id, module.parameters())):
                _snapshots.pop(module, None)

    register_optimizer_step_post_hook(forget)


_snapshots: "weakref.WeakKeyDictionary[nn.Module, _Snapshot]" = weakref.WeakKeyDictionary()


def _snapshot(module: nn.Module) -> _Snapshot:
    snapshot = _snapshots.get(module)
    if snapshot is None or not snapshot.is_current():
        snapshot = _snapshots[module] = _Snapshot(module)
    return snapshot


def weight_digests(model: nn.Module) -> dict[str, str]:
    """Of the head and the classifier. Each is computed again only after its weights change."""
    digests = {}
    for name, part in model.named_children():
        snapshot = _snapshot(part)
        digests[name] = snapshot.digest = snapshot.digest or digest(part)
    return digests


def plan(head: Head, solver: str, steps: int | None, backend: str, precision: str) -> Plan:
    if solver == "dopri5":
        return _make_plan(head, solver, steps, backend, precision)
    snapshot = _snapshot(head)
    key = (solver, steps, backend, precision)
    found = snapshot.plans.get(key)
    if found is None:
        found = _make_plan(head, solver, steps, backend, precision)
        # Replaced whole, as other threads may be reading it.
        snapshot.plans = dict([*snapshot.plans.items(), (key, found)][-MAX_PLANS:])
    return found


def _make_plan(head: Head, solver: str, steps: int | None, backend: str, precision: str) -> Plan:
    device = head.temperature.device
    if (
        precision == "auto"
        and head.temperature.dtype == torch.float64
        and backend in ("auto", "torch")
    ):
        precision = "float64"
    if solver == "dopri5":
        if backend not in ("auto", "torch") or steps is not None:
            raise ValueError("dopri5 picks its own steps, and runs on the torch backend alone")
        backend = "torch"
    chosen, precision = backends.choose(backend, precision, device, head.space.width)
    packed: Backend
    if solver == "dopri5":
        packed, nfe = Adaptive(head, device, precision), ADAPTIVE_NFE
    else:
        evaluations = schedule(head.method, solver, steps, max(head.space.sizes))
        packed, nfe = chosen(fold(head, evaluations), device, precision), len(evaluations.level)
    settings = Settings(chosen.name, precision, solver, nfe, nfe > 1 or not head.method.anchored)
    return Plan(
        packed, settings, device, torch.float64 if precision == "float64" else torch.float32
    )
