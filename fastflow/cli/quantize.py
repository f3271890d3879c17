"""`fastflow quantize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli import common

SUMMARY = "calibrate int8 on your images, and say what it costs"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=common.MODEL)
    add("data", type=Path, help=common.DATA)
    add("--label", action="append", metavar="COLUMN", help="default: as in training")
    add("--group", action="append", metavar="COLUMN", help="also compare within these groups")
    add("--out", type=Path, metavar="FOLDER", help="where to save the model (default: in place)")
    common.add_split_argument(parser, "val")
    common.add_input_arguments(parser, device=False)


def run(args: Namespace) -> None:
    model = fastflow.load(args.model)
    save = common.save_in(args, model, "an int8 form" if model.quantised else None)
    where = common.given(args, "label", "file", "root", "encoding", "split", groups="group")
    moved = fastflow.quantize(model, args.data, progress=not args.quiet, **where)
    out = save()
    shown = dict.fromkeys(("float32", "int8", "unchanged", "rerun"), "{:.1%}".format)
    shown["change"] = "{:+.1%}".format
    print("Accuracy, the labels that int8 leaves unchanged, and the images that run again:")
    print(moved.to_string(index=False, formatters=shown, na_rep="undefined"))
    print(f"saved to {out}; use it with --precision int8")
