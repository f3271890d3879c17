"""Records work on a GPU as CUDA graphs."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_capturing = threading.Lock()  # torch allows one capture at a time


class Recorder:
    """Its graphs share their memory, so one's outputs must be copied before another runs."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that does `run`'s work again, and the tensors that it then fills."""
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self.stream.device):
            # Libraries compile and plan on a first call, which a graph cannot hold. It runs on the
            # caller's stream, so that cuBLAS makes the graph's workspace in the graph's own pool.
            run()
            # Other threads may go on using the device meanwhile.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                outputs = run()
        return graph.replay, outputs
