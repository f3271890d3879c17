"""`fastflow predict` against a tuned DataLoader loop: `python -m bench.files [FOLDER_OF_JPEGS]`.

With no folder, the files are made-up 12-megapixel photos. Each contender is a whole process, from
its imports to a CSV on disk.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import fastflow
from bench.backbones import random_classifier
from bench.photos import write_photos
from bench.runtimes import Backbone, folded_head
from fastflow.inputs.images import list_images

TUNING_SECONDS = 4  # about, for each setting that is tried


class Setting(NamedTuple):
    dtype: str
    batch: int
    workers: int
    threads: int


def upright(path):
    image = Image.open(path)
    ImageOps.exif_transpose(image, in_place=True)
    return image if image.mode == "RGB" else image.convert("RGB")


def read(transform, paths):
    return torch.stack([transform(upright(path)) for path in paths])


@torch.inference_mode()
def loop(model, paths, setting):
    """timm's transform, a channels-last classifier and the folded head."""
    on_gpu, dtype = model.device.type == "cuda", getattr(torch, setting.dtype)
    torch.set_num_threads(setting.threads)
    backbone = Backbone(model, dtype, torch.channels_last)
    head = folded_head(model, "single", dtype if on_gpu else torch.float32)
    batch, workers = setting.batch, setting.workers
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model.classifier))
    loader = DataLoader(
        paths, batch, collate_fn=partial(read, transform), num_workers=workers, pin_memory=on_gpu
    )
    found = [head(*backbone(images.to(model.device, non_blocking=True)))[1] for images in loader]
    return torch.cat(found).cpu()


def peer(folder, device, table, out, setting):
    paths = Path(table).read_text().splitlines()[1:]
    probs = loop(fastflow.load(folder, device=device), paths, Setting(*json.loads(setting)))
    with Path(out).open("w", newline="") as file:
        csv.writer(file).writerows(
            [path, *p] for path, p in zip(paths, probs.tolist(), strict=True)
        )


def seconds(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def tune(model, paths):
    """The loop's fastest setting, found for one group of its fields after another."""
    cores = len(os.sched_getaffinity(0))
    if model.device.type == "cpu":
        dtypes, batches = ("float32", "bfloat16"), (8, 4, 16, 32)
    else:
        dtypes, batches = ("float16",), (128, 256)
    best = Setting(dtypes[0], batches[0], cores, cores)

    def pace(setting, images):
        """Seconds for an image, in a whole number of batches for each worker."""
        unit = setting.batch * max(setting.workers, 1)
        some = np.resize(paths, max(round(images / unit), 1) * unit).tolist()
        return seconds(loop, model, some, setting) / len(some)

    def best_of(changes, images):
        return min((best._replace(**c) for c in changes), key=lambda s: timed(s, images))

    timed = cache(pace)
    pace(best, 0)  # the first call prepares torch's kernels
    best = best_of([{"dtype": dtype} for dtype in dtypes], 8 * best.batch)
    images = TUNING_SECONDS / timed(best, 8 * best.batch)
    half = max(cores // 2, 1)
    shares = (0, cores), (half, half), (half, cores), (cores, half), (cores, cores)
    best = best_of([{"workers": w, "threads": t} for w, t in shares], images)
    return best_of([{"batch": batch} for batch in batches], images)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.files", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--count", type=int, help="default: 10,000 of a folder, or 600 photos")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    model = random_classifier("resnet18", 224, crop=True).to(args.device)

    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary, "photos")
        if not args.folder:
            write_photos(folder)
        count = args.count or (10_000 if args.folder else 600)
        paths = list(map(str, np.resize(list_images(folder.absolute()), count)))
        best = tune(model, paths)
        print(f"The loop is fastest with {best}.")
        saved, table, ours, theirs = (f"{temporary}/{n}" for n in ("m", "in.csv", "a.csv", "b.csv"))
        model.save(saved)
        Path(table).write_text("\n".join(["file", *paths]))
        code = "import sys; from bench.files import peer; peer(*sys.argv[1:])"
        predict = ["-m", "fastflow", "predict", saved, table, "--out", ours, "--overwrite"]
        predict += ["--device", args.device]
        commands = (
            predict,
            ["-c", code, saved, args.device, table, theirs, json.dumps(best)],
            predict,
        )
        first, other, again = (
            seconds(subprocess.run, [sys.executable, *command], check=True) for command in commands
        )
        found = np.loadtxt(ours, delimiter=",", skiprows=1, usecols=-1)
        error = np.abs(found - np.loadtxt(theirs, delimiter=",", usecols=-1)).max()
    for name, own in ("first", first), ("second", again):
        print(f"{count:,}, {name} run: {own:.1f} s against {other:.1f} s, {other / own:.2f}×")
    print(f"Their probabilities are within {error:.0e}.")


if __name__ == "__main__":
    main()
