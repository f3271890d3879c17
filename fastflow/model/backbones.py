"""`create_model`: a model from the name of a timm, torchvision or transformers backbone."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import nn

from fastflow.classifier import exported
from fastflow.classifier.features import final_layer
from fastflow.classifier.preprocessing import (
    from_fields,
    from_timm,
    from_transformers,
    resolve_preprocess,
)
from fastflow.common.checks import MAX_INPUT_SIDE, positive_integer
from fastflow.common.extras import require
from fastflow.common.labels import Classes, listed, name_attributes
from fastflow.head.space import Space
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import hub
from fastflow.model.model import Model
from fastflow.model.state_dicts import Saved

DROP_PATH = 0.1
WEIGHTS_SUFFIXES = (".pt", ".pth", ".ts", ".ckpt", ".bin", ".safetensors", ".tar")

Built = tuple[nn.Module, Preprocess]


class Request(NamedTuple):
    """What each library is asked to build."""

    outputs: int
    size: int | None
    pretrained: bool
    saved: Saved | None
    progress: bool

    def weights_for(self, classifier: nn.Module) -> dict[str, torch.Tensor]:
        return self.saved.weights_for(classifier) if self.saved else {}

    def outputs_of(self, weights: dict[str, torch.Tensor], layer: str) -> int:
        """Saved weights may have one logit for two classes."""
        saved = weights.get(f"{layer}.weight")
        return self.outputs if saved is None else len(saved)


def create_model(
    backbone: str | os.PathLike[str],
    classes: Classes,
    *,
    weights: str | os.PathLike[str] | None = None,
    pretrained: bool = True,
    size: int | None = None,
    resize: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Model:
    """A model on a library's backbone, with a last layer for `classes`.

    Args:
        backbone: A timm name, "torchvision:NAME", a transformers folder or "hf://owner/name", or
            an .onnx or .pt2 file, which needs `mean` and `std`.
        weights: A checkpoint of your trained classifier, from safetensors or `torch.save`.
            Without one, the last layer is new: `fit` with `train_classifier` or `linear_probe`.
        pretrained: False starts from random weights, where there is no such file.
        size, resize, mean, std: The preprocessing, where it differs from the backbone's.
        seed: For the weights that are new.
        options: `method`, `anchored`, `conditioning`, `taps` and `probe`, as for `Model`.
    """
    attributes = name_attributes(classes)
    name = os.fspath(backbone)
    given: dict[str, Any] = {"resize": resize, "mean": mean, "std": std}
    for path in map(Path, filter(None, [name, weights])):
        if path.is_file() and exported.is_torchscript(path):
            raise ValueError(f"{path} is TorchScript: {exported.TORCHSCRIPT}")
    if Path(name).suffix.lower() in exported.SUFFIXES and not Path(name).is_dir():
        if weights is not None or not pretrained:
            raise ValueError(
                f"{name} holds its own weights, so weights= (--weights) and pretrained=False "
                "(--from-scratch) have no effect"
            )
        graph, preprocess = _exported(name, size, given)
        return Model(graph, attributes, preprocess=preprocess, **options)
    request = Request(
        sum(map(len, attributes.values())),
        None if size is None else positive_integer("size", size, MAX_INPUT_SIDE),
        pretrained and weights is None,
        None if weights is None else Saved.read(Path(weights)),
        progress,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if _is_for_transformers(backbone):
            source = hub.announce(backbone) or name
            with _quiet_transformers(progress) as transformers:
                classifier, own = _transformers(transformers, source, request)
        elif name.startswith("torchvision:"):
            classifier, own = _torchvision(name.removeprefix("torchvision:"), request)
        else:
            classifier, own = _timm(name.removeprefix("timm/"), request)
    fields = asdict(own) | {key: value for key, value in given.items() if value is not None}
    return Model(classifier.train(), attributes, preprocess=from_fields(**fields), **options)


def _is_for_transformers(backbone: str | os.PathLike[str]) -> bool:
    """Whether it is a folder or a Hub id. A path that is neither is an error, not a timm name."""
    path = Path(backbone)
    if (path / "config.json").is_file():
        return True
    if path.is_file() or path.suffix.lower() in WEIGHTS_SUFFIXES:
        raise ValueError(
            f"the backbone {path} names a file: give the architecture's name as the backbone, and "
            "a checkpoint as weights= (--weights)"
        )
    named = isinstance(backbone, str) and "/" not in backbone.removeprefix("timm/")
    if path.is_dir() and not (named and timm.is_model(path.name)):
        raise FileNotFoundError(f"{path} is not a transformers model: it has no config.json")
    if os.path.lexists(path):
        warnings.warn(f"{path} has no config.json, so the backbone is timm's", stacklevel=3)
    return not named


def _exported(name: str, size: int | None, given: dict[str, Any]) -> tuple[Any, Preprocess]:
    graph = exported.read_graph(name)
    fields: dict[str, Any] = given | {"size": size or exported.image_size(graph)}
    if missing := [key for key in ("size", "mean", "std") if fields[key] is None]:
        named = ", ".join(f"{key}= (--{key})" for key in missing)
        raise ValueError(f"{name} does not say how its images are prepared: give {named}")
    return graph, from_fields(**fields)


def _timm(name: str, request: Request) -> Built:
    if not timm.is_model(name):
        close = timm.list_models(f"*{name.split('.')[0][:6]}*")
        hint = f": it has {listed(close, 5)}" if close else ""
        raise ValueError(f"timm has no backbone {name!r}{hint}")
    config = timm.get_pretrained_cfg(name)
    assert config is not None
    resized = request.size and config.fixed_input_size
    sized: dict[str, Any] = {"img_size": request.size} if resized else {}
    last = [config.classifier] if isinstance(config.classifier, str) else config.classifier or []

    def build(outputs: int) -> nn.Module:
        create = partial(timm.create_model, name, request.pretrained, num_classes=outputs, **sized)
        try:
            return create(drop_path_rate=DROP_PATH)
        except TypeError:  # it has no residual blocks to drop
            return create()

    weights = request.weights_for(classifier := build(request.outputs))
    outputs = min((request.outputs_of(weights, layer) for layer in last), default=request.outputs)
    if outputs != request.outputs:
        classifier = build(outputs)
    if request.saved:
        request.saved.load_into(classifier, weights, name)
    return classifier, from_timm(config.to_dict(), request.size)


def _torchvision(given: str, request: Request) -> Built:
    """`given` is a name such as resnet50, or resnet50.IMAGENET1K_V1."""
    from torchvision import models

    name, _, tag = given.partition(".")
    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {name!r}")
    choices = models.get_model_weights(name).__members__
    if (tag or "DEFAULT") not in choices:
        raise ValueError(f"torchvision's {name} has the weights {listed(list(choices))}")
    published = choices[tag or "DEFAULT"]
    start = published if request.pretrained else None
    classifier = models.get_model(name, weights=start, progress=request.progress)
    last, _ = final_layer(classifier, Space((len(published.meta["categories"]),)))
    outputs = request.outputs_of(weights := request.weights_for(classifier), last)
    auxiliary = [key for key, _ in classifier.named_children() if key.lower().startswith("aux")]
    for key in auxiliary:  # the loss has no use for Inception's other outputs
        setattr(classifier, key, None)
        classifier.aux_logits = False
    old = classifier.get_submodule(last)
    new = nn.Linear if isinstance(old, nn.Linear) else partial(nn.Conv2d, kernel_size=1)
    classifier.set_submodule(last, new(old.weight.shape[1], outputs))
    if hasattr(classifier, "num_classes"):
        classifier.num_classes = outputs
    if request.saved:
        if hasattr(classifier, "transform_input"):
            raise ValueError(
                f"a state dict does not say whether {name} had transform_input: "
                "pass the classifier itself to fastflow.Model"
            )
        request.saved.load_into(classifier, weights, name)
    return classifier, _at_size(resolve_preprocess(published, classifier), request.size)


def _transformers(transformers: Any, name: str, request: Request) -> Built:
    """`name` is a folder or a Hub id. An encoder's checkpoint gets its family's last layer."""
    outputs, saved, weights = request.outputs, request.saved, None
    safe: dict[str, Any] = {"trust_remote_code": False}
    processor = transformers.AutoImageProcessor.from_pretrained(name, **safe)
    preprocess = _at_size(from_transformers(processor), request.size)
    config = transformers.AutoConfig.from_pretrained(name, **safe)
    config.num_labels, config.problem_type = outputs, None
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kinds is None:
        raise ValueError(f"transformers has no image classifier for {name}, a {config.model_type}")
    kind = kinds[0] if isinstance(kinds, tuple) else kinds
    if saved:
        with torch.device("meta"):
            names_only = kind(config)
        weights = saved.weights_for(names_only)
    elif not request.pretrained:
        return kind(config), preprocess
    # The library renames the weights of older checkpoints, so it loads the user's too.
    classifier, report = kind.from_pretrained(
        None if weights else name,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if saved is None:
        # It may have had as many classes as these, but they were others.
        last, _ = final_layer(classifier, Space((outputs,)))
        classifier.get_submodule(last).reset_parameters()
        return classifier, preprocess
    extra, missing = sorted(report["unexpected_keys"]), sorted(report["missing_keys"])
    # What else a script saved may be among the extra names, but a deeper network's layers may not.
    unnumbered = partial(re.sub, r"\d+", "")
    layers = set(map(unnumbered, classifier.state_dict()))
    deeper = [key for key in extra if unnumbered(key) in layers]
    if deeper or missing:
        raise saved.mismatch(name, deeper or extra, missing)
    if wrong := sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(f"{saved.path} is not a {name} with {outputs} logits: {listed(wrong, 3)}")
    return classifier, preprocess


@contextmanager
def _quiet_transformers(progress: bool) -> Iterator[Any]:
    """The library, which would otherwise report the new last layer as a fault."""
    transformers = require("transformers", "transformers")
    logging = transformers.logging
    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not progress:
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield transformers


def _at_size(preprocess: Preprocess | None, size: int | None) -> Preprocess:
    """The same share of the image, at another size."""
    assert preprocess is not None
    if size is None:
        return preprocess
    resize = np.multiply(preprocess.resize or preprocess.size, size) // min(preprocess.size)
    fields: dict[str, Any] = asdict(preprocess) | {"size": size, "resize": resize}
    return from_fields(**fields)
