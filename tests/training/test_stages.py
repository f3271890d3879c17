"""What `fit` does before the head: the split, and the classifier's own training."""

import copy

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import fastflow
from fastflow.training import fit
from fastflow.training.settings import for_stages
from fastflow.training.trainer import Trainer
from tests.models import PREPROCESS, TinyNet

pytestmark = pytest.mark.filterwarnings("ignore:training the head did not lower")

QUICK = {"steps": 2, "batch_size": 16, "progress": False}
FIRST = {"train_classifier": True, "classifier_epochs": 8, "classifier_lr": 0.03}


def colour_model():
    torch.manual_seed(0)
    return fastflow.Model(TinyNet(), {"colour": ["blue", "red"]}, preprocess=PREPROCESS)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("options", [FIRST, {"linear_probe": True}])
def test_a_first_stage_trains_a_copy(photos, options):
    model = colour_model()
    given, before = model.classifier, copy.deepcopy(model.classifier.state_dict())
    fastflow.fit(model, ImageFolder(photos / "train"), **QUICK, **options)
    torch.testing.assert_close(given.state_dict(), before, rtol=0, atol=0)
    after = model.classifier.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert (changed == {"fc.weight", "fc.bias"}) == ("linear_probe" in options)
    assert fastflow.sample(model, photos / "val").labels.tolist() == [0] * 12 + [1] * 12


def test_the_report_names_the_rows_that_were_held_out(photos):
    model, table = colour_model(), pd.read_csv(photos / "train.csv")
    with pytest.warns(UserWarning, match="val is split from the data given"):
        report = fastflow.fit(model, table, root=photos, subject="person", **QUICK)
    val, train = table.iloc[report.val_rows], table.drop(report.val_rows)
    assert 10 <= len(val) <= 16 and not set(val.person) & set(train.person)
    again = colour_model()
    assert fastflow.fit(again, train, val, root=photos, **QUICK).val_rows == []
    torch.testing.assert_close(again.seen, model.seen)


def test_both_stages_resume_and_their_checkpoints_go(photos, tmp_path, monkeypatch):
    def train(**options):
        model = colour_model()
        fastflow.fit(model, photos / "train", **QUICK, **FIRST, **options)
        return model.state_dict()

    expected = train()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit, "train_head", interrupt)
        train(checkpoint=tmp_path / "run.safetensors")
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(Trainer, "train_step", interrupt)
    found = train(checkpoint=tmp_path / "run.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


def test_each_stage_has_its_own_length_and_rate():
    def stages(preset, options, *own):
        return [(s.epochs, s.classifier_lr) for s in for_stages(preset, options, True, *own, None)]

    assert stages(None, {"epochs": 3, "classifier_lr": 0.1}, None, None) == [(20, 0.1), (3, None)]
    assert stages(None, {}, 5, 0.2) == [(5, None), (None, 0.2)]
    assert stages("paper", {}, None, None) == [(20, 3e-4), (1000, 5.6e-6)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"train_classifier": True, "linear_probe": True}, "not both"),
        ({"checkpoint": "a", "checkpoint_dir": "b"}, "not both"),
        ({"classifier_epochs": 2}, "classifier_epochs has no effect"),
        ({"train_classifier": True, "classifier_epochs": 0}, "classifier_epochs must be"),
        ({"finetune_lr": 0.1}, "finetune_lr has no effect"),
        ({"finetune": "full", "finetune_lr": 0.1, "classifier_lr": 0.1}, "classifier_lr has no"),
        ({"subject": "person"}, "val shares subjects"),
        ({"subject": "name"}, "no column 'name'"),
    ],
)
def test_bad_options_are_named(photos, options, message):
    with pytest.raises(ValueError, match=message):
        fastflow.fit(colour_model(), photos / "train.csv", photos / "train.csv", **options)


def test_what_cannot_be_split_or_trained_is_refused(photos):
    folder, model = ImageFolder(photos / "train"), colour_model()
    with pytest.raises(ValueError, match="cannot be split"):
        fastflow.fit(model, DataLoader(folder), linear_probe=True)
    with pytest.raises(ValueError, match="only a table has columns"):
        fastflow.fit(model, folder, subject="person", linear_probe=True)
    with pytest.raises(ValueError, match="requires a gradient"):
        fastflow.fit(model.requires_grad_(False), folder, train_classifier=True)
