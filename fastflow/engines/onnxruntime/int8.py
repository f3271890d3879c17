"""Makes the 8-bit form of a classifier's ONNX graph."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastflow.common.onnx import onnxruntime, open_session, saturates


def quantise(graph: bytes, batches: Sequence[np.ndarray]) -> bytes:
    """With one scale for each channel of weights, and activations' ranges from `batches`."""
    import onnx

    runtime = onnxruntime()
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder:
        folded, narrow = Path(folder, "folded.onnx"), Path(folder, "int8.onnx")
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(folded), 3
        runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        feeds = ({"images": batch} for batch in batches)
        # It gives advice through the root logger, which would set that logger up.
        quiet = logging.NullHandler()
        logging.root.addHandler(quiet)
        try:
            quantization.quantize_static(
                folded,
                narrow,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                nodes_to_quantize=_worth_it(onnx.load(folded).graph),
                per_channel=True,
                # The eighth bit halves the error, but slows an x86 processor without VNNI.
                reduce_range=saturates(),
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
        finally:
            logging.root.removeHandler(quiet)
        return _unbiased(narrow.read_bytes(), graph, batches)


def _unbiased(narrow: bytes, exact: bytes, batches: Sequence[np.ndarray]) -> bytes:
    """Takes the features' mean error off them. A reader would add it up over thousands of taps."""
    import onnx

    means = []
    for graph in (exact, narrow):
        session = open_session(graph, 1)
        found = [session.run(["features"], {"images": batch})[0] for batch in batches]
        means.append(np.concatenate(found).mean(axis=0))
    proto = onnx.load_from_string(narrow)
    for names in (names for node in proto.graph.node for names in (node.input, node.output)):
        names[:] = ["biased" if name == "features" else name for name in names]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(means[0] - means[1], "unbias"))
    proto.graph.node.append(onnx.helper.make_node("Add", ["biased", "unbias"], ["features"]))
    return proto.SerializeToString()


def _worth_it(graph: Any) -> list[str]:
    """Products with weights, and what lies between them in a ReLU network.

    A transformer's residual stream has outliers that 8 bits cannot hold, and the last layer is
    too small to matter. What only pools the taps stays in float32.
    """
    needed = {"logits"}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
    weights = {tensor.name for tensor in graph.initializer}
    rectified = {node.input[0] for node in graph.node if node.op_type == "Relu"}
    return [
        node.name
        for node in graph.node
        if node.output[0] in needed
        if node.op_type in ("Conv", "Relu", "Clip", "MaxPool", "Concat")
        or (node.op_type == "MatMul" and node.input[1] in weights)
        or (node.op_type == "Add" and node.output[0] in rectified)
    ]
