"""Works on the user's classifier without changing it, and pools its features."""

import math
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastflow.common.weights import OWN_FIELDS
from fastflow.head.reader import Tap
from fastflow.head.space import Space

# One batch for the classifier holds about this many input values: 32 RGB images of 112 px on a CPU,
# whose activations then stay in its caches, and 256 of 224 px on an accelerator.
CPU_BATCH_VALUES = 32 * 3 * 112 * 112
GPU_BATCH_VALUES = 256 * 3 * 224 * 224
MOST_EXTRA_TOKENS = 9  # a class token and eight registers


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside torch.compile, DataParallel and DDP, whose names are the saved ones."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return unwrap(module.module)
    return unwrap(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module


def final_layer(classifier: nn.Module, space: Space) -> tuple[str, int]:
    """The name and input width of the last declared layer with an output for each logit.

    It is for a library's architecture, before it can be run.
    """
    layers = [
        (name, layer.weight.shape[0], layer.weight.shape[1] * getattr(layer, "groups", 1))
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    for name, outputs, inputs in reversed(layers):
        if outputs in (space.width, space.short_width):
            return name, inputs
    raise ValueError(f"the classifier has no linear layer with {space.width} outputs")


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


def pool(features: Tensor, channels_last: bool | None) -> Tensor:
    """Averaged over pixels or tokens. A copy, as a ReLU may follow in place."""
    if features.ndim <= 2:
        return features.clone()
    if channels_last is None:  # format version 1 took a square map before another size for Swin's
        _, first, second, *rest = features.shape
        channels_last = not rest or first == second != rest[-1]
    return features.flatten(1, -2).mean(dim=1) if channels_last else features.flatten(2).mean(dim=2)


def first_tensor(output: Any) -> Tensor | None:
    """What a layer returns, or the first of several things, if that is a tensor."""
    parts = list(output.values()) if isinstance(output, Mapping) else output
    found = parts[0] if isinstance(parts, tuple | list) and parts else parts
    return found if isinstance(found, Tensor) else None


def as_map(output: Tensor, axes: str, images: Sequence[int]) -> Tensor:
    """[images, channels, height, width], for a batch of that shape.

    Tokens beside those of the patches, such as a class token, are taken to come first.
    """
    if axes == "NC":
        return output[:, :, None, None]
    if "T" not in axes:
        return output if axes == "NCHW" else output.permute(0, 3, 1, 2)
    tokens = output if axes == "NTC" else output.permute(*(axes.index(axis) for axis in "NTC"))
    count, sides = int(tokens.shape[1]), images[-2:] if len(images) == 4 else (1, 1)
    rows, columns = _token_grid(count, *map(int, sides))
    return tokens[:, count - rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def _token_grid(count: int, height: int, width: int) -> tuple[int, int]:
    """That of the smallest square patch which fits, or else one in the image's proportions."""
    patch = 1
    while (height // patch) * (width // patch) > count:
        patch += 1
    rows, columns = height // patch, width // patch
    if max(count - MOST_EXTRA_TOKENS, 2) <= rows * columns:
        return rows, columns
    rows = min(count, max(1, int(math.sqrt(count * height / width))))
    return rows, count // rows


def pool_tap(tensor: Tensor, tap: Tap, images: Sequence[int]) -> Tensor:
    """[images, tap.width], with the channels outermost."""
    return coarsen(_to_grid(as_map(tensor, tap.axes, images), tap.fine), tap)


def _to_grid(maps: Tensor, grid: int) -> Tensor:
    """In equal windows that may hang over the edge, as an engine pools those many times faster.

    A few small sides, such as 5 and 9, have none.
    """
    sides = [int(side) for side in maps.shape[2:]]
    windows = [-(-side // grid) for side in sides]
    margins = [(window * grid - side + 1) // 2 for window, side in zip(windows, sides, strict=True)]
    if any(2 * margin > window for margin, window in zip(margins, windows, strict=True)):
        return adaptive_avg_pool2d(maps, grid)
    return avg_pool2d(maps, windows, windows, margins, False, False)


def coarsen(cells: Tensor, tap: Tap) -> Tensor:
    """From [images, channels, side, side], on the tap's fine grid or on one between."""
    same = cells.shape[-1] == tap.grid
    return (cells if same else adaptive_avg_pool2d(cells, tap.grid)).flatten(1)


def batch_size_for(values_per_image: int, device: torch.device) -> int:
    budget = CPU_BATCH_VALUES if device.type == "cpu" else GPU_BATCH_VALUES
    return min(max(budget // values_per_image, 4), 1024)
