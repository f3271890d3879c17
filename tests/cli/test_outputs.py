"""What every command does with --out, and with options that it would ignore."""

import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import fastflow
from fastflow.cli.main import main
from fastflow.model.backbones import create_model
from tests.faircal.faces import faces

# Each command, and a file that it writes under --out.
WRITERS = {
    "predict model val.csv --out o.csv": "o.csv",
    "evaluate model val.csv --resamples 2 --out o": "o/report.html",
    "evaluate answers.csv --label colour --resamples 2 --out o": "o/report.json",
    "calibrate model val.csv --coverage 0.5 --out o": "o/config.json",
    "quantize model val.csv --out o": "o/config.json",
    "balance model val.csv --group colour --out o": "o/config.json",
    "export model --head-only --out o.onnx": "o.onnx",
    "trajectories model --image val/red/1.png --out o.png": "o.png",
    "faircal fit faces.npy pairs.csv --out o": "o",
    "faircal score calibrator faces.npy pairs.csv --out o.csv": "o.csv",
    "faircal evaluate faces.npy pairs.csv --method baseline --out o": "o/report.json",
}


@pytest.fixture(scope="module")
def files(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("outputs")
    shutil.copytree(photos / "val", root / "val")
    shutil.copy(photos / "val.csv", root)
    network = timm.create_model("test_resnet", num_classes=2).eval()
    preprocess = fastflow.Preprocess(32, [0.5] * 3, [0.25] * 3)
    fastflow.Model(network, {"colour": ["blue", "red"]}, preprocess=preprocess).save(root / "model")
    (root / "answers.csv").write_text("colour,p_red,p_blue\n" + "red,0.9,0.1\nblue,0.3,0.7\n" * 9)
    data = faces(80, 2, 8, 400, folds=2)
    np.save(root / "faces.npy", data.embeddings)
    table = np.column_stack([data.pairs, data.same, data.folds])
    np.savetxt(root / "pairs.csv", table, "%d", ",", header="p1,p2,same,fold", comments="")
    fastflow.faircal.Baseline().fit(*data[:3]).save(root / "calibrator")
    return root


@pytest.fixture
def run(files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))

    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        return capsys.readouterr().err if status else None

    return run


def place(name):
    Path(name).parent.mkdir(exist_ok=True)
    return Path(name)


@pytest.mark.parametrize("command", [c for c in WRITERS if not c.startswith("quantize")])
def test_a_private_file_is_replaced_through_its_link(run, command):
    Path("target").touch(0o600)
    place(WRITERS[command]).symlink_to(Path("target").resolve())
    assert "--overwrite" in run(command)
    assert run(f"{command} --overwrite") is None
    assert Path("target").stat().st_size and Path("target").stat().st_mode & 0o777 == 0o600
    assert not list(Path().rglob(".*"))


@pytest.mark.parametrize("command, name", [*WRITERS.items(), ("demo --out o", "o/report.html")])
def test_a_pipe_is_refused_before_the_work(run, command, name, monkeypatch):
    os.mkfifo(place(name))
    for work in (
        "fit",
        "evaluate",
        "evaluate_predictions",
        "calibrate",
        "quantize",
        "trajectories",
    ):
        monkeypatch.setattr(fastflow, work, None)
    assert "a pipe" in run(f"{command} --overwrite") and Path(name).is_fifo()


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("command", WRITERS)
def test_nothing_that_is_read_is_written(run, command, link):
    words, out = command.split(), place(WRITERS[command])
    read = [word for word in words if Path(word).is_file()]
    if "model" in words:
        read += ["model/config.json", *Path("model").glob("weights-*")]
    if words[0] in ("predict", "evaluate") and "val.csv" in words:
        read.append("val/blue/0.png")
    for source in read:
        link(Path(source).resolve(), out)
        assert "also an input" in run(f"{command} --overwrite")
        out.unlink()


@pytest.mark.parametrize("command", WRITERS)
def test_a_suffix_of_another_format_is_refused(run, command):
    assert "o.npz" in run(f"{command.rpartition(' ')[0]} o.npz") and not Path("o.npz").exists()


@pytest.mark.parametrize("work", ["calibrate", "quantize"])
def test_a_model_that_was_replaced_meanwhile_stays(run, monkeypatch, work):
    original = getattr(fastflow, work)

    def overtaken(*arguments, **options):
        fastflow.Model.from_features(4, ["x", "y"]).save("model", overwrite=True)
        return original(*arguments, **options)

    monkeypatch.setattr(fastflow, work, overtaken)
    assert "has changed since it was loaded" in run(f"{work} model val.csv")
    assert fastflow.load("model").classes == ["x", "y"]


