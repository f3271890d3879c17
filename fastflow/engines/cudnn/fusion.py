"""Rewrites a classifier's traced graph for a GPU. What matches no pattern stays as it is."""

import copy
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fastflow.engines import tracing
from fastflow.engines.cudnn.stem import Entrance, Stem
from fastflow.model.model import Model

aten = torch.ops.aten


def fuse(model: Model, example: Tensor, dtype: torch.dtype, stem: bool) -> fx.GraphModule:
    """A module from what `read_batch` gives to features and logits, with weights of its own."""
    module = _trace(model, example, dtype)
    _fold_norms(module)
    _fuse_activations(module)
    for node in _calls(module, aten.conv2d.default, *_FUSED):
        if (weight := _constant(module, node.args[1])) is not None:
            _set_constant(module, node, 1, weight.to(memory_format=torch.channels_last))
    _add_entrance(module, model, dtype, stem)
    module.graph.eliminate_dead_code()
    return fx.GraphModule(module, module.graph)  # which keeps only the weights that are used


_FUSED = (aten.cudnn_convolution_relu.default, aten.cudnn_convolution_add_relu.default)


def _trace(model: Model, example: Tensor, dtype: torch.dtype) -> fx.GraphModule:
    encoder = copy.deepcopy(tracing.Encoder(model)).requires_grad_(False)
    for layer in encoder.modules():
        # A variance may be beyond float16, although what it folds into is not.
        if not isinstance(layer, _BatchNorm):
            layer._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)
    inputs = (example.to(dtype).contiguous(),)
    with tracing.LOCK, warnings.catch_warnings(action="ignore"):
        program = torch.export.export(encoder, inputs, dynamic_shapes=({0: torch.export.Dim.AUTO},))
        # With no operation in place, nodes can be moved and layouts changed freely.
        module = program.run_decompositions({}).module(check_guards=False)
    module.graph.set_codegen(fx.graph.CodeGen())
    for node in _calls(module, aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    for node in _calls(module, aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    return module


def _calls(module: fx.GraphModule, *targets: Any) -> Iterator[fx.Node]:
    return (node for node in list(module.graph.nodes) if node.target in targets)


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = zip((argument.name for argument in schema), node.args, strict=False)
    return (
        {argument.name: argument.default_value for argument in schema} | dict(given) | node.kwargs
    )


def _only_user(node: fx.Node, target: Callable[..., Any]) -> fx.Node | None:
    users = [user for user in node.users if user.users or user.op == "output"]
    return users[0] if len(users) == 1 and users[0].target is target else None


def _constant(module: nn.Module, node: Any) -> Any:
    is_weight = isinstance(node, fx.Node) and node.op == "get_attr"
    return operator.attrgetter(node.target)(module) if is_weight else None


def _set_constant(module: fx.GraphModule, node: fx.Node, position: int, value: Tensor) -> None:
    name = f"{node.name}_argument{position}"
    if name not in module._buffers:
        with module.graph.inserting_before(node):
            module.register_buffer(name, None)
            module._buffers[name] = value
            node.update_arg(position, module.graph.get_attr(name))
    module._buffers[name] = value


def _fold_norms(module: fx.GraphModule) -> None:
    for conv in _calls(module, aten.conv2d.default):
        conv.args, conv.kwargs = tuple(_arguments(conv).values()), {}
        norm = _only_user(conv, aten._native_batch_norm_legit_no_training.default)
        if norm is None or not (output := _only_user(norm, operator.getitem)) or output.args[1]:
            continue
        own = _arguments(norm)
        names = ("running_mean", "running_var", "weight", "bias")
        nodes = [*conv.args[1:3], *(own[name] for name in names)]
        if any(node is not None and _constant(module, node) is None for node in nodes):
            continue
        weight, *rest = (_constant(module, node) for node in nodes)
        wide: list[Any] = [t if t is None else t.float() for t in rest]
        bias, mean, variance, gain, shift = wide
        folded = fuse_conv_bn_weights(weight.float(), bias, mean, variance, own["eps"], gain, shift)
        for position, value in enumerate(folded, start=1):
            _set_constant(module, conv, position, value.detach().to(weight.dtype))
        output.replace_all_uses_with(conv)
        module.graph.erase_node(output)
        for unused in [*norm.users, norm]:
            module.graph.erase_node(unused)


def _fuse_activations(module: fx.GraphModule) -> None:
    """Convolution → ReLU and convolution → add → ReLU each become one cuDNN call."""
    for conv in _calls(module, aten.conv2d.default):
        x, weight, bias, *geometry, groups = _arguments(conv).values()
        if groups != 1 or conv.meta["val"].ndim != 4:
            continue  # torch's own depthwise kernels are the faster ones
        geometry = [list(pair) * (2 // len(pair)) for pair in geometry]
        add = _only_user(conv, aten.add.Tensor)
        if not (relu := _only_user(add or conv, aten.relu.default)):
            continue
        if add is None:
            target, arguments = _FUSED[0], (x, weight, bias, *geometry, 1)
        else:
            other = add.args[add.args[0] is conv]
            if add.kwargs or other is conv or _kind(other) != _kind(conv):
                continue
            target, arguments = _FUSED[1], (x, weight, other, 1, bias, *geometry, 1)
        relu.target, relu.args = target, arguments
        for node in filter(None, (add, conv)):
            module.graph.erase_node(node)


def _kind(node: Any) -> object:
    """Shape and type. The batch size is a symbol, which only text compares without a guard."""
    value = getattr(node, "meta", {}).get("val")
    return isinstance(value, Tensor) and (str(value.shape), value.dtype)


def _add_entrance(module: fx.GraphModule, model: Model, dtype: torch.dtype, stem: bool) -> None:
    """Normalise the pixels, along with the first convolution, ReLU and pool if they match."""
    (pixels,) = module.graph.find_nodes(op="placeholder")
    entrance: nn.Module = Entrance(model.preprocess, dtype, model.device)
    # What reads only the batch size may take it from anywhere.
    readers = [user for user in pixels.users if user.target is not aten.sym_size.int]
    conv = readers[0] if len(readers) == 1 and readers[0].target is _FUSED[0] else None
    pool = conv and _only_user(conv, aten.max_pool2d.default)
    if stem and conv and pool:
        own = _arguments(conv)
        own |= {name: _constant(module, own[name]) for name in ("weight", "bias")}
        if Stem.fits(own, _arguments(pool)):
            entrance, readers = Stem(entrance, own), []
    module.add_submodule("entrance", entrance)
    with module.graph.inserting_after(pixels):
        entered = module.graph.call_module("entrance", (pixels,))
    for reader in readers:
        reader.replace_input_with(pixels, entered)
    if isinstance(entrance, Stem) and pool:
        pool.replace_all_uses_with(entered)
