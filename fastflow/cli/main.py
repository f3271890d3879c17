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
from fastflow.cli import faircal_options
from fastflow.cli.arguments import count


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(prog="fastflow", description="Label samples for any image classifier.")
    parser.add_argument("--version", action="version", version=f"fastflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = command("demo", "train on handwritten digits, sample, and write a report")
    demo.add_argument("--out", type=Path, help="for the report (default: a new temporary folder)")
    _train_options(command("train", "train a classifier and a head, or a head for your classifier"))
    _predict_options(command("predict", "write a table of labels and probabilities"))
    _calibrate_options(command("calibrate", "set the threshold for rejecting doubtful images"))
    _evaluate_options(command("evaluate", "report accuracy and fairness, with intervals"))
    _trajectories_options(command("trajectories", "plot an image's paths from noise to label"))
    _quantize_options(command("quantize", "calibrate int8 on your images, and say what it costs"))
    _export_options(command("export", "write one ONNX file, checked under ONNX Runtime"))
    faircal_options.add_to(command("faircal", "fair, calibrated face verification"))
    command("info", "list the backends, and say why one is missing")
    return parser


def _common_options(parser: argparse.ArgumentParser, device: bool = True) -> None:
    add = parser.add_argument
    add("--file", metavar="COLUMN", help="a table's column of image files, if not file or path")
    add("--root", type=Path, metavar="FOLDER", help="where its paths start (default: its folder)")
    if device:
        add("--device", help="cpu, cuda or cuda:1 (default: cuda if there is one)")
    add("--overwrite", action="store_true", help="replace what is at --out")
    add("--quiet", action="store_true", help="show no progress bars")


def _train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help="a label table, or a folder with one subfolder per class")
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    add("--label", action="append", metavar="COLUMN", help="the labels; repeat for each attribute")
    add("--val", type=Path, help="held-out images, like data (default: 15%% of data)")
    add("--subject", metavar="COLUMN", help="keep each subject's images on one side of that split")
    add("--classes", nargs="+", action="append", metavar="NAME", help="in the order of the logits")
    _common_options(parser)

    group = parser.add_argument_group("the classifier")
    add = group.add_argument
    add(
        "--backbone",
        default="resnet18.a1_in1k",
        help="of timm, torchvision:NAME, or a transformers id or folder (default: %(default)s)",
    )
    start = group.add_mutually_exclusive_group().add_argument
    start("--linear-probe", action="store_true", help="train only its last layer")
    start("--weights", type=Path, metavar="FILE", help="your trained classifier: train only a head")
    start("--from-scratch", action="store_true", help="download no pretrained weights")
    add("--size", type=count, help="the input's side in pixels (default: the backbone's)")
    add("--resize", type=count, help="the shorter side before the crop (default: the backbone's)")
    for name in ("mean", "std"):
        add(f"--{name}", type=float, nargs=3, metavar="X", help="of RGB (default: the backbone's)")
    add("--epochs", type=count, help="default: 20")
    add("--lr", type=float, help="default: in proportion to its weights")

    add = parser.add_argument_group("the head").add_argument
    add("--method", default="ccfm", choices=["ccfm", "vp", "ve", "edm"], help="default: ccfm")
    add("--no-anchor", action="store_true", help="use the head as published, without the anchor")
    add("--conditioning", default="both", choices=["both", "prediction", "features"])
    add("--head-steps", type=count, help="default: until val stops improving")
    add("--finetune", choices=["full", "lora"], help="train the classifier further, with the head")
    add("--finetune-epochs", type=count, help="default: 10")
    add(
        "--finetune-lr",
        type=float,
        help="for the classifier (default: in proportion to its weights)",
    )
    add("--lora-rank", type=count, help="default: 8")
    add("--focus", type=float, help="from 0 to 1: weight on the hardest images (default: 0)")

    add = parser.add_argument_group("training").add_argument
    add("--seed", type=int, default=0, help="for everything random (default: 0)")
    add("--preset", choices=["paper"], help="the published settings, and --no-anchor")
    add("--augment", choices=["standard", "randaugment", "none"], help="default: standard")
    either = argparse.BooleanOptionalAction
    add("--flip", action=either, help="mirror images (default: once val shows that labels stay)")
    add("--mixed-precision", action=either, help="default: where the device has bfloat16")
    add("--batch-size", type=count, help="default: 64 images, or 256 rows of features")
    add("--micro-batch", type=count, help="images in memory at once (default: as many as fit)")
    add("--workers", type=int, help="processes that read images (default: 0)")
    add("--logs", type=Path, metavar="FOLDER", help="write TensorBoard logs there")


