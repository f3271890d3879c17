"""`fastflow predict`: from image files to a CSV of labels and probabilities."""

import csv
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.cli.common import pick_device, sampling_options
from fastflow.cli.main import say
from fastflow.files import atomic, refuse_existing
from fastflow.inputs import tables
from fastflow.inputs.images import ImageError, Images, as_items, in_parallel, read_image, slices
from fastflow.model import Model
from fastflow.result import Result
from fastflow.sampling import sample
from fastflow.storage import load


def run(args: Namespace) -> int:
    if args.out and not args.overwrite:
        refuse_existing(args.out, str(args.out))
    if (
        args.out
        and args.out.exists()
        and any(p.exists() and args.out.samefile(p) for p in args.inputs)
    ):
        raise ValueError(f"--out {args.out} is also an input")
    entries = [entry for source in args.inputs for entry in _entries(source, args)]
    model = load(args.model, device=pick_device(args.device))
    preprocess = model.preprocess
    if preprocess is None:
        raise ValueError(
            f"{args.model} has no classifier or no preprocessing, so it takes no files"
        )

    def read(path: Path) -> Tensor | ImageError:
        try:
            return read_image(path, preprocess)
        except ImageError as error:
            return error

    header = list(_predict(model, [], args).columns())
    if model.calibration and not any(name.endswith("accepted") for name in header):
        say("note", "the threshold does not hold for these options, so there is no accepted column")
    failed = 0
    bar = tqdm(desc="predict", total=len(entries), unit="img", disable=args.quiet or None)
    with _output(args.out) as file, bar:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_cell, ["file", *header]))
        for part in slices(len(entries), 4 * model.batch_size()):
            names, paths = zip(*entries[part], strict=True)
            images = in_parallel(read, paths)
            result = _predict(model, [image for image in images if isinstance(image, Tensor)], args)
            answers = zip(*result.columns().values(), strict=True)
            for name, image in zip(names, images, strict=True):
                row: Sequence[object] = next(answers) if isinstance(image, Tensor) else [None]
                if None in row:
                    with tqdm.external_write_mode(sys.stderr):
                        say("error", image if isinstance(image, ImageError) else f"{name} gave NaN")
                    failed += 1
                    row = [""] * len(header)
                writer.writerow(map(_cell, [name, *row]))
            bar.update(len(names))
    if failed:
        say("error", f"{failed} of {len(entries)} images failed, and their rows are empty")
    return 3 if failed else 0


def _predict(model: Model, pixels: list[Tensor], args: Namespace) -> Result:
    assert model.preprocess is not None
    batch: Images = (
        model.preprocess.normalise(torch.stack(pixels).to(model.device)) if pixels else []
    )
    return sample(model, batch, keep_draws=False, **sampling_options(args))


def _entries(source: Path, args: Namespace) -> list[tuple[str, Path]]:
    """Each image as the user wrote it, and its path."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if source.suffix.lower() in tables.SUFFIXES and not source.is_dir():
        table = tables.read_table(source, [args.file] if args.file else tables.FILE_COLUMNS)
        return list(zip(table.files(args.file), table.paths(args.file, args.root), strict=True))
    return [(str(path), path) for path in as_items(source)]


@contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        yield file


def _cell(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else tables.escape(str(value))
