"""A calibrator on disk: one safetensors file. docs/faircal.md describes it."""

import hashlib
import json
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from fastflow.faircal.base import Calibrator
from fastflow.faircal.maps import Maps
from fastflow.faircal.methods import METHODS
from fastflow.files import atomic, refuse_existing
from fastflow.inputs.cells import check_size

FORMAT = "fastflow-calibrator"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 30


def save(calibrator: Calibrator, location: str | os.PathLike[str], overwrite: bool) -> None:
    path = Path(location)
    check_destination(path, overwrite)
    arrays = {name: own.numpy() for name, own in vars(calibrator.maps_).items() if own is not None}
    arrays |= {"ranks": calibrator.ranks_, "tail": calibrator.tail_}
    if hasattr(calibrator, "cluster_centers_"):
        arrays["centres"] = calibrator.cluster_centers_
    arrays = {name: np.ascontiguousarray(own) for name, own in arrays.items()}
    options = {
        name: own.item() if isinstance(own, np.generic) else own
        for name, own in calibrator.get_params().items()
        if name != "device" and isinstance(own, str | Real | None)
    }
    config = {
        "format_version": FORMAT_VERSION,
        "method": next(name for name, own in METHODS.items() if isinstance(calibrator, own)),
        "options": options,
        "width": calibrator.n_features_in_,
        "groups": getattr(calibrator, "groups_", None),
        "strength": list(map(float, calibrator.strength_)),
        "threshold": calibrator.threshold_,
        "fpr": calibrator.fpr_,
    }
    config["checksum"] = _checksum(config, arrays)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, {FORMAT: json.dumps(config)}))


def check_destination(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a calibrator is a file")
    if not overwrite:
        refuse_existing(path, str(path))


def load(path: str | os.PathLike[str], *, device: Any = None) -> Calibrator:
    """Open a saved calibrator of any method."""
    path = Path(path)
    config, arrays = _read(path)
    try:
        if config.pop("checksum") != _checksum(config, arrays):
            raise ValueError("its checksum does not match")
        found = METHODS[config["method"]]().set_params(**config["options"], device=device)
        found.ranks_, found.tail_ = arrays.pop("ranks"), arrays.pop("tail")
        found.n_features_in_, found.classes_ = config["width"], np.array([False, True])
        found.threshold_, found.fpr_ = config["threshold"], config["fpr"]
        found.strength_, clusters = tuple(config["strength"]), len(arrays["sizes"])
        fits = len(arrays["values"]) == (1 if "offsets" in arrays else clusters)
        if found.needs_groups:
            found.groups_ = config["groups"]
            fits &= len(found.groups_) == clusters
        elif "clusters" in config["options"]:
            found.cluster_centers_ = arrays.pop("centres")
            fits &= found.cluster_centers_.shape == (clusters, config["width"])
        if not fits:
            raise ValueError("its parts do not fit one another")
        found.maps_ = Maps(**{name: torch.tensor(own) for name, own in arrays.items()})
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: a field is missing or wrong ({error})") from error
    return found


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a saved calibrator: there is no such file")
    check_size(path, path.stat().st_size, MAX_BYTES)
    try:
        with safetensors.safe_open(path, "np") as file:
            config = json.loads((file.metadata() or {}).get(FORMAT, "null"))
            if not isinstance(config, dict):
                raise ValueError(f"{path} is not a fastflow calibrator")
            if config.get("format_version") != FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {config.get('format_version')}, and this fastflow "
                    f"reads version {FORMAT_VERSION}: upgrade fastflow"
                )
            return config, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, or is not a calibrator: {error}") from error


def _checksum(config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, own in sorted(arrays.items()):
        digest.update(f"{name} {own.dtype.str} {list(own.shape)}".encode() + own.tobytes())
    return digest.hexdigest()
