"""Packed copies of a head, kept between calls for as long as its weights stay the same."""

from dataclasses import dataclass
from functools import cached_property

import torch

from fastflow import backends
from fastflow.backends.adaptive import Adaptive
from fastflow.backends.base import Backend
from fastflow.common.weight_cache import snapshot
from fastflow.head.network import Head
from fastflow.head.program import fold
from fastflow.head.solvers import schedule
from fastflow.sampler.result import Provenance

MAX_PLANS = 8  # for each head; one takes a few megabytes
ADAPTIVE_NFE = 100  # a guess that sizes the batches, until dopri5 has counted


@dataclass(frozen=True)
class Plan:
    backend: Backend
    settings: Provenance
    device: torch.device
    dtype: torch.dtype

    @cached_property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"


def plan(head: Head, solver: str, steps: int | None, backend: str, precision: str) -> Plan:
    if solver == "dopri5":
        return _make_plan(head, solver, steps, backend, precision)
    known = snapshot(head, wait=False)
    key = (solver, steps, backend, precision)
    found = known.kept.get(key)
    if found is None:
        found = _make_plan(head, solver, steps, backend, precision)
        known.keep(key, found, MAX_PLANS)
    return found


def _make_plan(head: Head, solver: str, steps: int | None, backend: str, precision: str) -> Plan:
    device = head.temperature.device
    # These two are the classifier's precisions, and the head takes the best that it has.
    if precision == "int8" or (precision, backend, device.type) == ("half", "auto", "cuda"):
        precision = "auto"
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
    settings = Provenance(chosen.name, precision, solver, nfe, nfe > 1 or not head.method.anchored)
    return Plan(
        packed, settings, device, torch.float64 if precision == "float64" else torch.float32
    )
