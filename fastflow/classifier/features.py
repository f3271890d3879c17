"""Reads features and logits from the user's classifier without changing it."""

from collections import OrderedDict
from types import MethodType

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastflow.common.labels import listed
from fastflow.common.weights import OWN_FIELDS
from fastflow.head.space import Space

# One batch for the classifier holds about this many input values: 32 RGB images of 112 px on a CPU,
# whose activations then stay in its caches, and 256 of 224 px on an accelerator.
CPU_BATCH_VALUES = 32 * 3 * 112 * 112
GPU_BATCH_VALUES = 256 * 3 * 224 * 224

_HOOK = -1  # torch numbers hooks from 0


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside torch.compile, DataParallel and DDP, whose names are the saved ones."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return unwrap(module.module)
    return unwrap(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module


def final_layer(classifier: nn.Module, space: Space) -> tuple[str, int]:
    """The name and input width of the last layer that makes as many outputs as there are logits."""
    layers = [
        (name, layer.weight.shape[0], layer.weight.shape[1] * getattr(layer, "groups", 1))
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    for name, outputs, inputs in reversed(layers):
        if outputs in (space.width, space.short_width):
            return name, inputs
    last = f"its last, {layers[-1][0]!r}, has {layers[-1][1]}" if layers else "it has none at all"
    raise ValueError(
        f"the classifier has no linear layer with an output for each of the {space.width} classes: "
        f"{last}. Check classes=, name the layer that gives the features with feature_layer=, "
        "or pass probe=True if it returns features"
    )


def check_layer(classifier: nn.Module, name: str) -> None:
    if name not in dict(classifier.named_modules()):
        children = [child for child, _ in classifier.named_children()]
        raise ValueError(f"the classifier has no layer {name!r}: it has {listed(children, 20)}")


def run_tapped(
    classifier: nn.Module,
    batch: Tensor,
    layer: str,
    *,
    at_input: bool,
    training: bool | None = False,
) -> tuple[Tensor, Tensor]:
    """The features at the input or output of `layer`, and the logits.

    With `training=None`, each of the classifier's modules stays in the mode that it is in.
    """
    seen: list[Tensor] = []

    def watch(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        tapped = inputs[0] if at_input else output
        if not isinstance(tapped, Tensor):
            raise ValueError(f"the layer {layer!r} gives a {type(tapped).__name__}, not a tensor")
        seen.append(pool(tapped, channels_last=at_input and isinstance(target, nn.Linear)))

    # Dynamo cannot copy the module tree and has no need to: its hook is only ever in the trace.
    traced = torch.compiler.is_dynamo_compiling() and (
        training is None or all(module.training == training for module in classifier.modules())
    )
    twin = classifier if traced else stand_in(classifier, training)
    target = twin.get_submodule(layer)
    weight = next(classifier.parameters(), batch)
    if batch.ndim == 4:
        # One layout for every route, as it decides which convolution runs and so the rounding.
        # Not channels-last: a module that calls `view` would fail on it.
        batch = batch.contiguous()
    if traced:
        # Dynamo can follow neither `register_forward_hook` nor, in torch 2.11, a wrapped `forward`.
        hooks = target._forward_hooks
        target._forward_hooks = {**hooks, _HOOK: watch}
        try:
            output = twin(batch.to(weight.dtype))
        finally:
            target._forward_hooks = hooks
    else:
        # The tables that hold its hooks are the original's so far.
        state = vars(target)
        state |= {k: OrderedDict(state[k]) for k in OWN_FIELDS if isinstance(state.get(k), dict)}
        with nn.Module.register_forward_hook(target, watch):  # a scripted layer's own refuses
            output = twin(batch.to(weight.dtype))
    logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise TypeError(f"the classifier must return logits, not a {type(output).__name__}")
    if not seen:
        raise ValueError(f"the layer {layer!r} did not run: name another with feature_layer=")
    return seen[-1], logits


def stand_in(module: nn.Module, training: bool | None) -> nn.Module:
    """A copy of the module tree that shares its weights, with its own mode.

    Switching the user's module to eval and back would be seen by other threads that use it.
    """
    originals = list(module.modules())
    twins = {id(original): object.__new__(type(original)) for original in originals}

    def redirect(value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(redirect, value))
        if type(value) is dict:  # which may be a cache of the module's weights
            return {key: redirect(item) for key, item in value.items()}
        if isinstance(value, MethodType) and id(value.__self__) in twins:
            return MethodType(value.__func__, twins[id(value.__self__)])
        return twins.get(id(value), value)

    for original in originals:
        state = nn.Module.__getstate__(original)  # a copy, without compiled code
        object.__setattr__(twins[id(original)], "__dict__", state)
        state["training"] = original.training if training is None else training
        state["_modules"] = {key: redirect(child) for key, child in original._modules.items()}
        if type(original).__module__.startswith("torch.nn."):
            continue
        state.update(
            {key: redirect(value) for key, value in state.items() if key not in OWN_FIELDS}
        )
        if "_orig_mod" in state["_modules"]:  # compiled code is tied to the original
            state["forward"] = state["_modules"]["_orig_mod"].__call__
    twin = twins[id(module)]
    # A module with a train() of its own may freeze parts there, or empty its caches.
    if training is not None and any(type(m).train is not nn.Module.train for m in originals):
        twin.train()
        twin.train(training)
    return twin


def pool(features: Tensor, channels_last: bool) -> Tensor:
    """[images, width], averaged over pixels or tokens. A copy, as a ReLU may follow in place."""
    if features.ndim <= 2:
        return (features if features.ndim == 2 else features[:, None]).clone()
    _, first, second, *rest = features.shape
    # A square map followed by another size is Swin's layout.
    if not rest or channels_last or (first == second != rest[-1]):
        return features.flatten(1, -2).mean(dim=1)
    return features.flatten(2).mean(dim=2)


def batch_size_for(values_per_image: int, device: torch.device) -> int:
    budget = CPU_BATCH_VALUES if device.type == "cpu" else GPU_BATCH_VALUES
    return min(max(budget // values_per_image, 4), 1024)
