"""`fastflow train`: from labelled images to a saved model."""

import logging
import pickle
import tempfile
import warnings
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import nn

from fastflow.classes import find_classes, listed, spelling
from fastflow.cli.common import pick_device, print_comparison
from fastflow.inputs.datasets import LabelledFiles, LabelledImages, read_files
from fastflow.inputs.images import in_parallel, read_image
from fastflow.inputs.preprocess import Preprocess, from_timm
from fastflow.model import Model
from fastflow.storage import check_destination
from fastflow.training.classifier import train_classifier, train_probe
from fastflow.training.fit import VIEWS, check_held_out, digests, encode_sets, fit_encoded
from fastflow.training.split import split_rows

VAL_SHARE = 0.15
DROP_PATH = 0.1


def run(args: Namespace) -> None:
    if args.weights and not args.classes:
        raise ValueError("--weights needs --classes, in the order of the classifier's logits")
    if args.lr is not None and not args.lr > 0:
        raise ValueError(f"--lr must be above zero, not {args.lr}")
    check_destination(args.out, args.overwrite)
    # A folder that cannot be written should fail now, not after the training.
    tempfile.TemporaryFile(dir=next(p for p in (args.out, *args.out.parents) if p.exists())).close()
    device = pick_device(args.device)
    columns = [args.label, *filter(None, [args.subject])]
    files = read_files(args.data, columns, args.file, args.root)
    val_files = read_files(args.val, columns, args.file, args.root) if args.val else None
    classes = args.classes or find_classes(files.columns[args.label])
    for given in filter(None, (files, val_files)):
        given.labels({args.label: classes}, [args.label])

    torch.manual_seed(args.seed)
    model = _build_model(args, {args.label: classes}).to(device)
    parts = _split(args, model, files, val_files)
    train, val = (LabelledImages(part, model.attributes) for part in parts)
    print(f"{train.count} images to train on and {val.count} to validate: {listed(classes)}")

    options: dict[str, Any] = {"flip": args.flip, "seed": args.seed, "progress": not args.quiet}
    if not (args.weights or args.linear_probe):
        lr = args.lr or _default_rate(model)
        options["flip"] = train_classifier(
            model, train, val, epochs=args.epochs, batch_size=args.batch_size, lr=lr, **options
        )
    encoded = encode_sets(
        model, train, val, views=VIEWS, **options | {"flip": bool(options["flip"])}
    )
    if args.linear_probe:
        encoded = train_probe(model, *encoded)
    fit_encoded(model, *encoded, steps=args.head_steps, seed=args.seed, progress=not args.quiet)
    model.save(args.out, overwrite=args.overwrite)
    print_comparison(model, encoded[1], "validation images")
    print(f"saved to {args.out}")


def _default_rate(model: Model) -> float:
    """A network without BatchNorm, such as a transformer, falls apart at a high rate."""
    return 4e-3 if any(isinstance(m, nn.BatchNorm2d) for m in model.modules()) else 1e-4


def _split(
    args: Namespace, model: Model, files: LabelledFiles, val: LabelledFiles | None
) -> tuple[LabelledFiles, LabelledFiles]:
    """Train and val. Every image is read here, so that a bad one stops the run before it starts."""
    preprocess = model.preprocess
    assert preprocess is not None

    def contents(part: LabelledFiles) -> list[bytes]:
        return in_parallel(
            lambda path: next(digests(read_image(path, preprocess)[None])), part.paths
        )

    def subjects(part: LabelledFiles) -> list[object]:
        cells = part.columns[args.subject]
        if "" in cells:
            raise ValueError(f"{part.paths[cells.index('')]} has no {args.subject!r}")
        return list(map(spelling, cells))

    seen = contents(files)
    if val is not None:
        check_held_out(seen, contents(val))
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
    labels = files.labels(model.attributes, [args.label])[:, 0].tolist()
    # Without subjects, copies of one image still stay on one side.
    rows = split_rows(labels, subjects(files) if args.subject else seen, VAL_SHARE, args.seed)
    return files.select(rows[0]), files.select(rows[1])


def _build_model(args: Namespace, attributes: dict[str, list[str]]) -> Model:
    if not timm.is_model(args.backbone):
        close = timm.list_models(f"*{args.backbone.split('.')[0][:6]}*")
        hint = f": it has {listed(close, 5)}" if close else ""
        raise ValueError(f"timm has no backbone {args.backbone!r}{hint}")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    config = timm.get_pretrained_cfg(args.backbone)
    assert config is not None
    sized = {"img_size": args.size} if args.size and config.fixed_input_size else {}
    outputs = sum(map(len, attributes.values()))
    weights = _read_weights(args) if args.weights else None
    for name in (
        [config.classifier] if isinstance(config.classifier, str) else config.classifier or []
    ):
        if weights and f"{name}.weight" in weights:
            outputs = len(weights[f"{name}.weight"])
    pretrained = not (args.weights or args.from_scratch)
    build = partial(timm.create_model, args.backbone, pretrained, num_classes=outputs, **sized)
    try:
        classifier = build(drop_path_rate=DROP_PATH)
    except TypeError:  # it has no residual blocks to drop
        classifier = build()
    if weights is not None:
        try:
            classifier.load_state_dict(weights)
        except RuntimeError as error:
            detail = " ".join(str(error).split("\n", 1)[-1].split())
            raise ValueError(f"{args.weights} is not a {args.backbone}: {detail:.200}") from error
    chosen = {
        name: getattr(args, name) for name in ("resize", "mean", "std") if getattr(args, name)
    }
    preprocess = Preprocess(**asdict(from_timm(config.to_dict(), args.size)) | chosen)
    return Model(classifier, attributes, anchored=not args.no_anchor, preprocess=preprocess)


def _read_weights(args: Namespace) -> dict[str, torch.Tensor]:
    if not args.weights.is_file():
        raise FileNotFoundError(f"--weights {args.weights}: no such file")
    try:
        weights = timm.models.load_state_dict(str(args.weights), weights_only=True)
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        AttributeError,
    ) as error:
        raise ValueError(
            f"{args.weights} is not a state dict: save the classifier's state_dict() with "
            "safetensors or torch.save"
        ) from error
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
