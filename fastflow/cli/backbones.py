"""Builds the timm classifier that `fastflow train` starts from."""

import logging
import pickle
from argparse import Namespace
from dataclasses import asdict
from functools import partial

import timm
import torch
from safetensors import SafetensorError

from fastflow.classes import listed
from fastflow.inputs.configs import from_timm
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import Model
from fastflow.weights import load_weights, plain_name

DROP_PATH = 0.1


def build_model(args: Namespace, attributes: dict[str, list[str]]) -> Model:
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
        load_weights(classifier, weights, f"{args.weights} is not a {args.backbone}")
    chosen = {
        name: getattr(args, name) for name in ("resize", "mean", "std") if getattr(args, name)
    }
    preprocess = Preprocess(**asdict(from_timm(config.to_dict(), args.size)) | chosen)
    return Model(
        classifier,
        attributes,
        method=args.method,
        anchored=not (args.no_anchor or args.preset),
        conditioning=args.conditioning,
        preprocess=preprocess,
    )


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
    return {plain_name(name): tensor for name, tensor in weights.items()}
