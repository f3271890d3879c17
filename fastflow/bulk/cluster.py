"""`answers` on Ray Data. Workers write nothing, so a task that runs twice repeats no row."""

import copy
import math
import os
import pickle
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastflow.bulk import answers as bulk_answers
from fastflow.bulk.local_ray import local_ray
from fastflow.common.checks import positive_integer
from fastflow.common.extras import require
from fastflow.common.tensors import slices
from fastflow.model.model import Model

TASK_IMAGES = {"cpu": 512, "cuda": 4096}  # a second or two, which is what a killed worker costs
GPU_THREADS = 8  # at most, to read the images of one GPU


def answers(
    model: Model,
    paths: Sequence[str | Path],
    *,
    address: str | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    **options: Any,
) -> Generator[bulk_answers.Answers, None, None]:
    """For the files in order, from a pool of workers that each hold the model.

    Args:
        paths: Every worker must find the images at the same place. The model travels through Ray.
        address: Of a cluster; by default RAY_ADDRESS. A Ray that this process has joined comes
            first. With none of these, one is started on this machine for this job.
        workers: By default one for each GPU, or else as many as the cores allow.
        threads: Cores for each worker. By default one, or beside a GPU its share of them.
        device: "cpu" or "cuda". By default "cuda" if the cluster has a GPU.
    """
    ray, arrow = require("ray", "ray"), require("pyarrow", "ray")
    threads = None if threads is None else positive_integer("threads", threads)
    workers = None if workers is None else positive_integer("workers", workers)
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'on Ray the device is "cpu" or "cuda", not {device!r}: Ray picks the GPU')
    if not len(paths):
        return
    with _connect(ray, address or os.environ.get("RAY_ADDRESS")) as started:
        device, threads, room = _place(ray.cluster_resources(), device, threads)
        if started and (workers or 1) > room:
            raise ValueError(
                f"this machine has room for {room} workers with device={device!r} and "
                f"threads={threads}, not for {workers or 1}"
            )
        workers = min(workers or max(1, room), len(paths))
        # A few tasks for each worker at least, so that all of them finish together.
        size = min(TASK_IMAGES[device], math.ceil(len(paths) / (4 * workers)))
        # As bytes, since Arrow refuses a name that is not UTF-8.
        tasks = [
            arrow.table({"path": [os.fsencode(Path(path).absolute()) for path in paths[part]]})
            for part in slices(len(paths), size)
        ]
        weights = ray.put(model if model.device.type == "cpu" else copy.deepcopy(model).cpu())
        dataset = ray.data.from_blocks(tasks)
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        dataset = dataset.map_batches(
            Worker,
            fn_constructor_args=(weights, device, threads, options),
            batch_size=size,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=threads,
            num_gpus=int(device == "cuda"),
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for cell in block["answers"].to_pylist():
                found = pickle.loads(cell)
                if isinstance(found, Exception):
                    raise found
                yield from found


class Worker:
    def __init__(self, weights: Any, device: str, threads: int, options: dict[str, Any]) -> None:
        torch.set_num_threads(threads)
        self.model = require("ray", "ray").get(weights).to(device)
        self.options = options

    def __call__(self, task: Any) -> Any:
        paths = [Path(os.fsdecode(path)) for path in task["path"].to_pylist()]
        found: list[bulk_answers.Answers] | Exception
        try:
            found = list(bulk_answers.answers(self.model, paths, **self.options))
        except (ValueError, OverflowError, ImportError) as error:
            found = error  # for the driver to raise as one process would, without Ray's wrapping
        return task.from_pydict({"answers": [pickle.dumps(found)]})


@contextmanager
def _connect(ray: Any, address: str | None) -> Iterator[bool]:
    """Whether this Ray is the job's own, which cannot grow."""
    if ray.is_initialized():
        yield False
    elif address in (None, "local"):
        with local_ray(gpus=torch.cuda.device_count()):
            yield True
    else:
        with ray.init(address, logging_level="warning"):
            yield False


def _place(
    has: Mapping[str, float], device: str | None, threads: int | None
) -> tuple[str, int, int]:
    """The device, the threads, and how many such workers these resources have room for."""
    cores, gpus = int(has.get("CPU", 0)), int(has.get("GPU", 0))
    if device == "cpu" or not (device or gpus):
        return "cpu", threads or 1, cores // (threads or 1)
    threads = threads or min(GPU_THREADS, max(1, cores // max(1, gpus)))
    return "cuda", threads, min(gpus, cores // threads)
