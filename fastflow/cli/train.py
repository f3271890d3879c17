"""`fastflow train`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from fastflow.cli import common
from fastflow.cli.common import count

SUMMARY = "train a classifier and a head, or a head for your classifier"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help=common.DATA)
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    add("--label", action="append", metavar="COLUMN", help="the labels; repeat for each attribute")
    add("--val", type=Path, help="held-out images, like data (default: 15%% of data)")
    add("--subject", metavar="COLUMN", help="keep each subject's images on one side of that split")
    add("--classes", nargs="+", action="append", metavar="NAME", help="in the order of the logits")
    common.add_input_arguments(parser)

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
    either = BooleanOptionalAction
    add("--flip", action=either, help="mirror images (default: once val shows that labels stay)")
    add("--mixed-precision", action=either, help="default: where the device has bfloat16")
    add("--batch-size", type=count, help="default: 64 images, or 256 rows of features")
    add("--micro-batch", type=count, help="images in memory at once (default: as many as fit)")
    add("--workers", type=int, help="processes that read images (default: 0)")
    add("--logs", type=Path, metavar="FOLDER", help="write TensorBoard logs there")


def run(args: Namespace) -> None:
    from fastflow.cli import stages

    stages.run(args)
