"""What is made from a module's weights, kept for as long as the module stays the same.

A write through `.data` or NumPy leaves no trace but the values, so each job reads them all. Once a
cache is frozen, only what torch records is watched: versions, addresses, layers and attributes.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastflow.common.weights import OWN_FIELDS, checksum, digest

T = TypeVar("T")

MAX_ENTRIES = 8  # for each module; one may hold a copy of its weights

_version = attrgetter("_version")


class WeightCache:
    """For one state of one module. `weight_cache` gives the current one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.entries: dict[Hashable, Any] = {}
        self.frozen = False
        self._checksum: object = None
        self._digest: str | None = None
        self._watch: _Watch | None = _Watch(module, self)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The entry for `key`. If it comes from the weights' values, `make` calls `seal` first."""
        if (found := self.entries.get(key)) is None:
            found = make()
            # Replaced whole, as other threads may be reading it.
            self.entries = dict([*self.entries.items(), (key, found)][-MAX_ENTRIES:])
        return found

    def seal(self) -> None:
        """Note the weights' values, before something is made from them."""
        if self._checksum is None and (watch := self._watch):
            self._checksum = checksum(watch.tensors)

    def digest(self) -> str:
        if self._digest is None:
            self.seal()
            self._digest = digest(self.module())  # type: ignore[arg-type]
        return self._digest

    def is_current(self, read: bool | None) -> bool:
        watch = self._watch
        if watch is None or watch.has_changed():
            return False
        reads = not self.frozen if read is None else read
        if self._checksum is None or not reads:
            return True
        # While the caller records a CUDA graph, no value can be read.
        if watch.on_gpu and torch.cuda.is_current_stream_capturing():
            return True
        return checksum(watch.tensors) == self._checksum

    def drop(self) -> None:
        self._watch, self.entries = None, {}


class _Watch:
    """Tells in microseconds whether torch has recorded a change of a module."""

    def __init__(self, module: nn.Module, owner: WeightCache) -> None:
        modules = list(module.modules())
        self.tables = [t for m in modules for t in (vars(m), m._modules)]
        fields = [(t, key) for t in self.tables for key in t if key not in OWN_FIELDS]
        self.homes, self.keys = [t for t, _ in fields], [key for _, key in fields]
        self.hooks = [t for m in modules for t in (m._forward_hooks, m._forward_pre_hooks)]
        slots = [slot for m in modules for slot in (m._parameters, m._buffers)]
        # Few of these tables hold anything, so it is quick to see when one more does.
        self.spare = [t for t in (*slots, *self.tables) if not t]
        self.tables = list(filter(None, self.tables))
        attributes = [home[key] for home, key in fields]
        self.held: list[Iterable[Any]] = [slot.values() for slot in slots if slot]
        self.held.append([value for value in attributes if isinstance(value, Tensor)])
        for value in attributes:
            inside: Any = value.values() if isinstance(value, dict) else value
            if isinstance(value, list | tuple | dict) and any(map(torch.is_tensor, inside)):
                self.held.append(inside)
        self.tensors = tensors = [t for t in chain(*self.held) if isinstance(t, Tensor)]
        self.counted = [t for t in tensors if not t.is_inference()]
        self.on_gpu = any(t.is_cuda for t in tensors)
        self.state = self._state()
        watching = weakref.ref(owner)

        def drop(_: object) -> None:
            if alive := watching():
                alive.drop()

        # Freed memory may come back with other weights in it. This also frees the copies on a
        # device that the module has left.
        self.storages = [weakref.ref(t.untyped_storage(), drop) for t in tensors]

    def has_changed(self) -> bool:
        try:
            return self._state() != self.state
        except (RuntimeError, ValueError):  # an array was replaced, and has no truth value
            return True

    def _state(self) -> object:
        return (
            list(map(len, self.tables)),
            list(map(dict.get, self.homes, self.keys)),
            list(chain(*filter(None, self.hooks))),
            list(map(id, chain(*self.held))),
            list(map(Tensor.data_ptr, self.tensors)),
            any(self.spare),
            list(map(_version, self.counted)),
        )


_caches: "weakref.WeakKeyDictionary[nn.Module, WeightCache]" = weakref.WeakKeyDictionary()


def weight_cache(
    module: nn.Module, owner: nn.Module | None = None, *, read: bool | None = None
) -> WeightCache:
    """The module's cache: a new one if the module has changed.

    Args:
        owner: What the cache lives no longer than, for a module that may refer to itself.
        read: Whether to read the values: by default, unless the cache is frozen. Without that,
            nothing that comes from them may be taken from the cache, or put into it.
    """
    key = module if owner is None else owner
    found = _caches.get(key)
    if found is None or found.module() is not module or not found.is_current(read):
        found = _caches[key] = WeightCache(module)
    return found


def freeze(found: WeightCache) -> None:
    """Stop reading the values for each job."""
    _watch_optimisers()
    found.seal()
    found.frozen = True


@cache
def _watch_optimisers() -> None:
    """A fused optimiser writes to weights without counting a version."""

    def thaw(optimiser: torch.optim.Optimizer, *_: object) -> None:
        stepped = {id(p) for group in optimiser.param_groups for p in group["params"]}
        for found in list(_caches.values()):
            module = found.frozen and found.module()
            if isinstance(module, nn.Module) and stepped & set(map(id, module.parameters())):
                found.frozen = False

    register_optimizer_step_post_hook(thaw)
