"""The options of training, their defaults and their presets. docs/training.md explains each."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fastflow.common.checks import positive_integer

AUGMENTATIONS = ("standard", "randaugment", "none")
CLASSIFIER_EPOCHS = 20
PAPER_CLASSIFIER_LR = 3e-4  # by itself; the preset has its rate in fine-tuning
SECOND_STAGE_ONLY = ("steps", "epochs", "focus", "lora_rank")
HEAD_OPTIONS = (
    *("steps", "epochs", "batch_size", "lr", "weight_decay", "ema", "focus"),
    *("seed", "progress", "logs"),
)

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "augment": "randaugment",
        "batch_size": 128,
        "epochs": 1000,
        "lr": 4e-4,
        "classifier_lr": 5.6e-6,
        "weight_decay": 1e-5,
        "ema": 0.999,
        "smoothing": 0.0,
    }
}


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the stage of training that uses it."""

    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float = 4e-4
    weight_decay: float = 0.05
    ema: float = 0.995
    seed: int = 0

    augment: str = "standard"
    flip: bool | None = None
    views: int | None = None

    classifier_lr: float | None = None
    smoothing: float = 0.05
    focus: float = 0.0
    lora_rank: int = 8
    mixed_precision: bool = True
    micro_batch: int | None = None

    workers: int = 0
    progress: bool = True
    logs: str | os.PathLike[str] | None = None
    checkpoint: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "epochs", "batch_size", "views", "lora_rank", "micro_batch"):
            if getattr(self, name) is not None:
                positive_integer(name, getattr(self, name))
        rules = {
            "batch_size": (self.batch_size != 1, "at least 2, for BatchNorm"),
            "micro_batch": (self.micro_batch != 1, "at least 2, for BatchNorm"),
            "lr": (self.lr > 0, "above zero"),
            "classifier_lr": (self.classifier_lr is None or self.classifier_lr > 0, "above zero"),
            "weight_decay": (self.weight_decay >= 0, "zero or more"),
            "ema": (0 <= self.ema < 1, "from 0 to below 1"),
            "smoothing": (0 <= self.smoothing < 1, "from 0 to below 1"),
            "focus": (0 <= self.focus <= 1, "from 0 to 1"),
            "seed": (0 <= self.seed < 2**63, "from 0 to 2**63 - 1"),
            "workers": (self.workers >= 0, "zero or more"),
            "augment": (self.augment in AUGMENTATIONS, f"one of {', '.join(AUGMENTATIONS)}"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {rule}, not {getattr(self, name)!r}")

    @classmethod
    def resolve(cls, preset: str | None, options: Mapping[str, Any]) -> "Settings":
        """The defaults, then the preset, then the options given."""
        if preset is not None and preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(PRESETS)}")
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in options if name not in names]:
            raise TypeError(f"unknown option {unknown[0]!r}: choose from {', '.join(names)}")
        return cls(**PRESETS.get(preset or "", {}) | dict(options))

    def deciding(self) -> dict[str, Any]:
        """The settings on which the trained weights depend."""
        incidental = ("workers", "progress", "logs", "checkpoint")
        return {name: value for name, value in vars(self).items() if name not in incidental}


def idle_options(
    options: Mapping[str, Any], train_classifier: bool, finetune: str | None, caches: bool
) -> Iterator[tuple[str, str]]:
    """Each of `fit`'s options that would have no effect, and why.

    `caches` is whether a probe or a reader is fitted, which need features even beside fine-tuning.
    """
    # Turning off what would not run anyway gets what it asks for.
    given = {name for name, value in options.items() if value is not None and value is not False}
    trains, caches = train_classifier or bool(finetune), caches or not finetune
    plain, one_view = options.get("augment") == "none", options.get("views") == 1 and not trains
    rules = [
        (["classifier_epochs"], not train_classifier, "without train_classifier"),
        (["finetune_lr"], not finetune, "without finetune"),
        (["lora_rank"], finetune != "lora", 'without finetune="lora"'),
        (["epochs"], "steps" in given, "beside steps"),
        (
            ["classifier_lr", "smoothing", "mixed_precision", "micro_batch"],
            not trains,
            "on a classifier that is frozen or only probed",
        ),
        (["views"], not caches, "with finetune and no reader, as nothing is cached"),
        (["views"], plain and options.get("views") != 1, "with no augmentation"),
        (["flip"], plain, "with no augmentation"),
        (["flip"], one_view, "with one view of each image"),
        (["augment"], one_view and not plain, "with one view of each image"),
    ]
    return ((name, why) for names, idle, why in rules if idle for name in names if name in given)


def for_stages(
    preset: str | None,
    options: dict[str, Any],
    train_classifier: bool,
    classifier_epochs: int | None,
    finetune_lr: float | None,
    folder: str | os.PathLike[str] | None,
) -> tuple[Settings, Settings]:
    """For the classifier by itself, and then for the head or for both."""
    first = {name: value for name, value in options.items() if name not in SECOND_STAGE_ONLY}
    epochs = CLASSIFIER_EPOCHS if classifier_epochs is None else classifier_epochs
    first["epochs"] = positive_integer("classifier_epochs", epochs)
    if preset and first.get("classifier_lr") is None:
        first["classifier_lr"] = PAPER_CLASSIFIER_LR
    second = dict(options)
    if train_classifier:
        second.pop("classifier_lr", None)
    if finetune_lr is not None:
        if second.get("classifier_lr") is not None:
            raise ValueError(
                "classifier_lr has no effect beside finetune_lr without train_classifier"
            )
        second["classifier_lr"] = finetune_lr
    if folder and options.get("checkpoint"):
        raise ValueError("give checkpoint or checkpoint_dir, not both")
    if folder:
        first["checkpoint"] = Path(folder, "classifier.safetensors")
        second["checkpoint"] = Path(folder, "head.safetensors")
    elif path := options.get("checkpoint"):
        first["checkpoint"] = Path(path).with_stem(f"{Path(path).stem}.classifier")
    return Settings.resolve(preset, first), Settings.resolve(preset, second)
