"""The sampler as `torch.library` operators, which a compiled or exported graph can hold."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastflow.common.weight_cache import weight_cache
from fastflow.head.methods import METHODS
from fastflow.head.network import Head
from fastflow.head.noise import noise_source
from fastflow.head.rows import as_rows, read_rows
from fastflow.head.space import Space
from fastflow.sampler.draw import Batch, draw
from fastflow.sampler.options import Precision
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
    """The head's reader, and then `torch.ops.fastflow.sample`. No gradient flows through them."""
    with torch.no_grad():
        rows = read_rows(head, features, logits)
    return sample_unet(head, *rows, n, solver, steps, seed, backend, precision, keep_draws)


def sample_unet(
    head: Head, features: Tensor, logits: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """The operator, on what `read_rows` gave and its own options from `n` on."""
    with torch.no_grad():
        return torch.ops.fastflow.sample(features, logits, *_described(head), *options)


def operator_head(head: Head) -> Head:
    """The head that the operator makes of this one's weights, and keeps its plans for."""
    return _head_of(head.feature_width, *_described(head))


def _described(head: Head) -> tuple[list[Tensor], list[int], str, bool, str]:
    weights = []
    for path in head.weight_paths:
        found: Any = head
        for name in path:
            found = getattr(found, name)
        weights.append(found)
    method = head.method
    return weights, list(head.space.sizes), method.name, method.anchored, head.conditioning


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

    `weights` are the values of the head's state dict, without the reader's. They are arguments so
    that a graph depends on them as on any layer's. `logits` are the anchor's: see `sample_head`.
    """
    head = _head_of(features.shape[1], weights, sizes, method, anchored, conditioning)
    precision = Precision.resolve(precision, backend, head).head
    planned = plan(weight_cache(head), solver, steps, backend, precision)
    count, width = len(features), head.space.width
    source = noise_source("shared", count, n, width, seed, planned.device)
    batch = Batch(*as_rows(head, features, logits))
    found = draw(head, planned, batch, count, n, source, keep_draws, None)
    dtype = result_type(weights[0])
    draws = found.draws if keep_draws else None
    draws = logits.new_empty(count, 0, width) if draws is None else draws
    return found.probs.to(dtype, copy=True), draws.to(dtype).contiguous()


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


def _head_of(width: int, weights: list[Tensor], sizes: list[int], *kind: Any) -> Head:
    # Under a dispatch mode, the weight cache's record of versions would not follow these tensors.
    marks = tuple((t.data_ptr(), 0 if t.is_inference() else t._version) for t in weights)
    return _build_head(width, tuple(sizes), *kind, marks, *weights)


@lru_cache(MAX_HEADS)
def _build_head(
    width: int,
    sizes: tuple[int, ...],
    method: str,
    anchored: bool,
    conditioning: str,
    marks: Hashable,
    *weights: Tensor,
) -> Head:
    """A head that holds these very tensors, so that its cache sees an optimiser step them."""
    head = Head(width, Space(sizes), METHODS[method](anchored), conditioning).eval()
    for (*path, name), tensor in zip(head.weight_paths, weights, strict=True):
        layer = head.get_submodule(".".join(path))
        own = getattr(layer, name)
        if tensor.shape != own.shape:
            raise ValueError(f"the weights do not fit the head: {'.'.join([*path, name])} differs")
        if isinstance(own, Parameter) and not isinstance(tensor, Parameter):
            tensor = Parameter(tensor.detach(), requires_grad=False)
        setattr(layer, name, tensor)
    return head
