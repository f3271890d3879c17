"""`fastflow train`."""

import os
import shutil
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fastflow
from fastflow.cli import common
from fastflow.cli.common import count

SUMMARY = "train a classifier and a head, or a head for your classifier"
CHECKPOINTS = "fastflow-checkpoints"  # until the model is saved
EXPORTED = (".onnx", ".pt2")
# The flag of each of `fit`'s options that only some runs use.
FLAGS = {
    "steps": "head_steps",
    "epochs": "finetune_epochs",
    "classifier_epochs": "epochs",
    "classifier_lr": "lr",
    **{name: name for name in ("finetune_lr", "lora_rank", "mixed_precision", "micro_batch")},
    **{name: name for name in ("augment", "flip")},
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help=common.DATA)
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    add("--label", action="append", metavar="COLUMN", help="the labels; repeat for each attribute")
    add("--val", type=Path, help="held-out images, like data (default: its val, or 15%%)")
    add("--split", action="append", metavar="NAME", help="to train on, or all (default: train)")
    add("--val-split", action="append", metavar="NAME", help="to validate on (default: val)")
    add("--subject", metavar="COLUMN", help="keep each subject's images on one side of that split")
    add("--classes", nargs="+", action="append", metavar="NAME", help="in the order of the logits")
    common.add_input_arguments(parser)

    group = parser.add_argument_group("the classifier")
    add = group.add_argument
    add(
        "--backbone",
        default="resnet18.a1_in1k",
        help="of timm, torchvision:NAME, a transformers id or folder, or a .onnx or .pt2 file "
        "(default: %(default)s)",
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

    group = parser.add_argument_group("the head")
    add = group.add_argument
    add("--method", default="ccfm", choices=["ccfm", "vp", "ve", "edm"], help="default: ccfm")
    add("--no-anchor", action="store_true", help="use the head as published, without the anchor")
    add("--conditioning", default="both", choices=["both", "prediction", "features"])
    reading = group.add_mutually_exclusive_group().add_argument
    reading("--taps", nargs="*", metavar="LAYER", help="for the reader (default: stages or blocks)")
    reading("--no-reader", action="store_true", help="anchor on the classifier's own logits")
    add("--head-steps", type=count, help="of the UNet (default: until val stops improving)")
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
    import logging

    from fastflow.common.labels import find_classes, listed
    from fastflow.inputs.exports import Reader
    from fastflow.model.backbones import create_model
    from fastflow.model.format import check_destination
    from fastflow.training import parallel
    from fastflow.training.split import read_sets

    labels = args.label or ["label"]
    _check_flags(args, labels)
    check_destination(args.out, args.overwrite)
    device = common.pick_device(args)
    known = dict(zip(labels, args.classes or [[]] * len(labels), strict=True))
    where = common.given(args, "file", "root", "encoding", "split")
    reader = Reader(known, None, [args.subject] * bool(args.subject), **where)
    train, val = read_sets(reader, args.data, args.val, args.val_split)
    if val is None and (trained := _trained(args)):
        raise ValueError(
            f"{trained} needs --val, with images that the classifier was not trained on: on "
            "others it seems surer than it is, and the temperature would be fitted to that"
        )
    classes = args.classes or [find_classes(train.columns[label]) for label in labels]
    attributes = dict(zip(labels, classes, strict=True))
    for files in filter(None, (train, val)):
        files.labels(attributes)  # a wrong one should not wait for a download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    model = create_model(
        args.backbone,
        attributes,
        pretrained=not args.from_scratch,
        anchored=not (args.no_anchor or args.preset),
        taps=None if args.no_reader else "auto" if args.taps is None else args.taps,
        progress=not args.quiet,
        **(common.given(args, probe="linear_probe") if _is_exported(args) else {}),
        **common.given(args, "weights", "size", "resize", "mean", "std"),
        **common.given(args, "method", "conditioning", "seed"),
    ).to(device)
    parallel.join(model)
    if parallel.is_main():
        named = "; ".join(f"{label}: {listed(names)}" for label, names in attributes.items())
        print(f"{len(train.paths)} images. {named}")
    with _checkpoint_folder(args.out) as checkpoints:
        report = fastflow.fit(
            model,
            train,
            val,
            train_classifier=_trains_classifier(args),
            checkpoint_dir=checkpoints,
            progress=not args.quiet,
            **common.given(
                args, "subject", "linear_probe", "finetune", "preset", "workers", "seed"
            ),
            **common.given(args, "focus", "batch_size", "logs", **FLAGS),
        )
    if parallel.is_main():
        model.save(args.out, overwrite=args.overwrite)
        shutil.rmtree(checkpoints, ignore_errors=True)
        held_out = val or train.select(report.val_rows)
        _print_scores(fastflow.evaluate(model, held_out, resamples=2, progress=False))
        print(f"reader: {report.reader or 'none'}")
        print(f"UNet: {'trained' if report.unet else 'skipped, as it adds nothing'}")
        print(f"saved to {args.out}")


