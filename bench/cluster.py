"""What Ray costs a worker: `python -m bench.cluster MODEL IMAGES`.

The peer is as many plain processes as there are workers, which run `answers` on equal shares
and hand nothing back. Both sides are timed while all of their workers are warm and busy. It all
runs beside a Ray of its own, in a network namespace that has only loopback.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

import numpy as np
import torch

import fastflow
from fastflow import cluster
from fastflow.bulk import answers as bulk_answers
from fastflow.inputs.images import as_items
from tests.bulk.loopback import run_isolated

WARM = 0.25  # the share of a job that is left out, in which the classifier is compiled


def progress(parts) -> np.ndarray:
    """[batches, 2]: the time, and the images answered by then."""
    marks = np.array([(time.monotonic(), len(part.errors)) for part in parts])
    marks[:, 1] = marks[:, 1].cumsum()
    return marks


def rate(marks: np.ndarray) -> float:
    """Images a second. A fitted slope, since several workers' answers arrive in bursts."""
    return np.polyfit(*(marks[marks[:, 1] >= WARM * marks[-1, 1]] - marks[0]).T, 1)[0]


def plain(folder: str, paths: list) -> float:
    torch.set_num_threads(1)
    return rate(progress(bulk_answers.answers(fastflow.load(folder), paths)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cluster", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", help="a folder, whose images are repeated if they are too few")
    parser.add_argument("--workers", type=int, default=torch.get_num_threads())
    parser.add_argument("--each", type=int, default=8192, help="images for each worker")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    workers = args.workers
    if not args.isolated:
        again = [sys.executable, "-m", "bench.cluster", *sys.argv[1:], "--isolated"]
        sys.exit(run_isolated(again, cpus=workers).returncode)
    paths = list(islice(cycle(as_items(args.images)), workers * args.each))
    model, overheads = fastflow.load(args.model), []

    for _ in range(args.rounds):
        start = time.monotonic()
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            shares = [paths[i::workers] for i in range(workers)]
            alone = statistics.mean(pool.map(plain, [args.model] * workers, shares))
        middle = time.monotonic()
        on_ray = rate(progress(cluster.answers(model, paths, workers=workers, device="cpu")))
        seconds = middle - start, time.monotonic() - middle
        overheads.append(alone * workers / on_ray - 1)
        print(
            f"images/s for each of {workers}: plain {alone:.0f}, Ray {on_ray / workers:.0f}; "
            f"overhead {overheads[-1]:.1%}; whole job {seconds[0]:.1f} s and {seconds[1]:.1f} s"
        )
    print(f"median overhead {statistics.median(overheads):.1%}")


if __name__ == "__main__":
    main()
