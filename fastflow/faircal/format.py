"""A calibrator on disk: one safetensors file. docs/faircal.md describes it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fastflow.common.checks import check_bytes
from fastflow.common.files import FILE_SUFFIXES, Location, atomic, check_output
from fastflow.common.stored import Format

FORMAT = Format("fastflow-calibrator", 1)
MAX_BYTES = 1 << 30


def write(
    path: Path, fields: Mapping[str, Any], arrays: dict[str, np.ndarray], overwrite: bool
) -> None:
    check_destination(path, overwrite)
    config = {"format_version": FORMAT.version, **fields}
    config["checksum"] = _checksum(config, arrays)
    with atomic(path, overwrite) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, FORMAT.metadata(config)))


def check_destination(path: Path, overwrite: bool, inputs: Iterable[Location] = ()) -> None:
    check_output(path, overwrite, inputs)
    if path.suffix.lower() in FILE_SUFFIXES - {".safetensors"}:
        raise ValueError(
            f"cannot write {path} as {path.suffix}: a calibrator is a .safetensors file"
        )


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a saved calibrator: there is no such file")
    check_bytes(path, path.stat().st_size, MAX_BYTES)
    config, arrays = FORMAT.read(path, "np")
    if config.pop("checksum", None) != _checksum(config, arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return config, arrays


def _checksum(config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, own in sorted(arrays.items()):
        digest.update(f"{name} {own.dtype.str} {list(own.shape)}".encode() + own.tobytes())
    return digest.hexdigest()
