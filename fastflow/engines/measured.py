"""An engine's answers to the probes, beside the classifier's own, which are kept on disk.

The classifier's take most of the time that preparing an engine does. They hold no user's image.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import safetensors.torch
from torch import Tensor

from fastflow.common.files import atomic, cache_folder
from fastflow.engines.base import Shape, probes
from fastflow.engines.torch import TorchEngine
from fastflow.head.rows import Encoded
from fastflow.model.model import Model

PROBES = 12  # which give the size of the error to about a fifth
MOST_FILES = 128  # of under a megabyte each for most classifiers


@dataclass(frozen=True, eq=False)
class Measured:
    right: Encoded
    found: Encoded
    # For each backend, what the difference does to its head's answers.
    errors: "WeakKeyDictionary[Any, float]" = field(default_factory=WeakKeyDictionary)


def measure(
    model: Model, run: Callable[[Tensor], Encoded], shape: Shape, digest: str | None = None
) -> Measured:
    """With a `digest` of all that decides the classifier's answers, they are cached under it."""
    pixels = probes(model, shape, PROBES)
    right = _cached(digest, lambda: TorchEngine(model)(pixels))
    return Measured(right, run(pixels))


def _cached(name: str | None, make: Callable[[], Encoded]) -> Encoded:
    if name is None:
        return make()
    path = cache_folder("engines") / f"{name}.safetensors"
    with suppress(OSError, TypeError, safetensors.SafetensorError):
        return Encoded(**safetensors.torch.load(path.read_bytes()))
    made = make()
    with suppress(OSError):  # such as a read-only home
        with atomic(path) as draft:
            tensors = {key: tensor.contiguous() for key, tensor in made._asdict().items()}
            draft.write_bytes(safetensors.torch.save(tensors))
        for old in sorted(path.parent.glob("*.safetensors"), key=_age)[MOST_FILES:]:
            old.unlink()
    return made


def _age(path: Path) -> float:
    return -path.stat().st_mtime
