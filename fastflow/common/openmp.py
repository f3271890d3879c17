"""The threads that torch and the `cpu` backend share, which must leave room for ONNX Runtime."""

import ctypes
import sys
import threading
from functools import cache
from typing import Any

import torch

# Starting the threads again can take a millisecond or more, in which one thread does this many.
LONE_EVALUATIONS = 1000


class _Team(threading.local):
    """Each thread that calls OpenMP has one of its own."""

    stopped = False


_team = _Team()


@cache
def _pause() -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return getattr(library, "omp_pause_resource_all", lambda kind: None)


def stop() -> None:
    """After their work, the threads would spin on their cores for some milliseconds."""
    _pause()(1)  # omp_pause_soft
    _team.stopped = True


def threads_for(evaluations: float) -> int:
    """For so many evaluations of the UNet, or work that takes as long."""
    if _team.stopped:
        _team.stopped = False
        if evaluations <= LONE_EVALUATIONS:
            return 1
    return torch.get_num_threads()
