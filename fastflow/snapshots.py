"""What was worked out from a module, kept for as long as the module stays the same."""

import weakref
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastflow.backbone import _OWN as OWN
from fastflow.head import Head
from fastflow.weights import digest

_version = attrgetter("_version")


class Snapshot:
    """Tells in microseconds, with no device sync, whether a module has changed."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self.slots = [s.values() for m in modules for s in (m._parameters, m._buffers) if s]
        self.addresses = self._addresses()
        # Holding the storage keeps its address from being used again for other weights.
        self.held = [t.detach() for t in chain(*self.slots) if t is not None]
        self.counted = [t for t in self.held if not t.is_inference()]
        # Writes through `.data` or NumPy count no version, but on a CPU the values can be read.
        on_cpu = [t for t in self.held if t.is_cpu and t.is_contiguous()]
        self.probes = [t.view(-1)[:16].view(torch.uint8).numpy().data for t in on_cpu]
        self.contents = self._contents()
        # Users also replace a classifier's layers, set their attributes and hook into them.
        watched = [] if isinstance(module, Head) else modules
        self.tables = [t for m in watched for t in (vars(m), m._modules) if t]
        fields = [(t, key) for t in self.tables for key in t if key not in OWN]
        self.homes, self.keys = [t for t, _ in fields], [key for _, key in fields]
        self.hooks = [t for m in watched for t in (m._forward_hooks, m._forward_pre_hooks)]
        self.structure = self._structure()
        self.digest: str | None = None
        self.kept: dict[Any, Any] = {}
        _watch_optimisers()

    def is_current(self) -> bool:
        try:
            if self.tables and self._structure() != self.structure:
                return False
        except (RuntimeError, ValueError):  # an array was replaced, and has no truth value
            return False
        # In this order: a probe must not be read once its memory has moved.
        return self._addresses() == self.addresses and self._contents() == self.contents

    def keep(self, key: Any, value: Any, most: int) -> None:
        # Replaced whole, as other threads may be reading it.
        self.kept = dict([*self.kept.items(), (key, value)][-most:])

    def _structure(self) -> object:
        sizes = list(map(len, self.tables)), list(chain(*filter(None, self.hooks)))
        return sizes, list(map(dict.get, self.homes, self.keys))

    def _addresses(self) -> list[int]:
        return [t.data_ptr() for t in chain(*self.slots) if t is not None]

    def _contents(self) -> object:
        return list(map(_version, self.counted)), b"".join(self.probes)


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


def snapshot(module: nn.Module) -> Snapshot:
    found = latest.get(module)
    if found is None or not found.is_current():
        found = latest[module] = Snapshot(module)
    return found


def weight_digest(module: nn.Module) -> str:
    """It is computed again only after the module changes."""
    found = snapshot(module)
    found.digest = found.digest or digest(module)
    return found.digest
