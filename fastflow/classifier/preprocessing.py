"""Reads a `Preprocess` out of other libraries' configs and transforms."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from fastflow.classifier.encoders import is_transformers, without_probe
from fastflow.common.extras import require
from fastflow.inputs.images import read_batch
from fastflow.inputs.preprocess import Preprocess, sides_of


@dataclass(frozen=True, init=False)
class RoundedDown(Preprocess):
    """Crops as transformers does: where the margin is odd, the spare pixel is after the crop."""

    rounding: str = "down"

    def _margin(self, spare: int) -> int:
        return spare // 2


def resolve_preprocess(given: object, classifier: nn.Module) -> Preprocess | None:
    """The preprocessing that the user gave, or else the one in the classifier's own config."""
    if given is None:
        return _from_classifier(without_probe(classifier))
    if isinstance(given, Preprocess):
        return given
    if isinstance(given, Mapping):
        return from_timm(given) if "input_size" in given else from_fields(**given)
    if any(kind.__name__ == "BaseImageProcessor" for kind in type(given).__mro__):
        return from_transformers(given)
    is_weights = hasattr(given, "meta") and hasattr(given, "transforms")
    return _from_torchvision(given.transforms() if is_weights else given)  # type: ignore[attr-defined]


def from_fields(rounding: str | None = None, **fields: Any) -> Preprocess:
    """The inverse of `dataclasses.asdict`."""
    if rounding not in (None, "down"):
        raise ValueError(f'rounding must be "down" or left out, not {rounding!r}')
    return (RoundedDown if rounding else Preprocess)(**fields)


def _from_classifier(classifier: nn.Module) -> Preprocess | None:
    if not is_transformers(classifier):
        config = getattr(classifier, "pretrained_cfg", None)
        return from_timm(config) if config else None
    from huggingface_hub import try_to_load_from_cache

    processors = require("transformers", "transformers").AutoImageProcessor
    source = str(classifier.name_or_path)
    try:
        # The name of a folder that has gone must not be looked up on the Hub.
        if not source or not (
            Path(source).is_dir() or try_to_load_from_cache(source, "config.json")
        ):
            return None
        return from_transformers(processors.from_pretrained(source, trust_remote_code=False))
    except (OSError, ValueError):
        return None  # which leaves preprocessed floats, and an error for anything else


def from_transformers(processor: Any) -> Preprocess:
    """A `Preprocess` that is shown to do what an image processor does.

    Each family of models has its own class, and many do more than their settings say.
    """
    if config := getattr(processor, "data_config", None):
        return from_timm(config)
    generator = np.random.default_rng(0)
    shapes = ((211, 307, 3), (331, 223, 3))
    images = [Image.fromarray(generator.integers(0, 256, shape, np.uint8)) for shape in shapes]
    theirs = [processor(image, return_tensors="pt")["pixel_values"][0] for image in images]
    for found in _candidates(processor, theirs[0].shape[-2:]):
        ours = found.normalise(read_batch(images, found))
        # Pillow and torchvision round differently, by less than one grey level on average.
        level = 1 / (255 * max(found.std))
        pairs = zip(ours, theirs, strict=True)
        if all(a.shape == b.shape and (a - b).abs().mean() < level for a, b in pairs):
            return found
    raise ValueError(
        f"a model cannot carry what {type(processor).__name__} does: leave preprocess= out and "
        "give float tensors that you have preprocessed"
    )


def _candidates(processor: Any, size: tuple[int, int]) -> Iterator[Preprocess]:
    """What the settings mean to the families that only resize, crop and normalise."""
    settings = processor.to_dict()
    normalised = settings.get("do_normalize")
    scale = 255 * settings["rescale_factor"] if settings.get("do_rescale") else 255
    mean, std = (
        np.broadcast_to(settings[name] if normalised else plain, 3) / scale
        for name, plain in (("image_mean", 0.0), ("image_std", 1.0))
    )
    interpolation = Image.Resampling(settings.get("resample", 2)).name.lower()
    given = dict(settings.get("size") or {})
    share = settings.get("crop_pct") or 0.875
    resizes: list[Any] = [size]
    if side := given.get("shortest_edge"):
        resizes += [side, int(side / share)]
    elif given.get("height"):
        resizes.append((given["height"], given["width"]))
    for resize in resizes:
        yield RoundedDown(size, mean.tolist(), std.tolist(), resize, interpolation)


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
        if kind == "Resize" and "resize" not in options and not step.max_size:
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
