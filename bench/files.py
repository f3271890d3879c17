"""`fastflow predict` against a tuned DataLoader loop: `python -m bench.files FOLDER_OF_JPEGS`.

Each contender is a whole process, from its imports to a CSV on disk.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader

import fastflow
from bench.backbones import Backbone, folded_head, random_classifier
from fastflow.inputs.images import list_images

TUNING_IMAGES = 192


def read(transform, paths):
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


@torch.inference_mode()
def loop(model, paths, batch, workers):
    """timm's transform, a channels-last classifier (float16 on a GPU) and the folded head."""
    on_gpu = model.device.type == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    backbone, head = (
        Backbone(model, dtype, torch.channels_last),
        folded_head(model, "single", dtype),
    )
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model.classifier))
    loader = DataLoader(
        paths, batch, collate_fn=partial(read, transform), num_workers=workers, pin_memory=on_gpu
    )
    found = [head(*backbone(images.to(model.device, non_blocking=True)))[1] for images in loader]
    return torch.cat(found).cpu()


def peer(folder, device, table, out, batch, workers):
    paths = Path(table).read_text().splitlines()[1:]
    probs = loop(fastflow.load(folder, device=device), paths, int(batch), int(workers))
    with Path(out).open("w", newline="") as file:
        csv.writer(file).writerows(
            [path, *p] for path, p in zip(paths, probs.tolist(), strict=True)
        )


def seconds(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.files", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    paths = list(map(str, np.resize(list_images(args.folder.absolute()), args.count)))
    model, cores = random_classifier("resnet18", 224).to(args.device), os.cpu_count()
    batches, scale = ((4, 8, 16, 32), 1) if args.device == "cpu" else ((128, 256), 50)
    choices = [(batch, workers) for batch in batches for workers in {0, cores // 2, cores}]
    best = min(choices, key=lambda c: seconds(loop, model, paths[: TUNING_IMAGES * scale], *c))

    with tempfile.TemporaryDirectory() as temporary:
        saved, table, ours, theirs = (f"{temporary}/{n}" for n in ("m", "in.csv", "a.csv", "b.csv"))
        model.save(saved)
        Path(table).write_text("\n".join(["file", *paths]))
        code = "import sys; from bench.files import peer; peer(*sys.argv[1:])"
        commands = (
            ["-m", "fastflow", "predict", saved, table, "--out", ours, "--device", args.device],
            ["-c", code, saved, args.device, table, theirs, *map(str, best)],
        )
        times = [seconds(subprocess.run, [sys.executable, *c], check=True) for c in commands]
        found = np.loadtxt(ours, delimiter=",", skiprows=1, usecols=-1)
        error = np.abs(found - np.loadtxt(theirs, delimiter=",", usecols=-1)).max()
    print(f"The loop is fastest with batches of {best[0]} and {best[1]} workers.")
    print(f"{len(paths):,}: {times[0]:.1f} s against {times[1]:.1f} s, {times[1] / times[0]:.2f}×")
    print(f"Their probabilities are within {error:.0e}.")


if __name__ == "__main__":
    main()