@contextmanager
def _checkpoint_folder(out: Path) -> Iterator[Path]:
    """It holds each image's features, so it is private, and beside the folder that is shared."""
    from fastflow.common.files import hidden_beside

    inside, folder = out / CHECKPOINTS, hidden_beside(out.resolve(), CHECKPOINTS)
    # One that is there already is resumed, and `out` may be all that can be written, or is kept.
    locked = folder.parent.exists() and not os.access(folder.parent, os.W_OK)
    if inside.is_dir() or locked or os.path.ismount(out):
        folder = inside
    folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()  # if it is empty


def _is_exported(args: Namespace) -> bool:
    return Path(args.backbone).suffix.lower() in EXPORTED


def _trained(args: Namespace) -> str | None:
    """The flag that brings a classifier which already knows the labels."""
    if _is_exported(args) and not args.linear_probe:
        return f"--backbone {args.backbone}"
    return "--weights" if args.weights else None


def _trains_classifier(args: Namespace) -> bool:
    return not (_trained(args) or args.linear_probe)


def _check_flags(args: Namespace, labels: list[str]) -> None:
    from fastflow.training.settings import idle_options

    if _is_exported(args):
        for name in ("weights", "from_scratch", "finetune"):
            if getattr(args, name):
                raise ValueError(
                    f"--{name.replace('_', '-')} cannot apply to {args.backbone}: an exported "
                    "classifier keeps its weights"
                )
    if (trained := _trained(args)) and not args.classes:
        raise ValueError(f"{trained} needs --classes, in the order of the classifier's logits")
    if len(set(labels)) != len(labels) or (args.classes and len(args.classes) != len(labels)):
        raise ValueError(
            "give each --label once, and --classes once for each of them or not at all"
        )
    # An option for a stage that will not run is a mistake that should not pass in silence.
    unused = {
        ("epochs", "lr"): (not _trains_classifier(args), f"with {trained or '--linear-probe'}"),
        ("finetune_epochs", "finetune_lr"): (not args.finetune, "without --finetune"),
        ("head_steps",): (args.finetune, "with --finetune: use --finetune-epochs"),
        ("lora_rank",): (args.finetune != "lora", "without --finetune lora"),
    }
    for names, (idle, reason) in unused.items():
        for name in common.given(args, *names) if idle else ():
            raise ValueError(f"--{name.replace('_', '-')} has no effect {reason}")
    options = common.given(args, **FLAGS)
    for name, why in idle_options(options, _trains_classifier(args), args.finetune, caches=True):
        raise ValueError(f"--{FLAGS[name].replace('_', '-')} has no effect {why}")


def _print_scores(report: "fastflow.Report") -> None:
    for attribute, rows in report.summary.groupby("attribute", sort=False):
        scores = rows.set_index("system")
        title = f"{attribute}, on {scores.images['head']:.0f} validation images"
        print(f"{title:<40}{'accuracy':>9}{'AURC':>8}")
        for name in ("classifier", "head"):
            print(f"  {name:<38}{scores.accuracy[name]:>9.1%}{scores.aurc[name]:>8.2%}")
