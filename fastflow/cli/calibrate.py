"""`fastflow calibrate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli import common

SUMMARY = "set the threshold for rejecting doubtful and unfamiliar images"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=common.MODEL)
    add("data", type=Path, help=common.DATA)
    add("--label", action="append", metavar="COLUMN", help="default: as in training")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--coverage", type=float, help="the share of images to accept (default: 0.94)")
    target("--risk", type=float, help="the most errors among accepted images, such as 0.05")
    add("--delta", type=float, help="the chance that --risk fails (default: 0.05)")
    add("--sets", type=float, metavar="LEVEL", help="also prediction sets, such as 0.9")
    add("--group", action="append", metavar="COLUMN", help="--risk and --sets hold in each group")
    add("--subject", metavar="COLUMN", help="count each subject once for --risk and --sets")
    add("--false-alarms", type=float, metavar="SHARE", help="to call unfamiliar (default: 0.005)")
    add("--score", default="confidence", help="confidence, entropy, votes, interval or ttest")
    add("--precision", help="of the head; the threshold holds in every one")
    add("--out", type=Path, metavar="FOLDER", help="where to save the model (default: in place)")
    common.add_split_argument(parser, "val")
    common.add_sampling_arguments(parser, backends=False)
    common.add_input_arguments(parser)


def run(args: Namespace) -> None:
    if args.risk is None:
        common.refuse_unused(args, "without --risk", "delta")
        if args.sets is None:
            common.refuse_unused(args, "without --risk or --sets", "group", "subject")
    model = fastflow.load(args.model, device=common.pick_device(args))
    save = common.save_in(args, model, "a threshold" if model.calibration else None)
    options = common.given(args, "label", "file", "root", "coverage", "risk", "delta", "score")
    options |= common.given(args, "encoding", "split") | common.sampling_options(args)
    options |= common.given(args, "sets", "subject", "false_alarms", groups="group")
    done = fastflow.calibrate(model, args.data, progress=not args.quiet, **options)
    out = save()
    for attribute, *values in zip(
        model.attributes, done.thresholds, done.coverage, done.images, strict=True
    ):
        rule = "everything" if values[0] is None else f"{done.score} above {values[0]:.4g}"
        print(f"{attribute}: accepts {rule}, which is {values[1]:.1%} of these {values[2]} images")
    if done.unfamiliar is not None:
        print(f"Unfamiliar images are rejected too, which is {done.unfamiliar:.1%} of these.")
    elif model.head.familiarity is None and args.false_alarms != 0 and args.coverage != 1:
        print("Unfamiliar images are not rejected: learning what is familiar takes 100 images.")
    scope = "That holds overall, not for each group."
    if done.groups:
        scope = f"That holds in every group of {' × '.join(done.groups)}."
    if args.risk is not None:
        print(
            f"With probability {1 - done.target['delta']:.4g}, at most {args.risk:.2%} of accepted "
            f"predictions on images like these are wrong. {scope}"
        )
    if args.sets is not None:
        print(f"A set holds the true class for {args.sets:.1%} of images like these. {scope}")
    print(f"saved to {out}")
