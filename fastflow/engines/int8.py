"""A classifier's ONNX graph in 8 bits: how it is made, and what a model keeps of it."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastflow.engines import sessions
from fastflow.snapshots import weight_digest

if TYPE_CHECKING:
    from fastflow.model import Model


class Quantised:
    """An int8 graph, and what is known of the classifier that it stands for."""

    def __init__(self, model: "Model", graph: bytes, shape: tuple[int, ...]) -> None:
        self.graph, self.shape, self.digest = graph, shape, hashlib.sha1(graph).hexdigest()
        self.weights = weight_digest(model.require_classifier(), model)
        self.outputs = self._outputs(model)

    def _outputs(self, model: "Model") -> Tensor:
        """Equal weights say nothing of activations and hooks."""
        image = torch.rand(1, *self.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            return torch.cat(model.encode(image.to(model.device)), dim=1).float().cpu()

    def stands_for(self, model: "Model") -> bool:
        if weight_digest(model.require_classifier(), model) != self.weights:
            return False
        outputs = self._outputs(model)
        # Looser for a model that has moved to a GPU, and its TF32.
        near = 1e-4 if model.device.type == "cpu" else 1e-2
        same_shape = outputs.shape == self.outputs.shape
        return same_shape and bool((outputs - self.outputs).norm() <= near * outputs.norm())

    def graph_for(self, model: "Model", shape: tuple[int, ...]) -> bytes:
        import onnx

        if not self.stands_for(model):
            raise ValueError("the classifier has changed since it was quantized: quantize it again")
        if shape != self.shape:
            raise ValueError(f"int8 is calibrated for images of shape {list(self.shape)} alone")
        # It may come from a stranger's file, so it gets no loops, plug-ins or other files.
        proto = onnx.load_from_string(self.graph)
        fields = [field for node in proto.graph.node for field in node.attribute]
        tensors = [*proto.graph.initializer, *(field.t for field in fields)]
        if (
            proto.functions
            or proto.graph.sparse_initializer
            or any(node.domain not in ("", "ai.onnx") for node in proto.graph.node)
            or any(
                f.HasField("g") or f.graphs or f.tensors or f.HasField("sparse_tensor")
                for f in fields
            )
            or any(tensor.external_data for tensor in tensors)
        ):
            raise ValueError("the int8 graph holds more than standard operators and their weights")
        return self.graph


def quantise(graph: bytes, batches: Iterable[np.ndarray]) -> bytes:
    """With one scale for each channel of weights, and activations' ranges from `batches`."""
    import onnx

    runtime = sessions.onnxruntime()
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
                reduce_range=sessions.saturates(),
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
        finally:
            logging.root.removeHandler(quiet)
        return sessions.without_paths(onnx.load(narrow)).SerializeToString()


def _worth_it(graph: Any) -> list[str]:
    """Products with weights, and what lies between them in a ReLU network.

    A transformer's residual stream has outliers that 8 bits cannot hold, and the last layer is
    too small to matter.
    """
    weights = {tensor.name for tensor in graph.initializer}
    rectified = {node.input[0] for node in graph.node if node.op_type == "Relu"}
    return [
        node.name
        for node in graph.node
        if node.op_type in ("Conv", "Relu", "Clip", "MaxPool", "Concat")
        or (node.op_type == "MatMul" and node.input[1] in weights)
        or (node.op_type == "Add" and node.output[0] in rectified)
    ]
