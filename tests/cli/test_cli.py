"""The command line."""

import csv
import gc
import io
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import fastflow
from fastflow.cli.common import loading
from fastflow.cli.main import main
from fastflow.engines.runner import encode_images
from fastflow.model.backbones import create_model
from fastflow.training import fit

SMALL = ["--backbone", "test_resnet", "--size", "32", "--head-steps", "10", "--quiet"]


def run(*arguments):
    return main([str(argument) for argument in arguments])


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("cli") / "model"
    data = [photos / "train.csv", "--val", photos / "val.csv", "--label", "colour"]
    # 65 images in batches of 16 would leave a last batch of one.
    options = ["--from-scratch", "--epochs", 8, "--batch-size", 16, "--device", "cpu"]
    assert run("train", *data, *SMALL, *options, "--out", out) == 0
    return out


def test_predict_a_table(photos, trained, tmp_path):
    assert run("predict", trained, photos / "val.csv", "--out", tmp_path / "p.csv") == 0
    predicted, truth = (
        rows((tmp_path / "p.csv").read_text()),
        rows((photos / "val.csv").read_text()),
    )
    assert list(predicted[0]) == ["file", "label", "confidence", "p_blue", "p_red"]
    assert [(r["file"], r["label"]) for r in predicted] == [(r["file"], r["colour"]) for r in truth]
    result = fastflow.sample(fastflow.load(trained), [photos / row["file"] for row in truth])
    assert [float(r["p_red"]) for r in predicted] == pytest.approx(
        result.probs[:, 1].tolist(), abs=2e-3
    )


def test_predict_marks_a_bad_image_and_goes_on(photos, trained, tmp_path, capsys):
    shutil.copy(photos / "val/red/1.png", tmp_path / "b.png")
    (tmp_path / "a.jpg").touch()
    assert run("predict", trained, tmp_path, photos / "val/blue/0.png") == 3
    output = capsys.readouterr()
    assert [row["label"] for row in rows(output.out)] == ["", "red", "blue"]
    assert "a.jpg" in output.err and "1 of the images failed" in output.err


def test_text_stays_text_in_a_spreadsheet(photos, trained, tmp_path, monkeypatch, capsys):
    classifier = fastflow.load(trained).classifier
    preprocess = fastflow.load(trained).preprocess
    fastflow.Model(classifier, ["-1", "=1+1"], preprocess=preprocess).save(tmp_path / "m")
    shutil.copy(photos / "val/red/1.png", tmp_path / "@a.png")
    monkeypatch.chdir(tmp_path)
    assert run("predict", "m", "@a.png", photos / "val/blue/0.png") == 0
    first, second = rows(capsys.readouterr().out)
    assert (first["file"], first["label"], second["label"]) == ("'@a.png", "'=1+1", "-1")


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_weights_train_only_the_head(photos, trained, tmp_path, suffix):
    weights = fastflow.load(trained).classifier.state_dict()
    wrapped = {f"module.{name}": tensor for name, tensor in weights.items()}
    (torch.save if suffix == ".pt" else save_file)(wrapped, tmp_path / f"w{suffix}")
    given = ["--weights", tmp_path / f"w{suffix}", "--classes", "blue", "red"]
    given += ["--val", photos / "val"]
    assert run("train", photos / "train", *SMALL, *given, "--out", tmp_path / "m") == 0
    after = fastflow.load(tmp_path / "m").classifier.state_dict()
    torch.testing.assert_close(after, weights, rtol=0, atol=0)


def test_a_linear_probe_trains_only_the_last_layer(photos, tmp_path, monkeypatch):
    backbone = timm.create_model("test_resnet", num_classes=2)
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: backbone)
    assert run("train", photos / "train", *SMALL, "--linear-probe", "--out", tmp_path) == 0
    monkeypatch.undo()
    model = fastflow.load(tmp_path)
    after = model.classifier.state_dict()
    assert {name for name in after if not torch.equal(after[name], before[name])} == {
        "fc.weight",
        "fc.bias",
    }
    logits = torch.cat([z for _, z in encode_images(model, photos / "val")])
    assert logits.argmax(dim=1).tolist() == [0] * 12 + [1] * 12


