"""Parses the command line. A command's module, and torch with it, loads only when it runs."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from fastflow import __version__


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def build_parser() -> Parser:
    parser = Parser(prog="fastflow", description="Label samples for any image classifier.")
    parser.add_argument("--version", action="version", version=f"fastflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("demo", "train on handwritten digits, sample, and show the results and the speed")
    _train_options(command("train", "train a classifier and a head, or a head for your classifier"))
    _predict_options(command("predict", "write labels and probabilities as CSV"))
    command("info", "list the backends, and say why one is missing")
    return parser


def _common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--file", metavar="COLUMN", help="a table's column of image files, if not file or path")
    add("--root", type=Path, metavar="FOLDER", help="where its paths start (default: its folder)")
    add("--device", help="cpu, cuda or cuda:1 (default: cuda if there is one)")
    add("--seed", type=int, default=0, help="for everything random (default: 0)")
    add("--overwrite", action="store_true", help="replace what is at --out")
    add("--quiet", action="store_true", help="show no progress bars")


def _train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help="a label table, or a folder with one subfolder per class")
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    add("--label", default="label", metavar="COLUMN", help="the column of labels (default: label)")
    add("--val", type=Path, help="held-out images, like data (default: 15%% of data)")
    add("--subject", metavar="COLUMN", help="keep each subject's images on one side of that split")
    add("--classes", nargs="+", metavar="NAME", help="the classes, in the order of the logits")
    add("--backbone", default="resnet18.a1_in1k", help="a timm model (default: %(default)s)")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--linear-probe", action="store_true", help="train only the classifier's last layer")
    start("--weights", type=Path, metavar="FILE", help="your trained classifier: train only a head")
    start("--from-scratch", action="store_true", help="download no pretrained weights")
    add("--size", type=count, help="the input's side in pixels (default: the backbone's)")
    add("--resize", type=count, help="the shorter side before the crop (default: the backbone's)")
    for name in ("mean", "std"):
        add(f"--{name}", type=float, nargs=3, metavar="X", help="of RGB (default: the backbone's)")
    add(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="train on mirrored images too (default: once val shows that they keep their label)",
    )
    add("--epochs", type=count, default=20, help="for the classifier (default: %(default)s)")
    add("--batch-size", type=count, default=64, help="for the classifier (default: %(default)s)")
    add("--lr", type=float, help="for the classifier (default: 4e-3 with BatchNorm, else 1e-4)")
    add("--head-steps", type=count, help="for the head (default: until val stops improving)")
    add("--no-anchor", action="store_true", help="use the head as published, without the anchor")
    _common_options(parser)


def _predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a saved model's folder")
    add("inputs", type=Path, nargs="+", metavar="input", help="image files, folders or tables")
    add("--out", type=Path, metavar="FILE", help="the CSV to write (default: standard output)")
    add("-n", "--n", type=count, default=100, help="draws for each image (default: 100)")
    add("--solver", help="single, euler or heun (default: the method's own)")
    add("--steps", type=count, help="for euler and heun (default: 18)")
    add("--backend", default="auto", help="auto, torch, cpu or triton")
    add("--precision", default="auto", help="auto, float32, half or float64")
    _common_options(parser)


def say(kind: str, message: object) -> None:
    """One line on standard error."""
    print(f"fastflow: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("note", message)
            warnings.filterwarnings("always", category=UserWarning, module="fastflow")
            return import_module(f"fastflow.cli.{args.command}").run(args) or 0
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("FASTFLOW_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename:
            say("error", f"{error.filename}: {error.strerror}")
        else:
            say("error", str(error) or repr(error))
        return 1
