"""The backends, and the choice between them."""

import torch

from fastflow.backends.base import Backend
from fastflow.backends.cpu import Cpu
from fastflow.backends.cuda import Cuda
from fastflow.backends.reference import Reference
from fastflow.backends.triton import Triton

# Fastest first.
BACKENDS: dict[str, type[Backend]] = {b.name: b for b in (Cuda, Triton, Cpu, Reference)}


def check_names(name: str, precision: str) -> None:
    known = dict.fromkeys(["auto", *(p for b in BACKENDS.values() for p in b.precisions), "int8"])
    if precision not in known:
        raise ValueError(f"unknown precision {precision!r}: choose from {', '.join(known)}")
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from auto, {', '.join(BACKENDS)}")


def choose(
    name: str, precision: str, device: torch.device, state: int
) -> tuple[type[Backend], str]:
    """The backend and the precision to use. One asked for by name runs or raises."""
    check_names(name, precision)
    candidates = [
        b for b in BACKENDS.values() if (b.verified if name == "auto" else b.name == name)
    ]
    reasons = []
    for backend in candidates:
        if precision not in ("auto", *backend.precisions):
            reason: str | None = f"its precisions are {' and '.join(backend.precisions)}"
        elif backend.max_state and state > backend.max_state:
            reason = f"it takes up to {backend.max_state} classes, and the model has {state}"
        else:
            reason = backend.missing(device)
        if reason is None:
            return backend, backend.precisions[0] if precision == "auto" else precision
        reasons.append(f"backend {backend.name!r} cannot run: {reason}")
    raise ValueError("; ".join(reasons))
