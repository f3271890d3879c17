"""A model on disk: config.json and one safetensors file. docs/formats.md describes both."""

import copy
import dataclasses
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fastflow import architectures, backbone
from fastflow.files import atomic, refuse_existing
from fastflow.model import Model
from fastflow.thresholds import Calibration
from fastflow.weights import cpu_copy, load_weights, plain_name

FORMAT = "fastflow-model"
FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a model is a folder")
    if not overwrite:
        refuse_existing(folder / CONFIG, f"a model in {folder}")


def describe(model: Model) -> dict[str, Any]:
    """The arguments that the model was made with."""
    return {
        # A list, because the order of attributes is the order of the logits.
        "attributes": [{"name": k, "classes": v} for k, v in model.attributes.items()],
        "method": model.method.name,
        "anchored": model.method.anchored,
        "conditioning": model.conditioning,
        "feature_layer": model.feature_layer,
        "preprocess": model.preprocess and dataclasses.asdict(model.preprocess),
    }


def save(model: Model, location: str | os.PathLike[str], overwrite: bool) -> None:
    folder = Path(location)
    tensors = model.state_dict() | {f"seen.{name}": rows for name, rows in model.seen.items()}
    data = safetensors.torch.save({plain_name(name): cpu_copy(t) for name, t in tensors.items()})
    # The weights go under a name of their own. Replacing the config, which names them, is then
    # the one step that switches from the old model to the new.
    weights = _weights_name(data)
    config = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **describe(model),
        "feature_width": model.measured_head().feature_width,
        "classifier": _describe_classifier(model),
        "calibration": model.calibration and dataclasses.asdict(model.calibration),
        "weights": weights,
    }
    text = (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode()
    earlier = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else b""
    # Saving the same model again loses nothing, and every process under torchrun does so.
    check_destination(folder, overwrite or earlier in (text, b""))
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in ((weights, data), (CONFIG, text)):
        with atomic(folder / name) as draft:
            draft.write_bytes(contents)
    for name in set(WEIGHTS.findall(earlier.decode("latin-1"))) - {weights}:
        (folder / name).unlink(missing_ok=True)


def load(
    folder: str | os.PathLike[str],
    classifier: nn.Module | None = None,
    *,
    device: str | torch.device = "cpu",
) -> Model:
    """Open a saved model.

    Args:
        classifier: Needed for a custom architecture. The saved weights go into a copy of it.
        device: Where to put the model.
    """
    path = Path(folder) / CONFIG
    config = _read_config(path)
    try:
        if not WEIGHTS.fullmatch(config["weights"]):
            raise ValueError(f"{path} is damaged: it names the weights {config['weights']!r}")
        weights_path = path.with_name(config["weights"])
        data = weights_path.read_bytes()
        if _weights_name(data) != weights_path.name:
            raise ValueError(f"{weights_path} is truncated or changed: its checksum does not match")
        weights = safetensors.torch.load(data)
        model = _assemble(config, classifier, path.parent)
        model.seen = {name: weights.pop(f"seen.{name}") for name in model.seen}
        model.calibration = config["calibration"] and Calibration(**config["calibration"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: a field is missing or wrong ({error})") from error
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(weights.get(plain_name(name), tensor).dtype)
    load_weights(model, weights, f"the weights in {folder} do not fit this model")
    return model.to(device).eval()


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a saved model: it has no {CONFIG}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise ValueError(f"{path} is not the config of a fastflow model")
    if config.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {config.get('format_version')}, and this fastflow reads "
            f"version {FORMAT_VERSION}: upgrade fastflow"
        )
    return config


def _assemble(config: dict[str, Any], classifier: nn.Module | None, folder: Path) -> Model:
    classes = {attribute["name"]: attribute["classes"] for attribute in config["attributes"]}
    recipe = config["classifier"]
    if recipe is None:
        if classifier is not None:
            raise ValueError(f"{folder} holds a head alone, so it takes no classifier")
    elif classifier is not None:
        classifier = copy.deepcopy(backbone.unwrap(classifier))
    elif recipe["library"] == "custom":
        raise ValueError(
            f"{folder} has a custom classifier ({recipe['name']}), whose code is not saved: "
            "pass one to fastflow.load(folder, classifier=...)"
        )
    else:
        classifier = architectures.build(recipe)
    model = Model(
        classifier,
        classes,
        method=config["method"],
        anchored=config["anchored"],
        conditioning=config["conditioning"],
        preprocess=config["preprocess"],
        feature_layer=config["feature_layer"],
    )
    if "head" not in model._modules:
        model.add_head(config["feature_width"])
    return model


def _describe_classifier(model: Model) -> architectures.Recipe | None:
    if model.classifier is None:
        return None
    preprocess = model.preprocess
    shape = (preprocess.channels, *preprocess.size) if preprocess else (3, 224, 224)
    custom = {"library": "custom", "name": type(model.classifier).__qualname__}
    return architectures.find_recipe(model.classifier, shape) or custom


def _weights_name(data: bytes) -> str:
    return f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
