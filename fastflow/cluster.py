"""Bulk prediction on Ray Data. Workers only answer, and the driver alone writes, in order."""

import copy
import csv
import math
import os
import pickle
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fastflow import bulk
from fastflow.checks import positive_integer
from fastflow.extras import require
from fastflow.files import atomic, refuse_existing
from fastflow.inputs import tables
from fastflow.inputs.images import slices
from fastflow.local_ray import local_ray
from fastflow.model import Model
from fastflow.sampling import sample_features
from fastflow.storage import load

TASK_IMAGES = 512  # a second or two on one core, which is what a killed worker costs
RETRIES = 8  # of one task; without a limit, an image that kills every worker would never end
GROUP_CELLS = 2**20  # in one row group of a Parquet file

Row = Sequence[Any]


def predict(
    model: Model | str | os.PathLike[str],
    names: Sequence[str],
    paths: Sequence[str | Path],
    out: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    quiet: bool = False,
    **placement: Any,
) -> list[str]:
    """Write one row for each image, and return what went wrong with those whose row is empty.

    Args:
        model: A model or its folder. Workers get it through Ray.
        names: What the column `file` holds.
        paths: The images, which every worker must find at the same place.
        out: A .csv or .parquet file. It appears only when it is whole.
        options: Those of `sample`.
        placement: `address`, `workers`, `threads` and `device`, as for `answers`.
    """
    out, options = Path(out), options or {}
    write = WRITERS.get(out.suffix.lower())
    if write is None:
        raise ValueError(f"the output {out} must end in {' or '.join(WRITERS)}")
    if len(names) != len(paths):
        raise ValueError(f"there are {len(names)} names for {len(paths)} paths")
    if out.is_dir():
        raise IsADirectoryError(f"the output {out} is a folder")
    if not overwrite:
        refuse_existing(out, str(out))
    model = model if isinstance(model, Model) else load(model)
    types = {"file": str, **_column_types(model, options)}
    failures = []

    def rows(parts: Iterable[bulk.Answers]) -> Iterator[Row]:
        found = (row for p in parts for row in zip(p.errors, *p.columns.values(), strict=True))
        bar = tqdm(names, desc="predict", unit="img", disable=quiet or None)
        for name, (error, *cells) in zip(bar, found, strict=True):
            if None in cells:
                failures.append(error or f"{name} gave NaN")
                cells = [None] * len(cells)
            yield str(name), *cells

    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as draft, closing(answers(model, paths, **placement, **options)) as parts:
        write(draft, types, rows(parts))
        if not overwrite:
            refuse_existing(out, str(out))  # another job may have finished meanwhile
    return failures


def answers(
    model: Model,
    paths: Sequence[str | Path],
    *,
    address: str | None = None,
    workers: int | None = None,
    threads: int = 1,
    device: str | None = None,
    **options: Any,
) -> Generator[bulk.Answers, None, None]:
    """`bulk.answers`, from a pool of workers that each hold the model.

    Args:
        address: Of a cluster; by default RAY_ADDRESS. A Ray that this process has joined comes
            first. With none of these, one is started on this machine for this job.
        workers: By default one for each GPU, or else as many as the cores allow.
        threads: Cores for each worker.
        device: "cpu" or "cuda". By default "cuda" if the cluster has a GPU.
    """
    ray, arrow = require("ray", "ray"), require("pyarrow", "ray")
    threads = positive_integer("threads", threads)
    workers = None if workers is None else positive_integer("workers", workers)
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'on Ray the device is "cpu" or "cuda", not {device!r}: Ray picks the GPU')
    if not (isinstance(noise := options.get("noise", "shared"), str) and noise == "shared"):
        raise ValueError("on Ray the noise is shared, or answers would depend on the workers")
    if not len(paths):
        return
    with _connect(ray, address or os.environ.get("RAY_ADDRESS")) as started:
        has = ray.cluster_resources()
        device = device or ("cuda" if has.get("GPU") else "cpu")
        room = int(has.get("CPU", 0) // threads)
        room = min(room, int(has.get("GPU", 0))) if device == "cuda" else room
        if started and (workers or 1) > room:
            raise ValueError(
                f"this machine has room for {room} workers with device={device!r} and "
                f"threads={threads}, not for {workers or 1}"
            )
        workers = min(workers or max(1, room), len(paths))
        # A few tasks for each worker at least, so that all of them finish together.
        size = min(TASK_IMAGES, math.ceil(len(paths) / (4 * workers)))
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
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=threads,
            num_gpus=int(device == "cuda"),
            max_task_retries=RETRIES,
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
        found: list[bulk.Answers] | Exception
        try:
            found = list(bulk.answers(self.model, paths, **self.options))
        except (ValueError, OverflowError, ImportError) as error:
            found = error  # for the driver to raise as one process would, without Ray's wrapping
        return task.from_pydict({"answers": [pickle.dumps(found)]})


@contextmanager
def _connect(ray: Any, address: str | None) -> Iterator[bool]:
    """Whether this Ray is the job's own, which cannot grow."""
    if ray.is_initialized():
        yield False
    elif address in (None, "local"):
        with local_ray():
            yield True
    else:
        with ray.init(address, logging_level="warning"):
            yield False


def _column_types(model: Model, options: Mapping[str, Any]) -> dict[str, type]:
    """From one answer here, which also refuses bad options before any worker starts."""
    portable = {name: v for name, v in options.items() if name not in ("backend", "precision")}
    blank = torch.zeros(1, model.measured_head().feature_width), torch.zeros(1, model.space.width)
    columns = sample_features(model, *blank, keep_draws=False, **portable).columns()
    return {name: type(cells[0]) for name, cells in columns.items()}


def _write_csv(path: Path, types: Mapping[str, type], rows: Iterator[Row]) -> None:
    def text(cell: object) -> str:
        if cell is None:
            return ""
        return f"{cell:.8g}" if isinstance(cell, float) else tables.escape(str(cell))

    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(text, types))
        writer.writerows(map(text, row) for row in rows)


def _write_parquet(path: Path, types: Mapping[str, type], rows: Iterator[Row]) -> None:
    arrow, parquet = require("pyarrow", "ray"), require("pyarrow.parquet", "ray")
    kinds = {str: arrow.string(), float: arrow.float64(), bool: arrow.bool_()}
    schema = arrow.schema({name: kinds[kind] for name, kind in types.items()})
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(rows, math.ceil(GROUP_CELLS / len(types)))):
            names, *columns = zip(*group, strict=True)
            # Parquet's text is UTF-8, and a file's name need not be.
            legible = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
            writer.write_table(arrow.table([legible, *columns], schema=schema))


WRITERS = {".csv": _write_csv, ".parquet": _write_parquet}
