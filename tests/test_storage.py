"""Saving and loading."""

import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn

import fastflow
from bench.heads import random_inputs, random_model, randomise
from tests.models import PREPROCESS, TinyNet, tiny_model

SIZED = fastflow.Preprocess(64, [0.5] * 3, [0.2] * 3, resize=(70, 80), interpolation="bicubic")


def with_new_last_layer():
    classifier = torchvision.models.resnet18()
    classifier.fc = nn.Linear(512, 2)
    return classifier


KNOWN = {
    "timm": lambda: timm.create_model("test_resnet", num_classes=2, drop_rate=0.3),
    "timm, other pooling": lambda: timm.create_model(
        "test_resnet", num_classes=2, global_pool="max"
    ),
    "timm, other size": lambda: timm.create_model("test_vit", num_classes=1, img_size=64),
    "timm, bfloat16": lambda: timm.create_model("test_resnet", num_classes=2).bfloat16(),
    "torchvision": with_new_last_layer,
    "regnet": lambda: torchvision.models.regnet_y_400mf(num_classes=2),
    "googlenet": lambda: torchvision.models.googlenet(
        num_classes=2, aux_logits=False, transform_input=True, init_weights=False
    ),
}


def assert_same(loaded, model, size=64):
    images = torch.randint(0, 256, (2, 3, size, size), dtype=torch.uint8)
    assert (loaded.classes, loaded.preprocess) == (model.classes, model.preprocess)
    assert torch.equal(fastflow.sample(loaded, images).draws, fastflow.sample(model, images).draws)


@pytest.mark.parametrize("name", KNOWN)
def test_library_classifiers_reload_unaided(tmp_path, name):
    model = randomise(fastflow.Model(KNOWN[name](), ["é", "=1+1"], preprocess=SIZED))
    model.save(tmp_path / "model")
    assert sorted(path.suffix for path in (tmp_path / "model").iterdir()) == [
        ".json",
        ".safetensors",
    ]
    assert_same(fastflow.load(tmp_path / "model"), model)


def test_a_changed_library_classifier_counts_as_custom(tmp_path):
    def changed():
        classifier = timm.create_model("test_resnet", num_classes=2)
        classifier.maxpool = nn.Identity()
        return classifier

    model = fastflow.Model(changed(), ["a", "b"], preprocess=SIZED)
    model.save(tmp_path)
    with pytest.raises(ValueError, match="custom classifier"):
        fastflow.load(tmp_path)
    assert_same(fastflow.load(tmp_path, classifier=changed()), model)


@pytest.mark.parametrize("options", [{}, {"anchored": False, "feature_layer": "body.0"}])
def test_a_custom_classifier_is_passed_back_and_not_overwritten(tmp_path, options):
    model, fresh = tiny_model(**options), TinyNet()
    weight = fresh.fc.weight.clone()
    model.save(tmp_path)
    assert_same(fastflow.load(tmp_path, classifier=fresh), model)
    assert torch.equal(fresh.fc.weight, weight)
    with pytest.raises(ValueError, match="do not fit this model"):
        fastflow.load(tmp_path, classifier=with_an_extra_weight())


def with_an_extra_weight():
    classifier = TinyNet()
    classifier.extra = nn.Parameter(torch.ones(1))
    return classifier


def test_a_compiled_part_is_saved_under_its_own_name(tmp_path):
    classifier = TinyNet()
    classifier.body = torch.compile(classifier.body, backend="eager")
    model = fastflow.Model(classifier, ["a", "b"], preprocess=PREPROCESS)
    model.save(tmp_path)
    assert_same(fastflow.load(tmp_path, classifier=TinyNet()), model)


def test_a_head_alone(tmp_path):
    model = random_model((5,), 9)
    model.save(tmp_path)
    results = [
        fastflow.sample_features(m, *random_inputs(model, 3))
        for m in (model, fastflow.load(tmp_path))
    ]
    assert torch.equal(results[0].draws, results[1].draws)


def test_a_model_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    random_model((2,), 9).save(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        random_model((3,), 9).save(tmp_path)
    random_model((3,), 9).save(tmp_path, overwrite=True)
    assert len(fastflow.load(tmp_path).classes) == 3
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch, step):
    random_model((2,), 9).save(tmp_path)

    def fail(path, *_):
        if step != "replace":
            with path.open("w") as file:
                file.write("half of it")
        raise OSError("disk full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(Path, step, fail)
        random_model((3,), 9).save(tmp_path, overwrite=True)
    assert len(fastflow.load(tmp_path).classes) == 2
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format_version": 2}, "format version 2"),
        ({"format": "other"}, "not the config of a fastflow model"),
        ({"weights": "../weights.safetensors"}, "damaged"),
        ({"attributes": None}, "damaged"),
        ({"feature_width": 10}, "do not fit"),
        (
            {"classifier": {"library": "timm", "name": "hf-hub:a/b", "options": {}}},
            "no architecture",
        ),
        (
            {
                "classifier": {
                    "library": "timm",
                    "name": "resnet18",
                    "options": {"checkpoint_path": "x"},
                }
            },
            "not one that fastflow writes",
        ),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, changes, message):
    random_model((2,), 9).save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        fastflow.load(tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_truncated_file_is_named(tmp_path, pattern):
    random_model((2,), 9).save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=path.name):
        fastflow.load(tmp_path)
