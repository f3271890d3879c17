"""Times `fastflow.solve` against torchdiffeq: python -m bench.ode [--device cuda]."""

import argparse
import statistics
from functools import partial

import torch
from torch import nn
from torchdiffeq import odeint

import fastflow
from bench.measure import ROUNDS, repeat

STEPS = 18
CASES = ((100, 64), (100, 512), (3200, 256))  # draws, and the width of the network


class Velocity(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(2, width)
        self.rest = nn.Sequential(
            nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def forward(self, t, x):
        return self.rest(self.first(x) + t)


def network_alone(f, times, x):
    """The floor for any solver that calls `f` from Python."""
    for time in times:
        f(time, x)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    t = torch.linspace(0, 1, STEPS + 1, device=device)
    print("| Solver | Draws | Width | Contender | ms | torchdiffeq's time over it | Largest gap |")
    print("| --- " * 7 + "|")
    for solver, method, calls in (("euler", "euler", STEPS), ("heun", "heun2", 2 * STEPS)):
        for draws, width in CASES:
            f, x = Velocity(width).to(device), torch.randn(draws, 2, device=device)
            runs = {
                "torchdiffeq": partial(odeint, f, t=t, method=method),
                "solve": partial(fastflow.solve, f, t=t, solver=solver),
            }
            if device.type == "cuda":
                runs["solve, graph"] = partial(runs["solve"], graph=True)
            expected = runs["torchdiffeq"](x)
            gaps = {name: f"{(run(x) - expected).abs().max():.0e}" for name, run in runs.items()}
            runs["f alone"] = partial(network_alone, f, [t[1]] * calls)
            times = {name: [] for name in runs}
            for name in [*runs] * ROUNDS:
                times[name] += repeat(runs[name], (x,), device)
            medians = {name: statistics.median(seconds) for name, seconds in times.items()}
            for name, seconds in medians.items():
                figures = f"{1000 * seconds:.2f} | {medians['torchdiffeq'] / seconds:.2f}"
                print(
                    f"| {solver} | {draws} | {width} | {name} | {figures} | {gaps.get(name, '')} |"
                )


if __name__ == "__main__":
    main()
