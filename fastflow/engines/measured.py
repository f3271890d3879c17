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
import torch
from torch import Tensor

from fastflow.common.files import atomic, cache_folder
from fastflow.engines.base import EXACT, Shape, Unfit, compare, probes
from fastflow.engines.torch import TorchEngine
from fastflow.head.rows import Encoded
from fastflow.model.model import Model

CONTRASTS = (1, 1, 1, 2, 2, 2, 4, 4, 4, 8, 8, 8)  # twelve give the size of the error to a fifth
MOST_FILES = 128  # of under a megabyte each for most classifiers


@dataclass(frozen=True, eq=False)
class Measured:
    right: Encoded
    found: Encoded
    # For each backend, how far the difference may move its head's answers.
    margins: "WeakKeyDictionary[Any, Any]" = field(default_factory=WeakKeyDictionary)


def more_probes(model: Model, shape: Shape) -> Tensor:
    """The usual three, and others of more contrast, up to blown highlights and black shadows."""
    pixels = probes(model, shape, len(CONTRASTS))
    middle = 0.5 if pixels.is_floating_point() else 128
    gains = torch.tensor(CONTRASTS, device="cpu").view(-1, *[1] * len(shape))
    stretched = (pixels.double() - middle) * gains + middle
    return (stretched if pixels.is_floating_point() else stretched.clamp(0, 255)).to(pixels.dtype)


def measure(
    model: Model, run: Callable[[Tensor], Encoded], pixels: Tensor, digest: str | None = None
) -> Measured:
    """With a `digest` of all that decides the classifier's answers, they are cached under it."""
    eager = TorchEngine(model)
    if digest is None:
        return Measured(eager(pixels), run(pixels))
    path = cache_folder("engines") / f"{digest}.safetensors"
    # One runs each time. The digest is of a trace, which two modules share if it is wrong for one.
    first = eager(pixels[:1])
    try:
        right = Encoded(**safetensors.torch.load(path.read_bytes()))
        compare(model, Encoded(*(part[:1] for part in right)), first, EXACT)
    except (OSError, TypeError, Unfit, safetensors.SafetensorError):
        _keep(path, right := Encoded.join([first, eager(pixels[1:])]))
    return Measured(right, run(pixels))


def _keep(path: Path, right: Encoded) -> None:
    with suppress(OSError):  # such as a read-only home
        with atomic(path) as draft:
            draft.write_bytes(safetensors.torch.save(right._asdict()))
        for old in sorted(path.parent.glob("*.safetensors"), key=_age)[MOST_FILES:]:
            old.unlink()


def _age(path: Path) -> float:
    return -path.stat().st_mtime
