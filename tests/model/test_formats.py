"""Files of format version 1, which every later release must open. Never write them again.

Their weights repeat with a short period, so that the archive is small.
"""

import json
import multiprocessing
import os
import resource
import shutil
import signal
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import fastflow
from fastflow.classifier.attach import version_1_readout
from fastflow.engines import native
from fastflow.head.space import Space
from fastflow.inference import reruns
from fastflow.inputs.datasets import LabelledImages
from fastflow.training.checkpoint import predates_the_reader
from fastflow.training.fit import train_classifier
from fastflow.training.settings import Settings
from fastflow.training.trainer import Trainer
from tests.models import PREPROCESS, TinyNet

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "version-1.tar.xz"


def pattern(*shape, step=37):
    return torch.arange(int(np.prod(shape))).reshape(shape) * step % 101 / 50 - 1


def patterned(module):
    for i, (name, tensor) in enumerate(module.state_dict().items()):
        if tensor.is_floating_point():
            values = pattern(*tensor.shape, step=7 + i % 90)
            positive = tensor.ndim == 1 and not name.endswith(("bias", "mean"))
            tensor.copy_(1 + values / 4 if positive else values / max(4, tensor[0].numel()) ** 0.5)
    return module


def pictures(number, side, step=3):
    return (
        127 * (1 + pattern(number, 3, side, side, step=step)) * pattern(number, 3, 1, 1).abs()
    ).byte()


def train(checkpoint, frozen):
    model = patterned(fastflow.Model(TinyNet(), ["a", "b"], preprocess=PREPROCESS))
    sets = [
        list(zip(x, (x[:, 0].sum((1, 2)) > x[:, 2].sum((1, 2))).long(), strict=True))
        for x in (pictures(12, 16), pictures(8, 16, 5))
    ]
    options = {"checkpoint": checkpoint, "progress": False, "mixed_precision": False}
    if frozen:
        return model, fastflow.fit(model, *sets, steps=2, **options).losses
    settings = Settings(epochs=3, batch_size=4, flip=False, **options)
    return model, train_classifier(
        model, *(LabelledImages(s, model.attributes) for s in sets), settings
    ).losses


def answers(model, **options):
    if model.classifier is None:
        result = fastflow.sample_features(model, pattern(3, 5), pattern(3, 5, step=11), **options)
    else:
        result = fastflow.sample(model, pictures(3, 40), **options)
    return result.columns() | {"draws": result.draws[:, :2].flatten().tolist()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("version-1"), filter="data")
    return folder


@pytest.mark.parametrize(
    ("name", "precision"), [("head", "float32"), ("timm", "float32"), ("timm", "int8")]
)
def test_a_model_gives_the_answers_that_it_gave(folder, name, precision, monkeypatch):
    monkeypatch.setattr(native, "precisions", lambda: ("float32",))  # so that the stored graph runs
    monkeypatch.setattr(reruns, "MARGINS", {"int8": 0})  # and answers for every image
    expected = json.loads((folder / "expected.json").read_text())[f"{name} {precision}"]
    found = answers(fastflow.load(folder / name), precision=precision)
    assert all(name.endswith(("reason", "accepted")) for name in found.keys() - expected.keys())
    for column, cells in expected.items():
        assert found[column] == pytest.approx(cells, abs=1e-3 if precision == "int8" else 1e-4)


