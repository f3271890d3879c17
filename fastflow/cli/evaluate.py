"""`fastflow evaluate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli import common
from fastflow.cli.common import count

SUMMARY = "report accuracy and fairness, with intervals"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a saved model's folder, or a table of any system's predictions")
    add("data", type=Path, nargs="*", help="labelled data sets; a table may hold its own labels")
    add("--label", action="append", metavar="COLUMN", help="the true labels")
    add("--group", action="append", metavar="COLUMN", help="repeat it for their intersection too")
    add("--positive", action="append", metavar="CLASS", help="for parity and equal opportunity")
    add("--prediction", metavar="COLUMN", help="a table's predicted classes")
    add("--probability", metavar="COLUMN", help="a table's probability of --positive")
    add("--coverage", type=float, default=0.94, help="to accept with no threshold (default: 0.94)")
    add("--resamples", type=count, default=1000, help="for the intervals (default: 1000)")
    add("--thumbnails", type=count, default=0, metavar="N", help="show the most doubtful images")
    add("--out", type=Path, metavar="FOLDER", help="where to write report.html and report.json")
    common.add_sampling_arguments(parser, backends=True)
    common.add_input_arguments(parser)


def run(args: Namespace) -> None:
    from fastflow.audit.pages import check_destination

    if args.out:
        check_destination(args.out, args.overwrite)
    shared = common.given(args, "file", "coverage", "resamples", groups="group")
    if args.source.is_file():
        if len(args.label or []) != 1 or len(args.positive or []) > 1 or args.thumbnails:
            raise ValueError("a table of predictions takes one --label, and has no --thumbnails")
        shared |= {"prediction": args.prediction, "probability": args.probability}
        shared |= {"label": args.label[0], "positive": args.positive and args.positive[0]}
        report = fastflow.evaluate_predictions(args.source, args.data or None, **shared)
    else:
        # These bring torch, which a table does not need.
        from fastflow.inference.evaluate import audited
        from fastflow.inputs.datasets import label_columns

        if args.prediction or args.probability:
            raise ValueError("--prediction and --probability are for a table, not for a model")
        model = fastflow.load(args.source, device=common.pick_device(args))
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
        shared |= {"thumbnails": args.thumbnails, "progress": not args.quiet, "root": args.root}
        report = fastflow.evaluate(
            model, args.data, label=args.label, **shared, **common.sampling_options(args)
        )
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")
