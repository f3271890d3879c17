"""The head with its UNet and with the anchor alone: `python -m bench.skip [--device cuda]`."""

import argparse
import copy
from functools import partial
from itertools import product

import fastflow
from bench.measure import timed
from fastflow.backends.qualify import silence
from tests.heads import random_inputs, random_model

SECONDS = 0.2  # of calls in each case, of which the fastest counts
# With the UNet, a case of more evaluations than this takes seconds on a CPU.
MOST_EVALUATIONS = 200_000


def milliseconds(model, inputs, unet: bool, **options) -> float:
    run = partial(fastflow.sample_features, model, **options)
    assert run(*(tensor[:1] for tensor in inputs)).unet == unet
    times = []
    while sum(times) < SECONDS:
        times.append(timed(run, inputs, model.device))
    return 1000 * min(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.skip", description=__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("| Classes | Solver | Images | With the UNet, ms | Without | And without draws |")
    print("| --- " * 6 + "|")
    for classes in (2, 26, 1000):
        whole = random_model((classes,)).to(args.device)
        alone = copy.deepcopy(whole)
        silence(alone.head)
        for model in (whole, alone):
            fastflow.optimize(model)
        for (solver, nfe), images in product((("single", 1), ("heun", 36)), (1, 32, 1024)):
            time = partial(milliseconds, inputs=random_inputs(whole, images), solver=solver)
            quick = args.device != "cpu" or images * 100 * nfe <= MOST_EVALUATIONS
            times = [time(whole, unet=True) if quick else None]
            times += [time(alone, unet=False, keep_draws=keep) for keep in (True, False)]
            cells = " | ".join("" if t is None else f"{t:.4g}" for t in times)
            print(f"| {classes:,} | {solver} | {images:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
