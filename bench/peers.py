"""What a user could build without fastflow: the same head, folded by hand, at its best."""

import io
import os
import warnings

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from fastflow.head import GATE_WIDTHS, WIDTHS
from fastflow.program import Program


class FoldedHead(nn.Module):
    """Conditioning hoisted out of the loop, norms folded and draws batched.

    With one evaluation the scale folds into the weights too, which leaves a plain linear layer
    with a ReLU for a runtime to fuse. The solver's state and the anchor stay float32.
    """

    def __init__(self, program: Program, noise: Tensor, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.space, self.table, self.dtype = program.space, program.table.tolist(), dtype
        self.single = len(self.table) == 1
        weights = [program.state_weight, *program.hidden_weights]
        prior_weight = program.prior_weight
        if self.single:
            scales = program.scale[0, :, None].split(WIDTHS)
            weights = [weight * scale for weight, scale in zip(weights, scales, strict=True)]
            prior_weight = prior_weight * scales[0]
        tensors = {f"w{i}": weight for i, weight in enumerate(weights)}
        tensors["prior_weight"] = prior_weight
        for name in ("gate_weight", "gate_bias", "out_weight", "out_bias", "scale", "shift"):
            tensors[name] = getattr(program, name)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.to(dtype).contiguous())
        self.register_buffer("inverse_temperature", program.inverse_temperature.float())
        self.register_buffer("noise", noise.float().clone())

    def condition(self, features, logits):
        log_prior = self.space.log_softmax(logits * self.inverse_temperature)[:, None]
        normalised = layer_norm(features, self.gate_weight.shape[1:]).to(self.dtype)
        gates = linear(normalised, self.gate_weight, self.gate_bias)[:, None]
        from_prior = linear(log_prior.exp().to(self.dtype), self.prior_weight)
        return log_prior, from_prior, gates

    def evaluate(self, y, log_prior, from_prior, gates, scale, shift, evidence):
        """The posterior over classes at the state y."""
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
        net = linear(block(4, h3 * g[3]) + h0, self.out_weight, self.out_bias).float()
        return self.space.softmax(log_prior + evidence * self.space.spread(y) + net)

    def forward(self, features, logits):
        conditioning = self.condition(features, logits)
        x = y = self.noise[None]
        for i, (_, evidence, u, v, to_y, to_x) in enumerate(self.table):
            posterior = self.evaluate(y, *conditioning, self.scale[i], self.shift[i], evidence)
            if i == 0:
                probs = posterior.mean(dim=1)
            slope = u * y + v * self.space.to_state(posterior)
            x, y = x + to_x * slope, x + to_y * slope
        return y, probs


def onnx_runtime(peer: FoldedHead, features: Tensor, logits: Tensor):
    """`peer` as one ONNX graph of fixed shape, with every optimisation on."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        names = ["features", "logits"]
        torch.onnx.export(peer, (features, logits), graph, input_names=names, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
    return lambda f, z: session.run(None, {"features": f.numpy(), "logits": z.numpy()})
