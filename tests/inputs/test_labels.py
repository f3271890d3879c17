"""Labels, classes and groups from tables and folders, through Python and the command line."""

import json
import shutil
import unicodedata

import pandas as pd
import pytest
from PIL import Image

import fastflow
from fastflow.cli.main import main
from fastflow.common.labels import label_columns
from fastflow.inputs.exports import Reader
from tests.heads import random_inputs, random_model
from tests.models import tiny_model
from tests.predictions import predictions

SMALL = ["--backbone", "test_resnet", "--size", 32, "--from-scratch", "--epochs", 1]
SMALL += ["--head-steps", 2, "--quiet"]
LACKING = ["39_1_20170116174525125.jpg.chip.jpg", "53__0_20170116184028385.jpg"]


def run(*arguments):
    return main(list(map(str, arguments)))


def draw(folder, names):
    for i, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (7 * i, 255 - 5 * i, len(name))).save(folder / name, "png")


def read_labelled_files(data, columns):
    return Reader({columns[0]: []}, None, columns[1:]).read(data)


def utk(count):
    return [f"{20 + i}_{i % 2}_{i % 3}_2017011617452{i:04}.jpg.chip.jpg" for i in range(count)]


def report(folder):
    return json.loads((folder / "report.json").read_text())["sections"][0]


@pytest.mark.parametrize("inside", ["", "part1/", "UTKFace/"])
def test_utkface_fields_never_shift(tmp_path, inside):
    draw(tmp_path, [inside + name for name in [*utk(3), *LACKING, "._1.jpg"]])
    with pytest.warns(UserWarning, match=f"2 images .*{LACKING[0]}.*{LACKING[1]}"):
        found = read_labelled_files(tmp_path, ["Gender", "age", "race"])
    assert found.columns == {
        "Gender": ["Male", "Female", "Male"],
        "age": ["20", "21", "22"],
        "race": ["White", "Black", "Asian"],
    }
    with pytest.raises(ValueError, match="give 'age', 'gender', 'race', and no 'label'"):
        read_labelled_files(tmp_path, ["label"])


def test_utkface_names_in_subfolders(tmp_path):
    draw(tmp_path / "sorted", [f"{'mf'[i % 2]}/{name}" for i, name in enumerate(utk(4))])
    found = read_labelled_files(tmp_path / "sorted", ["gender", "age"])
    assert found.columns == {"gender": [*"ffmm"], "age": ["21", "23", "20", "22"]}
    draw(
        tmp_path / "split", [f"{['indoors', 'outdoors'][i > 3]}/{n}" for i, n in enumerate(utk(6))]
    )
    with pytest.raises(ValueError, match="they disagree"):
        read_labelled_files(tmp_path / "split", ["gender"])


def test_utkface_trains_calibrates_and_evaluates(tmp_path, capsys):
    draw(tmp_path / "train", [*utk(20), *LACKING])
    draw(tmp_path / "test", utk(32))
    for name in utk(20):
        (tmp_path / "test" / name).unlink()
    model, test = tmp_path / "model", tmp_path / "test"
    assert run("train", tmp_path / "train", "--label", "gender", *SMALL, "--out", model) == 0
    assert LACKING[0] in capsys.readouterr().err
    assert run("calibrate", model, test, "--coverage", 0.5, "--quiet") == 0
    options = ["--group", "race", "--resamples", 9, "--quiet", "--out", tmp_path]
    assert run("evaluate", model, test, *options) == 0
    assert report(tmp_path)["classes"] == ["Female", "Male"]
    assert {row["group"] for row in report(tmp_path)["groups"]} == {"Asian", "Black", "White"}


def test_class_folders_ignore_clutter_and_name_strays(tmp_path):
    clutter = ["a/._1.jpg", "a/Thumbs.db", ".DS_Store", "__MACOSX/a/1.jpg"]
    draw(tmp_path, ["a/1.JPG", "é b/deep/2.png", "stray.jpg", *clutter])
    (tmp_path / "a/Thumbs.db").write_bytes(bytes(64))
    with pytest.warns(UserWarning, match="1 images .* 'stray.jpg'"):
        assert read_labelled_files(tmp_path, ["label"]).columns == {"label": ["a", "é b"]}


def test_an_accent_is_found_in_either_form(tmp_path):
    draw(tmp_path, ["my photos/é.jpg"])
    name = unicodedata.normalize("NFD", "my photos\\é.jpg")
    (tmp_path / "t.csv").write_text(f"file,label\n{name},a\n", "utf-8")
    assert read_labelled_files(tmp_path / "t.csv", ["label"]).paths[0].is_file()


