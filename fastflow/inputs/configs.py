"""Reads a `Preprocess` out of other libraries' configs and transforms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from fastflow.inputs.preprocess import Preprocess, sides_of


def resolve_preprocess(given: object, classifier: nn.Module) -> Preprocess | None:
    """The preprocessing that the user gave, or else the one in the classifier's own config."""
    if given is None:
        config = getattr(classifier, "pretrained_cfg", None)
        return from_timm(config) if config else None
    if isinstance(given, Preprocess):
        return given
    if isinstance(given, Mapping):
        return from_timm(given) if "input_size" in given else Preprocess(**given)
    return _from_torchvision(given)


def from_timm(config: Mapping[str, Any], size: int | None = None) -> Preprocess:
    """What timm's evaluation transform does for a data config, at `size` if given."""
    sides = sides_of(size or config["input_size"][1:], "size")
    height, width = (math.floor(side / (config.get("crop_pct") or 0.875)) for side in sides)
    mode = config.get("crop_mode") or "center"
    if mode != "squash" and (mode != "center" or height != width):
        raise ValueError(f"timm's {mode!r} crop to {sides} is not supported: pass preprocess=")
    resize = (height, width) if mode == "squash" else height
    return Preprocess(sides, config["mean"], config["std"], resize, config["interpolation"])


def _from_torchvision(transform: Any) -> Preprocess:
    if all(hasattr(transform, name) for name in ("crop_size", "resize_size", "mean", "std")):
        t = transform  # weights.transforms()
        return Preprocess(t.crop_size, t.mean, t.std, t.resize_size, t.interpolation.value)

    refusal = ValueError(
        f"a model cannot carry the preprocessing {' '.join(repr(transform).split())}: pass a "
        "fastflow.Preprocess, a Compose of Grayscale, Resize, CenterCrop, ToTensor and Normalize, "
        "or leave preprocess= out and give float tensors that you have preprocessed"
    )
    options: dict[str, Any] = {}
    channels, scaled = 3, False
    for step in getattr(transform, "transforms", [transform]):
        kind = type(step).__name__
        if (
            kind == "Resize"
            and "size" not in options
            and not (step.max_size or "resize" in options)
        ):
            filter_name = getattr(step.interpolation, "value", step.interpolation)
            options.update(resize=step.size, interpolation=filter_name)
        elif kind == "CenterCrop" and "resize" in options and "size" not in options:
            options["size"] = step.size
        elif kind == "Grayscale" and step.num_output_channels == 1:
            channels = 1
        elif kind in ("ToTensor", "MaybeToTensor") or (kind == "ToDtype" and step.scale):
            scaled = True
        elif kind == "Normalize" and scaled and "mean" not in options:
            options.update(mean=step.mean, std=step.std)
        elif kind not in ("ToImage", "PILToTensor", "ToPILImage"):
            raise refusal
    if not scaled or "resize" not in options:
        raise refusal
    options.setdefault("size", options["resize"])
    for name, default in (("mean", 0.0), ("std", 1.0)):
        values = np.ravel(options.get(name, default)).tolist()
        options[name] = values * channels if len(values) == 1 else values
    return Preprocess(**options)
