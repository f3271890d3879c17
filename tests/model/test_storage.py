"""Saving and loading."""

import itertools
import json
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn

import fastflow
from fastflow.classifier import recipes
from fastflow.common import checks, files
from fastflow.model.format import write
from tests.heads import random_inputs, random_model, randomise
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
        ".md",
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
    assert len(list(tmp_path.iterdir())) == 4 and (tmp_path / "notes.txt").read_text() == "mine"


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
        ({"format_version": 3}, "format version 3"),
        ({"format": "other"}, "not a fastflow model"),
        ({"weights": "../weights.safetensors"}, "damaged"),
        ({"attributes": None}, "damaged"),
        ({"feature_width": 10}, "do not fit"),
        ({"anchored": "false"}, "'anchored' is missing or wrong"),
        ({"attributes": [{"name": "a", "classes": ["x", "y", "z"]}]}, "do not fit"),
        ({"attributes": [{"name": "a"}]}, "missing: 'classes'"),
        ({"calibration": {"score": "confidence"}}, "calibration does not fit"),
        ({"classifier": {"library": "timm", "name": "resnet18", "options": {}}}, "needs conv1"),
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
    with pytest.raises(ValueError, match=message) as caught:
        fastflow.load(tmp_path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_truncated_file_is_named(tmp_path, pattern):
    random_model((2,), 9).save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=path.name):
        fastflow.load(tmp_path)


def in_child(function):
    """The exit code of a forked process that runs `function`."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def test_a_save_killed_at_any_line_leaves_a_whole_model(tmp_path):
    old, new = random_model((2,), 9), random_model((3,), 9)

    def save_until(last):
        lines = itertools.count()

        def trace(frame, event, _):
            code = frame.f_code
            if code is not write.__code__ and code.co_filename != files.__file__:
                return None
            # From where it first touches the disk.
            if ("files" in frame.f_locals or "path" in frame.f_locals) and next(lines) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        new.save(tmp_path, overwrite=True)

    found = []
    for last in itertools.count(0, 2):
        old.save(tmp_path, overwrite=True)
        assert len(list(tmp_path.iterdir())) == 3  # and nothing that the killed save left
        status = in_child(lambda last=last: save_until(last))
        found.append(len(fastflow.load(tmp_path).classes))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and found == sorted(found) and found.count(2) > 5 and found.count(3) > 5


@pytest.mark.parametrize("room", [0, 1500, 10**6])
def test_a_full_disk_changes_nothing(tmp_path, room):
    random_model((2,), 9).save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match="too large"):
            random_model((3,), 9).save(tmp_path, overwrite=True)

    assert in_child(save) == 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def recipe(library, name, **options):
    return {"classifier": {"library": library, "name": name, "options": options}}


def test_huge_configs_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    import transformers

    tiny_model().save(tmp_path)
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    vit, beit = (getattr(transformers, f"{name}Model").__name__ for name in ("ViT", "Beit"))
    many = [{"name": str(i), "classes": list(range(1000))} for i in range(100)]
    windows = {"use_relative_position_bias": True, "use_absolute_position_embeddings": True}
    cases = [
        ({"notes": "x" * checks.MAX_CONFIG_BYTES}, "config.json in bytes"),
        ({"feature_width": 10**9}, "feature width"),
        ({"attributes": many}, "classes over all attributes"),
        ({"preprocess": config["preprocess"] | {"size": 10**5}}, "input's side"),
        ({"preprocess": config["preprocess"] | {"resize": 10**6}}, "side to resize to"),
        (recipe("timm", "resnet18", num_classes=10**9), "not one that fastflow writes"),
        (recipe("timm", "vit_gigantic_patch14_224"), "do not fit"),
        (recipe("timm", "test_vit", img_size=65536), "do not fit"),
        (recipe("torchvision", "vit_b_16", image_size=65536), "do not fit"),
        (recipe("transformers", vit, hidden_size=49152, intermediate_size=65536), "do not fit"),
        (recipe("transformers", vit, num_hidden_layers=65536), "number of tensors"),
        (recipe("transformers", beit, image_size=4096, patch_size=1, **windows), "memory in bytes"),
    ]

    def load():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        for changes, message in cases:
            path.write_text(json.dumps(config | changes))
            with pytest.raises(ValueError, match=message):
                fastflow.load(tmp_path, None if "classifier" in changes else TinyNet())
        path.write_text(json.dumps(config))
        os.truncate(tmp_path / config["weights"], checks.MAX_WEIGHTS_BYTES + 1)
        with pytest.raises(ValueError, match="safetensors in bytes"):
            fastflow.load(tmp_path, TinyNet())

    assert in_child(load) == 0


@pytest.mark.parametrize(
    "changes",
    [
        recipe("torchvision", "fasterrcnn_resnet50_fpn"),
        recipe("transformers", "AutoModel"),
        recipe("transformers", "TimmWrapperModel"),
        recipe("transformers", "DetrModel"),
        recipe("transformers", "ViTModel", auto_map={"AutoModel": "code"}),
        recipe("transformers", "ViTModel", attn_implementation="flash_attention_2"),
        recipe("transformers", "ViTModel", hidden_act="owner/name"),
        recipe("transformers", "CLIPForImageClassification", vision_config={"model_type": "vit"}),
    ],
)
def test_a_recipe_can_name_no_code_and_no_download(changes):
    # Only the check runs, so nothing would be fetched even if it let one through.
    with pytest.raises(ValueError, match=r"has no (classifier|image model)|not one that fastflow"):
        recipes._builder(changes["classifier"])


def test_the_card_follows_the_model_until_it_is_edited(tmp_path):
    card = tmp_path / "README.md"
    random_model((2,), 9).save(tmp_path)
    fastflow.Model.from_features(9, ["a\n```\n<b>", "é"]).save(tmp_path, overwrite=True)
    text = card.read_text()
    facts = json.loads(text.split("```json\n")[1].split("\n```\n")[0])
    assert facts["classes"] == {"label": ["a\n```\n<b>", "é"]}
    for mine in (text.replace("A fastflow model", "Birds"), text + "Mine.\n", "Mine."):
        card.write_text(mine)
        random_model((3,), 9).save(tmp_path, overwrite=True)
        assert card.read_text() == mine and len(fastflow.load(tmp_path).classes) == 3