def test_a_table_after_excel_trains_and_its_dates_are_named(tmp_path, capsys):
    draw(tmp_path, names := [f"img/{i}.jpg" for i in range(24)])
    genders, ages = ["Male", "NA", "male ", "NA"], ["9-Mar", "20-29"]
    rows = [
        f"{n.replace('/', chr(92))};{ages[i % 2]};{genders[i % 4]}" for i, n in enumerate(names)
    ]
    lines = ["My labels;;", "", "File;Age;Gender", *rows, ";;"]
    (table := tmp_path / "t.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert run("train", table, "--label", "gender", *SMALL, "--out", tmp_path / "model") == 0
    assert "'Male', 'male' count as one class" in capsys.readouterr().err
    assert fastflow.load(tmp_path / "model").classes == ["Male", "NA"]
    with pytest.raises(ValueError, match="no class for the labels '9-Mar'"):
        fastflow.evaluate(tiny_model(["3-9", "20-29"]), table, label="age")
    classes = ["--classes", "3-9", "20-29"]
    assert run("train", table, "--label", "age", *classes, *SMALL, "--out", tmp_path / "b") == 1
    assert "'9-Mar'" in capsys.readouterr().err


def test_celebas_list_labels_a_model(tmp_path):
    draw(tmp_path, ["1.jpg", "2.jpg", "3.jpg"])
    (tmp_path / "list.txt").write_text("3\nMale Young \n1.jpg -1  1\n2.jpg  1  1\n3.jpg  1 -1\n")
    options = {"label": "Male", "groups": ["Male"], "resamples": 9, "progress": False}
    found = fastflow.evaluate(tiny_model(["-1", "1"]), tmp_path / "list.txt", **options).groups
    assert dict(zip(found.group, found.images, strict=True)) == {"-1": 1, "1": 2}


def test_a_class_missing_from_the_data_shifts_no_index(photos, tmp_path):
    model = tiny_model()
    shutil.copytree(photos / "val/red", tmp_path / "red")
    expected = (fastflow.sample(model, tmp_path / "red").labels == 1).double().mean().item()
    table = pd.read_csv(photos / "val.csv").query("colour == 'red'")
    for data, root in ((tmp_path, None), (table, photos)):
        options = {"label": "colour", "root": root, "resamples": 9, "progress": False}
        assert fastflow.evaluate(model, data, **options).summary.accuracy[0] == expected


def test_a_column_goes_to_the_attribute_of_its_name():
    attributes = {"Male": ["0", "1"], "Young": ["0", "1"]}
    assert label_columns(["young", "male"], attributes) == ["male", "young"]
    assert label_columns(["Young", "sex"], attributes) == ["sex", "Young"]
    model = random_model((2,), 8)
    with pytest.raises(ValueError, match="positive= names 'other'"):
        fastflow.evaluate(model, (*random_inputs(model, 2), [0, 1]), positive={"other": "a"})


def test_odd_groups_through_the_command_line(tmp_path):
    table = predictions(200)
    table.loc[:2, ["race", "gender", "prediction"]] = ["<script>", "c0", "c0"]
    table.loc[3:9, "race"] = None
    table.to_parquet(tmp_path / "p.parquet")
    options = ["--label", "gender", "--group", "race", "--resamples", 50, "--out", tmp_path]
    assert run("evaluate", tmp_path / "p.parquet", *options) == 0
    groups = {row["group"]: row for row in report(tmp_path)["groups"]}
    three = groups["<script>"]
    assert three["true_positive_rate"] is None and three["accuracy_low"] < 0.5 < three["accuracy"]
    assert groups["(missing)"]["images"] == 7
    assert "<script>" not in (tmp_path / "report.html").read_text()


def test_predictions_that_would_be_misread():
    options = {"label": "gender", "resamples": 5}
    table = pd.DataFrame({"gender": [-1, 1, 1], "pred": [0, 1, 1]})
    with pytest.raises(ValueError, match="share only one class"):
        fastflow.evaluate_predictions(table, **options)
    found = fastflow.evaluate_predictions(table.assign(pred=[-1, 1, "unsure"]), **options)
    assert "No image is labelled 'unsure'" in str(found)
    table = predictions(50).rename_axis("file")
    theirs = table.drop(columns="prediction").rename(columns={"gender": "label"})
    with pytest.raises(ValueError, match="repeats the true labels"):
        fastflow.evaluate_predictions(theirs, table, **options)
    with pytest.raises(ValueError, match="1,500 classes"):
        fastflow.evaluate_predictions(pd.DataFrame({"gender": range(1500), "pred": 1}), **options)
