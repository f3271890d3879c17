"""Each precision's decisions and speed: `python -m bench.accuracy model test.csv`."""

import argparse
import os
from functools import partial

import torch

import fastflow
from bench import runtimes
from bench.backbones import race
from bench.tables import markdown
from fastflow.inputs.images import read_batch
from fastflow.inputs.tables import FILE_COLUMNS, read_table

TIMED_IMAGES = 512


def agreement(probs, labels, exact) -> list[str]:
    same = (labels == exact.labels).double().mean()
    return [f"{same:.2%}", f"{(probs - exact.probs).abs().max():.1e}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", action="store_true", help="race them, for a timm classifier")
    args = parser.parse_args()

    model = fastflow.load(args.model, device=args.device)
    paths = list(map(os.fspath, read_table(args.table, FILE_COLUMNS).paths(None, None)))
    images = read_batch(paths, model.preprocess)
    # They are cropped now, and every contender takes them as they are.
    size, mean, std = model.preprocess.size, model.preprocess.mean, model.preprocess.std
    model.preprocess = fastflow.Preprocess(size, mean, std)
    exact = fastflow.sample(model, images, backend="torch", precision="float32")
    runs, lines = {}, []
    for precision in ("float32", "auto", "int8")[: 3 if args.device == "cpu" else 2]:
        run = partial(fastflow.sample, model, backend=args.backend, precision=precision)
        runs[f"fastflow {precision}"], ours = run, run(images)
        same = exact.calibration and f"{(ours.accepted == exact.accepted).double().mean():.2%}"
        cells = [*agreement(ours.probs, ours.labels, exact), same or ""]
        lines.append([precision, *cells, f"{ours.reruns / len(ours):.1%}"])
    print(markdown(["Precision", "Labels", "Worst of `probs`", "`accepted`", "Rerun"], lines))
    if not args.peers:
        return
    # The peers run the bare classifier, so their labels are held against its own.
    images, graph = images[:TIMED_IMAGES], runtimes.exported(model, "single", images, None)
    right, same = model.encode(model.prepare(images)).logits.argmax(dim=1), {}

    def peers():
        for name, run in runtimes.graph_peers(images, graph, with_int8=True):
            labels = torch.as_tensor(run(images)[1]).argmax(dim=1)
            same[name] = f"{(labels == right).double().mean():.1%}"
            yield name, run

    times = race(runs, peers(), images)
    lines = [[n, f"{times['OpenVINO'] / own:.2f}×", same.get(n, "")] for n, own in times.items()]
    print(markdown(["Runtime", "Speed against OpenVINO's default", "Labels"], lines))


if __name__ == "__main__":
    main()