@pytest.mark.filterwarnings("ignore:training the head did not")
@pytest.mark.parametrize("name", ["classifier", "features"])
def test_a_checkpoint_resumes(folder, name, tmp_path, monkeypatch):
    path = Path(shutil.copy(folder / f"{name}.safetensors", tmp_path))
    steps, step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *args: steps.append(1) or step(*args))
    monkeypatch.setattr("fastflow.training.features.augment", None)  # the views are in the file
    _, losses = train(path, frozen=name == "features")
    assert len(steps) == (6 if name == "classifier" else 0)
    assert name == "features" or predates_the_reader(path)  # for when it is stopped once more
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert {step: losses[int(step)] for step in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:training the head did not")
@pytest.mark.parametrize(("option", "resumes"), [("smoothing", True), ("views", False)])
def test_a_checkpoint_resumes_without_an_option_that_did_nothing(
    folder, tmp_path, monkeypatch, option, resumes
):
    with safetensors.safe_open(folder / "features.safetensors", "pt") as file:
        ((key, notes),) = file.metadata().items()
    notes, path = json.loads(notes), tmp_path / "run.safetensors"
    notes["run"][option] *= 2
    tensors = safetensors.torch.load_file(folder / "features.safetensors")
    safetensors.torch.save_file(tensors, path, {key: json.dumps(notes)})
    monkeypatch.setattr("fastflow.training.features.augment", None)  # the views are in the file
    with nullcontext() if resumes else pytest.raises(ValueError, match="other views"):
        assert train(path, frozen=True)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "upgrade fastflow"), ({"run": None}, "damaged"), ({}, "damaged")],
)
def test_a_newer_or_damaged_checkpoint_is_refused_by_name(folder, tmp_path, change, message):
    with safetensors.safe_open(folder / "classifier.safetensors", "pt") as file:
        ((key, notes),) = file.metadata().items()
    tensors = safetensors.torch.load_file(folder / "classifier.safetensors") if change else {}
    path = tmp_path / "run.safetensors"
    safetensors.torch.save_file(tensors, path, {key: json.dumps(json.loads(notes) | change)})
    with pytest.raises(ValueError, match=rf"run\.safetensors.*{message}"):
        train(path, frozen=False)


def die_at(call):
    """At one of the steps, or of the flushes just before a checkpoint takes its name."""
    calls = count()

    def counted(function):
        def run(*args):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return run

    os.fsync, Trainer.train_step = counted(os.fsync), counted(Trainer.train_step)


def fill_the_disk_at(step):
    save = Trainer._save

    def full(trainer):
        if trainer.step == step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        save(trainer)

    Trainer._save = full


def train_until(fault, point, path):
    fault(point)
    train(path, frozen=False)


def test_training_killed_or_out_of_disk_at_many_points_resumes_to_the_same_weights(tmp_path):
    expected = train(None, frozen=False)[0].state_dict()
    # Not a fork of this process, in which autograd may have started threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    faults = [(die_at, call) for call in (0, 2, 3, 4, 7, 9, 11)]
    for fault, point in [*faults, (fill_the_disk_at, 3), (fill_the_disk_at, 6)]:
        path = tmp_path / f"{fault.__name__}{point}" / "run.safetensors"

        process = context.Process(target=train_until, args=(fault, point, path))
        process.start()
        process.join(60)
        assert process.exitcode == (-signal.SIGKILL if fault is die_at else 1)
        torch.testing.assert_close(
            train(path, frozen=False)[0].state_dict(), expected, atol=0, rtol=0
        )
        assert not list(path.parent.glob(".*"))


def test_saving_a_version_1_model_again_keeps_its_answers(folder, tmp_path):
    old = fastflow.load(folder / "timm")
    old.save(tmp_path)
    new = fastflow.load(tmp_path)
    assert answers(new) == answers(old)
    torch.testing.assert_close(new.seen, old.seen)
    assert not [name for name in safetensors.torch.load_file(new.files[1]) if "seen" in name]


def test_an_uncalibrated_version_1_diffusion_model_keeps_heun(folder, tmp_path):
    path = Path(shutil.copytree(folder / "head", tmp_path / "old"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calibration": None}))
    old = fastflow.load(path.parent)
    old.save(tmp_path / "new")
    for model in (old, fastflow.load(tmp_path / "new")):
        result = fastflow.sample_features(model, pattern(3, 5), pattern(3, 5))
        assert (result.solver, result.nfe) == ("heun", 35)


def test_version_1_is_read_at_the_layer_that_its_head_was_trained_on():
    class Net(TinyNet):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.Conv2d(3, 1, 1)

        def forward(self, x):
            return super().forward(x * self.attention(x)), None

    net, images = Net().eval(), torch.randn(2, 3, 8, 8)
    found = version_1_readout(net, Space((2,)), 3, None, False).read(net, images)
    torch.testing.assert_close(tuple(found), (images.mean((2, 3)), net(images)[0]))
