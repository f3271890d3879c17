"""Builds a module without its weights, and stops a builder that asks for too much else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastflow.limits import MAX_RECIPE_BYTES, MAX_RECIPE_TENSORS, check_limit

_BYTES = "the memory in bytes that the classifier's recipe needs beside its weights"


def sketch(build: Callable[[], nn.Module]) -> nn.Module:
    with _Weightless() as mode:
        module = build()
    saved = module.state_dict()
    unsaved = sum(t.nbytes for name, t in module.named_buffers() if t.is_meta and name not in saved)
    check_limit(_BYTES, mode.bytes + unsaved, MAX_RECIPE_BYTES)
    return module


class _Weightless(TorchDispatchMode):
    """Allocates no weights. Unlike the meta device, it leaves a builder's arithmetic real."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        real = not any(isinstance(t, Tensor) and t.is_meta for t in tree_leaves(args))
        if func._schema.is_mutable or func.is_view:
            return func(*args, **kwargs) if real or func.is_view else args[0]
        self.tensors += 1
        check_limit(
            "the number of tensors in the classifier's recipe", self.tensors, MAX_RECIPE_TENSORS
        )
        if _READS_VALUES.isdisjoint(func.tags):
            device = {"device": torch.device("meta")} if "device" in kwargs else {}
            planned = func(*tree_map_only(Tensor, lambda t: t.to("meta"), args), **kwargs | device)
            if not real or func is torch.ops.aten.empty.memory_format:
                return planned
            self.bytes += sum(t.nbytes for t in tree_leaves(planned) if isinstance(t, Tensor))
            check_limit(_BYTES, self.bytes, MAX_RECIPE_BYTES)
        return func(*args, **kwargs)


_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
