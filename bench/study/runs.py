"""Trains and samples every configuration of the study. Each leaves one file, so a run resumes."""

import json
import statistics
import time
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import timm
import torch

import fastflow
from bench.study.ladder import climb
from bench.study.rivals import RIVALS, train_rival
from bench.study.tasks import SPLITS, Task
from fastflow.classifier.preprocessing import from_timm
from fastflow.common.files import atomic
from fastflow.inference.batches import in_order
from fastflow.inputs.datasets import LabelledImages
from fastflow.training.features import encode
from fastflow.training.head_trainer import train_head
from fastflow.training.objective import default_rate, mixed_precision
from fastflow.training.probe import train_probe
from fastflow.training.settings import Settings
from fastflow.training.stages import (
    FINETUNE_RATE,
    cache_features,
    finetune_classifier,
    train_classifier,
)
from fastflow.training.trainer import Trainer

BACKBONE = "resnet18.a1_in1k"
METHODS = ("ccfm", "vp", "ve", "edm")
RATES = (0.1, 0.3, 1.0)  # for fine-tuning, as shares of the base's rate. val picks one.
MC_PASSES = 10

FROZEN = {f"frozen {m}": {"method": m} for m in METHODS}
FROZEN |= {f"frozen {m} published": {"method": m, "anchored": False} for m in METHODS}
TUNED = {"control": {}} | {f"tuned {m}": {"method": m} for m in METHODS}
TUNED |= {
    "tuned ccfm published": {"anchored": False},
    "tuned ccfm prediction only": {"conditioning": "prediction"},
    "tuned ccfm features only": {"conditioning": "features"},
    "tuned ccfm focus": {},
}


@dataclass(frozen=True)
class Scale:
    size: int
    base_epochs: int
    tune_epochs: int
    dopri5_draws: int


SCALES = {"full": Scale(112, 40, 10, 100), "small": Scale(64, 12, 2, 15)}


