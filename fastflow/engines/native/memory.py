"""Gives each buffer its place in the working memory, and each operand its `View`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fastflow.engines.native.builder import buffer_of, merged_axes
from fastflow.engines.native.steps import AXES, VECTOR, Kind, Layout, Program, Step, View, readable

# Images go one at a time up to the last step that writes more floats than this, half of a usual L2.
LARGE = 2**17
# The others go together, up to this many and as far as they fit in this many floats.
GROUP, GROUP_FLOATS = 8, 2**21


def plan(steps: list[Step], outputs: list[Tensor], buffers: Mapping[int, Tensor]) -> Program:
    early = 1 + max((i for i, step in enumerate(steps) if step.out.numel() > LARGE), default=0)
    owner, lives = _lives(steps, outputs, buffers)
    sizes = {own: -(-buffers[own].numel() // VECTOR) * VECTOR for own in lives}
    # What an early step leaves for later ones is there from the start, as the next image comes.
    late = {own: (first * (first >= early), last) for own, (first, last) in lives.items()}
    places, image_floats = _allocate({k: v for k, v in late.items() if v[1] >= early}, sizes)
    offsets, early_floats = _allocate({k: v for k, v in lives.items() if k not in places}, sizes)

    def view(x: Tensor, strides: Sequence[int]) -> View:
        padded = (0,) * (AXES - len(strides)) + tuple(strides)
        if buffer_of(x) not in buffers:
            span = 1 + sum(
                (size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)
            )
            return View(readable(x.as_strided([span], [1])), 0, 0, 0, padded)
        own, offset = owner[buffer_of(x)], int(x.storage_offset())
        if own in offsets:
            return View(None, offsets[own] + offset, 0, 0, padded)
        return View(None, early_floats + offset, places[own], buffers[own].numel(), padded)

    placed = []
    for step in steps:
        given = {
            name: x for name in ("out", "x", "y", "z") if (x := getattr(step, name)) is not None
        }
        shape, strides = list(step.out.shape), [x.stride() for x in given.values()]
        if step.kind is Kind.MAP and step is not steps[0]:
            shape, strides = merged_axes(list(given.values()))
        elif step.kind is Kind.CONVOLUTION or step.kind is Kind.DEPTHWISE:
            strides = [_map_strides(x) for x in given.values()]
        fields: dict[str, Any] = dict(zip(given, map(view, given.values(), strides), strict=True))
        for name in ("weights", "gain", "bias", "bounds"):
            if (values := getattr(step, name)) is not None:
                fields[name] = np.asarray(values)
        placed.append(replace(step, sizes=(1,) * (AXES - len(shape)) + tuple(shape), **fields))
    group = 1 if early == len(steps) else max(1, min(GROUP, GROUP_FLOATS // image_floats))
    results = [(view(x, ()), x.numel()) for x in outputs]
    return Program(placed, results, Layout(early, group, early_floats, image_floats))


def _map_strides(x: Tensor) -> tuple[int, ...]:
    """The kernels step from one line or image to the next by the stride of a column."""
    if x.ndim == 3 and x.shape[1] == 1:
        pixel = x.stride(0) if len(x) > 1 else x.untyped_storage().nbytes() // 4
        return pixel, pixel, 1
    return x.stride()


def _lives(
    steps: list[Step], outputs: list[Tensor], buffers: Mapping[int, Tensor]
) -> tuple[dict[int, int], dict[int, tuple[int, int]]]:
    """The buffer that holds each one, and the first and last step of those that hold any."""
    lives: dict[int, tuple[int, int]] = {}
    uses: list[Iterable[Any]] = [(step.out, step.x, step.y, step.z) for step in steps]
    for i, operands in enumerate([*uses, outputs]):
        for own in (buffer_of(x) for x in operands if x is not None and buffer_of(x) in buffers):
            lives[own] = lives.get(own, (i, i))[0], i
    owner = {own: own for own in lives}
    for i, step in enumerate(steps):
        if step.z is None or step.kind is Kind.MAP or step.adds_last:
            continue
        # A sum goes where its residual was, which is in the cache.
        out, old = buffer_of(step.out), owner[buffer_of(step.z)]
        read = {owner[buffer_of(x)] for x in (step.x, step.y) if x is not None}
        if lives[old][1] == i and old not in read and buffers[old].numel() == step.out.numel():
            owner[out], lives[old] = old, (lives[old][0], lives.pop(out)[1])
    return owner, lives


def _allocate(
    lives: Mapping[int, tuple[int, int]], sizes: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """The lowest place that is free for each buffer's life, and the floats that they all take."""
    places: dict[int, int] = {}
    live: list[int] = []
    for own in sorted(lives, key=lives.__getitem__):
        live = sorted((k for k in live if lives[k][1] >= lives[own][0]), key=places.__getitem__)
        place = 0
        for other in live:
            if place + sizes[own] <= places[other]:
                break
            place = places[other] + sizes[other]
        places[own] = place
        live.append(own)
    return places, max((place + sizes[own] for own, place in places.items()), default=0)
