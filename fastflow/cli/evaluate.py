"""`fastflow evaluate`."""

import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import fastflow
from fastflow.cli import common
from fastflow.cli.common import count

SUMMARY = "report accuracy and fairness, with intervals"
STATUS = {"fail": 4, "too little data": 5}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a saved model's folder, or a table of any system's predictions")
    add("data", type=Path, nargs="*", help="labelled data sets; a table may hold its own labels")
    add_audit_arguments(parser)
    add("--thumbnails", type=count, metavar="N", help="show the most doubtful images")


def add_audit_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", action="append", metavar="COLUMN", help="the true labels")
    add("--group", action="append", metavar="COLUMN", help="repeat it for their intersection too")
    add_bands_argument(parser)
    add("--min-images", type=count, metavar="N", help="set smaller groups apart (default: 30)")
    add("--require", action="append", metavar="TEXT", help="'opportunity gap at most 10 points'")
    add("--positive", action="append", metavar="CLASS", help="for parity and equal opportunity")
    add("--prediction", metavar="COLUMN", help="a table's predicted classes")
    add("--probability", metavar="COLUMN", help="a table's probability of --positive")
    add("--coverage", type=float, help="to accept with no threshold (default: 0.94)")
    add("--resamples", type=count, default=1000, help="for the intervals (default: 1000)")
    add("--out", type=Path, metavar="FOLDER", help="where to write report.html and report.json")
    common.add_split_argument(parser, "test, or else val")
    common.add_sampling_arguments(parser, backends=True)
    common.add_input_arguments(parser)


def add_bands_argument(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--bands", action="append", type=_bands, metavar="COLUMN=18,40", help="cut a numeric group")


def _bands(text: str) -> tuple[str, list[float]]:
    column, _, edges = text.rpartition("=")
    with suppress(ValueError):
        if column:
            return column, [float(edge) for edge in edges.split(",")]
    raise ArgumentTypeError(f"{text!r} is not a column and its edges, such as age=18,40,65")


def audit_options(args: Namespace) -> dict[str, Any]:
    if not args.out:
        common.refuse_unused(args, "without --out", "overwrite")
    if not args.group:
        common.refuse_unused(args, "without --group", "min_images")
    names = ("file", "encoding", "split", "coverage", "resamples", "min_images", "require")
    return common.given(args, *names, groups="group") | {"bands": dict(args.bands or ())}


def finish(args: Namespace, report: "fastflow.Report") -> int:
    """Save and print the report, and return the exit status."""
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")
    return STATUS.get(report.verdict or "", 0)


def run(args: Namespace) -> int:
    from fastflow.audit.pages import check_destination
    from fastflow.audit.predictions import is_table
    from fastflow.common.labels import label_columns

    source, shared = Path(args.source), audit_options(args)
    if is_table(source):
        for_a_model = ("thumbnails", "root", "device", *common.sampling_options(args))
        common.refuse_unused(args, "on a table of predictions", *for_a_model)
        if len(args.label or []) != 1 or len(args.positive or []) > 1:
            raise ValueError("a table of predictions takes one --label, and one --positive at most")
        if args.out:
            check_destination(args.out, args.overwrite, lambda: [source, *args.data])
        shared |= {"prediction": args.prediction, "probability": args.probability}
        shared |= {"label": args.label[0], "positive": args.positive and args.positive[0]}
        report = fastflow.evaluate_predictions(source, args.data or None, **shared)
    else:
        # This brings torch, which a table does not need.
        from fastflow.inference.evaluate import audited

        common.refuse_unused(args, "on a model: it is for a table", "prediction", "probability")
        model = fastflow.load(args.source, device=common.pick_device(args))
        if args.out:
            check_destination(
                args.out, args.overwrite, lambda: chain(model.files, data_files(args))
            )
        if args.positive:
            labels = args.label or list(model.attributes)
            if len(args.positive) != len(labels):
                raise ValueError("give --positive once for each --label, or not at all")
            attributes, given = (
                audited(model, labels),
                dict(zip(labels, args.positive, strict=True)),
            )
            columns = zip(attributes, label_columns(labels, attributes), strict=True)
            shared["positive"] = {attribute: given[column] for attribute, column in columns}
        shared |= common.given(args, "thumbnails", "root") | {"progress": not args.quiet}
        report = fastflow.evaluate(
            model, args.data, label=args.label, **shared, **common.sampling_options(args)
        )
    return finish(args, report)


def data_files(args: Namespace) -> Iterator[str | Path]:
    """The data sets and their images. `evaluate` itself says what is wrong with them."""
    from fastflow.bulk.predict import list_files

    for source in args.data:
        paths = []
        with suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
            paths = list_files([source], args.file, args.root, args.encoding)[1]
        yield from (path for path in [source, *paths] if not isinstance(path, bytes))
