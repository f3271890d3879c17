"""The state of an unfinished run, in one safetensors file. docs/formats.md describes it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastflow.common.files import atomic, remove_drafts
from fastflow.common.weights import cpu_copy, digest
from fastflow.model.model import Model, describe
from fastflow.training import parallel
from fastflow.training.settings import Settings

FORMAT = "fastflow-checkpoint"
FORMAT_VERSION = 1

Groups = dict[str, dict[str, Tensor]]


class Checkpoint:
    """Only the main process touches the file, so machines need not share a disk."""

    def __init__(
        self, model: Model, settings: Settings, last_layer: str | None = None, **run: object
    ) -> None:
        """`run` says what else must be the same for the file to belong to this run.

        A script may give its classifier a new, random `last_layer` each time that it starts.
        """
        self.path = None if settings.checkpoint is None else Path(os.fspath(settings.checkpoint))
        facts = describe(model) | settings.deciding() | run
        if self.path:
            facts["starting weights"] = digest(model.require_classifier(), without=last_layer)
        self.run = json.loads(json.dumps(facts, default=str))

    def write(
        self, groups: Mapping[str, Mapping[str, Tensor]], progress: Mapping[str, Any]
    ) -> None:
        if self.path is None or not parallel.is_main():
            return
        flat = {f"{g}/{k}": cpu_copy(t) for g, group in groups.items() for k, t in group.items()}
        notes = {"format_version": FORMAT_VERSION, "run": self.run, "progress": progress}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(self.path) as draft:
            try:
                save_file(flat, draft, {FORMAT: json.dumps(notes)})
            except SafetensorError as error:
                raise OSError(f"cannot write {self.path}: {error}") from error

    def read(self) -> tuple[Groups, dict[str, Any]] | None:
        found = False
        if self.path is not None and parallel.is_main():
            remove_drafts(self.path)
            found = self.path.exists()
        return parallel.share(self._read() if found else None)

    def _read(self) -> tuple[Groups, dict[str, Any]]:
        groups: Groups = {}
        try:
            with safe_open(self.path, "pt") as file:
                notes = json.loads(file.metadata()[FORMAT])
                version = notes["format_version"]
                for name in file.keys():  # noqa: SIM118
                    group, key = name.split("/", 1)
                    groups.setdefault(group, {})[key] = file.get_tensor(name).clone()
            if version == FORMAT_VERSION:
                run, progress = dict(notes["run"]), dict(notes["progress"])
                if not groups:
                    raise ValueError("it has no tensors")
        except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.path} is damaged or is not a checkpoint: {error}") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version}, and this fastflow "
                f"reads version {FORMAT_VERSION}: upgrade fastflow"
            )
        if changed := [name for name, value in self.run.items() if run.get(name) != value]:
            raise ValueError(
                f"{self.path} is from a run with other {', '.join(changed)}: repeat that run to "
                "resume it, or delete the file to start again"
            )
        return groups, progress
