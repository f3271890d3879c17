"""`fastflow evaluate`."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import fastflow
from fastflow.cli import common
from fastflow.cli.common import count

SUMMARY = "report accuracy and fairness, with intervals"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a saved model's folder, or a table of any system's predictions")
    add("data", type=Path, nargs="*", help="labelled data sets; a table may hold its own labels")
    add("--label", action="append", metavar="COLUMN", help="the true labels")
    add("--group", action="append", metavar="COLUMN", help="repeat it for their intersection too")
    add("--positive", action="append", metavar="CLASS", help="for parity and equal opportunity")
    add("--prediction", metavar="COLUMN", help="a table's predicted classes")
    add("--probability", metavar="COLUMN", help="a table's probability of --positive")
    add("--coverage", type=float, help="to accept with no threshold (default: 0.94)")
    add("--resamples", type=count, default=1000, help="for the intervals (default: 1000)")
    add("--thumbnails", type=count, metavar="N", help="show the most doubtful images")
    add("--out", type=Path, metavar="FOLDER", help="where to write report.html and report.json")
    common.add_split_argument(parser, "test, or else val")
    common.add_sampling_arguments(parser, backends=True)
    common.add_input_arguments(parser)


def run(args: Namespace) -> None:
    from fastflow.audit.pages import check_destination
    from fastflow.common.labels import label_columns
    from fastflow.inputs.tables import SUFFIXES

    if not args.out:
        common.refuse_unused(args, "without --out", "overwrite")
    source = Path(args.source)
    shared = common.given(
        args, "file", "encoding", "split", "coverage", "resamples", groups="group"
    )
    if source.is_file() or (source.suffix.lower() in SUFFIXES and not source.is_dir()):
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
            check_destination(args.out, args.overwrite, lambda: chain(model.files, _data(args)))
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
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")


def _data(args: Namespace) -> Iterator[str | Path]:
    """The data sets and their images. `evaluate` itself says what is wrong with them."""
    from fastflow.bulk.predict import list_files

    for source in args.data:
        paths = []
        with suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
            paths = list_files([source], args.file, args.root, args.encoding)[1]
        yield from (path for path in [source, *paths] if not isinstance(path, bytes))
