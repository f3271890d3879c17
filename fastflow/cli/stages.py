"""`fastflow train`: from labelled images to a saved model."""

import shutil
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fastflow.cli.backbones import build_model
from fastflow.cli.common import pick_device
from fastflow.common.labels import find_classes, listed, spelling
from fastflow.common.metrics import aurc, distinct_bins
from fastflow.inference.encoded import EncodedSet
from fastflow.inference.sample import sample_features
from fastflow.inputs.datasets import LabelledFiles, LabelledImages, read_labelled_files
from fastflow.model.format import check_destination
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.features import encode
from fastflow.training.fit import cache_features, train_classifier, tune
from fastflow.training.head_trainer import train_head
from fastflow.training.probe import train_probe
from fastflow.training.settings import Settings
from fastflow.training.split import split_rows
from fastflow.training.survey import survey

VAL_SHARE = 0.15
EPOCHS = 20
CHECKPOINTS = "fastflow-checkpoints"  # in --out, until the model is saved
PAPER_CLASSIFIER_LR = 3e-4


def run(args: Namespace) -> None:
    labels = args.label or ["label"]
    if args.weights and not args.classes:
        raise ValueError("--weights needs --classes, in the order of the classifier's logits")
    if len(set(labels)) != len(labels) or (args.classes and len(args.classes) != len(labels)):
        raise ValueError(
            "give each --label once, and --classes once for each of them or not at all"
        )
    _refuse_unused(args)
    first, second = _settings(args)
    check_destination(args.out, args.overwrite)
    # A folder that cannot be written should fail now, not after the training.
    tempfile.TemporaryFile(dir=next(p for p in (args.out, *args.out.parents) if p.exists())).close()
    device = pick_device(args)
    columns = [*labels, *filter(None, [args.subject])]
    files = read_labelled_files(args.data, columns, args.file, args.root)
    val_files = read_labelled_files(args.val, columns, args.file, args.root) if args.val else None
    classes = args.classes or [find_classes(files.columns[label]) for label in labels]
    attributes = dict(zip(labels, classes, strict=True))
    for given in filter(None, (files, val_files)):
        given.labels(attributes, labels)

    torch.manual_seed(args.seed)
    model = build_model(args, attributes).to(device)
    parallel.join(model)
    parts = _split(args, model, files, val_files, first)
    train, val = (LabelledImages(part, model.attributes) for part in parts)
    if parallel.is_main():
        named = "; ".join(f"{label}: {listed(names)}" for label, names in attributes.items())
        print(f"{train.count} images to train on and {val.count} to validate. {named}")

    if args.linear_probe:
        encoded = train_probe(model, *cache_features(model, train, val, first))
    elif not args.weights:
        second = replace(second, flip=bool(train_classifier(model, train, val, first).flip))
    if args.finetune:
        tune(model, train, val, second, args.finetune)
    else:
        encoded = encoded if args.linear_probe else cache_features(model, train, val, second)
        train_head(model, *encoded, second)
    if parallel.is_main():
        model.save(args.out, overwrite=args.overwrite)
        shutil.rmtree(args.out / CHECKPOINTS, ignore_errors=True)
        print_comparison(model, encode(model, val, second), "validation images")
        print(f"saved to {args.out}")


def _refuse_unused(args: Namespace) -> None:
    """An option for a stage that will not run is a mistake that should not pass in silence."""
    unused = {
        ("epochs", "lr"): (args.weights or args.linear_probe, "with --weights or --linear-probe"),
        ("finetune_epochs", "finetune_lr"): (not args.finetune, "without --finetune"),
        ("head_steps",): (args.finetune, "with --finetune: use --finetune-epochs"),
        ("lora_rank",): (args.finetune != "lora", "without --finetune lora"),
    }
    for names, (idle, reason) in unused.items():
        for name in names:
            if idle and getattr(args, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} has no effect {reason}")


def _settings(args: Namespace) -> tuple[Settings, Settings]:
    """For the classifier, and then for the head."""

    def stage(name: str, **own: object) -> Settings:
        shared = ("augment", "flip", "mixed_precision", "batch_size", "micro_batch", "workers")
        options = {key: getattr(args, key) for key in (*shared, "seed", "logs")} | own
        options["checkpoint"] = args.out / CHECKPOINTS / f"{name}.safetensors"
        given = {key: value for key, value in options.items() if value is not None}
        return Settings.resolve(args.preset, given | {"progress": not args.quiet})

    rate = PAPER_CLASSIFIER_LR if args.preset and args.lr is None else args.lr
    head = {"steps": args.head_steps, "epochs": args.finetune_epochs, "focus": args.focus}
    return (
        stage("classifier", epochs=args.epochs or EPOCHS, classifier_lr=rate),
        stage("head", classifier_lr=args.finetune_lr, lora_rank=args.lora_rank, **head),
    )


def _split(
    args: Namespace,
    model: Model,
    files: LabelledFiles,
    val: LabelledFiles | None,
    settings: Settings,
) -> tuple[LabelledFiles, LabelledFiles]:
    def subjects(part: LabelledFiles) -> list[object]:
        cells = part.columns[args.subject]
        if "" in cells:
            raise ValueError(f"{part.paths[cells.index('')]} has no {args.subject!r}")
        return list(map(spelling, cells))

    if val is not None:
        if args.subject and (shared := set(subjects(files)) & set(subjects(val))):
            raise ValueError(
                f"--val shares subjects with the training data: {listed(list(shared))}"
            )
        return files, val
    if args.weights:
        warnings.warn(
            "val is split from the data given. If the classifier was trained on those images, it "
            "will seem surer than it is: pass images that it has not seen as --val",
            stacklevel=1,
        )
    # Without subjects, copies of one image still stay on one side.
    contents, labels = survey(model, LabelledImages(files, model.attributes), settings)
    groups = subjects(files) if args.subject else contents.tolist()
    rows = split_rows(labels[:, 0].tolist(), groups, VAL_SHARE, args.seed)
    return files.select(rows[0]), files.select(rows[1])


def print_comparison(model: Model, data: EncodedSet, title: str) -> None:
    """The head's scores beside those of the classifier's own softmax."""
    features, logits = data.features[0], data.logits[0]
    head = sample_features(model, features, logits, keep_draws=False).probs.cpu()
    rows: Mapping[str, Tensor] = {"classifier": model.space.softmax(logits.double()), "head": head}
    for i, attribute in enumerate(model.attributes):
        known = data.labels[:, i] >= 0
        print(f"{f'{attribute}, on {int(known.sum())} {title}':<40}{'accuracy':>9}{'AURC':>8}")
        for name, probs in rows.items():
            confidence, guess = probs.split(model.space.sizes, dim=1)[i][known].max(dim=1)
            correct = guess == data.labels[known, i]
            count, _, right = distinct_bins(confidence.numpy(), correct.numpy())
            print(f"  {name:<38}{correct.float().mean():>9.1%}{float(aurc(count, right)):>8.2%}")