def test_val_is_split_by_subject_before_any_training(photos, tmp_path, monkeypatch):
    people = {photos / r["file"]: r["person"] for r in rows((photos / "train.csv").read_text())}
    seen = []

    def spy(model, *arguments):
        seen.extend({people[path] for path, _ in data.source} for data in arguments[:2])
        raise KeyboardInterrupt

    monkeypatch.setattr(fit, "train_classifier", spy)
    data = [photos / "train.csv", "--label", "colour", "--subject", "person"]
    assert run("train", *data, *SMALL, "--from-scratch", "--out", tmp_path / "m") == 130
    assert seen[1] and not seen[0] & seen[1] and seen[0] | seen[1] == set(people.values())
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "command, message",
    [
        ("train {photos}/train.csv --label age --out m", "no column 'age'"),
        ("train {photos}/none.csv --out m", "none.csv: No such file"),
        ("train {photos}/train.csv --label colour --root . --out m", "65 files that do not exist"),
        ("train {photos}/train --out {trained}", "--overwrite"),
        ("train {photos}/train --weights w.pt --out m", "needs --classes"),
        ("train {photos}/train --classes blue green --out m", "no class for the labels 'red'"),
        ("train {photos}/train --backbone resnet17 --out m", "no backbone 'resnet17'"),
        ("train {photos}/train --val {photos}/train --from-scratch --out m", "also in train"),
        (
            "train {photos}/train --weights {photos}/val.csv --classes blue red --out m "
            "--val {photos}/val",
            "state dict",
        ),
        ("train {photos}/train --linear-probe --epochs 3 --out m", "--epochs has no effect"),
        ("predict {photos} {photos}/val", "not a saved model"),
        ("predict {trained} none.jpg", "none.jpg does not exist"),
        ("predict {trained} {photos}/val --out {photos}/val.csv", "--overwrite"),
        ("predict {trained} {photos}/val.csv --out {photos}/val.csv --overwrite", "also an input"),
        ("predict {trained} {photos}/val --solver rk4 --out p.csv", "unknown solver"),
        ("predict {trained} {photos}/val --device cuda:99", "no such GPU"),
    ],
)
def test_an_error_is_one_line(photos, trained, tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    assert run(*(word.format(photos=photos, trained=trained) for word in command.split())) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fastflow: error: ") and message in line
    assert not list(tmp_path.iterdir())


def test_several_labels_with_diffusion_and_lora(photos, tmp_path, capsys):
    lines = (photos / "train.csv").read_text().splitlines()
    sizes = ["size", *(("big", "", "small")[i % 3] for i in range(65))]
    (tmp_path / "t.csv").write_text("\n".join(map(",".join, zip(lines, sizes, strict=True))))
    data = [tmp_path / "t.csv", "--root", photos, "--label", "colour", "--label", "size"]
    options = ["--from-scratch", "--epochs", 2, "--method", "edm", "--finetune", "lora"]
    assert run("train", *data, *SMALL[:4], *options, "--out", tmp_path / "m") == 0
    assert len(list((tmp_path / "m").iterdir())) == 3 and "size, on" in capsys.readouterr().out
    image = photos / "val/red/1.png"
    assert run("predict", tmp_path / "m", image, "--solver", "dopri5", "-n", 2) == 0
    assert rows(capsys.readouterr().out)[0]["size_label"] in ("big", "small")
    plot = ["--image", image, "--label", "size", "--out", tmp_path / "paths.svg"]
    assert run("trajectories", tmp_path / "m", *plot) == 0
    assert "<svg" in (tmp_path / "paths.svg").read_text()


def test_an_interrupted_command_resumes(photos, tmp_path, monkeypatch):
    from fastflow.training.trainer import Trainer

    def interrupt(*_):
        raise KeyboardInterrupt

    command = ["train", photos / "train", *SMALL, "--from-scratch", "--epochs", 2, "--out"]
    assert run(*command, tmp_path / "whole") == 0
    with monkeypatch.context() as patch:
        patch.setattr(fit, "train_head", interrupt)
        assert run(*command, tmp_path / "m") == 130
    monkeypatch.setattr(Trainer, "train_step", interrupt)
    assert run(*command, tmp_path / "m") == 0
    configs = [(tmp_path / name / "config.json").read_text() for name in ("m", "whole")]
    assert configs[0] == configs[1]


def test_a_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        run("predict", "model", "a.jpg", "-n", "0")
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_info_says_why_a_backend_is_missing(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run("info") == 0
    output = capsys.readouterr().out
    assert re.search(r"cpu +C\+\+ with", output) and re.search("triton +missing: .*GPU", output)


def test_demo(capsys, tmp_path):
    assert run("demo", "--out", tmp_path) == 0
    assert "heavy ink" in (tmp_path / "report.html").read_text()
    output = capsys.readouterr().out
    assert float(re.search(r"([\d.]+)% are right", output)[1]) > 95
    assert re.search(r"backend cpu .* draws a second", output)


def test_help_does_not_load_torch():
    code = "import sys, fastflow.cli.main as m; m.build_parser(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_predict_reads_every_form_of_one_image_alike(trained, tmp_path, capsys):
    grey = Image.fromarray(np.tile(np.arange(0, 240, 6, dtype=np.uint8), (30, 1)))
    turned = Image.Exif()
    turned[0x0112] = 6
    grey.convert("RGB").save(tmp_path / "clean.png")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "é phone.PNG", exif=turned)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.convert("CMYK").save(tmp_path / "print.tif")
    grey.convert("P").save(tmp_path / "palette.bmp")
    grey.convert("RGBA").save(tmp_path / "alpha.webp", lossless=True)
    for clutter in (".DS_Store", "._clean.png", "Thumbs.db"):
        (tmp_path / clutter).write_bytes(b"\0\5\26\7")
    assert main(["predict", str(trained), str(tmp_path)]) == 0
    found = [float(row.split(",")[-1]) for row in capsys.readouterr().out.splitlines()[1:]]
    expected = fastflow.sample(fastflow.load(trained), grey).probs[0, 1].item()
    assert found == pytest.approx([expected] * 6, rel=1e-3)


@pytest.mark.filterwarnings("ignore:training the head did not lower")
@pytest.mark.parametrize(
    "flags, options",
    [
        (
            "--from-scratch --epochs 2 --lr 0.01 --head-steps 5",
            {"train_classifier": True, "classifier_epochs": 2, "classifier_lr": 0.01, "steps": 5},
        ),
        (
            "--linear-probe --finetune full --finetune-epochs 1 --finetune-lr 0.01",
            {"linear_probe": True, "finetune": "full", "epochs": 1, "finetune_lr": 0.01},
        ),
    ],
)
def test_python_gives_the_commands_weights(photos, tmp_path, monkeypatch, flags, options):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, *_, **own: create(name, **own))
    data = [photos / "train.csv", "--label", "colour", "--subject", "person", "--seed", 3]
    assert run("train", *data, *SMALL[:4], *flags.split(), "--out", tmp_path) == 0
    model = create_model("test_resnet", {"colour": ["blue", "red"]}, size=32, seed=3)
    fastflow.fit(model, photos / "train.csv", subject="person", seed=3, **options)
    expected = fastflow.load(tmp_path).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_what_runs_only_on_the_cpu_does_not_default_to_a_gpu(
    photos, trained, tmp_path, monkeypatch, capsys
):
    # No machine has this GPU, so a command that picks the default fails.
    monkeypatch.setattr("fastflow.cli.common.default_device", lambda: torch.device("cuda:99"))
    model, data = tmp_path / "m", photos / "val"
    assert run("quantize", trained, data, "--quiet", "--out", model) == 0
    assert run("predict", model, data) == 1 and "no such GPU" in capsys.readouterr().err
    for options in (["--precision", "int8"], ["--backend", "cpu"]):
        assert run("predict", model, data, *options) == 0
        assert run("evaluate", model, data, "--resamples", 2, "--quiet", *options) == 0
        assert run("predict", model, data, *options, "--device", "cuda:99") == 1
    assert run("calibrate", model, data, "--quiet", "--precision", "int8") == 0


