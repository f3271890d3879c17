"""Builds the timm, torchvision or transformers classifier that `fastflow train` starts from."""

import logging
import pickle
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from torch import nn

from fastflow.classifier.features import final_layer
from fastflow.classifier.preprocessing import (
    from_fields,
    from_timm,
    from_transformers,
    resolve_preprocess,
)
from fastflow.common.extras import require
from fastflow.common.labels import listed
from fastflow.common.weights import load_weights, plain_name
from fastflow.head.space import Space
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import hub
from fastflow.model.model import Model

DROP_PATH = 0.1

Weights = dict[str, torch.Tensor] | None
Built = tuple[nn.Module, Preprocess]


def build_model(args: Namespace, attributes: dict[str, list[str]]) -> Model:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    name, outputs = args.backbone, sum(map(len, attributes.values()))
    weights = _read_weights(args) if args.weights else None
    if name.startswith("torchvision:"):
        built = _torchvision(args, name.removeprefix("torchvision:"), outputs, weights)
    elif not name.startswith("timm/") and ("/" in name or Path(name, "config.json").is_file()):
        built = _transformers(args, name, outputs, weights)
    else:
        built = _timm(args, name.removeprefix("timm/"), outputs, weights)
    chosen = {key: getattr(args, key) for key in ("resize", "mean", "std") if getattr(args, key)}
    return Model(
        built[0].train(),
        attributes,
        method=args.method,
        anchored=not (args.no_anchor or args.preset),
        conditioning=args.conditioning,
        preprocess=from_fields(**asdict(built[1]) | chosen),
    )


def _timm(args: Namespace, name: str, outputs: int, weights: Weights) -> Built:
    if not timm.is_model(name):
        close = timm.list_models(f"*{name.split('.')[0][:6]}*")
        hint = f": it has {listed(close, 5)}" if close else ""
        raise ValueError(f"timm has no backbone {name!r}{hint}")
    config = timm.get_pretrained_cfg(name)
    assert config is not None
    sized = {"img_size": args.size} if args.size and config.fixed_input_size else {}
    last = [config.classifier] if isinstance(config.classifier, str) else config.classifier or []
    for layer in last:
        outputs = _outputs(weights, layer, outputs)
    pretrained = not (args.weights or args.from_scratch)
    build = partial(timm.create_model, name, pretrained, num_classes=outputs, **sized)
    try:
        classifier = build(drop_path_rate=DROP_PATH)
    except TypeError:  # it has no residual blocks to drop
        classifier = build()
    if weights is not None:
        load_weights(classifier, weights, f"{args.weights} is not a {name}")
    return classifier, from_timm(config.to_dict(), args.size)


def _torchvision(args: Namespace, given: str, outputs: int, weights: Weights) -> Built:
    """`given` is a name such as resnet50, or resnet50.IMAGENET1K_V1."""
    from torchvision import models

    name, _, tag = given.partition(".")
    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {name!r}")
    choices = models.get_model_weights(name).__members__
    if (tag or "DEFAULT") not in choices:
        raise ValueError(f"torchvision's {name} has the weights {listed(list(choices))}")
    published = choices[tag or "DEFAULT"]
    if args.weights or args.from_scratch:
        classifier = models.get_model(name)
    else:
        classifier = models.get_model(name, weights=published, progress=not args.quiet)
    last, _ = final_layer(classifier, Space((len(published.meta["categories"]),)))
    outputs = _outputs(weights, last, outputs)
    auxiliary = [key for key, _ in classifier.named_children() if key.lower().startswith("aux")]
    for key in auxiliary:  # the loss has no use for Inception's other outputs
        setattr(classifier, key, None)
        classifier.aux_logits = False
    old = classifier.get_submodule(last)
    new = nn.Linear if isinstance(old, nn.Linear) else partial(nn.Conv2d, kernel_size=1)
    classifier.set_submodule(last, new(old.weight.shape[1], outputs))
    if hasattr(classifier, "num_classes"):
        classifier.num_classes = outputs
    if weights is not None:
        if hasattr(classifier, "transform_input"):
            raise ValueError(
                f"a state dict does not say whether {name} had transform_input: wrap it in Python"
            )
        load_weights(classifier, weights, f"{args.weights} is not a {name}")
    return classifier, _at_size(resolve_preprocess(published, classifier), args.size)


def _transformers(args: Namespace, name: str, outputs: int, weights: Weights) -> Built:
    """`name` is a folder or a Hub id. An encoder's checkpoint gets its family's last layer."""
    transformers = require("transformers", "transformers")
    transformers.logging.set_verbosity_error()  # it would report the new last layer
    if args.quiet:
        transformers.logging.disable_progress_bar()
    name = hub.repository(name) or name
    safe: dict[str, Any] = {"trust_remote_code": False}
    processor = transformers.AutoImageProcessor.from_pretrained(name, **safe)
    preprocess = _at_size(from_transformers(processor), args.size)
    config = transformers.AutoConfig.from_pretrained(name, **safe)
    config.num_labels, config.problem_type = outputs, None
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kinds is None:
        raise ValueError(f"transformers has no image classifier for {name}, a {config.model_type}")
    kind = kinds[0] if isinstance(kinds, tuple) else kinds
    if args.from_scratch:
        return kind(config), preprocess
    # The library renames the weights of older checkpoints, so it loads those of --weights too.
    classifier, report = kind.from_pretrained(
        None if weights else name,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if weights is None:
        # It may have had as many classes as these, but they were others.
        last, _ = final_layer(classifier, Space((outputs,)))
        classifier.get_submodule(last).reset_parameters()
    elif wrong := sorted({*report["missing_keys"], *(k for k, *_ in report["mismatched_keys"])}):
        raise ValueError(
            f"{args.weights} is not a {name} with {outputs} logits: {listed(wrong, 3)}"
        )
    return classifier, preprocess


def _outputs(weights: Weights, layer: str, default: int) -> int:
    return len(weights[f"{layer}.weight"]) if weights and f"{layer}.weight" in weights else default


def _at_size(preprocess: Preprocess | None, size: int | None) -> Preprocess:
    """The same share of the image, at another size."""
    assert preprocess is not None
    if size is None:
        return preprocess
    resize = np.multiply(preprocess.resize or preprocess.size, size) // min(preprocess.size)
    fields: dict[str, Any] = asdict(preprocess) | {"size": size, "resize": resize}
    return from_fields(**fields)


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
