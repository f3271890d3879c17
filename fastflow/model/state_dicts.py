"""Finds a classifier's weights in a checkpoint, whatever else a training script saved there."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastflow.common.labels import listed
from fastflow.common.weights import load_weights, plain_name
from fastflow.model.torch_files import read_torch_file

# Among several sets of weights that fit, as timm chooses.
PREFERRED_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")
OPTIONAL = "num_batches_tracked"  # torch loads BatchNorm without it


@dataclass(frozen=True)
class Saved:
    """A file's tensors, each named by the keys that lead to it, joined by dots."""

    path: Path
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "Saved":
        if not path.is_file():
            raise FileNotFoundError(f"there is no file of weights {path}")
        advice = "save the classifier's state_dict() with safetensors or torch.save"
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        try:
            found = safetensors.torch.load_file(path) if is_safetensors else read_torch_file(path)
            tensors = {plain_name(name): t for name, t in _flatten(found, "", set())}
        except Exception as error:  # a damaged pickle can raise any
            raise ValueError(f"{path} is damaged, or is not a state dict: {advice}") from error
        if not tensors:
            raise ValueError(f"{path} holds no state dict: {advice}")
        return cls(path, tensors)

    def weights_for(self, module: nn.Module) -> dict[str, Tensor]:
        """All the tensors under the prefix that gives most of the module's names."""
        wanted = _needed(module.state_dict())
        # A library may rename most of an older checkpoint's weights, so a few names can decide.
        votes = Counter(
            name[:i] for name in self.tensors for i in range(len(name)) if name[i:] in wanted
        )
        most = max(votes.values(), default=0)
        sets = {prefix: self._under(prefix) for prefix, count in votes.items() if count == most}
        if not any(2 * len(own) > len(wanted) for own in sets.values()):
            return self.tensors  # another network's, with a name or two in common by chance
        fewest = min(len(_needed(own)) for own in sets.values())
        sets = {prefix: own for prefix, own in sets.items() if len(_needed(own)) == fewest}
        first, *others = sets.values()
        if all(_equal(first, own) for own in others):
            return first
        chosen, names = min(sets, key=_rank), listed([prefix.rstrip(".") for prefix in sets])
        if list(map(_rank, sets)).count(_rank(chosen)) > 1:
            raise ValueError(
                f"{self.path} holds several sets of weights that fit, under {names}: save the one "
                "that you mean in a file of its own"
            )
        warnings.warn(
            f"{self.path} holds weights under {names}: using {chosen.rstrip('.')!r}", stacklevel=2
        )
        return sets[chosen]

    def load_into(self, module: nn.Module, weights: dict[str, Tensor], backbone: str) -> None:
        wanted = module.state_dict()
        try:
            load_weights(module, weights, f"{self.path} is not a {backbone}")
        except ValueError as error:
            if _needed(weights) == _needed(wanted):
                raise  # it names the shapes that differ
            missing = [name for name in wanted if name not in weights and OPTIONAL not in name]
            raise self.mismatch(
                backbone, [n for n in weights if n not in wanted], missing
            ) from error

    def mismatch(self, backbone: str, extra: list[str], missing: list[str]) -> ValueError:
        extra = extra or [name for name in self.tensors if name.endswith(tuple(missing))]
        parts = [f"found {listed(extra, 3)}"] * bool(extra)
        parts += [f"wanted {listed(missing, 3)}"] * bool(missing)
        return ValueError(f"{self.path} is not a {backbone}, as names differ: {'; '.join(parts)}")

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): t for k, t in self.tensors.items() if k.startswith(prefix)}


def _flatten(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, inner in dict.items(value) if isinstance(value, dict) else enumerate(value):
            yield from _flatten(inner, f"{name}.{key}" if name else str(key), seen)


def _needed(names: Collection[str]) -> set[str]:
    return {name for name in names if OPTIONAL not in name}


def _equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    names = _needed(first)
    return names == _needed(second) and all(torch.equal(first[k], second[k]) for k in names)


def _rank(prefix: str) -> int:
    key = prefix.partition(".")[0]
    return PREFERRED_KEYS.index(key) if key in PREFERRED_KEYS else len(PREFERRED_KEYS)
