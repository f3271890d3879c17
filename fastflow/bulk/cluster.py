"""`answers` on Ray's actors. They write nothing, so a task that runs twice repeats no row."""

import copy
import heapq
import math
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastflow.bulk import answers as bulk_answers
from fastflow.common.checks import positive_integer
from fastflow.common.extras import require
from fastflow.common.tensors import slices
from fastflow.common.weight_cache import freeze, weight_cache
from fastflow.model.model import Model

TASK_IMAGES = {"cpu": 512, "cuda": 4096}  # a second or two of work
GPU_THREADS = 8  # at most, to read the images of one GPU
IN_FLIGHT = 2  # tasks for each worker, so that it never waits for the driver
AHEAD = 8  # tasks for each worker that may pass a slow one, which bounds the answers held
RETRIES = 3  # deaths with no answer between them, beyond one for each worker
NO_RAY = (
    "fastflow joins a running Ray and starts none: run `ray start --head` on this machine, give "
    "a cluster's address, or call ray.init() first"
)


def answers(
    model: Model,
    paths: Sequence[str | Path],
    *,
    address: str | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    timeout: int = 1800,
    **options: Any,
) -> Generator[bulk_answers.Answers, None, None]:
    """For the files in order, from a pool of workers that each hold the model.

    Args:
        paths: Every worker must find the images at the same place. The model travels through Ray.
        address: Of a running Ray; by default RAY_ADDRESS, or else the one on this machine. A Ray
            that this process has joined comes first.
        workers: By default one for each GPU, or else as many as the cores allow.
        threads: Cores for each worker. By default one, or beside a GPU its share of them.
        device: "cpu" or "cuda". By default "cuda" if the cluster has a GPU.
        timeout: Seconds with no word from any worker, after which the job ends.
    """
    ray, timeout = require("ray", "ray"), positive_integer("timeout", timeout)
    threads = None if threads is None else positive_integer("threads", threads)
    workers = None if workers is None else positive_integer("workers", workers)
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'on Ray the device is "cpu" or "cuda", not {device!r}: Ray picks the GPU')
    model.require_classifier()
    if not len(paths):
        return
    with _join(ray, address):
        device, threads, room = _place(ray.cluster_resources(), device, threads)
        if not room:
            wanted = f"a worker with device={device!r} and threads={threads}"
            warnings.warn(f"Ray has no room for {wanted}: waiting for it to grow", stacklevel=2)
        workers = min(workers or max(1, room), len(paths))
        # A few tasks for each worker at least, so that all of them finish together.
        size = min(TASK_IMAGES[device], math.ceil(len(paths) / (4 * workers)))
        tasks = [paths[part] for part in slices(len(paths), size)]
        weights = ray.put(model if model.device.type == "cpu" else copy.deepcopy(model).cpu())
        actor = ray.remote(num_cpus=threads, num_gpus=int(device == "cuda"))(Worker)
        start = partial(actor.remote, weights, device, threads, Path.cwd(), options)
        yield from _in_order(ray, start, workers, tasks, timeout)


class Worker:
    def __init__(
        self, model: Model, device: str, threads: int, folder: Path, options: dict[str, Any]
    ) -> None:
        torch.set_num_threads(threads)
        self.model, self.folder, self.options = model.to(device), folder, options
        # Not `optimize`, which compiles even for a short job, and refuses some classifiers.
        freeze(weight_cache(model.head))
        freeze(model.classifier_cache())

    def ready(self) -> None:
        """Returns once Ray has found the worker a place, and the model is loaded."""

    def answer(self, names: Sequence[str | Path | bytes]) -> list[bulk_answers.Answers]:
        paths = [name if isinstance(name, bytes) else self.folder / name for name in names]
        return list(bulk_answers.answers(self.model, paths, **self.options))


def _in_order(
    ray: Any, start: Callable[[], Any], workers: int, tasks: Sequence[Any], timeout: int
) -> Iterator[bulk_answers.Answers]:
    """Only a worker that is up gets a task: Ray would let one wait for a node that never comes."""
    pool: dict[Any, int] = {}  # each worker, and how many more tasks it may take now
    running: dict[Any, tuple[Any, int | None]] = {}  # each call's worker and task
    waiting, done, deaths = list(range(len(tasks))), {}, 0
    try:
        for turn in range(len(tasks)):
            while turn not in done:
                if not ray.is_initialized():  # any other call would start a Ray
                    raise ConnectionError("this process left Ray in the middle of the job")
                while len(pool) < workers:
                    pool[worker := start()] = 0
                    running[worker.ready.remote()] = worker, None
                while waiting and waiting[0] < turn + AHEAD * workers and any(pool.values()):
                    worker, index = max(pool, key=pool.__getitem__), heapq.heappop(waiting)
                    pool[worker] -= 1
                    running[worker.answer.remote(tasks[index])] = worker, index
                finished, _ = ray.wait(list(running), timeout=timeout)
                if not finished:
                    raise TimeoutError(f"no worker on Ray has answered for {timeout} seconds")
                worker, task = running.pop(finished[0])
                try:
                    found = ray.get(finished[0])
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from error  # as one process would raise it
                except ray.exceptions.RayError as error:
                    if task is not None:
                        heapq.heappush(waiting, task)
                    if pool.pop(worker, None) is not None:
                        ray.kill(worker)  # it may be only out of reach
                        deaths += 1
                    if deaths > workers + RETRIES:
                        raise RuntimeError(f"Ray's workers keep dying: {error}") from error
                    continue
                if task is not None:
                    done[task], deaths = found, 0
                if worker in pool:
                    pool[worker] += IN_FLIGHT if task is None else 1
            yield from done.pop(turn)
    finally:
        for worker in pool if ray.is_initialized() else ():
            ray.kill(worker)


def _join(ray: Any, address: str | None) -> AbstractContextManager[object]:
    """It leaves Ray again only if it joined."""
    if ray.is_initialized():
        return nullcontext()
    if not address or address == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local":  # which tells ray.init to start one
        raise ValueError(f'"local" is not an address. {NO_RAY}')
    try:
        return ray.init(address, logging_level="warning")
    except ConnectionError as error:
        raise ConnectionError(f"no Ray answers at {address!r}. {NO_RAY}") from error


def _place(
    has: Mapping[str, float], device: str | None, threads: int | None
) -> tuple[str, int, int]:
    """The device, the threads, and how many such workers these resources have room for."""
    cores, gpus = int(has.get("CPU", 0)), int(has.get("GPU", 0))
    if device == "cpu" or not (device or gpus):
        return "cpu", threads or 1, cores // (threads or 1)
    threads = threads or min(GPU_THREADS, max(1, cores // max(1, gpus)))
    return "cuda", threads, min(gpus, cores // threads)
