"""Rewrites a classifier's traced graph for a GPU. What matches no pattern stays as it is."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.operator_schemas import normalize_function
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fastflow.engines import tracing
from fastflow.engines.cudnn.stem import Entrance, Stem
from fastflow.model.model import Model

aten = torch.ops.aten

FUSED = (aten.cudnn_convolution_relu.default, aten.cudnn_convolution_add_relu.default)
# For a 7 x 7 kernel in channels-last, the fused call is reported to be 17 times slower than the
# two that it replaces: https://github.com/pytorch/pytorch/issues/68506
MAX_FUSED_KERNEL = 5


def fuse(model: Model, example: Tensor, dtype: torch.dtype, stem: bool) -> fx.GraphModule:
    """A module from what `read_batch` gives to features and logits, with weights of its own."""
    module = _trace(model, example, dtype)
    _fold_norms(module)
    _add_entrance(module, model, dtype, stem)
    _fuse_activations(module)
    for node in _calls(module, aten.conv2d.default, *FUSED):
        if (weight := _constant(module, node.args[1])) is not None:
            _set_constant(module, node, 1, weight.to(memory_format=torch.channels_last))
    module.graph.eliminate_dead_code()
    return fx.GraphModule(module, module.graph)  # which keeps only the weights that are used


def _trace(model: Model, example: Tensor, dtype: torch.dtype) -> fx.GraphModule:
    encoder = copy.deepcopy(tracing.Encoder(model)).requires_grad_(False)
    for layer in encoder.modules():
        # A variance may be beyond float16, although what it folds into is not.
        if not hasattr(layer, "num_batches_tracked"):
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                tensor.data = tensor.to(dtype) if tensor.is_floating_point() else tensor
    # With no operation in place, nodes can be moved and layouts changed freely.
    graph, constants = tracing.trace(encoder, [example.to(dtype).contiguous()])
    module = fx.GraphModule(constants, graph)
    for node in _calls(module, aten.view.default):
        node.target = aten.reshape.default
    for node in _calls(module, aten.view_as.default):
        node.target = aten.reshape_as.default
    return module


def _calls(module: fx.GraphModule, *targets: Any) -> Iterator[fx.Node]:
    return (node for node in list(module.graph.nodes) if node.target in targets)


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    op: Any = node.target
    found: Any = normalize_function(op, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    return found.kwargs


def _only_user(node: fx.Node, target: Callable[..., Any]) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None


def _constant(module: nn.Module, node: Any) -> Any:
    is_weight = isinstance(node, fx.Node) and node.op == "get_attr"
    return getattr(module, node.target) if is_weight else None


def _set_constant(module: fx.GraphModule, node: fx.Node, position: int, value: Tensor) -> None:
    name = f"{node.name}_argument{position}"
    module.register_buffer(name, value)
    with module.graph.inserting_before(node):
        constant = module.graph.get_attr(name)
    constant.meta.update(shape=tuple(value.shape), dtype=value.dtype)
    node.update_arg(position, constant)


def _fold_norms(module: fx.GraphModule) -> None:
    for conv in _calls(module, aten.conv2d.default):
        conv.args, conv.kwargs = tuple(_arguments(conv).values()), {}
        norm = _only_user(conv, aten.batch_norm.default)
        if norm is None or (own := _arguments(norm))["training"]:
            continue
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
        norm.replace_all_uses_with(conv)
        module.graph.erase_node(norm)


def _dense(conv: fx.Node) -> dict[str, Any] | None:
    """The arguments of a convolution with one group. torch's own depthwise kernels are faster."""
    own = _arguments(conv)
    own |= {key: list(own[key]) * (2 // len(own[key])) for key in ("stride", "padding", "dilation")}
    return own if own["groups"] == 1 and len(conv.meta["shape"]) == 4 else None


def _fuse_activations(module: fx.GraphModule) -> None:
    """Convolution → ReLU and convolution → add → ReLU each become one cuDNN call."""
    for conv in _calls(module, aten.conv2d.default):
        if not (own := _dense(conv)):
            continue
        x, weight, bias, *geometry = own.values()
        if max(weight.meta["shape"][2:]) > MAX_FUSED_KERNEL:
            continue
        add = _only_user(conv, aten.add.Tensor)
        if not (relu := _only_user(add or conv, aten.relu.default)):
            continue
        if add is None:
            target, arguments = FUSED[0], (x, weight, bias, *geometry)
        else:
            other = add.args[add.args[0] is conv]
            if add.kwargs or other is conv or getattr(other, "meta", None) != conv.meta:
                continue
            target, arguments = FUSED[1], (x, weight, other, 1, bias, *geometry)
        relu.target, relu.args = target, arguments
        for node in filter(None, (add, conv)):
            module.graph.erase_node(node)


def _add_entrance(module: fx.GraphModule, model: Model, dtype: torch.dtype, stem: bool) -> None:
    """Normalise the pixels, along with the first convolution, ReLU and pool if they match."""
    (pixels,) = module.graph.find_nodes(op="placeholder")
    entrance: nn.Module = Entrance(model.preprocess, dtype, model.device)
    # What reads only the batch size may take it from anywhere.
    readers = [user for user in pixels.users if user.target is not aten.sym_size.int]
    conv = readers[0] if len(readers) == 1 and readers[0].target is aten.conv2d.default else None
    relu = conv and _only_user(conv, aten.relu.default)
    pool = relu and _only_user(relu, aten.max_pool2d.default)
    if stem and conv and pool and (own := _dense(conv)):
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
