"""State dicts: their names, their digests and their loading."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

OWN_FIELDS = frozenset(vars(nn.Module()))  # the attributes that every module has

USUAL = (torch.float32, torch.int64)
BLOCK_WORDS = 2**21  # of 32 bits, that an accelerator sums at once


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


def checksum(tensors: Iterable[Tensor]) -> object:
    """Of every bit, at the speed of the memory that holds it. It is for one process's own use."""
    host, remote = xxhash.xxh3_128(), dict[torch.device, list[Tensor]]()
    for tensor in tensors:
        if tensor.is_cpu and tensor.dtype in USUAL and tensor.is_contiguous():
            host.update(tensor.detach().numpy().data)  # the usual case, three times sooner
            continue
        host.update(repr(tensor.stride()).encode())  # as a transpose moves no value
        if tensor.is_cpu:
            host.update(_bytes_of(tensor).numpy().data)
        else:
            remote.setdefault(tensor.device, []).append(_bytes_of(tensor))
    return host.digest(), list(map(block_sums, remote.values()))


def _bytes_of(tensor: Tensor) -> Tensor:
    """In the order of memory, so that a channels-last weight is not copied."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).contiguous().view(-1).view(torch.uint8)


def block_sums(parts: list[Tensor]) -> list[int]:
    """Each block's words times random odd numbers, summed modulo 2**64.

    A change of one word always shows, and any other is missed with a chance of 2**-32 at most.
    """
    factors, sums = _factors(parts[0].device), []
    blocks: list[list[Tensor]] = [[]]
    room = 4 * BLOCK_WORDS
    for part in parts:
        while len(part) > room:
            blocks[-1].append(part[:room])
            blocks.append([])
            part, room = part[room:], 4 * BLOCK_WORDS
        blocks[-1].append(part)
        room -= len(part)
    blocks[-1].append(parts[0].new_zeros(room % 4))
    for block in blocks:
        words = torch.cat(block).view(torch.int32)
        sums.append((words * factors[: len(words)]).sum())
    return torch.stack(sums).tolist()


@cache
def _factors(device: torch.device) -> Tensor:
    numbers = np.random.default_rng(0).integers(2**64, size=BLOCK_WORDS, dtype=np.uint64) | 1
    return torch.from_numpy(numbers.view(np.int64)).to(device)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], complaint: str) -> None:
    names = {plain_name(name): name for name in module.state_dict()}
    try:
        module.load_state_dict({names.get(plain_name(k), k): t for k, t in weights.items()})
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n", 1)[-1].split())
        raise ValueError(f"{complaint}: {detail:.250}") from error
