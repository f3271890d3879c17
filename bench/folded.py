"""What an expert would write without fastflow: the anchored head, folded by hand."""

import torch
from torch import nn
from torch.nn.functional import layer_norm, linear

from fastflow.head.network import GATE_WIDTHS, WIDTHS
from fastflow.head.program import FRESH, UnetProgram


class FoldedHead(nn.Module):
    """Conditioning hoisted out of the loop, norms folded and draws batched.

    With one evaluation the scale folds into the weights too, which leaves plain linear layers
    with a ReLU for a runtime to fuse. The solver's state and the anchor stay float32.
    """

    def __init__(
        self, program: UnetProgram, noise: torch.Tensor, dtype: torch.dtype = torch.float32
    ):
        super().__init__()
        self.space, self.dtype, self.single = program.space, dtype, len(program.table) == 1
        self.fresh = program.table[:, FRESH].bool().tolist()
        weights = [program.state_weight, *program.hidden_weights]
        tensors = program.tensors()
        if self.single:
            scales = program.scale[0, :, None].split(WIDTHS)
            weights = [weight * scale for weight, scale in zip(weights, scales, strict=True)]
            tensors["prior_weight"] = program.prior_weight * scales[0]
        tensors |= {f"w{i}": weight for i, weight in enumerate(weights)} | {"noise": noise}
        for name, tensor in tensors.items():
            exact = name in ("inverse_temperature", "table", "noise")
            self.register_buffer(name, tensor.to(torch.float32 if exact else dtype).contiguous())

    def condition(self, features, logits):
        log_prior = self.space.log_softmax(logits * self.inverse_temperature)[:, None]
        normalised = layer_norm(features, self.gate_weight.shape[1:]).to(self.dtype)
        gates = linear(normalised, self.gate_weight, self.gate_bias)[:, None]
        return log_prior, linear(log_prior.exp().to(self.dtype), self.prior_weight), gates

    def net(self, y, conditioning, scale, shift):
        _, from_prior, gates = conditioning
        a, b, g = scale.split(WIDTHS), shift.split(WIDTHS), gates.split(GATE_WIDTHS, dim=2)

        def block(i, h):
            weight = getattr(self, f"w{i}")
            if self.single:
                return linear(h, weight, b[i]).relu()
            return (linear(h, weight) * a[i] + b[i]).relu()

        state = linear(y.to(self.dtype), self.w0)
        if self.single:
            h0 = (state + (from_prior + b[0])).relu()
        else:
            h0 = ((state + from_prior) * a[0] + b[0]).relu()
        h1 = block(1, h0 * g[0])
        h2 = block(2, h1 * g[1])
        h3 = block(3, h2 * g[2]) + h1
        return linear(block(4, h3 * g[3]) + h0, self.out_weight, self.out_bias).float()

    def slope(self, y, conditioning, net, row):
        """dx/dt at the state y, and the posterior there."""
        posterior = self.space.softmax(conditioning[0] + row[1] * self.space.spread(y) + net)
        return row[2] * y + row[3] * self.space.to_state(posterior), posterior

    def step(self, x, y, conditioning, scale, shift, row):
        net = self.net(y, conditioning, scale, shift)
        return *self.held_step(x, y, conditioning, net, row), net

    def held_step(self, x, y, conditioning, net, row):
        slope, posterior = self.slope(y, conditioning, net, row)
        return x + row[5] * slope, x + row[4] * slope, posterior

    def start(self, images):
        # One evaluation can share the state's projection between images.
        return self.noise[None] if self.single else self.noise.repeat(images, 1, 1)

    def forward(self, features, logits):
        conditioning = self.condition(features, logits)
        x = self.start(features.shape[0])
        y, net = x.clone(), None
        for i, fresh in enumerate(self.fresh):
            if fresh:
                x, y, posterior, net = self.step(
                    x, y, conditioning, self.scale[i], self.shift[i], self.table[i]
                )
            else:
                x, y, posterior = self.held_step(x, y, conditioning, net, self.table[i])
            if i == 0:
                probs = posterior.mean(dim=1)
        return y, probs
