"""`fastflow balance`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli import common
from fastflow.cli.evaluate import add_bands_argument

SUMMARY = "refit the reader so that each class in each group counts alike"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=common.MODEL)
    add("data", type=Path, help=f"{common.DATA}, that the model was not trained on")
    add("--label", action="append", metavar="COLUMN", help="default: as in training")
    add("--group", action="append", metavar="COLUMN", help="default: two groups are inferred")
    add_bands_argument(parser)
    add("--max-price", type=float, metavar="SHARE", help="the most accuracy to lose, such as 0.03")
    add("--min-images", type=common.count, metavar="N", help="of a cell to judge (default: 10)")
    add("--seed", type=int, help="for the folds (default: 0)")
    add("--out", type=Path, metavar="FOLDER", help="where to save the model")
    common.add_split_argument(parser, "val")
    common.add_input_arguments(parser)


def run(args: Namespace) -> None:
    model = fastflow.load(args.model, device=common.pick_device(args))
    # Balancing cannot be undone, so it is never done in place unasked.
    save = common.save_in(args, model, "the head as it is before balancing, which --out would keep")
    options = common.given(args, "label", "max_price", "min_images", "seed", groups="group")
    options |= common.given(args, "file", "root", "encoding", "split")
    bands = dict(args.bands or ())
    report = fastflow.balance(model, args.data, bands=bands, progress=not args.quiet, **options)
    print(report, end="\n\n")
    if report.changed:
        print(f"saved to {save()}")
    elif args.out:  # the next command of a script will look for it there
        print(f"saved unchanged to {save()}")
    else:
        print(f"{args.model} is unchanged")
