"""A model on disk: config.json, one safetensors file and a card. docs/formats.md describes them."""

import copy
import dataclasses
import hashlib
import json
import math
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastflow import architectures, backbone, cards, hub
from fastflow.encoders import without_probe
from fastflow.engines.int8 import Quantised
from fastflow.files import atomic, refuse_existing
from fastflow.inputs.configs import from_fields
from fastflow.limits import (
    MAX_CONFIG_BYTES,
    MAX_FEATURE_WIDTH,
    MAX_INPUT_SIDE,
    MAX_WEIGHTS_BYTES,
    check_limit,
)
from fastflow.model import Model
from fastflow.scores import check_score
from fastflow.thresholds import Calibration
from fastflow.weights import cpu_copy, load_weights, plain_name

FORMAT = "fastflow-model"
FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
FIELDS: dict[str, Any] = {
    "attributes": list,
    "method": str,
    "anchored": bool,
    "conditioning": str,
    "feature_layer": str | None,
    "feature_width": int,
    "preprocess": dict | None,
    "classifier": dict | None,
    "calibration": dict | None,
    "weights": str,
}
MISFIT = "the weights do not fit this model"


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
    int8 = model.quantised
    if int8 and int8.stands_for(model):
        tensors["int8.graph"] = torch.frombuffer(bytearray(int8.graph), dtype=torch.uint8)
        tensors["int8.shape"] = torch.tensor(int8.shape, device="cpu")
    data = safetensors.torch.save({plain_name(name): cpu_copy(t) for name, t in tensors.items()})
    # The weights go under a name of their own. Replacing the config, which names them, is then
    # the one step that switches from the old model to the new.
    weights = _weights_name(hashlib.sha256(data).hexdigest())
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
    check_limit("the size of the model's config in bytes", len(text), MAX_CONFIG_BYTES)
    check_limit("the size of the model's weights in bytes", len(data), MAX_WEIGHTS_BYTES)
    earlier = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else b""
    # Saving the same model again loses nothing, and every process under torchrun does so.
    check_destination(folder, overwrite or earlier in (text, b""))
    folder.mkdir(parents=True, exist_ok=True)
    files = {weights: data, CONFIG: text}
    if cards.is_replaceable(folder / cards.CARD):
        files[cards.CARD] = cards.card(config)
    # All are written before any takes its name, in that order, so a full disk changes nothing.
    with ExitStack() as drafts:
        for name in reversed(files):
            drafts.enter_context(atomic(folder / name)).write_bytes(files[name])
    for name in set(WEIGHTS.findall(earlier.decode("latin-1"))) - {weights}:
        (folder / name).unlink(missing_ok=True)


def load(
    folder: str | os.PathLike[str],
    classifier: nn.Module | None = None,
    *,
    device: str | torch.device = "cpu",
    revision: str | None = None,
) -> Model:
    """Open a saved model. No code in its files is run.

    Args:
        folder: A folder, or a Hugging Face Hub id as "owner/name" or "hf://owner/name".
        classifier: Needed for a custom architecture. The saved weights go into a copy of it.
        device: Where to put the model.
        revision: A branch, tag or commit on the Hub.
    """
    source = hub.locate(folder, revision)
    path = source.file(CONFIG, MAX_CONFIG_BYTES)
    config = _read_config(path)
    weights = _read_weights(source.file(config["weights"], MAX_WEIGHTS_BYTES))
    try:
        model = _assemble(config, weights, classifier)
        model.seen = {name: weights.pop(f"seen.{name}").clone() for name in model.seen}
        graph, shape = weights.pop("int8.graph", None), weights.pop("int8.shape", None)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.to(weights.get(plain_name(name), tensor).dtype)
        load_weights(model, weights, MISFIT)
        if graph is not None and shape is not None:
            check_limit(
                "the size of int8's input", math.prod(shape.tolist()), 3 * MAX_INPUT_SIDE**2
            )
            model.quantised = Quantised(model, graph.numpy().tobytes(), tuple(shape.tolist()))
    except architectures.FAILURES as error:
        cause = f"a field is missing: {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {path}: {cause}") from error
    model.calibration = config["calibration"] and Calibration(**config["calibration"])
    return model.to(device).eval()


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise ValueError(f"{path} is not the config of a fastflow model")
    if config.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {config.get('format_version')}, and this fastflow reads "
            f"version {FORMAT_VERSION}: upgrade fastflow"
        )
    for name, kind in FIELDS.items():
        if name not in config or not isinstance(config[name], kind):
            raise ValueError(f"{path} is damaged: its field {name!r} is missing or wrong")
    if not WEIGHTS.fullmatch(config["weights"]):
        raise ValueError(f"{path} is damaged: it names the weights {config['weights']!r:.80}")
    if config["calibration"] is not None and not _is_calibration(config):
        raise ValueError(f"{path} is damaged: its calibration does not fit the model")
    return config


