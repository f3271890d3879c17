"""Training on images: fine-tuning, LoRA, resuming and several processes."""

import copy
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import fastflow
from fastflow.inputs.datasets import LabelledImages
from fastflow.training import objective
from fastflow.training.loss import focused_mean
from fastflow.training.settings import Settings
from fastflow.training.stages import train_classifier
from fastflow.training.trainer import Trainer
from tests.models import PREPROCESS, TinyNet
from tests.training.finetune_script import train

pytestmark = pytest.mark.filterwarnings("ignore:training the head did not lower")


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def assert_knows_the_colours(model, photos):
    assert fastflow.sample(model, photos / "val").labels.tolist() == [0] * 12 + [1] * 12


@pytest.mark.parametrize("method, anchored", [("ccfm", True), ("edm", True), ("ccfm", False)])
def test_full_finetuning_trains_a_copy(photos, method, anchored):
    classifier = TinyNet()
    before = copy.deepcopy(classifier)
    model = fastflow.Model(
        classifier, ["blue", "red"], preprocess=PREPROCESS, method=method, anchored=anchored
    )
    options = {"epochs": 10, "batch_size": 16, "classifier_lr": 0.03, "lr": 3e-3, "progress": False}
    report = fastflow.fit(model, photos / "train", photos / "val", finetune="full", **options)
    assert report.improved and list(report.losses) == list(range(0, 51, 5))
    assert_same_weights(classifier, before)
    assert not torch.equal(model.classifier.body[0].weight, before.body[0].weight)
    assert_knows_the_colours(model, photos)


def test_lora_is_merged_and_reloads_unaided(photos, tmp_path, monkeypatch):
    classifier = timm.create_model("test_efficientnet", num_classes=2)
    model = fastflow.Model(classifier, ["blue", "red"], preprocess=PREPROCESS)
    images, run, unmerged = torch.randn(2, 3, 16, 16), Trainer.run, []

    def spy(trainer):
        selection = run(trainer)
        unmerged.append(trainer.model.encode(images)[1].detach())
        return selection

    monkeypatch.setattr(Trainer, "run", spy)
    options = {
        "epochs": 3,
        "batch_size": 16,
        "lora_rank": 1,
        "classifier_lr": 0.01,
        "progress": False,
    }
    assert fastflow.fit(
        model, photos / "train", photos / "val", finetune="lora", **options
    ).improved
    model.save(tmp_path)
    loaded = fastflow.load(tmp_path)
    torch.testing.assert_close(loaded.encode(images)[1], unmerged[0], rtol=1e-3, atol=1e-4)
    before, after = classifier.state_dict(), loaded.classifier.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"conv_stem.weight", "classifier.bias"} <= changed and not any(
        "bn" in n for n in changed
    )
    assert (
        torch.linalg.matrix_rank(
            (after["conv_head.weight"] - before["conv_head.weight"]).flatten(1), rtol=1e-3
        )
        == 1
    )


def script(request, photos, out, *launcher, **environment):
    command = [sys.executable, *launcher, "-m", "tests.training.finetune_script", photos, out]
    environment = os.environ | environment | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, env=environment, cwd=request.config.rootpath, timeout=240
    ).returncode


def saved(folder):
    return fastflow.load(folder, classifier=TinyNet())


def test_a_killed_run_resumes_to_the_same_weights(request, photos, tmp_path):
    assert script(request, photos, tmp_path / "whole") == 0
    assert script(request, photos, tmp_path, DIE_AT="12") == -9
    # It would die again if it started over.
    assert script(request, photos, tmp_path, DIE_AT="3") == 0
    assert_same_weights(saved(tmp_path / "model"), saved(tmp_path / "whole/model"))
    assert not (tmp_path / "run.safetensors").exists()


def interrupted(monkeypatch, target, name, photos, out, **options):
    original = getattr(target, name)

    def stop(*arguments, **keywords):
        if (out / "run.safetensors").exists():
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(target, name, stop)
        train(photos, out, **options)


@pytest.mark.parametrize(
    "options", [{"finetune": "lora"}, {"augment": "randaugment", "workers": 2}]
)
def test_resuming_with_adapters_or_workers(photos, tmp_path, monkeypatch, options):
    expected, _ = train(photos, tmp_path / "whole", **options | {"workers": 0})
    interrupted(monkeypatch, Trainer, "train_step", photos, tmp_path, **options)
    assert_same_weights(train(photos, tmp_path, **options)[0], expected)


def test_a_frozen_run_resumes_from_its_cached_features(photos, tmp_path, monkeypatch):
    from fastflow.training import features, fit

    expected, _ = train(photos, tmp_path / "whole", finetune=None)
    interrupted(monkeypatch, fit, "train_head", photos, tmp_path, finetune=None)
    monkeypatch.setattr(features, "augment", None)
    assert_same_weights(train(photos, tmp_path, finetune=None)[0], expected)


