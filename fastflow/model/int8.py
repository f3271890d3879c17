"""What a model keeps of its classifier's 8-bit form."""

import hashlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastflow.common.weight_cache import weight_digest

if TYPE_CHECKING:
    from fastflow.model.model import Model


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
