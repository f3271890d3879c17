"""Backend `torch`: the definition of what every backend computes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from fastflow.backends.base import Backend, Output
from fastflow.common.tensors import slices
from fastflow.head.network import GATE_WIDTHS, NORM_EPS, WIDTHS
from fastflow.head.program import FRESH, Program, UnetProgram

# Draws solved at once: on a CPU few enough to stay in cache, elsewhere enough to fill the device.
CPU_ROWS = 1024
GPU_ROWS = 16384


def spoilt(features: Tensor) -> Tensor:
    """[images, 1]: 0, or NaN where they are not finite. No UNet reads them, but they must be."""
    return (features * 0).sum(dim=1, keepdim=True)


class Field:
    """The ODE of some images. States are [images, n, state]."""

    def __init__(self, program: Program, features: Tensor, logits: Tensor) -> None:
        self.program = p = program
        self.log_prior = p.space.log_softmax(logits * p.inverse_temperature)[:, None]
        if isinstance(p, UnetProgram):
            normalised = layer_norm(features, [int(features.shape[1])], eps=NORM_EPS)
            self.gates = linear(normalised, p.gate_weight, p.gate_bias)[:, None]
            self.from_prior = linear(self.log_prior.exp(), p.prior_weight)
        else:
            self.log_prior = self.log_prior + spoilt(features)[:, None]

    def start(self, noise: Tensor) -> Tensor:
        p = self.program
        return p.start[0] * noise + p.start[1] * p.space.to_state(self.log_prior.exp())

    def net(self, y: Tensor, scale: Tensor, shift: Tensor, input_scale: float) -> Tensor:
        p = self.program
        assert isinstance(p, UnetProgram)
        a, b, g = scale.split(WIDTHS), shift.split(WIDTHS), self.gates.split(GATE_WIDTHS, dim=2)
        w1, w2, w3, w4 = p.hidden_weights
        first = linear(input_scale * y, p.state_weight) + self.from_prior
        h0 = torch.addcmul(b[0], first, a[0]).relu()
        h1 = torch.addcmul(b[1], linear(h0 * g[0], w1), a[1]).relu()
        h2 = torch.addcmul(b[2], linear(h1 * g[1], w2), a[2]).relu()
        h3 = torch.addcmul(b[3], linear(h2 * g[2], w3), a[3]).relu() + h1
        h4 = torch.addcmul(b[4], linear(h3 * g[3], w4), a[4]).relu() + h0
        return linear(h4, p.out_weight, p.out_bias)

    def slope(
        self, net: Tensor | None, y: Tensor, row: Sequence[float]
    ) -> tuple[Tensor, Tensor | None]:
        """dx/dlevel at y, and an anchored head's posterior there. None leaves the anchor alone."""
        p, (evidence, u, v) = self.program, row[1:4]
        if net is not None and not p.anchored:
            return u * y + v * net, None
        z = self.log_prior + evidence * p.space.spread(y)
        posterior = p.space.softmax(z if net is None else z + net)
        return u * y + v * p.space.to_state(posterior), posterior


def evaluations(
    field: Field, noise: Tensor, table: Sequence[Sequence[float]]
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """After each evaluation of the head, the next state and the posterior that it found."""
    x = y = field.start(noise)
    p, net = field.program, None
    for e, row in enumerate(table):
        if isinstance(p, UnetProgram) and row[FRESH]:
            net = field.net(y, p.scale[e], p.shift[e], row[0])
        slope, posterior = field.slope(net, y, row)
        y, x = x + row[4] * slope, x + row[5] * slope
        yield y, posterior


class Reference(Backend):
    name = "torch"
    precisions = ("float32", "float64")

    @classmethod
    def missing(cls, device: torch.device) -> str | None:
        return None

    @classmethod
    def describe(cls, device: torch.device) -> str:
        return f"PyTorch {torch.__version__}, on any device"

    def __init__(self, program: Program, device: torch.device, precision: str) -> None:
        self.program = program.to(device, getattr(torch, precision))
        self.table = program.table.tolist()
        self.rows = CPU_ROWS if device.type == "cpu" else GPU_ROWS
        if not program.unet:  # a draw then takes up its state, and not the widest block
            self.rows = max(1, self.rows * max(WIDTHS) // program.space.width)

    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        n = noise.shape[-2]
        noise = noise.expand(len(features), -1, -1)
        draws, total = noise.new_empty(noise.shape), torch.zeros_like(logits)
        with torch.autocast(features.device.type, enabled=False):
            for i in slices(len(features), max(1, self.rows // n)):
                field = Field(self.program, features[i], logits[i])
                for j in slices(n, self.rows):
                    draws[i, j], posterior = self.solve(field, noise[i, j])
                    averaged = draws[i, j] if posterior is None else posterior
                    total[i] += (averaged + 0 * draws[i, j]).sum(dim=1)
        return draws, total / n, total.is_cpu and not total.isfinite().all()

    def evaluations(self, images: int, n: int) -> int:
        """How many times `run` evaluates the slope."""
        return len(self.table) * -(-images // max(1, self.rows // n)) * -(-n // self.rows)

    def solve(self, field: Field, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        """The draws, and the posterior at the first evaluation."""
        states = evaluations(field, noise, self.table)
        y, posterior = next(states)
        for y, _ in states:  # noqa: B007
            pass
        return y, posterior
