"""Every solver's error against its NFE and its time on one CPU thread: `python -m bench.nfe`.

It first trains a head on 13 made-up attributes, since a random one would say nothing of the error.
"""

import argparse
import copy
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import fastflow
from bench.cells import Case, Cell
from bench.tables import markdown
from fastflow.head.methods import METHODS

ATTRIBUTES, FEATURES, CAUSES = 13, 512, 3
IMAGES, TIMED_IMAGES = 32, 8
ROUNDS = 15  # the solvers take turns, and the fastest call of each counts
STEPS = {"euler": (2, 6, 18, 36), "heun": (2, 3, 6, 18, 36), "multirate": (1, 2, 4, 6, 12, 18)}
ENOUGH_MILLISECONDS = 1000
EXACT_STEPS = 150


class Row(NamedTuple):
    solver: str
    nfe: int
    error: float  # the mean difference of a share of votes from the exact solution's
    from_heun: float  # and from that of Heun's usual steps
    milliseconds: float


def made_up(count: int, generator: torch.Generator):
    """Features, logits and labels. Causes that the classifier cannot see tie the labels."""
    normal = partial(torch.randn, generator=generator)
    seen = 2 * normal(count, ATTRIBUTES)
    causes = normal(count, CAUSES)[:, torch.arange(ATTRIBUTES) % CAUSES]
    hidden = 0.8 * causes + 0.6 * normal(count, ATTRIBUTES)
    logits = torch.special.log_ndtr(torch.stack([-seen, seen], dim=2)).flatten(1)
    return normal(count, FEATURES).relu(), logits, (seen + hidden > 0).long()


def trained(method: str):
    """A model, and inputs that it has not seen."""
    generator = torch.Generator().manual_seed(0)
    classes = {f"attribute{i}": ["no", "yes"] for i in range(ATTRIBUTES)}
    # The features are noise, which the UNet would only memorise.
    model = fastflow.Model.from_features(
        FEATURES, classes, method=method, conditioning="prediction"
    )
    sets = made_up(20_000, generator), made_up(1000, generator)
    fastflow.fit_features(model, *sets, steps=400, lr=2e-3, progress=False)
    return model, made_up(IMAGES, generator)[:2]


def milliseconds(runs: dict, inputs) -> dict:
    """Processor time, which other work on the machine disturbs less than it does the clock."""
    times = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            if sum(times[name]) > ENOUGH_MILLISECONDS:
                continue
            start = time.process_time()
            run(*inputs)
            times[name].append(1000 * (time.process_time() - start))
    return {name: min(own) for name, own in times.items()}


def solvers(model, inputs) -> list[Row]:
    def sampler(solver, steps):
        own = copy.deepcopy(model)  # as one model keeps its packed weights for only a few settings
        fastflow.optimize(own)
        return partial(fastflow.sample_features, own, solver=solver, steps=steps)

    settings = [("single", None)] * model.method.straight
    settings += [(solver, steps) for solver, own in STEPS.items() for steps in own]
    settings += [("dopri5", None)] * bool(find_spec("torchdiffeq"))
    runs = {key: sampler(*key) for key in settings}
    results = {key: run(*inputs) for key, run in runs.items()}
    assert all(result.unet for result in results.values()), "the UNet has learnt nothing"

    def votes(result):  # also of a single step, whose result refuses to count them
        return (result.draws[..., 1::2] > result.draws[..., ::2]).float().mean(dim=1)

    exact = sampler("heun", EXACT_STEPS)(*inputs)
    yardsticks = votes(exact), votes(results["heun", 18])
    times = milliseconds(runs, [tensor[:TIMED_IMAGES] for tensor in inputs])
    return [
        Row(key[0], r.nfe, *((votes(r) - y).abs().mean().item() for y in yardsticks), times[key])
        for key, r in results.items()
    ]


@torch.no_grad()
def peers(model, inputs) -> str:
    """Each runs Heun and multirate, as we do."""
    inputs, runs = [tensor[:TIMED_IMAGES] for tensor in inputs], {}
    for nfe in (36, 6):
        case = Case(Cell(TIMED_IMAGES, nfe=nfe, state=2 * ATTRIBUTES), "cpu", model, inputs)
        builders = {"fastflow": case.backends()["fastflow auto"]} | case.peers()
        runs |= {(name, case.solver): build() for name, build in builders.items()}
    times = milliseconds(runs, inputs)
    rows = [[name, *(f"{times[name, s]:.1f}" for s in ("heun", "multirate"))] for name in builders]
    return markdown(["Runtime", "Heun, ms", "Multirate, ms"], rows)


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    labels = {"nfe": "evaluations of the UNet", "milliseconds": f"ms for {TIMED_IMAGES} images"}
    for axes, (field, label) in zip(panels, labels.items(), strict=True):
        for solver in dict.fromkeys(row.solver for row in rows):
            points = [(getattr(row, field), row.error) for row in rows if row.solver == solver]
            axes.loglog(*zip(*points, strict=True), marker="o", label=solver)
        axes.set_xlabel(label)
    panels[0].set_ylabel("mean error of votes")
    panels[0].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.nfe", description=__doc__)
    add = parser.add_argument
    add("--method", choices=METHODS, default="ccfm")
    add("--plot", type=Path, default=Path("build/bench/nfe.png"), help="default: %(default)s")
    add("--peers", action="store_true", help="time them too, which takes minutes to compile")
    args = parser.parse_args()
    if args.peers and args.method != "ccfm":
        parser.error("the peers run only ccfm")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    model, inputs = trained(args.method)
    rows = solvers(model, inputs)
    heun = [row for row in rows if row.solver == "heun"][STEPS["heun"].index(18)].milliseconds
    cells = [
        [solver, str(nfe), f"{error:.4f}", f"{gap:.4f}", f"{ms:.1f}", f"{heun / ms:.2f}×"]
        for solver, nfe, error, gap, ms in rows
    ]
    print(markdown(["Solver", "NFE", "Error", "From Heun", "ms", "Speed against Heun"], cells))
    plot(rows, f"{args.method}, {ATTRIBUTES} attributes, 100 draws, one thread", args.plot)
    if args.peers:
        print(f"\n{peers(model, inputs)}")


if __name__ == "__main__":
    main()
