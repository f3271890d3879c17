"""A head and a solver, packed for a backend and kept for as long as the head stays the same."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch

from fastflow import backends
from fastflow.backends.adaptive import Adaptive
from fastflow.backends.base import Backend
from fastflow.backends.cpu import Cpu, cost
from fastflow.backends.reference import Reference
from fastflow.common.weight_cache import WeightCache
from fastflow.head.network import Head
from fastflow.head.program import Program, fold
from fastflow.head.solvers import schedule
from fastflow.sampler.result import Provenance

ADAPTIVE_NFE = 100  # a guess that sizes the batches, until dopri5 has counted


@dataclass(frozen=True)
class Plan:
    backend: Backend
    provenance: Provenance
    device: torch.device
    dtype: torch.dtype
    mean_needs_draws: bool  # or else it is the prior, whatever the noise
    cost: float  # of one draw on a CPU, in evaluations of the UNet

    @cached_property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"


def plan(
    weights: WeightCache,
    solver: str,
    steps: int | None,
    backend: str,
    precision: str,
    *,
    wait: bool = False,
) -> Plan:
    """For the head that `weights` is of. With `wait`, a GPU's kernels are qualified first."""
    key = solver, steps, backend, precision
    known: Plan | None = weights.entries.get(key)
    if known and known.on_cpu:
        return known
    head = cast(Head, weights.module())
    device, adaptive = head.temperature.device, solver == "dopri5"
    if adaptive and (backend not in ("auto", "torch") or steps is not None):
        raise ValueError("dopri5 picks its own steps, and runs on the torch backend alone")
    asked = "torch" if adaptive else backend
    chosen, precision = backends.choose(asked, precision, device, head.space.width, wait=wait)

    def around(packed: Backend, program: Program, nfe: int) -> Plan:
        spread = len(program.table) > 1 or not head.method.anchored
        dtype = torch.float64 if precision == "float64" else torch.float32
        provenance = Provenance(chosen.name, precision, solver, nfe, spread, unet=program.unet)
        evidence = program.table[0, 1].item()
        each = cost(program) * nfe / program.nfe  # dopri5 takes more steps than its table has
        return Plan(packed, provenance, device, dtype, program.unet or evidence != 0, each)

    def pack() -> Plan:
        if (asked, chosen, precision, device.type) == ("auto", Reference, "float32", "cpu"):
            why = f"the cpu backend cannot run: {Cpu.missing(device)}"
            warnings.warn(f"the head runs in plain torch, as {why}", stacklevel=1)
        weights.seal()
        program = fold(head, schedule(head.method, solver, steps, head.space.sizes))
        return around(chosen(program, device, precision), program, program.nfe)

    if adaptive:
        dopri5 = Adaptive(head, device, precision)
        return around(dopri5, dopri5.program, ADAPTIVE_NFE)
    # On a GPU, the choice changes when a kernel passes its check.
    return weights.get(key if device.type == "cpu" else (key, chosen), pack)
