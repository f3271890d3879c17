"""A model on disk: config.json, one safetensors file and a card. docs/formats.md describes them."""

import copy
import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

from fastflow.classifier import recipes
from fastflow.classifier.encoders import without_probe
from fastflow.classifier.exported import OnnxClassifier
from fastflow.classifier.features import unwrap
from fastflow.common.checks import MAX_CONFIG_BYTES, MAX_WEIGHTS_BYTES, check_bytes
from fastflow.common.files import FILE_SUFFIXES, check_output, refuse_existing, write_files
from fastflow.common.locks import locked_folder
from fastflow.common.stored import Format
from fastflow.common.thresholds import Calibration
from fastflow.common.weights import cpu_copy, plain_name
from fastflow.head.solvers import SOLVERS
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import hub, seen
from fastflow.model.card import CARD, card, is_replaceable
from fastflow.sampler.scores import check_score

FORMAT = Format("fastflow-model", 2)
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


class Source(NamedTuple):
    """A saved model, as it was at one time."""

    path: Path  # of its config
    text: bytes
    weights: Path


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a model is a folder")
    if folder.suffix.lower() in FILE_SUFFIXES and not folder.is_dir():
        raise ValueError(f"{folder} names a file, and a model is a folder")
    for name in (CONFIG, CARD):
        check_output(folder / name)
    path = folder / CONFIG
    if _is_foreign(path):
        raise FileExistsError(f"{path} is not a fastflow model's: save in another folder")
    # Through the link, the original's config would come to name weights that it does not have.
    if path.is_symlink() and any(map(Path.is_symlink, folder.glob("weights-*.safetensors"))):
        raise FileExistsError(f"{folder} holds links to a model's files: save in another folder")
    if not overwrite:
        refuse_existing(path, f"a model in {folder}")


def write(
    folder: Path,
    fields: dict[str, Any],
    tensors: dict[str, Tensor],
    digests: dict[str, Tensor],
    overwrite: bool,
    expected: Source | None,
) -> Source:
    """If `expected` is from this folder, the folder must still hold it."""
    data = safetensors.torch.save({plain_name(name): cpu_copy(t) for name, t in tensors.items()})
    # The weights go under a name of their own. Replacing the config, which names them, is then
    # the one step that switches from the old model to the new.
    weights = _weights_name(hashlib.sha256(data).hexdigest())
    config = {"format": FORMAT.name, "format_version": FORMAT.version, **fields, "weights": weights}
    text = (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode()
    check_bytes("the model's config", len(text), MAX_CONFIG_BYTES)
    check_bytes("the model's weights", len(data), MAX_WEIGHTS_BYTES)
    check_destination(folder, overwrite=True)
    path = folder.resolve() / CONFIG
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked_folder(folder):
        earlier = path.read_bytes() if path.is_file() else b""
        # Saving the same model again loses nothing, and every process under torchrun does so.
        check_destination(folder, overwrite or earlier in (text, b""))
        if expected and expected.path == path and earlier not in (expected.text, text):
            raise FileExistsError(
                f"the model in {folder} has changed since it was loaded, and is left as it is: "
                "run this again"
            )
        seen.keep(weights, digests)
        files = {weights: data, CONFIG: text}
        if is_replaceable(folder / CARD):
            files[CARD] = card(config)
        write_files(folder, files)
        for old in folder.iterdir():  # the earlier model's, and those of a save that was killed
            if WEIGHTS.fullmatch(old.name) and old.name != weights:
                old.unlink(missing_ok=True)
    return Source(path, text, path.with_name(weights))


def read(
    location: str | os.PathLike[str], revision: str | None
) -> tuple[Source, dict[str, Any], dict[str, Tensor]]:
    """The model's checked fields, and its tensors."""
    path = hub.fetch(location, revision, CONFIG, MAX_CONFIG_BYTES)
    commit = path.parent.name if hub.repository(location) else None  # a branch may move meanwhile
    with locked_folder(path.parent, shared=True):
        text = path.read_bytes()
        config = _read_config(path, text)
        tensors = _read_weights(hub.fetch(location, commit, config["weights"], MAX_WEIGHTS_BYTES))
    folder = path.parent.resolve()
    return Source(folder / CONFIG, text, folder / config["weights"]), config, tensors


def describe_classifier(classifier: nn.Module, preprocess: Preprocess | None) -> recipes.Recipe:
    network = without_probe(classifier)
    if isinstance(network, OnnxClassifier):
        return {"library": "onnx", "name": "graph", "probe": network is not classifier}
    shape = (preprocess.channels, *preprocess.size) if preprocess else (3, 224, 224)
    custom = {"library": "custom", "name": type(network).__qualname__}
    recipe = recipes.find_recipe(network, shape) or custom
    return recipe if network is classifier else recipe | {"probe": True}


def restore_classifier(
    recipe: recipes.Recipe | None, weights: dict[str, Tensor], given: nn.Module | None
) -> nn.Module | None:
    """The classifier that the saved weights go into, with none larger than the file's."""
    if recipe is None:
        if given is not None:
            raise ValueError("it is a head alone, so it takes no classifier")
        return None
    prefix = "classifier.encoder." if recipe.get("probe") else "classifier."
    if recipe["library"] == "onnx":
        if given is not None:
            raise ValueError("it holds its classifier's graph, so it takes no classifier")
        return OnnxClassifier(weights[f"{prefix}_extra_state"].numpy().tobytes())
    if given is not None:
        return copy.deepcopy(without_probe(unwrap(given)))
    if recipe["library"] == "custom":
        raise ValueError(
            f"it has a custom classifier ({recipe['name']}), whose code is not saved: "
            "pass one to fastflow.load(folder, classifier=...)"
        )
    for name, shape in recipes.weight_shapes(recipe).items():
        if prefix + name not in weights or weights[prefix + name].shape != shape:
            raise ValueError(f"{MISFIT}: {recipe['name']} needs {name} of shape {list(shape)}")
    return recipes.build(recipe)


def _is_foreign(path: Path) -> bool:
    """Whether another program wrote this config, as transformers does. A damaged one may go."""
    try:
        return json.loads(path.read_bytes()).get("format") != FORMAT.name
    except (FileNotFoundError, ValueError, AttributeError):
        return False


def _read_config(path: Path, text: bytes) -> dict[str, Any]:
    config = FORMAT.parse(path, text)
    for name, kind in FIELDS.items():
        if name not in config or not isinstance(config[name], kind):
            raise ValueError(f"{path} is damaged: its field {name!r} is missing or wrong")
    if not WEIGHTS.fullmatch(config["weights"]):
        raise ValueError(f"{path} is damaged: it names the weights {config['weights']!r:.80}")
    if "default_solver" in config and config["default_solver"] not in SOLVERS:
        raise ValueError(f"{path} is damaged: its field 'default_solver' is wrong")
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
            and (found.set_limits is None or len(found.set_limits) == len(found.thresholds))
            and all(0 <= limit <= 1 for limit in found.set_limits or ())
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


def _weights_name(digest: str) -> str:
    return f"weights-{digest[:16]}.safetensors"
