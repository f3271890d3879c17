"""The kernels' interface: their variants, their argument and their grids. It mirrors csrc/cuda."""

from ctypes import Structure, c_float, c_uint32, c_void_p
from typing import NamedTuple

from fastflow.head.network import GATE_WIDTHS

GATES = sum(GATE_WIDTHS)
WARPGROUP = 128
TILE_ROWS = 64
CLUSTER = 2
SHARED_BYTES = 227 * 1024
# The images, gates and features that a block of `condition` takes at once.
BLOCK_IMAGES = 32
BLOCK_GATES = 128
SLAB = 256
# Two tiles of a wider state leave too little shared memory for the weights.
MAX_PAIRED_STATE = 32
# Rows are numbered in 32 bits, the empty ones of the last cluster included.
MAX_ROWS = 2**31


class Job(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("features", "logits", "noise")),
        *((name, c_void_p) for name in ("conditioning", "draws", "posteriors")),
        *((name, c_uint32) for name in ("images", "n", "noise_rows")),
        *((name, c_uint32) for name in ("width", "state", "evaluations")),
        *((name, c_float) for name in ("noise_weight", "prior_weight")),
        *((name, c_void_p) for name in ("gate_weight", "gate_bias", "columns")),
        *((name, c_void_p) for name in ("first", "trunk", "last", "table")),
    )


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    threads: int
    shared_bytes: int


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    padded: int  # the state's width
    consumers: int  # tiles in a block: 1 is the low-latency schedule, and 2 the throughput one

    def defines(self) -> list[str]:
        return [f"-DPADDED={self.padded}", f"-DCONSUMERS={self.consumers}"]

    def launches(self, images: int, n: int) -> tuple[Launch, Launch]:
        conditioning = -(-images // BLOCK_IMAGES), GATES // BLOCK_GATES + 1
        clusters = -(-images * n // (CLUSTER * self.consumers * TILE_ROWS))
        return (
            Launch("condition", conditioning, 2 * WARPGROUP, 2 * BLOCK_IMAGES * SLAB),
            Launch(
                "solve", (CLUSTER * clusters, 1), (self.consumers + 1) * WARPGROUP, SHARED_BYTES
            ),
        )


def pad_state(width: int) -> int:
    """The narrowest wgmma that holds the state."""
    return max(8, 1 << (width - 1).bit_length())


def pick_variant(padded: int, rows: int, processors: int) -> Variant:
    """A tile has a multiprocessor's tensor cores to itself for as long as there are enough."""
    crowded = rows > TILE_ROWS * processors
    return Variant(padded, 2 if crowded and padded <= MAX_PAIRED_STATE else 1)
