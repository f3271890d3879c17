"""A trained model's 16-bit answers against float64: `python -m bench.accuracy model test.csv`."""

import argparse
from functools import partial

import torch

import fastflow
from fastflow.engines.runner import encode_images
from fastflow.inputs.tables import FILE_COLUMNS, read_table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model = fastflow.load(args.model, device=args.device)
    paths = read_table(args.table, FILE_COLUMNS).paths(None, None)[: args.images]
    inputs = map(torch.cat, zip(*encode_images(model, paths), strict=True))
    sample = partial(fastflow.sample_features, model, *inputs)
    for solver in ("single", "heun"):
        half = sample(solver=solver, precision="half", backend=args.backend)
        exact = sample(solver=solver, precision="float64")
        error = (half.probs - exact.probs).abs()
        changed = (half.draws.argmax(dim=2) != exact.draws.argmax(dim=2)).double().mean()
        print(
            f"{half.backend}, {solver}: probs off by {error.max():.1e} at worst and "
            f"{error.mean():.1e} on average, and {changed:.3%} of draws changed class"
        )