def test_another_runs_checkpoint_is_refused(photos, tmp_path, monkeypatch):
    interrupted(monkeypatch, Trainer, "train_step", photos, tmp_path)
    with pytest.raises(ValueError, match="run with other epochs"):
        train(photos, tmp_path, epochs=5)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="other starting weights"):
        patch.setattr(torch, "manual_seed", lambda _: torch.default_generator.manual_seed(1))
        train(photos, tmp_path)
    path = tmp_path / "run.safetensors"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=r"run\.safetensors is truncated"):
        train(photos, tmp_path)


def test_two_processes_under_torchrun(request, photos, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    assert script(request, photos, tmp_path, *launcher, GLOO_SOCKET_IFNAME="lo") == 0
    for rank in ("rank0", "rank1"):
        assert_same_weights(saved(tmp_path / rank), saved(tmp_path / "model"))
    assert_knows_the_colours(saved(tmp_path / "model"), photos)


def test_logs_have_a_validation_for_each_epoch(photos, tmp_path):
    _, report = train(photos, tmp_path, logs=tmp_path / "logs")
    events = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("finetune/val_loss")
    assert {e.step: e.value for e in events} == pytest.approx(
        {s: report.losses[s] for s in (5, 10, 15, 20)}
    )


def test_a_batch_too_large_for_memory_is_split(photos, tmp_path, monkeypatch):
    sizes, forward = [], objective.Objective.forward
    monkeypatch.setattr(objective, "MEMORY_SHARE", 1e-12)
    monkeypatch.setattr(
        objective.Objective,
        "forward",
        lambda self, x, y: sizes.append(len(x)) or forward(self, x, y),
    )
    train(photos, tmp_path, epochs=1)
    assert set(sizes) == {2, 3} and sum(sizes) == 65


def test_a_loaders_sampler_keeps_val_out_of_train():
    data = TensorDataset(torch.arange(10.0)[:, None], torch.arange(10) % 2)
    loader = DataLoader(data, batch_size=3, sampler=SubsetRandomSampler([7, 2, 5, 4]))
    images = LabelledImages(loader, {"label": ["a", "b"]})
    assert images.take(images.rows)[0].flatten().tolist() == [2, 4, 5, 7]


def test_a_balancing_sampler_balances_each_epoch_and_loses_no_image():
    labels = (torch.arange(200) < 20).long()
    sampler = WeightedRandomSampler(1 + 8.0 * labels, 200)
    loader = DataLoader(TensorDataset(torch.zeros(200, 1), labels), 8, sampler=sampler)
    images = LabelledImages(loader, {"label": ["a", "b"]})
    epochs = [images.epoch(0, index) for index in (0, 0, 1)]
    assert images.count == 200 and 0.4 < labels[epochs[0]].float().mean() < 0.6
    assert list(epochs[0]) == list(epochs[1]) and set(epochs[0]) != set(epochs[2])


@pytest.mark.parametrize("label, mirrors", [("side", False), ("height", True)])
def test_mirroring_starts_only_if_it_keeps_the_labels(label, mirrors):
    def pairs(count):
        rng = np.random.default_rng(count)
        for y in np.arange(count) % 2:
            image = rng.integers(0, 60, (16, 16, 3), dtype=np.uint8)
            (image.swapaxes(0, 1) if label == "side" else image)[8 * y : 8 * y + 8] += 150
            yield image, y

    classifier = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 2))
    model = fastflow.Model(classifier, ["a", "b"], preprocess=PREPROCESS)
    sets = [LabelledImages(list(pairs(count)), model.attributes) for count in (64, 20)]
    settings = Settings(epochs=6, batch_size=16, classifier_lr=0.02, progress=False)
    assert bool(train_classifier(model, *sets, settings).flip) == mirrors
    assert fastflow.sample(model, [x for x, _ in pairs(10)]).labels.tolist() == [0, 1] * 5


def test_a_module_that_calls_view_trains(photos):
    class Viewing(TinyNet):
        def forward(self, x):
            return self.fc(self.body(x).view(len(x), -1)[:, :12])

    model = fastflow.Model(Viewing(), ["blue", "red"], preprocess=PREPROCESS)
    report = fastflow.fit(
        model, photos / "train", photos / "val", finetune="full", epochs=1, progress=False
    )
    assert list(report.losses) == [0, 2]


def test_focus_moves_the_mean_towards_the_hardest_fifth():
    losses = torch.arange(10.0)
    assert [focused_mean(losses, focus).item() for focus in (0, 0.5, 1)] == [4.5, 6.5, 8.5]


def test_the_papers_preset_yields_to_options():
    settings = Settings.resolve("paper", {"epochs": 2})
    assert (settings.epochs, settings.ema, settings.classifier_lr) == (2, 0.999, 5.6e-6)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"finetune": "half"}, "finetune must be"),
        ({"epoch": 1}, "unknown option 'epoch'"),
        ({"ema": 1}, "ema must be"),
    ],
)
def test_bad_options_are_named(photos, tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(photos, tmp_path, **options)
