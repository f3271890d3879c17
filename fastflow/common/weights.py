"""State dicts: their names, their digests and their loading."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

OWN_FIELDS = frozenset(vars(nn.Module()))  # the attributes that every module has


def cpu_copy(tensor: Tensor) -> Tensor:
    """A copy that safetensors takes: it refuses tied or strided weights."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()


def plain_name(name: str) -> str:
    """A weight's name without the wrappers that torch.compile puts around a model or its parts."""
    return name.replace("_orig_mod.", "")


def digest(module: nn.Module, without: str | None = None) -> str:
    """Of all weights, but for those of the layer `without`."""
    total = hashlib.sha1()
    for name, tensor in module.state_dict().items():
        if without is None or not name.startswith(f"{without}."):
            total.update(cpu_copy(tensor).reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], complaint: str) -> None:
    names = {plain_name(name): name for name in module.state_dict()}
    try:
        module.load_state_dict({names.get(plain_name(k), k): t for k, t in weights.items()})
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n", 1)[-1].split())
        raise ValueError(f"{complaint}: {detail:.250}") from error
