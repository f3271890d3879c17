"""`fastflow evaluate`: a report on a model, or on any system's predictions."""

from argparse import Namespace

from fastflow.audit.pages import check_destination
from fastflow.audit.predictions import evaluate_predictions


def run(args: Namespace) -> None:
    if args.out:
        check_destination(args.out, args.overwrite)
    shared = {name: getattr(args, name) for name in ("file", "coverage", "resamples")}
    shared["groups"] = args.group or []
    if args.source.is_file():
        if len(args.label or []) != 1 or len(args.positive or []) > 1 or args.thumbnails:
            raise ValueError("a table of predictions takes one --label, and has no --thumbnails")
        shared |= {"prediction": args.prediction, "probability": args.probability}
        shared |= {"label": args.label[0], "positive": args.positive and args.positive[0]}
        report = evaluate_predictions(args.source, args.data or None, **shared)
    else:
        # These bring torch, which a table does not need.
        from fastflow.cli.common import pick_device, sampling_options
        from fastflow.inference.evaluate import audited, evaluate
        from fastflow.inputs.datasets import label_columns
        from fastflow.model.model import load

        if args.prediction or args.probability:
            raise ValueError("--prediction and --probability are for a table, not for a model")
        model = load(args.source, device=pick_device(args.device))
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
        report = evaluate(model, args.data, label=args.label, **shared, **sampling_options(args))
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")
