"""The sampler as `torch.library` operators, which a compiled or exported graph can hold."""

from functools import lru_cache

import torch
from torch import Tensor

from fastflow.head.methods import METHODS
from fastflow.head.network import Head
from fastflow.head.noise import noise_source
from fastflow.head.rows import as_rows
from fastflow.head.space import Space
from fastflow.sampler.draw import draw
from fastflow.sampler.plans import plan

MAX_HEADS = 16  # whose packed weights are kept


def sample_head(
    head: Head,
    features: Tensor,
    logits: Tensor,
    n: int,
    solver: str,
    steps: int | None,
    seed: int,
    *,
    backend: str = "auto",
    precision: str = "auto",
    keep_draws: bool = False,
) -> tuple[Tensor, Tensor]:
    """`torch.ops.fastflow.sample` for a head. No gradient flows through it."""
    weights = []
    for path in head.weight_paths:
        found = head
        for name in path:
            found = getattr(found, name)
        weights.append(found)
    kind = (list(head.space.sizes), head.method.name, head.method.anchored, head.conditioning)
    options = (n, solver, steps, seed, backend, precision, keep_draws)
    with torch.no_grad():
        return torch.ops.fastflow.sample(features, logits, weights, *kind, *options)


# Packing runs on the host, so a replayed CUDA graph would go on using the weights that it captured.
@torch.library.custom_op("fastflow::sample", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def sample(
    features: Tensor,
    logits: Tensor,
    weights: list[Tensor],
    sizes: list[int],
    method: str,
    anchored: bool,
    conditioning: str,
    n: int,
    solver: str,
    steps: int | None,
    seed: int,
    backend: str,
    precision: str,
    keep_draws: bool,
) -> tuple[Tensor, Tensor]:
    """The probs [images, state], and the draws [images, n, state] or [images, 0, state].

    `weights` are the values of the head's state dict. They are arguments so that a graph depends on
    them as on any layer's.
    """
    # Under a dispatch mode, the plans' own record of versions would not follow these tensors.
    versions = tuple(0 if t.is_inference() else t._version for t in weights)
    kind = (features.shape[1], tuple(sizes), method, anchored, conditioning)
    head = _head_of(*kind, versions, *weights)
    planned = plan(head, solver, steps, backend, precision)
    count, width = len(features), head.space.width
    source = noise_source("shared", count, n, width, seed, planned.device)
    found = draw(
        head, planned, [as_rows(head, features, logits)], count, n, source, keep_draws, None
    )
    dtype = result_type(weights[0])
    draws = found["draws"] if keep_draws else logits.new_empty(count, 0, width)
    return found["probs"].to(dtype, copy=True), draws.to(dtype).contiguous()


@sample.register_fake
def _(features: Tensor, logits: Tensor, weights: list[Tensor], sizes: list[int], *rest: object):  # type: ignore[no-untyped-def]
    _, _, _, n, *_, keep_draws = rest
    count, dtype = features.shape[0], result_type(weights[0])
    probs = features.new_empty(count, sum(sizes), dtype=dtype)
    return probs, probs.new_empty(count, n if keep_draws else 0, sum(sizes))  # type: ignore[call-overload]


@torch.library.custom_op("fastflow::noise", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def noise(n: int, width: int, seed: int, device: torch.device) -> Tensor:
    """The [n, width] table that `sample` starts every image from."""
    return noise_source("shared", 1, n, width, seed, device)(slice(0, 1), slice(0, n)).clone()


@noise.register_fake
def _(n: int, width: int, seed: int, device: torch.device) -> Tensor:
    return torch.empty(n, width, dtype=torch.float32, device=device)


def result_type(weight: Tensor) -> torch.dtype:
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


@lru_cache(MAX_HEADS)
def _head_of(
    width: int,
    sizes: tuple[int, ...],
    method: str,
    anchored: bool,
    conditioning: str,
    versions: tuple[int, ...],
    *weights: Tensor,
) -> Head:
    """A head that holds these very tensors, so that `plan` sees an optimiser step them."""
    head = Head(width, Space(sizes), METHODS[method](anchored), conditioning).eval()
    for (*path, name), tensor in zip(head.weight_paths, weights, strict=True):
        layer = head.get_submodule(".".join(path))
        slots = layer._parameters if name in layer._parameters else layer._buffers
        if tensor.shape != getattr(layer, name).shape:
            raise ValueError(f"the weights do not fit the head: {'.'.join([*path, name])} differs")
        slots[name] = tensor if tensor.is_leaf else tensor.detach()  # type: ignore[assignment]
    return head
