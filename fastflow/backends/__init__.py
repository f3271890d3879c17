"""The backends, and the choice between them."""

from functools import cache

import torch

from fastflow.backends.base import Backend
from fastflow.backends.cpu import Cpu
from fastflow.backends.cuda import Cuda
from fastflow.backends.qualify import CHECKS
from fastflow.backends.reference import Reference
from fastflow.backends.triton import Triton
from fastflow.common import qualification

# Fastest first.
BACKENDS: dict[str, type[Backend]] = {b.name: b for b in (Cuda, Triton, Cpu, Reference)}
# `cuda` stays out until its tests have passed on a real Hopper card.
AUTO: tuple[type[Backend], ...] = (Triton, Cpu, Reference)
PRECISIONS = dict.fromkeys(["auto", *(p for b in BACKENDS.values() for p in b.precisions), "int8"])


def check_names(name: str, precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}: choose from {', '.join(PRECISIONS)}")
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from auto, {', '.join(BACKENDS)}")


def choose(
    name: str, precision: str, device: torch.device, state: int, *, wait: bool = False
) -> tuple[type[Backend], str]:
    """The backend and the precision to use. One asked for by name runs or raises.

    "auto" takes a GPU kernel once its check has passed on the card, and `wait` waits for that.
    """
    check_names(name, precision)
    if name == "auto":
        for backend, own in _kernels(precision, device, state):
            if qualification.passed(CHECKS[backend][own], device, wait=wait):
                return backend, own
    reasons = []
    for backend in _UNCHECKED if name == "auto" else (BACKENDS[name],):
        reason = (_kernel_unfit if backend in CHECKS else _unfit)(backend, precision, device, state)
        if reason is None:
            return backend, _own(backend, precision)
        reasons.append(f"backend {backend.name!r} cannot run: {reason}")
    raise ValueError("; ".join(reasons))


def _own(backend: type[Backend], precision: str) -> str:
    return backend.precisions[0] if precision == "auto" else precision


def _unfit(backend: type[Backend], precision: str, device: torch.device, state: int) -> str | None:
    if precision != "auto" and precision not in backend.precisions:
        return f"its precisions are {' and '.join(backend.precisions)}"
    if backend.max_state and state > backend.max_state:
        return f"it takes up to {backend.max_state} classes, and the model has {state}"
    return backend.missing(device)


_kernel_unfit = cache(_unfit)  # which looks for packages and compilers on disk
_UNCHECKED = tuple(backend for backend in AUTO if backend not in CHECKS)


@cache
def _kernels(precision: str, device: torch.device, state: int) -> list[tuple[type[Backend], str]]:
    """Those that "auto" takes if they pass their checks."""
    kernels = [backend for backend in AUTO if backend in CHECKS and device.type == "cuda"]
    return [(b, _own(b, precision)) for b in kernels if not _unfit(b, precision, device, state)]
