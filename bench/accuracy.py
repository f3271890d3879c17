"""The default precision against float32 eager torch: `python -m bench.accuracy model test.csv`."""

import argparse
from functools import partial

import fastflow
from fastflow.inputs.tables import FILE_COLUMNS, read_table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table")
    parser.add_argument("--heun-images", type=int, default=200)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model = fastflow.load(args.model, device=args.device)
    fastflow.optimize(model, backend=args.backend)
    paths = read_table(args.table, FILE_COLUMNS).paths(None, None)
    for solver, images in (("single", paths), ("heun", paths[: args.heun_images])):
        sample = partial(fastflow.sample, model, images, solver=solver)
        ours, exact = sample(backend=args.backend), sample(backend="torch", precision="float32")
        same = (ours.labels == exact.labels).double().mean()
        changed = (ours.draws.argmax(dim=2) != exact.draws.argmax(dim=2)).double().mean()
        head = f"{ours.backend} {'with' if ours.unet else 'without'} the UNet"
        print(
            f"{ours.engine} and {head}, {solver}, {len(images)} images: probs within "
            f"{(ours.probs - exact.probs).abs().max():.1e}, {same:.2%} of labels the same, and "
            f"{changed:.3%} of draws changed class"
        )
