"""The head's log-probabilities, as `Model.forward` returns them: fused, or with gradients."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastflow.backends.reference import Field, evaluations
from fastflow.head.network import LOWEST_LOG_PRIOR, Head
from fastflow.head.program import FRESH, fold_weights
from fastflow.head.solvers import schedule
from fastflow.head.space import Space
from fastflow.sampler import operators

# A class this unlikely has no effect on the others, and its probability still fits a float32.
NEGLIGIBLE = -50.0
# Of a uniform guess's probability: the width over which a plain head's clip at 0 is rounded off.
SOFTNESS = 0.02


def log_probs(
    head: Head,
    features: Tensor,
    logits: Tensor,
    options: tuple[int, str, int | None, int],
    training: bool,
) -> Tensor:
    """[images, state] for what `read_rows` gave, under the options n, solver, steps and seed."""
    n, solver, steps, seed = options
    space, dtype = head.space, operators.result_type(head.temperature)
    if head.method.anchored:  # its probabilities are those of the first evaluation
        solver, steps = "euler", 1
    with torch.autocast(features.device.type, enabled=False):
        features = features.to(dtype)
        logits = head.visible(logits.to(dtype))
        excess = torch.zeros_like(logits)
        if head.method.anchored:
            # The head multiplies each prior by a factor, so what would underflow can wait outside.
            log_prior = head.log_prior(logits).clamp(min=LOWEST_LOG_PRIOR)
            raised = log_prior.clamp(min=NEGLIGIBLE)
            logits, excess = raised * space.per_column(head.temperature), log_prior - raised
        arguments = (head, features, logits, n, solver, steps, seed)
        if training or is_transformed():
            return _differentiable(*arguments) + excess
        fused = _log(operators.sample_unet(*arguments, "auto", "auto", False)[0])
        if torch.is_grad_enabled() and any(
            t.requires_grad for t in (features, logits, *head.parameters())
        ):
            slow = _differentiable(*arguments)
            fused = fused + (slow - slow.detach())
        return fused + excess


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, whose tensors have no values to read."""
    return torch._C._are_functorch_transforms_active()


class _Recomputed(Field):
    """Keeps no activations: those of 35 evaluations would take about 100 MB for each image."""

    def net(self, y: Tensor, scale: Tensor, shift: Tensor, input_scale: float) -> Tensor:
        def net(*arguments: Tensor) -> Tensor:
            with torch.autocast(y.device.type, enabled=False):
                return Field.net(self, *arguments)  # type: ignore[arg-type]

        return checkpoint(net, y, scale, shift, input_scale, use_reentrant=False)


def _differentiable(
    head: Head, features: Tensor, logits: Tensor, n: int, solver: str, steps: int | None, seed: int
) -> Tensor:
    """The reference backend on the live weights.

    BatchNorm keeps its running statistics. They hold for all times of the path, and a batch from
    one time would spoil them for the solvers.
    """
    space = head.space
    if solver == "dopri5":
        solver, steps = "heun", None
    rows = schedule(head.method, solver, steps, space.sizes).to(features)
    program = fold_weights(head, rows)
    program = replace(
        program,
        **{name: tensor.to(features) for name, tensor in program.tensors().items()},  # type: ignore[arg-type]
        hidden_weights=tuple(weight.to(features) for weight in program.hidden_weights),
    )
    noise = torch.ops.fastflow.noise(n, space.width, seed, features.device).to(features)
    kind = _Recomputed if len(rows.level) > 1 and not is_transformed() else Field
    # No solver that comes here holds its net, and a graph cannot branch on the table's values.
    table = [(*row[:FRESH], 1) for row in program.table]
    states = evaluations(kind(program, features, logits), noise, table)
    draws, posterior = list(states)[-1]
    if posterior is None:
        return _soft_log_probs(space, draws.mean(dim=1))
    return _log(posterior.mean(dim=1))


def _soft_log_probs(space: Space, state: Tensor) -> Tensor:
    """The log of `Space.to_probs`, but with a slope where that clips, or no loss could undo it."""

    def soften(part: Tensor) -> Tensor:
        size = part.shape[-1]
        relative = 1 + (part - part.mean(dim=-1, keepdim=True)) * math.sqrt(size - 1)
        # Up to a constant, the log of (u + √(u² + 4·SOFTNESS²))/2.
        return (relative / (2 * SOFTNESS)).asinh().log_softmax(dim=-1)

    return space.map(soften, state)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()
