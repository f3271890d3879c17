"""Prepares the fastest engine that a CPU has for a classifier, and checks it."""

import logging
from contextlib import suppress
from typing import NamedTuple

from fastflow.engines import native, onnxruntime, tracing
from fastflow.engines.base import EXACT, Engine, Shape, Unfit, compare, probes
from fastflow.engines.measured import CONTRASTS, Measured, measure, more_probes
from fastflow.engines.native.lowering import lower
from fastflow.engines.native.steps import Program
from fastflow.head.rows import Encoded
from fastflow.model.model import Model

# How far the kernels may be from the classifier, as a share of the size of its output. In 16 bits
# they are within 0.2% for trained networks, and within 1% for deep ones with random weights.
TOLERANCES = {"float32": EXACT, "half": 0.03}
LEAST_WITHIN = 10  # of the twelve probes

log = logging.getLogger("fastflow")


class Prepared(NamedTuple):
    engine: Engine
    precision: str
    rounding: Measured | None = None  # unless the precision is float32


def prepare(model: Model, shape: Shape, precision: str, general: bool) -> Prepared:
    """The kernels, in the precision or else in float32. Otherwise ONNX Runtime in float32.

    `general` allows torch's exporter, which takes seconds and disturbs other threads.
    """
    try:
        traced = onnxruntime.trace_classifier(model, shape)
    except Unfit:
        if not general:
            raise
        return Prepared(onnxruntime.trace(model, shape, general=True)[1], "float32")
    try:
        program = _lower(traced, precision)
        if precision == "half":
            with suppress(Unfit):
                return _native(model, shape, program, "half")
        return _native(model, shape, program, "float32")
    except Unfit as why:
        log.info("the classifier does not run on the kernels: %s", why)
    return Prepared(onnxruntime.trace(model, shape, general=general, traced=traced)[1], "float32")


def prepare_int8(model: Model, shape: Shape) -> Prepared:
    """The kernels, or else the graph that `quantize` made."""
    try:
        if not model.trainable:
            raise Unfit("it is a graph")
        program = _lower(onnxruntime.trace_classifier(model, shape), "int8")
        return _native(model, shape, program, "int8")
    except Unfit as why:
        log.info("int8 does not run on the kernels: %s", why)
    graph = onnxruntime.OnnxRuntimeEngine(model.int8_graph(shape), model.preprocess)
    # Its ranges are those of the user's images, which it would clip a stark probe to.
    return Prepared(graph, "int8", measure(model, graph, probes(model, shape, len(CONTRASTS))))


def _lower(traced: tracing.Trace, precision: str) -> Program:
    if precision not in native.precisions():
        raise Unfit(f"they have no {precision} on this processor")
    return lower(traced)


def _native(model: Model, shape: Shape, program: Program, precision: str) -> Prepared:
    engine = native.NativeEngine(program, model.preprocess, precision)
    pixels = more_probes(model, shape)
    digest = native.digest(program, model.prepare(pixels))
    measured = measure(model, engine.set_limits, pixels, digest)
    if precision in TOLERANCES:
        # Three, as for every engine.
        first = (Encoded(*(t[:3] for t in own)) for own in (measured.found, measured.right))
        compare(model, next(first), next(first), TOLERANCES[precision])
    if precision == "half":
        right, found = measured.right.features, measured.found.features
        within = (found - right).norm(dim=1) <= TOLERANCES["half"] * right.norm(dim=1)
        if within.sum() < LEAST_WITHIN:  # its margin would send every image back
            raise Unfit("the classifier magnifies rounding too much for 16 bits")
    return Prepared(engine, precision, measured if engine.narrow else None)
