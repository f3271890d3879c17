"""Backend `torch`: the definition of what every backend computes."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from fastflow.backends.base import Backend, Output
from fastflow.head import GATE_WIDTHS, NORM_EPS, WIDTHS
from fastflow.inputs.images import slices
from fastflow.program import Program

# Draws solved at once: on a CPU few enough to stay in cache, elsewhere enough to fill the device.
CPU_ROWS = 1024
GPU_ROWS = 16384


def solve(
    program: Program, features: Tensor, logits: Tensor, noise: Tensor, table: list[list[float]]
) -> tuple[Tensor, Tensor]:
    """The draws, and what `probs` is a mean of. Both are [images, n, state]."""
    p, space = program, program.space
    log_prior = space.log_softmax(logits * p.inverse_temperature)[:, None]
    prior = log_prior.exp()
    normalised = layer_norm(features, features.shape[1:], eps=NORM_EPS)
    g = linear(normalised, p.gate_weight, p.gate_bias)[:, None].split(GATE_WIDTHS, dim=2)
    from_prior = linear(prior, p.prior_weight)
    w1, w2, w3, w4 = p.hidden_weights

    x = y = p.start[0] * noise + p.start[1] * space.to_state(prior)
    first = None
    for scale, shift, row in zip(p.scale, p.shift, table, strict=True):
        input_scale, evidence, u, v, to_y, to_x = row
        a, b = scale.split(WIDTHS), shift.split(WIDTHS)
        h0 = torch.addcmul(b[0], linear(input_scale * y, p.state_weight) + from_prior, a[0]).relu()
        h1 = torch.addcmul(b[1], linear(h0 * g[0], w1), a[1]).relu()
        h2 = torch.addcmul(b[2], linear(h1 * g[1], w2), a[2]).relu()
        h3 = torch.addcmul(b[3], linear(h2 * g[2], w3), a[3]).relu() + h1
        h4 = torch.addcmul(b[4], linear(h3 * g[3], w4), a[4]).relu() + h0
        out = linear(h4, p.out_weight, p.out_bias)
        if p.anchored:
            posterior = space.softmax(log_prior + evidence * space.spread(y) + out)
            first = posterior if first is None else first
            out = space.to_state(posterior)
        slope = u * y + v * out
        x, y = x + to_x * slope, x + to_y * slope
    return y, y if first is None else first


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
        dtype = getattr(torch, precision)
        moved = {name: tensor.to(device, dtype) for name, tensor in program.tensors().items()}
        hidden = tuple(weight.to(device, dtype) for weight in program.hidden_weights)
        self.program = replace(program, **moved, hidden_weights=hidden)  # type: ignore[arg-type]
        self.table = program.table.tolist()
        self.rows = CPU_ROWS if device.type == "cpu" else GPU_ROWS

    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        n = noise.shape[-2]
        noise = noise.expand(len(features), -1, -1)
        draws, total = noise.new_empty(noise.shape), torch.zeros_like(logits)
        with torch.autocast(features.device.type, enabled=False):
            for i in slices(len(features), max(1, self.rows // n)):
                for j in slices(n, self.rows):
                    inputs = features[i], logits[i], noise[i, j]
                    draws[i, j], averaged = solve(self.program, *inputs, self.table)
                    total[i] += (averaged + 0 * draws[i, j]).sum(dim=1)
        return draws, total / n, total.is_cpu and not total.isfinite().all()
