"""Chooses how each step multiplies, and packs its weights for one precision and instruction set."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from fastflow.backends import cpu
from fastflow.engines.native.steps import (
    AXES,
    VECTOR,
    Kind,
    Math,
    Program,
    Step,
    View,
    aligned,
    readable,
)

MATHS = {"float32": Math.FLOAT32, "half": Math.INT16, "int8": Math.INT8}
PER_WORD = {Math.FLOAT32: 1, Math.INT16: 2, Math.INT8: 4}
# Beside infinity, for each side of a tile. csrc/cpu/engine/winograd.h has the same.
POINTS = {2: (0, 1, -1), 4: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))}

# A core with AVX-512, in cycles: for a word times a word, to fetch a word of weights that L2 does
# not hold, to narrow a value, and for a value of Winograd's transforms.
MULTIPLY, FETCH, NARROW, TRANSFORM = 1 / 32, 0.4, 0.12, 0.2
CACHED_WORDS = 2**17


def pack(program: Program, precision: str, isa: str) -> list[Step]:
    steps = [_choose(step, MATHS[precision]) for step in program.steps]
    sizes = [_packed_words(step, isa) for step in steps]
    # In one piece, which NumPy asks to have in huge pages.
    rooms = np.split(aligned(sum(sizes), np.uint32), np.cumsum(sizes)[:-1])
    return [_pack(step, isa, room) for step, room in zip(steps, rooms, strict=True)]


def _choose(step: Step, narrowest: Math) -> Step:
    if step.kind is Kind.MATMUL:
        return replace(step, math=min(narrowest, Math.INT16))
    if step.kind is not Kind.CONVOLUTION:
        return step
    plain = (step.window, step.stride, step.dilation) == ((3, 3), (1, 1), (1, 1))
    ways = [(own, 0) for own in Math if own <= narrowest]
    if plain and step.source[2] >= VECTOR:
        # A tile of 4 would magnify the error of 8 bits too much.
        ways += [(own, tile) for own, _ in ways for tile in POINTS if (own, tile) != (Math.INT8, 4)]
    own, tile = min(ways, key=lambda way: cycles(step, *way))
    return replace(step, kind=Kind.WINOGRAD if tile else step.kind, math=own, tile=tile)


def cycles(step: Step, own: Math, tile: int) -> float:
    """Of a convolution, for each image. Two share the weights: between one alone and a batch."""
    (lines, columns, outputs), depth = step.sizes[-3:], step.source[2]
    outputs = -(-outputs // VECTOR) * VECTOR
    if tile:
        matrices, rows = (tile + 2) ** 2, -(-lines // tile) * -(-columns // tile)
    else:
        matrices, rows, depth = 1, lines * columns, depth * math.prod(step.window)
    words = matrices * depth * outputs / PER_WORD[own]
    around = (own is not Math.FLOAT32) * NARROW * (depth + outputs / 2 + 4 * VECTOR)
    around += bool(tile) * TRANSFORM * (depth + outputs)
    fetching = words * FETCH * (words > CACHED_WORDS)
    return words * rows * MULTIPLY + fetching / 2 + matrices * rows * around


def _packed_words(step: Step, isa: str) -> int:
    if step.kind not in (Kind.CONVOLUTION, Kind.WINOGRAD):
        return 0
    depth = step.source[2] * (1 if step.tile else math.prod(step.window))
    matrices = (step.tile + 2) ** 2 if step.tile else 1
    return matrices * cpu._cpu.packed_words(isa, step.math, depth, step.sizes[-1])


def _pack(step: Step, isa: str, room: np.ndarray) -> Step:
    bias = None if step.bias is None else readable(step.bias)
    if step.weights is None:
        gain = None if step.gain is None else readable(step.gain)
        return replace(step, gain=gain, bias=bias)
    weights = step.weights * step.gain[:, None, None, None]
    if step.kind is Kind.DEPTHWISE:
        width = -(-len(weights) // VECTOR) * VECTOR
        taps = aligned(weights[0].size * width).reshape(-1, width)
        taps[:, : len(weights)] = weights.reshape(len(weights), -1).T
        view = View(taps, 0, 0, 0, (0,) * (AXES - 2) + (width, 1))
        return replace(step, y=view, weights=None, gain=None, bias=bias)
    if step.tile:
        # In torch, as NumPy's own threads would go on spinning.
        with torch.autocast("cpu", enabled=False):
            points = _to_points(step.tile) @ torch.from_numpy(weights.reshape(-1, 9)).T
        matrices = points.numpy().reshape(-1, *weights.shape[:2])
    else:
        matrices = weights.transpose(0, 2, 3, 1).reshape(1, len(weights), -1)
    cpu._cpu.pack(isa, step.math, matrices.transpose(0, 2, 1), room)
    return replace(step, weights=room, gain=None, bias=bias)


@cache
def _to_points(tile: int) -> torch.Tensor:
    """[points², 9]: a window's polynomial at each point, over that point's Lagrange factor."""
    points = POINTS[tile]
    rows = [
        np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points
    ] + [np.array([0, 0, 1])]
    return torch.from_numpy(np.kron(rows, rows).astype(np.float32))
