"""Records work on a GPU as CUDA graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Its graphs share their memory, so one's outputs must be copied before another runs."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that does `run`'s work again, and the tensors that it then fills."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
            run()  # libraries compile and plan on a first call, which a graph cannot hold
            # Other threads may go on using the device meanwhile.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                outputs = run()
        current.wait_stream(self.stream)
        return graph.replay, outputs
