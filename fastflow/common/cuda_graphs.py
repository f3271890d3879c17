"""Records work on a GPU as CUDA graphs."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastflow.common.locks import Lock

T = TypeVar("T")
Work = Callable[..., Sequence[Tensor]]

# Batches are padded to a size of four significant bits: 48 sizes up to 256, with 4% to spare on
# average. The graphs share one pool of memory, and the oldest goes when there are too many.
SIZE_BITS = 4
MAX_GRAPHS = 128

_capturing = Lock()  # torch allows one capture at a time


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
            own = torch.cuda.current_stream()
            try:
                # Other threads may go on using the device meanwhile.
                with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                    outputs = run()
            finally:
                torch.cuda.set_stream(own)  # which a failed capture does not return to
        return graph.replay, outputs

    def wait(self) -> None:
        """Until what this thread has replayed is done."""
        torch.cuda.current_stream(self.stream.device).synchronize()


def padded_size(rows: int) -> int:
    step = 1 << max(0, rows.bit_length() - SIZE_BITS)
    return -(-rows // step) * step


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    work: Work  # kept because the graph points into its weights


class BatchGraphs:
    """Replays functions of a batch of any size, whose rows do not affect each other."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.recorder, self.lock = device, Recorder(device), Lock()
        self.buffers: dict[Hashable, Tensor] = {}
        self.graphs: dict[Hashable, _Graph] = {}

    def replay(self, name: Hashable, work: Work, batch: Tensor, *whole: Tensor) -> list[Tensor]:
        """`work(batch, *whole)`. One `name` stands for one function, and one shape of `whole`."""
        count = len(batch)
        dtype = torch.float32 if batch.is_floating_point() else batch.dtype
        key = name, padded_size(count), dtype
        with self.lock:
            with torch.inference_mode():
                if key not in self.graphs:
                    inputs = self._buffer(key[1], batch.shape[1:], dtype), *map(torch.clone, whole)
                    self._record(key, work, inputs)
                graph = self.graphs[key]
                graph.inputs[0][:count].copy_(batch, non_blocking=True)
                for own, given in zip(graph.inputs[1:], whole, strict=True):
                    own.copy_(given)
                graph.replay()
            outputs = [output[:count].clone() for output in graph.outputs]
            self.recorder.wait()  # the next caller may be on another stream
        return outputs

    def _buffer(self, rows: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        room = 1 << (rows - 1).bit_length()
        if (room, dtype) not in self.buffers:
            self.buffers[room, dtype] = torch.zeros(room, *shape, dtype=dtype, device=self.device)
        return self.buffers[room, dtype][:rows]

    def _record(self, key: Hashable, work: Work, inputs: Sequence[Tensor]) -> None:
        with torch.autocast(self.device.type, enabled=False):
            replay, outputs = self.recorder.record(lambda: work(*inputs))
        if len(self.graphs) == MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[key] = _Graph(replay, inputs, outputs, work)
