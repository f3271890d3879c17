"""What the files of models, checkpoints and calibrators share. docs/formats.md describes them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def parse(self, path: Path, text: str | bytes, named: bool = True) -> dict[str, Any]:
        """The JSON that describes a file of this format. If `named`, its field "format" says so."""
        try:
            config = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        if not isinstance(config, dict) or (named and config.get("format") != self.name):
            raise ValueError(f"{path} is not a {self.name.replace('-', ' ')}")
        if config.get("format_version") not in range(1, self.version + 1):
            raise ValueError(
                f"{path} has format version {config.get('format_version')}, and this fastflow "
                f"reads up to version {self.version}: upgrade fastflow"
            )
        return config

    def metadata(self, config: Mapping[str, Any]) -> dict[str, str]:
        """For a safetensors file, which keeps its config under the format's name."""
        return {self.name: json.dumps({"format_version": self.version, **config})}

    def read(self, path: Path, framework: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config and the tensors of a safetensors file. Under "pt" they are mapped."""
        try:
            with safe_open(path, framework) as file:
                config = self.parse(path, (file.metadata() or {}).get(self.name, "null"), False)
                return config, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