def _trajectories_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="model", help="saved models, one for each panel")
    add("--image", type=Path, required=True, metavar="FILE")
    add("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    add("--label", metavar="ATTRIBUTE", help="default: the model's first")
    add("-n", "--n", type=count, default=20, help="draws (default: 20)")
    add("--solver", default="heun", choices=["euler", "heun"], help="default: heun")
    add("--steps", type=count, default=18, help="default: 18")
    add("--seed", type=int, default=0, help="for the noise (default: 0)")
    add("--overwrite", action="store_true", help="replace what is at --out")


def _predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a saved model's folder, or its id on the Hub")
    add("inputs", type=Path, nargs="+", metavar="input", help="image files, folders or tables")
    add("--out", type=Path, metavar="FILE", help="a .csv or .parquet (default: standard output)")
    add(
        "--ray", nargs="?", const="", metavar="ADDRESS", help="run on a Ray cluster, or a local one"
    )
    add("--workers", type=count, help="processes that read images, or on Ray the workers")
    _sampling_options(parser, backends=True)
    _common_options(parser)


def _sampling_options(parser: argparse.ArgumentParser, backends: bool) -> None:
    add = parser.add_argument_group(
        "sampling", "A calibrated model has its own defaults."
    ).add_argument
    add("-n", "--n", type=count, help="draws for each image (default: 100)")
    add("--solver", help="single, euler, heun or dopri5 (default: the method's own)")
    add("--steps", type=count, help="for euler and heun (default: 18)")
    add("--seed", type=int, help="for the noise (default: 0)")
    if backends:
        add("--backend", default="auto", help="auto, torch, cpu, triton or cuda")
        add("--precision", default="auto", help="auto, float32, half, float64 or int8")


def _calibrate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a saved model's folder, or its id on the Hub")
    add("data", type=Path, help="a label table, or a folder with one subfolder per class")
    add("--label", action="append", metavar="COLUMN", help="default: as in training")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--coverage", type=float, help="the share of images to accept (default: 0.94)")
    target("--risk", type=float, help="the most errors among accepted images, such as 0.05")
    add("--delta", type=float, default=0.05, help="the chance that --risk fails (default: 0.05)")
    add("--score", default="confidence", help="confidence, entropy, votes, interval or ttest")
    add("--precision", default="auto", help="int8, for a threshold that holds under it")
    add("--out", type=Path, metavar="FOLDER", help="where to save the model (default: in place)")
    _sampling_options(parser, backends=False)
    _common_options(parser)


def _evaluate_options(parser: argparse.ArgumentParser) -> None:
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
    _sampling_options(parser, backends=True)
    _common_options(parser)


def _quantize_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a saved model's folder, or its id on the Hub")
    add("data", type=Path, help="a label table, or a folder with one subfolder per class")
    add("--label", action="append", metavar="COLUMN", help="default: as in training")
    add("--group", action="append", metavar="COLUMN", help="also compare within these groups")
    add("--out", type=Path, metavar="FOLDER", help="where to save the model (default: in place)")
    _common_options(parser, device=False)


def _export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a saved model's folder, or its id on the Hub")
    add("--out", type=Path, required=True, metavar="FILE", help="the .onnx file to write")
    add("--head-only", action="store_true", help="take features and logits, not images")
    add("--images", type=Path, metavar="FOLDER", help="also check the file on these")
    add("--overwrite", action="store_true", help="replace what is at --out")
    _sampling_options(parser, backends=False)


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
