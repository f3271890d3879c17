"""What was worked out from a module, kept for as long as the module stays the same."""

import weakref
from functools import cache
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastflow.common.weights import OWN_FIELDS, digest

# Writes through `.data` or NumPy count no version, so some values of each tensor are compared: all
# of them would take as long as an image does. The last layer, whose rows are classes that users do
# edit one at a time, is read in every row.
SAMPLES = 16

_version = attrgetter("_version")


class Snapshot:
    """Tells in microseconds whether a module has changed.

    `whole` also watches its layers, their attributes and their hooks, as users change those too
    in a classifier.
    """

    def __init__(self, module: nn.Module, whole: bool) -> None:
        modules, self.module = list(module.modules()), weakref.ref(module)
        watched = modules if whole else []
        self.tables = [t for m in watched for t in (vars(m), m._modules) if t]
        fields = [(t, key) for t in self.tables for key in t if key not in OWN_FIELDS]
        self.homes, self.keys = [t for t, _ in fields], [key for _, key in fields]
        self.hooks = [t for m in watched for t in (m._forward_hooks, m._forward_pre_hooks)]
        self.structure = self._structure()

        self.slots: list[Any] = [
            s.values() for m in modules for s in (m._parameters, m._buffers) if s
        ]
        self.slots.append([t[key] for t, key in fields if isinstance(t[key], Tensor)])
        self.addresses = self._addresses()
        # Holding the storage keeps its address from being used again for other weights.
        self.held = [t.detach() for t in chain(*self.slots) if t is not None]
        self.counted = [t for t in self.held if not t.is_inference()]
        layers = [m for m in modules if isinstance(m, nn.Linear | nn.Conv2d)]
        last = {t.data_ptr() for layer in layers[-1:] for t in layer.parameters()}
        samples = [_sample(t, t.data_ptr() in last) for t in self.held if t.numel()]
        self.memory, self.offsets = _host_memory([t for t in samples if t.is_cpu])
        self.contents = self._contents()
        self.remote = [t for t in samples if t.is_cuda]
        self.remote_contents = torch.cat(self.remote) if self.remote else None

        self.digest: str | None = None
        self.kept: dict[Any, Any] = {}
        _watch_optimisers()

    def is_current(self, wait: bool = True) -> bool:
        """Without `wait`, values on a GPU are not read."""
        try:
            if self.tables and self._structure() != self.structure:
                return False
        except (RuntimeError, ValueError):  # an array was replaced, and has no truth value
            return False
        # In this order: a value must not be read once its memory has moved.
        if self._addresses() != self.addresses or self._contents() != self.contents:
            return False
        if not wait or self.remote_contents is None or torch.cuda.is_current_stream_capturing():
            return True
        return torch.cat(self.remote).equal(self.remote_contents)

    def keep(self, key: Any, value: Any, most: int) -> None:
        # Replaced whole, as other threads may be reading it.
        self.kept = dict([*self.kept.items(), (key, value)][-most:])

    def _structure(self) -> object:
        sizes = list(map(len, self.tables)), list(chain(*filter(None, self.hooks)))
        return sizes, list(map(dict.get, self.homes, self.keys))

    def _addresses(self) -> list[int]:
        return [t.data_ptr() for t in chain(*self.slots) if t is not None]

    def _contents(self) -> object:
        return list(map(_version, self.counted)), self.memory.take(self.offsets).tobytes()


def _sample(tensor: Tensor, every_row: bool) -> Tensor:
    """A view of 32-bit words, evenly spread over the tensor's memory, whatever its layout."""
    size = tensor.element_size()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * size // 4
    stop = min(start + -(-span * size // 4), tensor.untyped_storage().nbytes() // 4)
    count = tensor.shape[0] if every_row else SAMPLES if tensor.ndim > 1 else SAMPLES // 4
    step = max(1, (stop - start) // count) | (size == 8)  # odd, to meet both halves of a double
    words = torch.empty(0, dtype=torch.int32, device=tensor.device)
    return words.set_(tensor.untyped_storage(), start, (-((start - stop) // step),), (step,))


def _host_memory(views: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """One array over all of them, and their places in it, so that one call reads them all."""
    places = [t.data_ptr() // 4 + t.stride(0) * np.arange(len(t)) for t in views if len(t)]
    if not places:
        return np.empty(0, np.int32), np.empty(0, np.intp)
    words = np.concatenate(places)
    first = int(words.min())
    layout = {
        "data": (4 * first, False),
        "shape": (int(words.max()) - first + 1,),
        "typestr": "<i4",
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3})), words - first


@cache
def _watch_optimisers() -> None:
    """A fused optimiser writes to weights without counting a version."""

    def forget(optimiser: torch.optim.Optimizer, *_: object) -> None:
        stepped = {id(p) for group in optimiser.param_groups for p in group["params"]}
        for module in list(latest):
            if not stepped.isdisjoint(map(id, module.parameters())):
                latest.pop(module, None)

    register_optimizer_step_post_hook(forget)


latest: "weakref.WeakKeyDictionary[nn.Module, Snapshot]" = weakref.WeakKeyDictionary()


def snapshot(module: nn.Module, owner: nn.Module | None = None, wait: bool = True) -> Snapshot:
    """A classifier's is watched whole, and lives only as long as the model that is its `owner`."""
    key = module if owner is None else owner
    found = latest.get(key)
    if found is None or found.module() is not module or not found.is_current(wait):
        found = latest[key] = Snapshot(module, whole=owner is not None)
    return found


def weight_digest(module: nn.Module, owner: nn.Module | None = None) -> str:
    """It is computed again only after the module changes."""
    found = snapshot(module, owner, wait=False)
    found.digest = found.digest or digest(module)
    return found.digest
