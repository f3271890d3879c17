"""`fastflow calibrate`: sets a saved model's thresholds for rejection."""

from argparse import Namespace

from fastflow.cli.common import destination, pick_device, sampling_options
from fastflow.inference.calibrate import calibrate
from fastflow.model.model import load


def run(args: Namespace) -> None:
    model = load(args.model, device=pick_device(args.device))
    out = destination(args, "a threshold" if model.calibration else None)
    names = ("label", "file", "root", "coverage", "risk", "delta", "score")
    options = {name: getattr(args, name) for name in names} | sampling_options(args)
    done = calibrate(model, args.data, progress=not args.quiet, **options)
    model.save(out, overwrite=True)
    for attribute, *values in zip(
        model.attributes, done.thresholds, done.coverage, done.images, strict=True
    ):
        rule = "everything" if values[0] is None else f"{done.score} above {values[0]:.4g}"
        print(f"{attribute}: accepts {rule}, which is {values[1]:.1%} of these {values[2]} images")
    if args.risk is not None:
        print(
            f"With probability {1 - args.delta:.4g}, at most {args.risk:.2%} of accepted "
            "predictions on images like these are wrong. That holds overall, not for each group."
        )
    print(f"saved to {out}")