class Seed:
    """All runs of one task and seed. They share its base classifier."""

    def __init__(self, task: Task, out: Path, scale: Scale, seed: int, device: str):
        self.task, self.out, self.scale, self.seed, self.device = task, out, scale, seed, device
        self.sets = [LabelledImages(task.tables[split], task.classes) for split in SPLITS]
        self.settings = Settings(seed=seed, flip=True, progress=False)
        self.preprocess = from_timm(timm.get_pretrained_cfg(BACKBONE).to_dict(), scale.size)

    def run_ladder(self) -> None:
        self.once("base", self.base_run)
        self.once("probed ladder", lambda: self.ladder(probed=True))
        self.once("fine-tuned ladder", lambda: self.ladder(probed=False))

    def run_paper(self) -> None:
        """Its method has no reader."""
        self.once("base", self.base_run)
        self.once("mc dropout", self.mc_dropout)
        for name in TUNED:
            self.once(name, lambda name=name: self.tuned(name))
        for name in FROZEN:
            self.once(name, lambda name=name: self.frozen(name))

    def run_rivals(self) -> None:
        self.once("base", self.base_run)
        self.once("balance", self.balanced)
        for name in RIVALS:
            self.once(name, lambda name=name: self.rival(name))

    def once(self, name: str, work) -> dict:
        path = self.out / f"{name}.{self.seed}.json"
        if not path.exists():
            print(f"seed {self.seed}: {name}", flush=True)
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                record = work()
            with atomic(path) as draft:
                draft.write_text(json.dumps(record, default=torch.Tensor.tolist))
        return json.loads(path.read_text())

    def new_classifier(self, pretrained: bool):
        torch.manual_seed(self.seed)
        outputs = 2 * len(self.task.classes)
        return timm.create_model(
            BACKBONE, pretrained, num_classes=outputs, drop_rate=0.2, drop_path_rate=0.1
        )

    def base(self):
        """With its temperature."""
        saved = self.out / f"base-model.{self.seed}"
        return fastflow.load(saved, self.new_classifier(False), device=self.device)

    def model(self, classifier=None, **options):
        if classifier is None:
            classifier = self.base().classifier
        options = {"taps": None} | options
        model = fastflow.Model(classifier, self.task.classes, preprocess=self.preprocess, **options)
        return model.to(self.device)

    def base_run(self) -> dict:
        model = self.model(self.new_classifier(True))
        settings = replace(self.settings, epochs=round(self.scale.base_epochs * self.task.epochs))
        selection = train_classifier(model, *self.sets[:2], settings)
        model.save(self.out / f"base-model.{self.seed}", overwrite=True)
        return {"losses": selection.losses, "step_ratio": self.step_ratio(), **self.test(model)}

    def ladder(self, probed: bool) -> dict:
        """On the base, or on a linear probe of the classifier that the base started from."""
        model = self.model(self.new_classifier(True) if probed else None, taps="auto")
        train, val = cache_features(model, *self.sets[:2], self.settings)
        if probed:
            train, val = train_probe(model, train, val)
        test = encode(model, self.sets[2], self.settings, taps=train.taps)
        return climb(model, train, val, test, self.settings)

    def step_ratio(self) -> float:
        """A joint training step's time over the classifier's own."""
        options = {"settings": replace(self.settings, micro_batch=64), "classifier_lr": 1e-3}
        trainers = [
            Trainer(self.model(), *self.sets[:2], with_head=w, **options) for w in (True, False)
        ]
        batch = next(iter(trainers[0].rest_of_epoch().load(0, torch.device("cpu"))))
        times = [[], []]
        for _ in range(20):
            for trainer, own in zip(trainers, times, strict=True):
                start = time.perf_counter()
                trainer.train_step(*batch).item()
                own.append(time.perf_counter() - start)
        return statistics.median(times[0]) / statistics.median(times[1])

    @cached_property
    def rate(self) -> float:
        """The fine-tuning rate that gives the first seed's control its best validation loss."""
        first = Seed(self.task, self.out, self.scale, 0, self.device) if self.seed else self
        first.once("base", first.base_run)

        def attempt(share):
            return {"loss": min(first.tune(first.model(), share, False).losses.values())}

        return min(RATES, key=lambda r: first.once(f"rate {r}", lambda: attempt(r))["loss"])

    def tune(self, model, share: float, with_head: bool, focus: float = 0):
        options = {"classifier_lr": share * default_rate(model.classifier), "focus": focus}
        settings = replace(
            self.settings, epochs=self.scale.tune_epochs, seed=self.seed + 100, **options
        )
        return finetune_classifier(model, *self.sets[:2], settings, "full", with_head=with_head)

    def tuned(self, name: str) -> dict:
        model = self.model(**TUNED[name])
        selection = self.tune(model, self.rate, name != "control", 0.5 if "focus" in name else 0)
        solvers = name in ("tuned ccfm", "tuned ccfm published")
        return {
            "rate": self.rate,
            "best_step": selection.best_step,
            **self.test(model, solvers=solvers),
        }

    def rival(self, name: str) -> dict:
        model, task = self.model(), self.task
        epochs = max(1, round(self.scale.tune_epochs * task.epochs))
        settings = replace(self.settings, epochs=epochs, seed=self.seed + 100)
        rate = FINETUNE_RATE * default_rate(model.classifier)
        train_rival(name, model, task.tables["train"], task.group, self.sets[1], settings, rate)
        return self.test(model)

    def balanced(self) -> dict:
        model, task = self.base(), self.task
        fastflow.balance(model, task.tables["val"], groups=task.group, progress=False)
        return self.test(model)

    @cached_property
    def features(self):
        model = self.model()
        cached = cache_features(model, *self.sets[:2], self.settings)
        return *cached, encode(model, self.sets[2], self.settings)

    def frozen(self, name: str) -> dict:
        model = self.model(**FROZEN[name])
        report = train_head(model, *self.features[:2], self.settings)
        return {"best_step": report.best_step, **self.test(model, self.features[2])}

    def test(self, model, encoded=None, solvers=False) -> dict:
        encoded = encoded or encode(model, self.sets[2], self.settings)

        def sample(**options):
            inputs = encoded.features[0], encoded.logits[0]
            return fastflow.sample_features(model, *inputs, keep_draws=False, **options)

        # An anchored head's probabilities come from its first evaluation, whatever follows it.
        quick = {"solver": "euler", "steps": 1} if model.method.anchored else {}
        record = {
            "probs": sample(**quick).probs[:, 1::2],
            "trained": bool(model.head.out.weight.any()),
        }
        if solvers:
            for solver, n in (("heun", 100), ("dopri5", self.scale.dopri5_draws)):
                result = sample(solver=solver, n=n)
                record[solver] = {"probs": result.votes[:, 1::2], "nfe": result.nfe}
        return record

    @torch.no_grad()
    def mc_dropout(self) -> dict:
        """Dropout and stochastic depth stay on, and BatchNorm keeps its statistics."""
        model = self.model()
        classifier = model.classifier.train().to(memory_format=torch.channels_last)
        for module in classifier.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()
        probs = []
        for pixels, _ in in_order(model, self.sets[2], self.settings.workers):
            images = model.prepare(pixels)
            with mixed_precision(model.device, self.settings):
                passes = [classifier(images).float().softmax(dim=1) for _ in range(MC_PASSES)]
            probs.append(torch.stack(passes).mean(dim=0)[:, 1::2])
        return {"probs": torch.cat(probs)}


def load_runs(out: Path, name: str, seeds: int) -> list[dict]:
    return [json.loads((out / f"{name}.{seed}.json").read_text()) for seed in range(seeds)]


def probabilities(records: list[dict]) -> np.ndarray:
    """[seeds, attributes, images, 2]."""
    second = np.array([record["probs"] for record in records]).swapaxes(1, 2)
    return np.stack([1 - second, second], axis=-1)