def _is_calibration(config: dict[str, Any]) -> bool:
    try:
        found = Calibration(**config["calibration"])
        check_score(found.score)
        return (
            len(found.thresholds) == len(config["attributes"])
            and all(limit is None or not math.isnan(limit) for limit in found.thresholds)
            and set(found.options) == {"n", "solver", "steps", "seed"}
        )
    except (TypeError, ValueError):
        return False


def _read_weights(path: Path) -> dict[str, Tensor]:
    """Mapped, and so not in memory yet."""
    with path.open("rb") as file:
        if _weights_name(hashlib.file_digest(file, "sha256").hexdigest()) != path.name:
            raise ValueError(f"{path} is truncated or changed: its checksum does not match")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from error


def _assemble(
    config: dict[str, Any], weights: dict[str, Tensor], classifier: nn.Module | None
) -> Model:
    """The model with random weights, none of them larger than those that the file holds."""
    classes = {attribute["name"]: attribute["classes"] for attribute in config["attributes"]}
    recipe, width = config["classifier"], config["feature_width"]
    probe = bool(recipe and recipe.get("probe"))
    check_limit("the feature width", width, MAX_FEATURE_WIDTH)
    if weights["head.feature_norm.weight"].shape != (width,):
        raise ValueError(f"{MISFIT}: they are not for {width} features")
    if recipe is None:
        if classifier is not None:
            raise ValueError("it is a head alone, so it takes no classifier")
    elif classifier is not None:
        classifier = copy.deepcopy(without_probe(backbone.unwrap(classifier)))
    elif recipe["library"] == "custom":
        raise ValueError(
            f"it has a custom classifier ({recipe['name']}), whose code is not saved: "
            "pass one to fastflow.load(folder, classifier=...)"
        )
    else:
        prefix = "classifier.encoder." if probe else "classifier."
        for name, shape in architectures.outline(recipe).items():
            if prefix + name not in weights or weights[prefix + name].shape != shape:
                raise ValueError(f"{MISFIT}: {recipe['name']} needs {name} of shape {list(shape)}")
        classifier = architectures.build(recipe)
    model = Model(
        classifier,
        classes,
        method=config["method"],
        anchored=config["anchored"],
        conditioning=config["conditioning"],
        preprocess=config["preprocess"] and from_fields(**config["preprocess"]),
        feature_layer=config["feature_layer"],
        probe=probe,
    )
    if "head" not in model._modules:
        model.add_head(width)
    return model


def _describe_classifier(model: Model) -> architectures.Recipe | None:
    if model.classifier is None:
        return None
    preprocess, network = model.preprocess, without_probe(model.classifier)
    shape = (preprocess.channels, *preprocess.size) if preprocess else (3, 224, 224)
    custom = {"library": "custom", "name": type(network).__qualname__}
    recipe = architectures.find_recipe(network, shape) or custom
    return recipe if network is model.classifier else recipe | {"probe": True}


def _weights_name(digest: str) -> str:
    return f"weights-{digest[:16]}.safetensors"
