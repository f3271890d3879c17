"""Compiles the Triton kernel for real GPUs, which needs none, and checks that it fits them."""

import sys

import pytest
import torch

from fastflow.backends.triton import Triton, pick_tile
from fastflow.head.program import fold
from fastflow.head.solvers import schedule
from tests.triton_builds import shared_memory, without_the_interpreter

SHARED_BYTES = {86: 99 * 1024, 90: 227 * 1024}
# architecture, classes, precision, images, draws: each tile, where it needs the most memory.
CASES = [
    (90, 32, "half", 1024, 100),
    (90, 32, "half", 100_000, 1),
    (86, 32, "half", 100_000, 1),
    (86, 128, "half", 1, 1),
    (86, 128, "float32", 1, 1),
]


def shared_bytes(architecture, classes, precision, images, n):
    from fastflow.kernels.head import solve
    from tests.heads import random_model

    head = random_model((classes,), 8).head
    program = fold(head, schedule(head.method, "single", None, classes))
    backend = Triton(program, torch.device("cpu"), precision)
    limits = (132, SHARED_BYTES[architecture])
    constants = backend.options(*pick_tile(images, n, backend.padded, backend.half, *limits))
    narrow = "*fp16" if backend.half else "*fp32"
    pointers = [narrow] + ["*fp32"] * 4 + [narrow] * 6 + ["*fp32"] * 4
    return shared_memory(solve, pointers + ["i32"] * 4 + ["fp32"] * 2, constants, architecture)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
def test_every_tile_compiles_and_fits_in_shared_memory(request):
    code = f"from {__name__} import *\nfor case in CASES: print(shared_bytes(*case))"
    output = without_the_interpreter(code, request)
    for case, used in zip(CASES, output.split(), strict=True):
        assert 0 < int(used) <= SHARED_BYTES[case[0]], case
