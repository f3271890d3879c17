"""`predict`: from image files to a table, in one process or on Ray."""

import hashlib
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from tqdm.auto import tqdm

from fastflow import __version__
from fastflow.bulk import answers as bulk_answers
from fastflow.bulk.journal import journal_for
from fastflow.bulk.witnesses import witnesses
from fastflow.common.files import Location, atomic, check_output
from fastflow.common.labels import listed
from fastflow.inference.familiar import unlike_note
from fastflow.inference.job import Job, require_model
from fastflow.inputs import tables, writers
from fastflow.inputs.images import as_items
from fastflow.inputs.sources import describe as name_of
from fastflow.model.model import Model, describe
from fastflow.sampler.options import Options


def predict(
    model: Model,
    inputs: Location | Sequence[Location],
    out: Location | TextIO,
    *,
    file: str | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    workers: int | None = None,
    ray: bool | Mapping[str, Any] = False,
    on_error: Callable[[str], object] | None = None,
    **options: Any,
) -> list[str]:
    """Write one row for each image, and return what went wrong with those whose row is empty.

    It warns if the input as a whole is unlike the model's data.

    Args:
        inputs: Image files, folders or tables. `file`, `root` and `encoding` are for tables.
        out: A .csv, .tsv or .parquet file, which appears when it is whole. After a kill, the same
            call goes on where it stopped. Or an open text file, which gets CSV as the rows come.
        workers: Processes that read images, in place of threads. On Ray, the number of workers.
        ray: Whether to join a running Ray, or a dict of `address`, `threads`, `device`, `timeout`.
        on_error: Called at once with each message that will be returned.
        options: `n`, `solver`, `steps`, `seed`, `backend` and `precision`, as for `sample`.
    """
    sources = list(map(Path, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    sources = list(chain.from_iterable(map(_parts_of, sources)))
    names, paths = list_files(sources, file, root, encoding)
    if isinstance(out, str | os.PathLike):
        images = (path for path in paths if isinstance(path, str))
        check_output(
            out := Path(out), overwrite, chain(sources, require_model(model).files, images)
        )
        write = writers.writer_for(out)
    elif overwrite:
        raise ValueError("overwrite has no effect unless out names a file")
    if not any(map(_is_table, sources)):
        for name, value in {"file": file, "root": root}.items():
            if value is not None:
                raise ValueError(f"{name}= (--{name}) has no effect without a table")
    if encoding and not any(map(tables.is_text, filter(_is_table, sources))):
        raise ValueError("encoding= (--encoding) has no effect without a table in a text file")
    on_ray = ray is not False
    if unknown := sorted(options.keys() - {*Options._fields, "backend", "precision"}):
        raise TypeError(f"predict has no option {listed(unknown)}")
    # Ray's workers may have backends and precisions that this process lacks.
    int8 = options.get("precision") == "int8"
    portable: dict[str, Any] = {"backend": "auto", "precision": "int8" if int8 else "auto"}
    job = Job(model, **(options | portable if on_ray else options))
    types = {"file": str, **bulk_answers.column_types(job)}
    blank, failures = [None] * (len(types) - 1), []

    def answer(rows: Sequence[int]) -> Iterator[tuple[int, Sequence[Any] | None]]:
        wanted = [paths[row] for row in rows]
        if on_ray:
            from fastflow.bulk import cluster

            placement = ray if isinstance(ray, Mapping) else {}
            parts = cluster.answers(model, wanted, workers=workers, **placement, **options)
        else:
            parts = bulk_answers.answers(model, wanted, workers=workers or 0, **options)
        done, hidden = len(paths) - len(rows), not progress or None
        bar = tqdm(rows, "predict", len(paths), initial=done, unit="img", disable=hidden)
        with closing(parts), bar:
            found = (row for p in parts for row in zip(p.errors, *p.columns.values(), strict=True))
            for row, (error, *cells) in zip(bar, found, strict=True):
                if error:
                    error = f"{names[row]}: {error}" if isinstance(paths[row], bytes) else error
                    failures.append(error)
                    if on_error:
                        on_error(error)
                yield row, None if error else cells

    def table(found: Iterable[Sequence[Any] | None]) -> Iterator[Sequence[Any]]:
        for name, cells in zip(names, found, strict=True):
            if cells and "familiar" in types:
                familiar[cells[-1]] += 1
            yield name, *(cells or blank)

    familiar = Counter[bool]()
    if isinstance(out, Path):
        fingerprint = _fingerprint(job, paths, options)
        with journal_for(out, fingerprint, paths, witnesses(model, paths)) as journal:
            for row, cells in answer(journal.missing()):
                if cells:
                    journal.add(row, cells)
            with atomic(out, overwrite) as draft:
                write(draft, types, table(journal))
    else:
        writers.print_csv(out, types, table(cells for _, cells in answer(range(len(paths)))))
    if note := unlike_note(model, familiar[False], familiar.total()):
        warnings.warn(note, stacklevel=2)
    return failures


def list_files(
    sources: Sequence[Path], file: str | None, root: Location | None, encoding: str | None
) -> tuple[list[str], list[Any]]:
    """Each image as the user wrote it, and its path, or its bytes if a table holds them."""
    names: list[str] = []
    paths: list[str | bytes] = []
    for source in sources:
        if _is_table(source):
            table = tables.read_table(
                source, [file] if file else tables.IMAGE_COLUMNS, encoding=encoding
            )
            names += table.files(file)
            paths += (p if isinstance(p, bytes) else str(p) for p in table.paths(file, root))
        elif os.path.exists(source):  # noqa: PTH110 (Path.exists would quote base64 in its error)
            found = list(map(str, as_items(source)))
            names += found
            paths += found
        else:
            raise FileNotFoundError(f"the input {name_of(source)} does not exist")
    return names, paths


def _parts_of(source: Path) -> list[Path]:
    if not os.path.isdir(source):  # noqa: PTH112 (Path.is_dir would quote base64 in its error)
        return [source]
    from fastflow.inputs.exports import numbered_shards  # which imports pandas

    return numbered_shards(source) or [source]


def _is_table(source: Path) -> bool:
    return source.suffix.lower() in tables.SUFFIXES and not source.is_dir()


def _fingerprint(job: Job, paths: Sequence[str | bytes], options: Mapping[str, Any]) -> str:
    """Of what decides the answers, as far as that can be read without running the model."""
    layers = re.sub("0x[0-9a-f]+", "", repr(job.model))  # addresses differ in each process
    model = describe(job.model), layers, job.model.calibration, job.digests()
    named = [isinstance(path, str) and path for path in paths]  # the journal checks any bytes
    parts = __version__, model, sorted(options.items()), Path.cwd(), named
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
