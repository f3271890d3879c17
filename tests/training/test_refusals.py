"""Options that a call would ignore, and data that the model will not meet."""

import onnx
import pytest
import torch

import fastflow
from tests.classifier.test_exported import TWO, colour_graph
from tests.heads import random_inputs
from tests.inputs.test_labels import run
from tests.models import PREPROCESS, tiny_model
from tests.predictions import predictions


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2, "steps": 2},
        {"lora_rank": 4, "finetune": "full"},
        {"classifier_lr": 0.1, "linear_probe": True},
        {"smoothing": 0.1},
        {"mixed_precision": True},
        {"micro_batch": 4},
        {"views": 2, "finetune": "full"},
        {"views": 2, "augment": "none"},
        {"flip": True, "augment": "none"},
        {"flip": True, "views": 1},
        {"augment": "randaugment", "views": 1},
        {"file": "path"},
        {"root": "."},
        {"encoding": "cp1251"},
        {"split": "train"},
        {"val_split": "val"},
    ],
    ids=str,
)
def test_fit(photos, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}.* has no effect"):
        fastflow.fit(tiny_model(taps=None), photos / "train", photos / "val", **options)


@pytest.mark.parametrize(
    "call, options",
    [
        *(("fit_features", {name: 2}) for name in ("views", "workers", "lora_rank", "micro_batch")),
        ("fit_features", {"checkpoint": "run.safetensors"}),
        ("fit_features", {"epochs": 1, "steps": 1}),
        ("calibrate", {"delta": 0.01}),
        ("calibrate", {"label": "colour"}),
        ("evaluate", {"label": "colour"}),
        ("evaluate", {"keep_draws": True}),
        ("evaluate", {"coverage": 0.5}),
        ("quantize", {"root": "."}),
    ],
    ids=str,
)
def test_calls_on_arrays(call, options):
    model = tiny_model()
    data = (*random_inputs(model, 8), [0, 1] * 4)
    fastflow.calibrate(model, data)
    with pytest.raises(ValueError, match=f"^{next(iter(options))}.* has no effect"):
        getattr(fastflow, call)(model, *[data] * (1 + (call == "fit_features")), **options)


@pytest.mark.parametrize(
    "options",
    [{"file": "f"}, {"encoding": "cp1251"}, {"split": "test"}, {"coverage": 0.5}],
    ids=str,
)
def test_a_table_of_predictions(options):
    table = predictions(20)[["gender", "prediction"]]
    with pytest.raises(ValueError, match=f"^{next(iter(options))}.* has no effect"):
        fastflow.evaluate_predictions(table, label="gender", **options)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--weights w.pt --classes blue red", "--weights needs --val"),
        ("--backbone n.onnx --classes blue red", "--backbone n.onnx needs --val"),
        ("--backbone n.pt2", "needs --classes"),
        ("--backbone n.onnx --finetune full", "--finetune cannot apply"),
        ("--backbone n.onnx --classes blue red --epochs 2", "--epochs has no effect"),
        ("--linear-probe --micro-batch 4", "--micro-batch has no effect"),
        ("--flip --augment none", "--flip has no effect"),
        ("--root .", "(--root) has no effect"),
    ],
)
def test_the_command(photos, tmp_path, capsys, flags, message):
    assert run("train", photos / "train", *flags.split(), "--out", tmp_path / "m") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("call", ["fit", "calibrate", "evaluate", "quantize"])
@pytest.mark.parametrize("wrap", [list, torch.utils.data.DataLoader])
def test_floats_of_another_size(call, wrap):
    sets = [wrap([(torch.randn(3, 24, 20), i % 2) for i in range(4)]) for _ in range(2)]
    with pytest.raises(ValueError, match=r"are 24 × 20, .* at 16 × 16"):
        getattr(fastflow, call)(tiny_model(), *sets[: 1 + (call == "fit")], progress=False)


@pytest.mark.parametrize(
    "option", [{"train_classifier": True}, {"finetune": "lora"}, {"linear_probe": True}], ids=str
)
def test_an_exported_classifier_stays_frozen(photos, option):
    model = fastflow.Model(colour_graph(), TWO, preprocess=PREPROCESS)
    with pytest.raises(ValueError, match=f"^{next(iter(option))}= cannot change"):
        fastflow.fit(model, photos / "train", photos / "val", **option)


@pytest.mark.parametrize("encoder", [False, True])
def test_the_command_trains_on_an_exported_backbone(photos, tmp_path, encoder):
    onnx.save(colour_graph(outputs=("h",) if encoder else ("y",)), path := tmp_path / "net.onnx")
    given = ["--linear-probe"] if encoder else ["--classes", *TWO, "--val", photos / "val"]
    given += ["--mean", *PREPROCESS.mean, "--std", *PREPROCESS.std, "--head-steps", 2, "--quiet"]
    assert run("train", photos / "train", "--backbone", path, *given, "--out", tmp_path / "m") == 0
    found = fastflow.sample(fastflow.load(tmp_path / "m"), photos / "val").label_names
    assert list(found) == ["blue"] * 12 + ["red"] * 12