@pytest.mark.parametrize(
    "command, options",
    [
        ("predict model val", ["--overwrite", "--file path", "--root .", "--encoding cp932"]),
        ("calibrate model val.csv", ["--delta 0.1", "--split val"]),
        ("calibrate model val", ["--file path", "--root .", "--encoding cp932"]),
        ("quantize model val", ["--file path", "--root .", "--encoding cp932"]),
        ("evaluate model val", ["--file path", "--root .", "--encoding cp932"]),
        ("evaluate model val.csv", ["--overwrite", "--prediction p", "--probability p"]),
        (
            "evaluate answers.csv --label colour",
            ["--n 9", "--seed 0", "--backend auto", "--device cpu", "--root .", "--thumbnails 1"],
        ),
        ("demo", ["--overwrite"]),
        ("faircal fit faces.npy --identities folders --out o", ["--same s", "--columns a b"]),
        ("faircal fit faces.npy pairs.csv --method baseline --out o", ["--seed 0", "--group fold"]),
        ("faircal score calibrator faces.npy pairs.csv", ["--group g", "--top 1", "--overwrite"]),
        (
            "faircal score calibrator faces.npy --gallery faces.npy",
            ["--group g", "--encoding cp932", "--columns a b"],
        ),
        ("faircal evaluate faces.npy pairs.csv --calibrator calibrator", ["--seed 1"]),
        ("faircal evaluate faces.npy pairs.csv --method baseline", ["--seed 1"]),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(run, command, options):
    for option in options:
        error = run(f"{command} {option}")
        assert "has no effect" in error and option.split()[0] in error


def test_commands_pass_on_the_encoding_and_the_split(run):
    Path("val").rename("写真")
    header, *rows = Path("val.csv").read_text().replace("val/", "写真/").splitlines()
    rows = [f"{row},{'ab'[i >= 20]}" for i, row in enumerate(rows)]
    Path("val.csv").write_text("\n".join([f"{header},split", *rows]), "cp932")
    assert run("predict model val.csv --encoding cp932 --out p.csv") is None
    assert "写真" in Path("p.csv").read_text("utf-8")
    for command in ("evaluate", "calibrate", "quantize"):
        assert run(f"{command} model val.csv --encoding cp932 --split a") is None
    assert fastflow.load("model").calibration.images == [20]
    names = [f"顔{i}.jpg" for i in range(160)]
    Path("names.txt").write_text("\n".join(names), "cp932")
    Path("two.csv").write_text(f"p1,p2\n{names[0]},{names[1]}", "cp932")
    score = "faircal score calibrator faces.npy two.csv --names names.txt --out s.csv"
    assert run(f"{score} --encoding cp932") is None and "顔1" in Path("s.csv").read_text("utf-8")


def test_a_repeat_or_a_method_is_not_dropped_in_silence(run):
    assert "only once" in run("faircal evaluate faces.npy pairs.csv --group a --group b")
    assert "needs groups" in run("faircal evaluate faces.npy pairs.csv --method fsn --method gst")


def test_an_exported_classifier_is_a_backbone(run):
    network = fastflow.load("model").classifier
    batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(network, (torch.zeros(2, 3, 32, 32),), dynamic_shapes=batch), "c.pt2"
    )
    with pytest.raises(ValueError, match=r"give mean= \(--mean\), std="):
        create_model("c.pt2", ["blue", "red"])
    with pytest.raises(ValueError, match="holds its own weights"):
        create_model("c.pt2", ["blue", "red"], pretrained=False)
    model = create_model("c.pt2", ["blue", "red"], mean=[0.5] * 3, std=[0.25] * 3)
    found, expected = (fastflow.sample(own, "val").probs for own in (model, fastflow.load("model")))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_folder_of_links_does_not_break_the_model_that_it_links_to(run):
    shutil.copytree(Path("model").resolve(), "links", copy_function=os.symlink)
    with pytest.raises(FileExistsError, match="holds links"):
        fastflow.Model.from_features(4, ["x", "y"]).save("links", overwrite=True)
    assert "holds links" in run("calibrate links val.csv")
    assert run("calibrate links val.csv --out o") is None
    assert fastflow.load("model").calibration is None


def test_a_link_to_a_folder_that_is_not_there_yet_is_followed(run):
    Path("latest").symlink_to("runs/2")
    assert run("calibrate model val.csv --out latest") is None
    assert fastflow.load("runs/2").calibration


def test_a_backbones_own_config_is_not_replaced(run):
    place("vit/config.json").write_text(config := '{"model_type": "vit"}')
    assert "not a fastflow model's" in run("train val --backbone vit --out vit --overwrite")
    assert Path("vit/config.json").read_text() == config


def test_a_jpeg_that_fills_the_disk_is_an_error(run):
    Path("o.jpg").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert run("trajectories model --image val/red/1.png --out whole.jpg") is None
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("whole.jpg").stat().st_size - 1, limits[1]))
    try:
        error = run("trajectories model --image val/red/1.png --out o.jpg --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "o.jpg" in error and Path("o.jpg").read_text() == "old"
