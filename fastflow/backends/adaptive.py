"""The adaptive solver dopri5, through torchdiffeq. It is the yardstick for the fixed-step ones."""

import torch
from torch import Tensor

from fastflow.backends.reference import Field, Reference
from fastflow.common.extras import require
from fastflow.head.network import Head
from fastflow.head.program import coefficients, exact_copy, fold, fold_levels
from fastflow.head.solvers import schedule

TOLERANCE = 1e-5


class Adaptive(Reference):
    """Serves one call, whose largest number of evaluations it leaves in `nfe`."""

    def __init__(self, head: Head, device: torch.device, precision: str) -> None:
        self.odeint = require("torchdiffeq", "dopri5").odeint
        # It takes no steps from this table, only the first level and the last with a slope.
        super().__init__(fold(head, schedule(head.method, "euler", 2, [2])), device, precision)
        self.method = head.method
        self.head = exact_copy(head) if self.program.unet else None
        self.levels = head.method.levels(2, 2)
        self.nfe = 0

    def solve(self, field: Field, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        count = 0

        def evaluate(level: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
            nonlocal count
            count += 1
            level = level.to("cpu", torch.float64).view(1)
            row = coefficients(self.method, level)[0].tolist()
            if self.head is None:
                return field.slope(None, y, row)
            scale, shift = fold_levels(self.head, level)
            return field.slope(field.net(y, scale[0].to(y), shift[0].to(y), row[0]), y, row)

        first, last = self.levels[0], self.levels[2 if self.method.reaches_end else 1]
        y = field.start(noise)
        slope, posterior = evaluate(first, y)
        # torchdiffeq cannot step past a NaN, so such an image is held still and marked afterwards.
        bad = ~slope.isfinite().flatten(1).all(dim=1)[:, None, None]
        span = torch.stack([first, last]).to(y.device)
        y = self.odeint(
            lambda level, y: evaluate(level, y)[0].masked_fill(bad, 0),
            y.masked_fill(bad, 0),
            span,
            method="dopri5",
            rtol=TOLERANCE,
            atol=TOLERANCE,
            # Each image meets the tolerance, whatever its batch, and no step passes the end.
            options={
                "norm": lambda e: e.square().mean(dim=(1, 2)).max().sqrt(),
                "step_t": span[1:],
            },
        )[-1]
        if not self.method.reaches_end:
            y = y - last.item() * evaluate(last, y)[0]
        self.nfe = max(self.nfe, count)
        return y.masked_fill(bad, torch.nan), posterior
