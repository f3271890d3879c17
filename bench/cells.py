"""The cases that the suite times, and who runs each of them."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch

import fastflow
from bench import peers
from bench.folded import FoldedHead
from fastflow.backends import BACKENDS
from fastflow.head.noise import shared_noise
from fastflow.head.program import exact_copy, fold_weights
from fastflow.head.solvers import schedule, step_levels
from fastflow.training.objective import has_bfloat16
from tests.heads import random_inputs, random_model

SOLVERS = {
    1: ("single", 1),
    4: ("heun", 2),
    6: ("multirate", 6),
    10: ("heun", 5),
    36: ("heun", 18),
    101: ("euler", 101),
}
SIZES = {2: (2,), 11: (2, 9), 26: (2,) * 13, 100: (100,)}
CARD = "CARD-style loop"


@dataclass(frozen=True)
class Cell:
    images: int = 32
    n: int = 100
    nfe: int = 1
    state: int = 2

    @property
    def flops(self) -> int:
        """Of the head as a dense network, with its gates."""
        per_draw = 2 * 512 * 256 + 2 * 256 * 128 + 2 * 512 * self.state
        return 2 * self.images * (self.n * self.nfe * per_draw + 512 * 1152 + 512 * self.state)


def grid(device: str) -> list[Cell]:
    """The target cases, then one axis at a time around them."""
    base = Cell() if device == "cpu" else Cell(images=1024)
    cells = [Cell(images) for images in (1, 32, 1024)]
    cells += [Cell(images, nfe=36) for images in dict.fromkeys((1, 32, base.images))]
    cells += [replace(base, nfe=nfe) for nfe in SOLVERS]
    cells += [replace(base, n=n) for n in (1, 1000)]
    cells += [replace(base, state=state) for state in SIZES]
    cells += [replace(base, nfe=nfe, state=26) for nfe in (6, 36)]  # real draws for 13 attributes
    return list(dict.fromkeys(cells))


def targets(device: str) -> dict[Cell, float | None]:
    """How many times as fast as the best peer the head must be on an H100."""
    if device == "cpu":
        return {Cell(1): None}
    return {Cell(1024, nfe=36): 4, Cell(1024): 3, Cell(1, nfe=36): None}


class Case:
    """A cell's model and inputs. Each contender is a function of those inputs."""

    def __init__(self, cell: Cell, device: str, model=None, inputs=None):
        self.cell, self.device = cell, torch.device(device)
        self.solver, self.steps = SOLVERS[cell.nfe]
        self.model = (model or random_model(SIZES[cell.state])).to(device)
        self.inputs = inputs or random_inputs(self.model, cell.images)

    def ours(self, backend: str, precision: str, optimized: bool = True):
        """The peers are compiled snapshots of the weights, and so is ours after `optimize`."""
        call, model = fastflow.sample_features, copy.deepcopy(self.model)
        if optimized:
            fastflow.optimize(model, backend=backend, precision=precision)
        options = {"solver": self.solver, "steps": self.steps, "n": self.cell.n}

        def run(*inputs):
            result = call(model, *inputs, backend=backend, precision=precision, **options)
            assert result.unet, "the peers run the network, and so must we"
            return result.draws, result.probs

        return run

    def backends(self) -> dict:
        """`auto`, and each precision of every fused backend that runs, or of the reference."""
        usable = [b for b in BACKENDS.values() if b.missing(self.device) is None]
        return {"fastflow auto": partial(self.ours, "auto", "auto")} | {
            f"fastflow {b.name} {precision}": partial(self.ours, b.name, precision)
            for b in usable[:-1] or usable
            for precision in b.precisions
            if precision != "float64"
        }

    def peers(self) -> dict:
        """Functions that each build a peer."""
        on_cpu = self.device.type == "cpu"
        narrow = torch.float32 if on_cpu else torch.float16
        levels = step_levels(
            self.model.method, self.solver, self.steps, max(self.model.space.sizes)
        )
        levels = levels.float().to(self.device)
        method = "heun2" if self.solver in ("heun", "multirate") else "euler"
        builders = {
            "eager PyTorch": (peers.eager, narrow),
            "torchdiffeq": (partial(peers.torchdiffeq, levels=levels, method=method), narrow),
            "torch.compile": (peers.compiled, narrow),
        }
        if find_spec("torchdiffeq") is None:
            del builders["torchdiffeq"]
        if on_cpu:
            builders["ONNX Runtime"] = (peers.onnx_runtime, narrow)
        if on_cpu and has_bfloat16(self.device):
            builders["torch.compile bfloat16"] = (peers.compiled, torch.bfloat16)
        built = {name: partial(self._peer, *entry) for name, entry in builders.items()}
        if self.cell in (Cell(1), Cell(32)):
            built[CARD] = partial(self._peer, peers.card, narrow, ("euler", 1000))
        return built

    def _peer(self, build, dtype, solver=None):
        model, cell = self.model, self.cell
        evaluations = schedule(model.method, *(solver or SOLVERS[cell.nfe]), model.space.sizes)
        noise = shared_noise(cell.n, cell.state, 0, self.device)
        program = fold_weights(exact_copy(model.head), evaluations)
        head = FoldedHead(program, noise, dtype).to(self.device)
        return peers.in_chunks(build, head, *(tensor.clone() for tensor in self.inputs))
