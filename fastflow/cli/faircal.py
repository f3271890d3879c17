"""`fastflow faircal`."""

import argparse
from pathlib import Path

from fastflow.cli.common import count

SUMMARY = "fair, calibrated face verification"
METHODS = ("baseline", "faircal", "fsn", "oracle", "gst")
PAIRS = "tables, or lists like LFW's and RFW's"


def strength(text: str) -> float | str:
    return text if text == "auto" else float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary)

    fit = action("fit", "fit a calibrator to pairs or identities, and save it")
    _inputs(fit, labelled=True)
    fit.add_argument("--out", type=Path, required=True, metavar="FILE", help="the calibrator")
    fit.add_argument("--method", default="faircal", choices=METHODS, help="default: faircal")
    fit.add_argument("--fpr", type=float, help="set a threshold for this false-positive rate")
    _method_options(fit)

    score = action("score", "write the probability that pairs of images match")
    add = score.add_argument
    add("calibrator", type=Path, help="what fit saved")
    _inputs(score, labelled=False)
    add("--gallery", type=Path, metavar="FILE", help="embeddings to search, in place of pairs")
    add("--gallery-names", type=Path, metavar="FILE", help="like --names, for the gallery")
    add("--top", type=count, help="the best matches to keep for each image (default: all)")
    add("--fpr", type=float, help="decide at this false-positive rate (default: as in fit)")
    add("--out", type=Path, metavar="FILE", help="a .csv or .parquet (default: standard output)")

    evaluate = action("evaluate", "compare methods by cross-validation, overall and by group")
    add = evaluate.add_argument
    _inputs(evaluate, labelled=True)
    which = evaluate.add_mutually_exclusive_group().add_argument
    which("--method", action="append", choices=METHODS, help="repeat for each (default: all)")
    which("--calibrator", type=Path, metavar="FILE", help="measure this saved one, as it is")
    add("--out", type=Path, metavar="FOLDER", help="where to write report.html and report.json")
    _method_options(evaluate)


def _inputs(parser: argparse.ArgumentParser, labelled: bool) -> None:
    add = parser.add_argument
    add("embeddings", type=Path, help="a .npy, .npz or .safetensors file")
    add("pairs", type=Path, nargs="*", help=PAIRS)
    add("--device", help="cpu, cuda or cuda:1 (default: cuda if there is one)")
    add("--overwrite", action="store_true", help="replace what is at --out")
    add = parser.add_argument_group("what is where").add_argument
    add("--names", type=Path, metavar="FILE", help="the images, in the order of the embeddings")
    add("--columns", nargs=2, metavar="COLUMN", help="a pair's images, if not file1 file2 or p1 p2")
    add("--group", metavar="COLUMN", help="or the start of two, as att is of att1 and att2")
    if labelled:
        add("--same", metavar="COLUMN", help="whether a pair matches, if not same or label")
        add("--identities", metavar="TABLE", help='make pairs from a table, or from "folders"')
        add("--identity", metavar="COLUMN", help="that table's column, if not identity")


def _method_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the method").add_argument
    add("--clusters", type=count, help="default: 100")
    add("--calibration", choices=["beta", "isotonic", "binning"], help="default: beta")
    add("--bins", type=count, help="for binning (default: 15)")
    add("--strength", type=strength, help="the pull to the global map: auto, or 0 as published")
    add("--seed", type=int, default=0, help="for everything random (default: 0)")


def run(args: argparse.Namespace) -> None:
    from fastflow.cli import faircal_actions

    faircal_actions.run(args)
