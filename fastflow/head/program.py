"""A head and a solver, folded into the plain arrays that a backend runs."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fastflow.head.methods import Method
from fastflow.head.network import NORM_EPS, Head, needs_unet
from fastflow.head.solvers import Schedule
from fastflow.head.space import Space

FRESH = 6  # the table's last column: 1 where the UNet runs, and 0 where its last `net` is held


@dataclass(frozen=True)
class Program:
    """The anchor's ODE and a solver, as float64 arrays on the CPU. S is the state's width.

    This is all of a head whose UNet has nothing to add. `backends/reference.py` defines what the
    arrays mean.
    """

    unet: ClassVar[bool] = False

    space: Space
    anchored: bool  # always, unless there is a UNet
    start: tuple[float, float]  # the first state's weights on the noise and on the prior's mean
    inverse_temperature: Tensor  # [S]
    table: Tensor  # [evaluations, 7]: input scale, evidence, u, v, to_y, to_x, fresh

    @property
    def nfe(self) -> int:
        """The evaluations that run the UNet, or would if there were one."""
        return int(self.table[:, FRESH].sum())

    @property
    def loops(self) -> int:
        """Of a GPU kernel, in which the rows that hold a `net` go with the one that made it."""
        return self.nfe if self.unet else len(self.table)

    def tensors(self) -> dict[str, Tensor]:
        """The fields that are a single tensor."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        moved: dict[str, Any] = {name: t.to(device, dtype) for name, t in self.tensors().items()}
        if isinstance(self, UnetProgram):
            moved["hidden_weights"] = tuple(w.to(device, dtype) for w in self.hidden_weights)
        return replace(self, **moved)


@dataclass(frozen=True)
class UnetProgram(Program):
    """A program that runs the UNet. Weights are [outputs, inputs]."""

    unet: ClassVar[bool] = True

    gate_weight: Tensor  # [1152, features], on features normalised to mean 0 and variance 1
    gate_bias: Tensor  # [1152]
    state_weight: Tensor  # [512, S]
    prior_weight: Tensor  # [512, S]
    hidden_weights: tuple[Tensor, ...]  # blocks 1 to 4
    out_weight: Tensor  # [S, 512]
    out_bias: Tensor  # [S]
    scale: Tensor  # [evaluations, 1664]: bias, time gate and norm of all blocks, side by side
    shift: Tensor  # [evaluations, 1664]


def fold(head: Head, schedule: Schedule) -> Program:
    """What a backend runs. It has the UNet only if that has something to add."""
    if needs_unet(head):
        return fold_weights(exact_copy(head), schedule)
    _check_finite(head)
    temperature = head.temperature.detach().to("cpu").double()
    return Program(**_anchor_fields(head, temperature, schedule))


def exact_copy(head: Head) -> Head:
    """The head in float64 on the CPU."""
    _check_finite(head)
    return copy.deepcopy(head).to("cpu").double().requires_grad_(False)


def fold_weights(head: Head, schedule: Schedule) -> UnetProgram:
    """In the head's own type and on its device, so that gradients reach its weights.

    It reads no value, and so keeps the UNet even if the output layer is all zeros.
    """
    scale, shift = fold_levels(head, schedule.level)
    first, *hidden = _in_blocks(head, "linear", "weight")
    state_weight, prior_weight = first.chunk(2, dim=1)
    return UnetProgram(
        **_anchor_fields(head, head.temperature, schedule),
        gate_weight=head.feature_gates.weight * head.feature_norm.weight * head.sees_features,
        gate_bias=1 + head.feature_gates(head.feature_norm.bias),
        state_weight=state_weight,
        prior_weight=prior_weight,
        hidden_weights=tuple(hidden),
        out_weight=head.out.weight,
        out_bias=head.out.bias,
        scale=scale,
        shift=shift,
    )


def fold_levels(head: Head, level: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and the shifts."""
    weight, bias, mean, variance = (
        torch.cat(_in_blocks(head, "norm", name))
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = weight / (variance + NORM_EPS).sqrt()
    scale = head.gate_time(level[:, None]) * gain
    linear_bias = torch.cat(_in_blocks(head, "linear", "bias"))
    return scale, linear_bias * scale + bias - mean * gain


def coefficients(method: Method, level: Tensor) -> Tensor:
    """The table's first four columns."""
    columns = [method.input_scale(level), method.evidence(level), *method.slope(level)]
    return torch.stack(columns, dim=1)


def _anchor_fields(head: Head, temperature: Tensor, schedule: Schedule) -> dict[str, Any]:
    columns = coefficients(head.method, schedule.level)
    return {
        "space": head.space,
        "anchored": head.method.anchored,
        "start": head.start,
        "inverse_temperature": head.space.per_column(1 / temperature),
        "table": torch.column_stack([columns, schedule.to_y, schedule.to_x, schedule.fresh]),
    }


def _check_finite(head: Head) -> None:
    # Several times as fast as `isfinite`, and most of what a head without a UNet costs to fold.
    if any((tensor * 0).sum().isnan() for tensor in head.state_dict().values()):
        raise ValueError("the head's weights hold NaN or infinity: train it again")


def _in_blocks(head: Head, layer: str, name: str) -> list[Tensor]:
    return [getattr(getattr(block, layer), name) for block in head.blocks]
