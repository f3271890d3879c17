"""`fastflow evaluate`: a report on a model, or on any system's predictions."""

from argparse import Namespace

from fastflow.audit.evaluate import evaluate
from fastflow.audit.predictions import evaluate_predictions
from fastflow.audit.report import check_destination
from fastflow.cli.common import pick_device, sampling_options
from fastflow.storage import load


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
        model = load(args.source, device=pick_device(args.device))
        if args.positive:
            labels = args.label if len(model.attributes) > 1 and args.label else model.attributes
            if len(args.positive) != len(labels):
                raise ValueError("give --positive once for each --label, or not at all")
            shared["positive"] = dict(zip(labels, args.positive, strict=True))
        shared |= {"thumbnails": args.thumbnails, "progress": not args.quiet, "root": args.root}
        report = evaluate(model, args.data, label=args.label, **shared, **sampling_options(args))
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")
