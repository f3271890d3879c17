"""What a model keeps of its classifier's 8-bit form."""

from typing import NamedTuple

from torch import Tensor

from fastflow.common.onnx import check_standard


class Identity(NamedTuple):
    """What tells one classifier from another."""

    digest: str  # of its weights, which say nothing of its activations and hooks
    outputs: Tensor  # for one fixed image
    exact: bool  # not on a GPU, with its TF32


class Quantised:
    """An int8 graph, and the classifier that it stands for."""

    def __init__(self, graph: bytes, shape: tuple[int, ...], source: Identity) -> None:
        self.graph, self.shape, self.source = graph, shape, source

    def stands_for(self, classifier: Identity) -> bool:
        ours, theirs = self.source.outputs, classifier.outputs
        if classifier.digest != self.source.digest or ours.shape != theirs.shape:
            return False
        return bool((ours - theirs).norm() <= (1e-4 if classifier.exact else 1e-2) * theirs.norm())

    def graph_for(self, classifier: Identity, shape: tuple[int, ...]) -> bytes:
        import onnx

        if not self.stands_for(classifier):
            raise ValueError(
                "the classifier has changed since it was quantized, or the layers that the head "
                "reads have: quantize it again"
            )
        if shape != self.shape:
            raise ValueError(f"int8 is calibrated for images of shape {list(self.shape)} alone")
        check_standard(onnx.load_from_string(self.graph), "the int8 graph")
        return self.graph
