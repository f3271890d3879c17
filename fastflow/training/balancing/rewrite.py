"""Writes a correction into a head's own weights, so that every backend and export has it."""

from typing import Any

import torch
from torch import Tensor

from fastflow.head.network import Head
from fastflow.head.reader import Reader
from fastflow.training.balancing.correction import Correction


@torch.no_grad()
def correct(head: Head, index: int, correction: Correction, record: dict[str, Any]) -> None:
    """Attribute `index` then has the probabilities that `correction` gives. `record` joins its own.

    The head's temperature stays the classifier's, which reports compare with.
    """
    start = sum(head.space.sizes[:index])
    own = slice(start, start + head.space.sizes[index])
    old = head.reader or Reader(head.feature_width, (), head.space.width)
    state = {name: t.to("cpu", torch.float32, copy=True) for name, t in old.state_dict().items()}
    if head.reader is None:
        state["mean"], state["deviation"] = correction.scaling
    mean, deviation = (state[name][: head.feature_width] for name in ("mean", "deviation"))
    weight, bias = correction.on(mean, deviation)
    weight = torch.nn.functional.pad(weight, (0, old.width - head.feature_width))
    if old.hidden:
        weight = _pass_through(state, weight)

    # The head divides the reader's logits by its temperature.
    temperature, last = head.temperature[index].item(), int(bool(old.hidden))
    factor = state["scale"][own] * state["temperature"][own] / temperature
    weights, biases = state[f"weights.{last}"], state[f"biases.{last}"]
    weights[own] = weights[own] * factor[:, None] + weight
    biases[own] = biases[own] * factor + bias
    state["temperature"][own], state["scale"][own] = temperature, 1 / correction.temperature
    state["gain"][own] /= correction.temperature

    reader = Reader.shaped_for(state, head.feature_width, head.space.width)
    reader.load_state_dict(state)
    reader.balanced = old.balanced | record
    reader.requires_grad_(head.out.weight.requires_grad)
    head.reader = reader.to(head.temperature).train(head.training)
    # The UNet learnt from the labels as they fall, and would lead this attribute back to them.
    head.out.weight[own], head.out.bias[own] = 0, 0


def _pass_through(state: dict[str, Tensor], weight: Tensor) -> Tensor:
    """Give an MLP units for a linear map, by silu(x) − silu(−x) = x. Returns their weights."""
    classes, hidden = len(weight), len(state["biases.0"])
    state["weights.0"] = torch.cat([state["weights.0"], weight, -weight])
    for name in ("biases.0", "weights.1"):
        state[name] = torch.nn.functional.pad(state[name], (0, 2 * classes))
    identity = torch.eye(classes, dtype=weight.dtype, device=weight.device)
    return torch.cat([weight.new_zeros(classes, hidden), identity, -identity], dim=1)
