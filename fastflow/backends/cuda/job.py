"""The kernels' interface: their variants, their argument and their grids. It mirrors csrc/cuda."""

from ctypes import Structure, c_float, c_uint32, c_void_p
from functools import lru_cache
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
# A launch and the filling of its pipelines, in evaluations. An estimate: 7 µs against 14.
LAUNCH_COST = 0.5


class Turns(NamedTuple):
    """The work of one launch of `solve`. A batch is the draws that one cluster holds.

    Turns go round `batches` of them, and each takes its batch `length` evaluations further.
    """

    first: int
    first_batch: int
    batches: int
    length: int


class Job(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("features", "logits", "noise")),
        *((name, c_void_p) for name in ("conditioning", "draws", "posteriors", "paused")),
        *((name, c_uint32) for name in ("images", "n", "noise_rows")),
        ("turns", c_uint32 * len(Turns._fields)),
        *((name, c_uint32) for name in ("width", "state", "evaluations")),
        *((name, c_float) for name in ("noise_weight", "prior_weight")),
        *((name, c_void_p) for name in ("gate_weight", "gate_bias", "columns")),
        *((name, c_void_p) for name in ("first", "trunk", "last", "table", "steps")),
    )


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    turns: Turns = Turns(0, 0, 0, 0)


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    padded: int  # the state's width
    # A block's tiles in the UNet: 1 for low latency, 2 for throughput, and 0 if there is no UNet.
    consumers: int

    def defines(self) -> list[str]:
        return [f"-DPADDED={self.padded}", f"-DCONSUMERS={self.consumers}"]


@lru_cache(1024)
def plan(
    variant: Variant, images: int, n: int, evaluations: int, processors: int
) -> tuple[Launch, ...]:
    """A job's launches, in order."""
    if not variant.consumers:
        states = 3 * 4 * TILE_ROWS * variant.padded  # x, y and the log prior, in float32
        return (Launch("anchor", (-(-images * n // TILE_ROWS), 1), WARPGROUP, states),)
    conditioning = -(-images // BLOCK_IMAGES), GATES // BLOCK_GATES + 1
    batches = -(-images * n // (CLUSTER * variant.consumers * TILE_ROWS))
    threads = (variant.consumers + 1) * WARPGROUP
    return (
        Launch("condition", conditioning, 2 * WARPGROUP, 2 * BLOCK_IMAGES * SLAB),
        *(
            Launch("solve", (CLUSTER * clusters, 1), threads, SHARED_BYTES, turns)
            for clusters, turns in share_out(batches, evaluations, max(1, processors // CLUSTER))
        ),
    )


def share_out(batches: int, evaluations: int, wave: int) -> list[tuple[int, Turns]]:
    """The clusters and the turns of each launch, on a GPU that runs `wave` clusters at once.

    A last wave that is nearly empty would take as long as a full one. So its batches join those
    of the wave before, and all take short turns, in launches of one full wave each.
    """
    sharing = wave + batches % wave

    def count(length: int) -> int:
        return sharing * -(-evaluations // length)

    length = min(range(1, evaluations + 1), key=lambda k: -(-count(k) // wave) * (k + LAUNCH_COST))
    if batches < wave or sharing == wave or length == evaluations:
        return [(batches, Turns(0, 0, batches, evaluations))]
    whole = batches - sharing
    launches = [(whole, Turns(0, 0, whole, evaluations))] if whole else []
    return launches + [
        (min(wave, count(length) - first), Turns(first, whole, sharing, length))
        for first in range(0, count(length), wave)
    ]


def pad_state(width: int) -> int:
    """The narrowest wgmma that holds the state."""
    return max(8, 1 << (width - 1).bit_length())


def pick_variant(padded: int, rows: int, processors: int, unet: bool = True) -> Variant:
    """A tile has a multiprocessor's tensor cores to itself for as long as there are enough."""
    if not unet:
        return Variant(padded, 0)
    crowded = rows > TILE_ROWS * processors
    return Variant(padded, 2 if crowded and padded <= MAX_PAIRED_STATE else 1)
