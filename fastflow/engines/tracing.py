"""Traces a classifier, where a trace can stand for it."""

import io
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from fastflow.classifier.features import stand_in
from fastflow.engines.base import Encoded, Unfit
from fastflow.model.model import Model

OPSET = 18
EXPORTER = "torch.onnx._internal.torchscript_exporter"
HOOKED = "it has forward hooks, which a trace would not call"
# torch's tracers keep their state in globals.
LOCK = threading.RLock()

# What hands a tensor's values to Python, or lets them decide a shape.
READERS = {
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__", "item"),
    *("allclose", "data_ptr", "equal", "is_nonzero", "numpy", "tolist"),
    *("argwhere", "masked_select", "nonzero", "unique"),
}


class Encoder(nn.Module):
    """`Model.encode` as a module of its own, so that a tracer sets no mode on the user's."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model: Any = stand_in(model, training=False)
        self.training = False

    def forward(self, images: Tensor) -> Encoded:
        # Under any mode, MultiheadAttention leaves its fused path, which has no ONNX form.
        with BaseTorchFunctionMode():
            return tuple(output.float() for output in self.model.encode(images))


class _Sealed(Tensor):
    """A tensor whose values, and those of all that is made from it, Python may not see."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
        if name in READERS or masked:
            raise Unfit(f"what it runs depends on the image, which it reads with {name}")
        return super().__torch_function__(func, types, args, kwargs)


def has_hooks(classifier: nn.Module) -> bool:
    return any(m._forward_hooks or m._forward_pre_hooks for m in classifier.modules())


def reference(model: Model, pixels: Tensor) -> Encoded:
    """The classifier's own output. It is unfit if a trace would miss some of what it does.

    A comparison of outputs cannot show that: a branch on the pixels may be taken by one image in
    a thousand.
    """
    if has_hooks(model.require_classifier()):
        raise Unfit(HOOKED)
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        outputs = model.encode(model.prepare(pixels).as_subclass(_Sealed))
    return tuple(output.as_subclass(Tensor) for output in outputs)


def to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str]) -> bytes:
    """An ONNX graph whose first axis is free in every input and output."""
    graph = io.BytesIO()
    with (
        LOCK,
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        # A failure would print its whole graph to standard output, where predictions go.
        patch.object(torch._C, "_jit_onnx_log", lambda *_: None),
        # This step is for custom operators, and its import of onnx would take half of the time.
        patch(f"{EXPORTER}.onnx_proto_utils._add_onnxscript_fn", lambda graph, _: graph),
    ):
        # The tracing exporter takes a tenth of a second, where the newer one takes several.
        torch.onnx.export(
            module,
            tuple(tensor.clone() for tensor in inputs.values()),
            graph,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "images"} for name in (*inputs, *outputs)},
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    return graph.getvalue()
