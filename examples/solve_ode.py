"""Draw from someone else's flow, with `fastflow.solve` in the place of `torchdiffeq.odeint`."""

import torch
from torch import nn
from torchdiffeq import odeint

import fastflow

device = "cuda" if torch.cuda.is_available() else "cpu"
network = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 2)).to(device)


def velocity(t, x):
    return network(torch.cat([x, t.expand(len(x), 1)], dim=1))


noise, t = torch.randn(1000, 2, device=device), torch.linspace(0, 1, 19, device=device)
with torch.no_grad():
    ours = fastflow.solve(velocity, noise, t, solver="heun", graph=device == "cuda")
    gap = (ours - odeint(velocity, noise, t, method="heun2")).abs().max().item()
print(f"{len(ours[-1])} draws, within {gap:.0e} of torchdiffeq's")
