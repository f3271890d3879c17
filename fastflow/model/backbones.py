"""`create_model`: a model from the name of a timm, torchvision or transformers backbone."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from fastflow.common.checks import MAX_INPUT_SIDE, positive_integer
from fastflow.common.extras import require
from fastflow.common.labels import Classes, listed, name_attributes
from fastflow.common.weights import load_weights, plain_name
from fastflow.head.space import Space
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import hub
from fastflow.model.model import Model

DROP_PATH = 0.1

Built = tuple[nn.Module, Preprocess]


class Request(NamedTuple):
    """What each library is asked to build."""

    outputs: int
    size: int | None
    pretrained: bool
    weights: dict[str, torch.Tensor] | None
    source: str  # the file that `weights` came from
    progress: bool

    def outputs_of(self, layer: str) -> int:
        """Saved weights may have one logit for two classes."""
        saved = (self.weights or {}).get(f"{layer}.weight")
        return self.outputs if saved is None else len(saved)


def create_model(
    backbone: str,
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
        backbone: A timm name, "torchvision:NAME", or a transformers id or folder.
        weights: A state dict of your trained classifier, from safetensors or `torch.save`.
            Without one, the last layer is new: `fit` with `train_classifier` or `linear_probe`.
        pretrained: False starts from random weights, where there is no such file.
        size, resize, mean, std: The preprocessing, where it differs from the backbone's.
        seed: For the weights that are new.
        options: `method`, `anchored` and `conditioning`, as for `Model`.
    """
    attributes = name_attributes(classes)
    request = Request(
        sum(map(len, attributes.values())),
        None if size is None else positive_integer("size", size, MAX_INPUT_SIDE),
        pretrained and weights is None,
        None if weights is None else _read_weights(Path(weights)),
        str(weights),
        progress,
    )
    name = os.fspath(backbone)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name.startswith("torchvision:"):
            classifier, own = _torchvision(name.removeprefix("torchvision:"), request)
        elif not name.startswith("timm/") and ("/" in name or Path(name, "config.json").is_file()):
            with _quiet_transformers(progress) as transformers:
                classifier, own = _transformers(transformers, name, request)
        else:
            classifier, own = _timm(name.removeprefix("timm/"), request)
    given = {"resize": resize, "mean": mean, "std": std}
    fields = asdict(own) | {key: value for key, value in given.items() if value is not None}
    return Model(classifier.train(), attributes, preprocess=from_fields(**fields), **options)


def _timm(name: str, request: Request) -> Built:
    if not timm.is_model(name):
        close = timm.list_models(f"*{name.split('.')[0][:6]}*")
        hint = f": it has {listed(close, 5)}" if close else ""
        raise ValueError(f"timm has no backbone {name!r}{hint}")
    config = timm.get_pretrained_cfg(name)
    assert config is not None
    sized = {"img_size": request.size} if request.size and config.fixed_input_size else {}
    last = [config.classifier] if isinstance(config.classifier, str) else config.classifier or []
    outputs = min(map(request.outputs_of, last), default=request.outputs)
    build = partial(timm.create_model, name, request.pretrained, num_classes=outputs, **sized)
    try:
        classifier = build(drop_path_rate=DROP_PATH)
    except TypeError:  # it has no residual blocks to drop
        classifier = build()
    if request.weights is not None:
        load_weights(classifier, request.weights, f"{request.source} is not a {name}")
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
    outputs = request.outputs_of(last)
    auxiliary = [key for key, _ in classifier.named_children() if key.lower().startswith("aux")]
    for key in auxiliary:  # the loss has no use for Inception's other outputs
        setattr(classifier, key, None)
        classifier.aux_logits = False
    old = classifier.get_submodule(last)
    new = nn.Linear if isinstance(old, nn.Linear) else partial(nn.Conv2d, kernel_size=1)
    classifier.set_submodule(last, new(old.weight.shape[1], outputs))
    if hasattr(classifier, "num_classes"):
        classifier.num_classes = outputs
    if request.weights is not None:
        if hasattr(classifier, "transform_input"):
            raise ValueError(
                f"a state dict does not say whether {name} had transform_input: "
                "pass the classifier itself to fastflow.Model"
            )
        load_weights(classifier, request.weights, f"{request.source} is not a {name}")
    return classifier, _at_size(resolve_preprocess(published, classifier), request.size)


def _transformers(transformers: Any, name: str, request: Request) -> Built:
    """`name` is a folder or a Hub id. An encoder's checkpoint gets its family's last layer."""
    outputs, weights = request.outputs, request.weights
    name = hub.repository(name) or name
    safe: dict[str, Any] = {"trust_remote_code": False}
    processor = transformers.AutoImageProcessor.from_pretrained(name, **safe)
    preprocess = _at_size(from_transformers(processor), request.size)
    config = transformers.AutoConfig.from_pretrained(name, **safe)
    config.num_labels, config.problem_type = outputs, None
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kinds is None:
        raise ValueError(f"transformers has no image classifier for {name}, a {config.model_type}")
    kind = kinds[0] if isinstance(kinds, tuple) else kinds
    if weights is None and not request.pretrained:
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
    if weights is None:
        # It may have had as many classes as these, but they were others.
        last, _ = final_layer(classifier, Space((outputs,)))
        classifier.get_submodule(last).reset_parameters()
    elif wrong := sorted({*report["missing_keys"], *(k for k, *_ in report["mismatched_keys"])}):
        raise ValueError(
            f"{request.source} is not a {name} with {outputs} logits: {listed(wrong, 3)}"
        )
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


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of weights {path}")
    try:
        weights = timm.models.load_state_dict(str(path), weights_only=True)
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        AttributeError,
    ) as error:
        raise ValueError(
            f"{path} is not a state dict: save the classifier's state_dict() with "
            "safetensors or torch.save"
        ) from error
    return {plain_name(name): tensor for name, tensor in weights.items()}
