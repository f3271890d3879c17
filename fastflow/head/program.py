"""A head and a solver, folded into the plain arrays that a backend runs."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from fastflow.head.network import NORM_EPS, Head
from fastflow.head.solvers import Schedule
from fastflow.head.space import Space


@dataclass(frozen=True)
class Program:
    """Float64 arrays on the CPU. Weights are [outputs, inputs]; S is the state's width.

    `backends/reference.py` defines what they mean.
    """

    space: Space
    anchored: bool
    start: tuple[float, float]  # the first state's weights on the noise and on the prior's mean
    inverse_temperature: Tensor  # [S]
    gate_weight: Tensor  # [1152, features], on features normalised to mean 0 and variance 1
    gate_bias: Tensor  # [1152]
    state_weight: Tensor  # [512, S]
    prior_weight: Tensor  # [512, S]
    hidden_weights: tuple[Tensor, ...]  # blocks 1 to 4
    out_weight: Tensor  # [S, 512]
    out_bias: Tensor  # [S]
    scale: Tensor  # [evaluations, 1664]: bias, time gate and norm of all blocks, side by side
    shift: Tensor  # [evaluations, 1664]
    table: Tensor  # [evaluations, 6]: input scale, evidence, u, v, to_y, to_x

    def tensors(self) -> dict[str, Tensor]:
        """The fields that are a single tensor."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def exact_copy(head: Head) -> Head:
    """The head in float64 on the CPU."""
    head = copy.deepcopy(head).to("cpu").double().requires_grad_(False)
    if not all(tensor.isfinite().all() for tensor in head.state_dict().values()):
        raise ValueError("the head's weights hold NaN or infinity: train it again")
    return head


def fold_levels(head: Head, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scales, the shifts and the table's first four columns."""
    weight, bias, mean, variance = (
        torch.cat(_in_blocks(head, "norm", name))
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = weight / (variance + NORM_EPS).sqrt()
    scale = head.gate_time(level[:, None]) * gain
    linear_bias = torch.cat(_in_blocks(head, "linear", "bias"))
    method = head.method
    columns = [method.input_scale(level), method.evidence(level), *method.slope(level)]
    return scale, linear_bias * scale + bias - mean * gain, torch.stack(columns, dim=1)


def fold(head: Head, schedule: Schedule) -> Program:
    return fold_weights(exact_copy(head), schedule)


def fold_weights(head: Head, schedule: Schedule) -> Program:
    """`fold` in the head's own type and on its device, so that gradients reach its weights."""
    scale, shift, columns = fold_levels(head, schedule.level)
    first, *hidden = _in_blocks(head, "linear", "weight")
    state_weight, prior_weight = first.chunk(2, dim=1)
    return Program(
        space=head.space,
        anchored=head.method.anchored,
        start=head.start,
        inverse_temperature=head.space.per_column(1 / head.temperature),
        gate_weight=head.feature_gates.weight * head.feature_norm.weight * head.sees_features,
        gate_bias=1 + head.feature_gates(head.feature_norm.bias),
        state_weight=state_weight,
        prior_weight=prior_weight,
        hidden_weights=tuple(hidden),
        out_weight=head.out.weight,
        out_bias=head.out.bias,
        scale=scale,
        shift=shift,
        table=torch.column_stack([columns, schedule.to_y, schedule.to_x]),
    )


def _in_blocks(head: Head, layer: str, name: str) -> list[Tensor]:
    return [getattr(getattr(block, layer), name) for block in head.blocks]