@pytest.mark.filterwarnings("ignore:training the head did not")
@pytest.mark.parametrize("inside", [False, True])
def test_a_stopped_run_keeps_its_features_out_of_the_folder(photos, tmp_path, monkeypatch, inside):
    out, kept = tmp_path / "model", tmp_path / ".model.fastflow-checkpoints"
    data = [photos / "train", "--val", photos / "val", "--from-scratch", "--epochs", 1]
    with monkeypatch.context() as patch:
        patch.setattr(fit, "train_head", lambda *_: signal.raise_signal(signal.SIGINT))
        assert run("train", *data, *SMALL, "--out", out) != 0
    assert list(tmp_path.iterdir()) == [kept] and kept.stat().st_mode & 0o077 == 0
    if inside:  # where 0.1.0 left them
        out.mkdir()
        kept.rename(out / "fastflow-checkpoints")
    monkeypatch.setattr("fastflow.training.features.augment", None)  # the views are in the file
    assert run("train", *data, *SMALL, "--out", out) == 0
    assert list(tmp_path.iterdir()) == [out] and len(list(out.iterdir())) == 3


@pytest.mark.parametrize("collecting", [True, False])
def test_loading_leaves_the_collector_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(KeyError), loading():
            raise KeyError if not gc.isenabled() else ValueError
        assert gc.isenabled() == collecting
        assert not gc.get_freeze_count()
    finally:
        gc.enable()
