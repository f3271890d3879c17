"""Digests of the images that a model was fitted on.

They would tell someone with a copy of an image that it was used, so they stay on this machine,
under the name of the model's weights, and out of the folder that is shared.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress

import safetensors.torch
import torch
from torch import Tensor

from fastflow.common.files import cache_folder, write_files

SETS = ("train", "val")


def none() -> dict[str, Tensor]:
    return {name: torch.empty(0, dtype=torch.int64, device="cpu") for name in SETS}


def merge(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.cat([first[name], second[name]]).unique() for name in SETS}


def recall(weights: str) -> dict[str, Tensor]:
    with suppress(OSError, KeyError, safetensors.SafetensorError):
        return merge(none(), safetensors.torch.load((cache_folder("seen") / weights).read_bytes()))
    return none()


def keep(weights: str, seen: Mapping[str, Tensor]) -> None:
    if not any(map(len, seen.values())):
        return
    folder = cache_folder("seen")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_files(folder, {weights: safetensors.torch.save(merge(seen, recall(weights)))})
    except OSError as error:
        warnings.warn(
            f"calibrate will not recognise this model's training images once it is loaded, as "
            f"their digests cannot be kept ({error}): set FASTFLOW_CACHE to a writable folder",
            stacklevel=2,
        )
