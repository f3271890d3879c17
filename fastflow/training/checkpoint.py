"""The state of an unfinished run, in one safetensors file. docs/formats.md describes it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fastflow.common.files import Location, atomic, check_output, remove_drafts
from fastflow.common.stored import Format
from fastflow.common.weights import cpu_copy, digest
from fastflow.model.model import Model, describe
from fastflow.training import parallel
from fastflow.training.settings import Settings, idle_options

FORMAT = Format("fastflow-checkpoint", 2)

Groups = dict[str, dict[str, Tensor]]


def predates_the_reader(path: Location | None) -> bool:
    """Whether there is a checkpoint of version 1, whose run had no reader and cached no taps."""
    found = path is not None and parallel.is_main() and Path(path).is_file()
    return parallel.share(found and FORMAT.read(Path(path or ""), "pt")[0]["format_version"] == 1)


class Checkpoint:
    """Only the main process touches the file, so machines need not share a disk."""

    def __init__(
        self, model: Model, settings: Settings, last_layer: str | None = None, **run: object
    ) -> None:
        """`run` says what else must be the same for the file to belong to this run.

        A script may give its classifier a new, random `last_layer` each time that it starts.
        """
        self.path = None if settings.checkpoint is None else Path(settings.checkpoint)
        if self.path and parallel.is_main():
            check_output(self.path)
        facts = describe(model) | settings.deciding() | run
        if self.path:
            facts["starting weights"] = digest(model.require_classifier(), without=last_layer)
        self.run = json.loads(json.dumps(facts, default=str))
        self.version = FORMAT.version  # or that of the run that it resumes, which may stop again

    def write(
        self, groups: Mapping[str, Mapping[str, Tensor]], progress: Mapping[str, Any]
    ) -> None:
        if self.path is None or not parallel.is_main():
            return
        # Cached features are too large to copy, and unlike weights are never tied.
        flat = {
            f"{name}/{key}": tensor.contiguous() if name == "train" else cpu_copy(tensor)
            for name, group in groups.items()
            for key, tensor in group.items()
        }
        notes = {"format_version": self.version, "run": self.run, "progress": progress}
        with atomic(self.path) as draft:
            try:
                save_file(flat, draft, FORMAT.metadata(notes))
            except SafetensorError as error:
                raise OSError(f"cannot write {self.path}: {error}") from error

    def read(self) -> tuple[Groups, dict[str, Any]] | None:
        found = False
        if self.path is not None and parallel.is_main():
            remove_drafts(self.path)
            found = self.path.exists()
        return parallel.share(self._read() if found else None)

    def _read(self) -> tuple[Groups, dict[str, Any]]:
        assert self.path is not None
        config, flat = FORMAT.read(self.path, "pt")
        self.version = config["format_version"]
        run, progress = config.get("run"), config.get("progress")
        if not (flat and isinstance(run, dict) and isinstance(progress, dict)):
            raise ValueError(f"{self.path} is damaged: it lacks its tensors or its run")
        groups: Groups = {}
        for name, tensor in flat.items():
            group, _, key = name.partition("/")
            groups.setdefault(group, {})[key] = tensor.clone()
        # An option that had no effect on the run need not be given again, and `fit` refuses it.
        finetune = (
            None if run.get("stage") == "features" else "lora" if run.get("adapters") else "full"
        )
        idle = dict(idle_options(run, False, finetune, caches=False))
        if changed := [n for n, value in self.run.items() if run.get(n) != value and n not in idle]:
            raise ValueError(
                f"{self.path} is from a run with other {', '.join(changed)}: repeat that run to "
                "resume it, or delete the file to start again"
            )
        return groups, progress
