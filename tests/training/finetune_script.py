"""A user's training script, which the tests kill, resume and run under torchrun."""

import os
import signal
import sys
from pathlib import Path

import torch

import fastflow
from fastflow.training.trainer import Trainer
from tests.models import PREPROCESS, TinyNet


def train(photos, out, **options):
    torch.manual_seed(0)
    model = fastflow.Model(TinyNet(), ["blue", "red"], preprocess=PREPROCESS)
    defaults = {"finetune": "full", "epochs": 4, "batch_size": 16, "classifier_lr": 0.03}
    defaults |= {"checkpoint": out / "run.safetensors", "progress": False}
    if options.get("finetune", "full") is None:
        del defaults["classifier_lr"]
    report = fastflow.fit(model, photos / "train", photos / "val", **defaults | options)
    model.save(out / "model")
    return model, report


if __name__ == "__main__":
    step = Trainer.train_step

    def step_or_die(self, *batch):
        if str(self.step) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return step(self, *batch)

    Trainer.train_step = step_or_die
    trained, _ = train(Path(sys.argv[1]), Path(sys.argv[2]))
    trained.save(Path(sys.argv[2]) / f"rank{os.environ.get('RANK', 0)}")
