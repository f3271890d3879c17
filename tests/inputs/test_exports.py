"""Data sets as Hugging Face, Roboflow, Kaggle and Label Studio export them."""

import json
import warnings
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from torch.utils.data import IterableDataset

import fastflow
from fastflow.inference.labelled import cells_beside
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.exports import Reader
from fastflow.inputs.tables import IMAGE_COLUMNS, read_table
from fastflow.training.split import read_sets
from tests.inputs.test_labels import SMALL, draw, run
from tests.models import tiny_model

PETS = {"label": ["cat", "dog"]}
LABELS = ["cat", "dog", "dog", "cat"]
QUICK = {"resamples": 5, "progress": False}


def read(data, classes=PETS, **options):
    return Reader(classes, **options).read(data)


def write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*filter(None, [header]), *rows]) + "\n", "utf-8")
    return path


def arrow_table(cells, labels):
    features = {
        "image": {"_type": "Image"},
        "label": {"names": ["dog", "cat"], "_type": "ClassLabel"},
    }
    table = pyarrow.table({"image": cells, "label": [["dog", "cat"].index(n) for n in labels]})
    return table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )


def export(kind, folder, splits):
    """Four images in each split. Each one's place in the data is in its name."""
    names = {s: [f"{s}{i}.png" for i in range(4)] for s in splits}
    rows = [(s, name, label) for s in splits for name, label in zip(names[s], LABELS, strict=True)]
    layouts = {
        "folders": "{0}/{2}/{1}",
        "classes first": "{2}/{0}/{1}",
        "unpacked twice": "archive/seg_{0}/seg_{0}/{2}/{1}",
    }
    draw(folder, [layouts.get(kind, "{0}/{1}").format(*row) for row in rows])
    if kind in ("split column", "one metadata"):
        name, header = (
            ("t.csv", "file,label,Split")
            if kind == "split column"
            else ("metadata.csv", "file_name,label,x")
        )
        path = write(folder / name, header, [f"{s}/{n},{label},{s}" for s, n, label in rows])
        return path if kind == "split column" else folder
    for split in splits:
        own = list(zip(names[split], LABELS, strict=True))
        if kind == "metadata":
            lines = [
                json.dumps({"file_name": n, "image_id": 1, "label": label}) for n, label in own
            ]
            write(folder / split / "metadata.jsonl", None, lines)
        elif kind == "roboflow":
            lines = [f"{n}, {int(label == 'cat')}, {int(label == 'dog')}" for n, label in own]
            write(folder / split / "_classes.csv", "filename, cat, dog", lines)
        elif kind in ("parquet", "arrow"):
            cells = [{"bytes": (folder / split / n).read_bytes(), "path": n} for n in names[split]]
            for i in range(2):
                table = arrow_table(cells[2 * i :][:2], LABELS[2 * i :][:2])
                (place := folder / "hub" / ("data" if kind == "parquet" else split)).mkdir(
                    parents=True, exist_ok=True
                )
                if kind == "parquet":
                    pyarrow.parquet.write_table(table, place / f"{split}-0000{i}-of-00002.parquet")
                else:
                    with pyarrow.ipc.new_stream(
                        place / f"data-0000{i}-of-00002.arrow", table.schema
                    ) as out:
                        out.write_table(table)
    return folder / "hub" if kind in ("parquet", "arrow") else folder


KINDS = ["folders", "classes first", "unpacked twice", "split column", "one metadata"]
KINDS += ["metadata", "roboflow", "parquet", "arrow"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_split_goes_where_it_belongs(tmp_path, kind):
    def held(files):
        return sorted(zip([Path(n).name for n in files.names], files.columns["label"], strict=True))

    def whole(split):
        return [(f"{split}{i}.png", label) for i, label in enumerate(LABELS)]

    data = export(kind, tmp_path, ["train", "valid", "test"])
    with pytest.warns(UserWarning, match="training on .*train.*validating on .*valid.*out .*test"):
        train, val = read_sets(Reader({"label": []}), data, None, None)
    assert (held(train), held(val)) == (whole("train"), whole("valid"))
    assert held(read(data, split="test")) == whole("test")
    assert len(read(data, split="all").paths) == 12
    model = tiny_model(PETS["label"])
    with pytest.warns(UserWarning, match="using .*test"):
        report = fastflow.evaluate(model, data, **QUICK)
    said = fastflow.sample(model, (test := read(data, split="test")).paths).label_names
    right = [a == b for a, b in zip(said, test.columns["label"], strict=True)]
    assert report.summary.accuracy[0] == sum(right) / 4 and "are the split" in str(report)


@pytest.mark.parametrize("kind", ["folders", "roboflow", "parquet"])
def test_the_command_trains_on_train_alone(tmp_path, kind, capsys):
    data = export(kind, tmp_path / "data", ["train", "valid", "test"])
    assert run("train", data, *SMALL, "--out", tmp_path / "m") == 0
    model, said = fastflow.load(tmp_path / "m"), capsys.readouterr()
    assert model.classes == ["cat", "dog"] and "leaving out 'test'" in said.err
    assert said.out.startswith("4 images") and "on 4 validation images" in said.out


def test_splits_with_other_names_are_chosen_by_hand(tmp_path):
    draw(tmp_path, names := [f"{i}.png" for i in range(12)])
    table = pd.DataFrame({"file": names, "label": LABELS * 3, "split": [0, 1, 2] * 4})
    options = {"root": tmp_path, "steps": 2, "progress": False}
    with pytest.raises(ValueError, match="splits '0', '1', '2', and none is called train"):
        fastflow.fit(tiny_model(PETS["label"]), table, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "training the head did not")
        report = fastflow.fit(tiny_model(PETS["label"]), table, split=0, val_split=1, **options)
    assert report.val_rows == [1, 4, 7, 10]
    with pytest.raises(ValueError, match="both train and validate"):
        fastflow.fit(tiny_model(PETS["label"]), table, split=[0, 1], val_split=1, **options)
    options = {"root": tmp_path, "groups": ["split"], **QUICK}
    assert fastflow.evaluate(tiny_model(PETS["label"]), table, **options).summary.images[0] == 12


def test_calibrating_never_takes_test_unasked_and_an_unlabelled_test_does_no_harm(tmp_path):
    draw(tmp_path, ["train/cat/1.png", "train/dog/2.png", "test/3.png"])
    with pytest.raises(ValueError, match="none is called val"):
        fastflow.calibrate(tiny_model(PETS["label"]), tmp_path)
    with pytest.warns(UserWarning, match="leaving out 'test'"):
        train, val = read_sets(Reader(PETS), tmp_path, None, None)
    assert train.columns == PETS and val is None


@pytest.mark.parametrize(
    "classes",
    [
        ["testing", "training"],
        ["bus", "train"],
        ["not_valid", "valid"],
        ["a", "b", "bullet train", "test tube"],
    ],
)
def test_a_class_may_sound_like_a_split(tmp_path, classes):
    draw(tmp_path, [f"{name}/1.png" for name in classes])
    assert read(tmp_path, {"label": classes}).columns == {"label": classes}
    if "testing" not in classes:  # as for `fastflow train`, which has no classes yet
        assert read(tmp_path, {"label": []}).columns == {"label": classes}


def test_a_header_may_hold_a_name_with_a_suffix(tmp_path):
    draw(tmp_path, ["1.png"])
    table = write(tmp_path / "t.csv", "file,label,mask.png", ["1.png,cat,1"])
    assert read(table).columns == {"label": ["cat"]}


def test_a_stream_that_names_its_columns_gives_every_row_once():
    class Stream(IterableDataset):
        column_names = ("image", "label")
        pairs = ((f"{i}.png", label) for i, label in enumerate([1, 1, 0, 1]))

        def __iter__(self):
            return self.pairs

    ((_, labels),) = LabelledImages(Stream(), {"label": ["1", "2"]}).batches(8)
    assert labels.flatten().tolist() == [1, 1, 0, 1]


def test_a_split_among_classes_and_two_configurations_are_refused(tmp_path):
    draw(tmp_path / "a", ["cat/1.png", "dog/1.png", "test/cat/1.png"])
    with pytest.raises(ValueError, match=r"'test' in .* looks like a split"):
        read(tmp_path / "a")
    for name in ("small", "large"):
        write(tmp_path / "b" / name / "train-00000-of-00001.parquet", "", [])
    with pytest.raises(ValueError, match="holds both"):
        read(tmp_path / "b")


@pytest.mark.filterwarnings("ignore:.* has splits")
def test_a_class_may_be_called_like_its_split(tmp_path):
    draw(tmp_path, [f"{s}/{name}/1.png" for s in ("train", "val") for name in ("bus", "train")])
    for part in read_sets(Reader(PETS), tmp_path, None, None):
        assert part.columns == {"label": ["bus", "train"]}


@pytest.mark.parametrize(
    "tops, message",
    [
        (["train", "ood"], "looks like a split"),
        (["1/train", "1/val", "2/train", "2/val"], "could be '1', '2' or 'cat', 'dog'"),
    ],
)
def test_classes_at_either_of_two_levels_are_refused(tmp_path, tops, message):
    draw(tmp_path, [f"{top}/{name}/1.png" for top in tops for name in PETS["label"]])
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("other", ["ood", "not_train", "trainval"])
@pytest.mark.parametrize("kind", ["parquet", "metadata", "data_split", "Train/Test", "set"])
def test_only_train_is_trained_on(tmp_path, kind, other):
    if kind in ("parquet", "metadata"):
        data = export(kind, tmp_path, ["train", other, *["test"] * (other != "ood")])
    else:
        draw(tmp_path, names := [f"{i}.png" for i in range(6)])
        cells = ["train"] * 4 + [other, "ood"]
        rows = [f"{name},cat,{cell}" for name, cell in zip(names, cells, strict=True)]
        data = write(tmp_path / "t.csv", f"file,label,{kind}", rows)
    with pytest.warns(UserWarning, match=f"training on 'train'; leaving out .*'{other}'"):
        assert len(read_sets(Reader(PETS), data, None, None)[0].paths) == 4


def test_a_column_of_objects_is_no_column_of_splits(tmp_path):
    draw(tmp_path, ["1.png"])
    table = pd.DataFrame({"file": ["1.png"], "label": ["cat"], "dataset": [{"name": "pets"}]})
    assert read(table, root=tmp_path).columns == {"label": ["cat"]}


def test_row_numbers_are_not_taken_for_ids_beside_a_column_of_files(tmp_path):
    draw(tmp_path, ["1.png", "2.png"])
    with pytest.raises(ValueError, match="cannot tell which column"):
        read(write(tmp_path / "t.csv", "id,photo,label", ["1,2.png,cat", "2,1.png,dog"]))


def test_subfolders_that_no_table_covers_are_named(tmp_path):
    draw(tmp_path, ["cat/1.png", "dog/2.png"])
    write(tmp_path / "dog/metadata.csv", "file_name,label", ["2.png,dog"])
    with pytest.warns(UserWarning, match="cat', which have no table"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore:.* has splits")
def test_groups_beside_one_split_of_a_file(tmp_path):
    draw(tmp_path, ["1.png", "2.png", "3.png"])
    rows = ["1.png,cat,train", "2.png,cat,val", "3.png,dog,val"]
    files = read(write(tmp_path / "t.csv", "file,label,split", rows))
    assert cells_beside(files, {"3.png": "c", "2.png": "b"}, "site") == ["b", "c"]
    with pytest.raises(ValueError, match="row numbers in another order"):
        cells_beside(files, pd.Series(["c", "b"], [2, 1]), "site")


def test_the_only_table_does_not_stand_for_the_other_splits(tmp_path):
    draw(tmp_path, ["train/1.png", "test/2.png"])
    write(tmp_path / "test/metadata.csv", "file_name,label", ["2.png,cat"])
    with (
        pytest.warns(UserWarning, match="training on 'train'"),
        pytest.raises(ValueError, match="train needs one subfolder"),
    ):
        read_sets(Reader(PETS), tmp_path, None, None)


def test_a_picture_in_a_repository_of_parquet_files(tmp_path):
    draw(data := export("parquet", tmp_path, ["train"]), ["assets/banner.png"])
    assert read(data).columns == {"label": LABELS}


def test_class_folders_beside_captions(tmp_path):
    draw(tmp_path, ["cat/1.png", "dog/2.png"])
    write(tmp_path / "metadata.csv", "file_name,text", ["cat/1.png,A cat"])
    assert read(tmp_path).columns == PETS


@pytest.mark.parametrize(
    "form",
    [
        "my {}",
        "/data/upload/3/0f3a9c1e-my%20{}.png",
        "/data/local-files/?d=pets/images/my%20{}.png",
        "https://example.invalid/pets/my%20{}.png?signature=a/b",
        "s3://bucket/images/my {}.png",
        "C:\\Users\\me\\pets\\images\\my {}.png",
        "/content/drive/my {}.png",
    ],
)
def test_files_are_found_as_other_tools_name_them(tmp_path, form):
    draw(tmp_path, names := ["images/my 1.png", "images/my 2.5.png"])
    rows = [f"7,{form.format(1)},cat", f"8,{form.format(2.5)},dog"]
    table, expected = (
        write(tmp_path / "t.csv", "id,image,label", rows),
        [tmp_path / n for n in names],
    )
    assert read(table, root=tmp_path / "images").paths == expected
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found by name")
        assert read(table).paths == expected


@pytest.mark.parametrize(
    "files, cells, message",
    [
        (["1.png", "1.jpg"], ["1"], "fits 2 files"),
        (["a/1.png", "b/1.png"], ["1.png"], "fits 2 files"),
        (["1.png"], ["/srv/a/1.png", "/srv/b/1.png"], "names both"),
        (["1.png", "thumbs/2.png"], ["1.png", "2.png"], "1 files that do not exist"),
        (["x/cat/1.png", "x/dog/2.png"], ["/srv/cat/1.png", "/srv/cat/2.png"], "1 files that do"),
        (["cat/1.png", "2.png"], ["/srv/cat/1.png", "/srv/cat/2.png"], "1 files that do"),
        (["test/cat/1.png"], ["/srv/train/cat/1.png"], "do not exist"),
        (["1.png"], ["QUJD" * 2000], "characters of text"),
    ],
)
@pytest.mark.filterwarnings("ignore:.* found by name")
def test_a_namesake_is_never_taken(tmp_path, files, cells, message):
    draw(tmp_path, files)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(write(tmp_path / "t.csv", "file,label", [f"{cell},cat" for cell in cells]))


def test_label_studios_json(tmp_path):
    def task(name, *choices):
        results = [[{"from_name": "label", "value": {"choices": [own]}}] for own in choices]
        return {
            "data": {"image": f"/data/upload/1/{name}"},
            "annotations": [{"result": r} for r in results],
        }

    draw(tmp_path, ["1.png", "2.png"])
    path = tmp_path / "export.json"
    path.write_text(json.dumps([task("1.png", "cat", "cat"), task("2.png", "dog")], indent=1))
    assert read(path).columns == PETS
    path.write_text(json.dumps([task("1.png", "cat", "dog")]))
    with pytest.raises(ValueError, match="several values in one cell, 'cat', 'dog'"):
        read(path)
    path.write_text('{"id": 1.10}\n{"id": \n')
    with pytest.raises(ValueError, match="line 2"):
        read(path)


def test_columns_of_0_and_1(tmp_path):
    def table(header, *rows):
        return write(tmp_path / "t.csv", header, [f"{i + 1}.png,{r}" for i, r in enumerate(rows)])

    draw(tmp_path, ["1.png", "2.png", "3.png"])
    assert read(table("file,label_dog,label_cat", "False,True", "True,False")).columns == PETS
    both = PETS | {"age": ["old", "young"]}
    assert read(table("file,old,Cat,Dog,young", "1,1.0,0.0,0", "0,0.0,1.0,1"), both).columns == both
    with pytest.warns(UserWarning, match=r"in no class.*'3.png'"):
        assert read(table("file,Unlabeled,cat,dog", "0,1,0", "0,0,1", "1,0,0")).columns == PETS
    with pytest.raises(ValueError, match="row 3 has 'cat', 'dog'"):
        read(table("file,cat,dog", "1,0", "1,1"))
    with pytest.raises(ValueError, match="no class 'fox'"):
        read(table("file,cat,dog,fox", "1,0,0", "0,0,1"))
    with pytest.raises(ValueError, match="no column 'gendr'"):
        read(table("file,gender,white,black", "m,1,0", "f,0,1"), {"gendr": []})


@pytest.mark.parametrize("line", ["{} {}", "{},{}", "{1}\t{0}"])
def test_a_list_with_no_header(tmp_path, line):
    draw(tmp_path, ["1.png", "2.png"])
    path = write(
        tmp_path / "val.txt", None, [line.format("1.png", "cat"), line.format("2.png", "dog")]
    )
    assert read(path).columns == PETS
    assert read_table(path, IMAGE_COLUMNS).files(None) == ["1.png", "2.png"]
    write(path, None, ["my photo.png", "your photo.png"])
    assert read_table(path, IMAGE_COLUMNS).files(None) == ["my photo.png", "your photo.png"]
    with pytest.raises(ValueError, match="add a first row"):
        read(write(path, None, ["1.png,cat,old"]))


def test_every_call_takes_an_encoding(tmp_path):
    draw(tmp_path, names := [f"{i}.png" for i in range(8)])
    classes = ["кот", "пёс"]
    table = pd.DataFrame({"file": names, "label": classes * 4, "pred": classes * 4})
    table[:4].to_csv(train := tmp_path / "a.csv", index=False, encoding="cp1251")
    table[4:].to_csv(val := tmp_path / "b.csv", index=False, encoding="cp1251")
    model, options = tiny_model(classes), {"encoding": "cp1251", "progress": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "training the head did not")
        fastflow.fit(model, train, val, steps=2, **options)
    assert fastflow.calibrate(model, val, coverage=0.5, **options).images == [4]
    assert fastflow.evaluate(model, val, resamples=5, **options).summary.images[0] == 4
    found = fastflow.evaluate_predictions(val, label="label", encoding="cp1251", resamples=5)
    assert found.sections[0].classes == classes
    fastflow.predict(model, val, out := tmp_path / "p.csv", **options)
    found = fastflow.evaluate_predictions(out, val, label="label", encoding="cp1251", resamples=5)
    assert found.sections[0].classes == classes
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert read_table(val, ["label"]).column("label")[0] == "êîò"
    for encoding, message in (("utf-8", "is not text in utf-8"), ("klingon", "unknown encoding")):
        with pytest.raises(ValueError, match=message):
            read_table(val, ["label"], encoding=encoding)


def test_the_other_commands_read_an_export(tmp_path, capsys):
    data = export("parquet", tmp_path, ["train", "valid", "test"])
    model = fastflow.create_model("test_resnet", PETS, pretrained=False, size=32)
    model.save(saved := tmp_path / "m")
    assert run("calibrate", saved, data, "--coverage", 0.5, "--quiet") == 0
    assert "using 'valid'" in capsys.readouterr().err
    assert run("evaluate", saved, data, "--split", "train", "--resamples", 5, "--quiet") == 0
    assert "the split 'train'" in capsys.readouterr().out
    shard = data / "data/test-00000-of-00002.parquet"
    assert run("predict", saved, shard, "--quiet", "--out", tmp_path / "p.csv") == 0
    found = pd.read_csv(tmp_path / "p.csv")
    assert found.file.tolist() == ["test0.png", "test1.png"]
    expected = fastflow.sample(model, [tmp_path / "test" / name for name in found.file]).probs
    assert found.p_cat.tolist() == pytest.approx(expected[:, 0].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("column", "cells", "val"),
    [("is_valid", "False True False", ["2.png"]), ("is_val", "1 1 0", ["1.png", "2.png"])],
)
def test_a_flag_sets_rows_aside(tmp_path, column, cells, val):
    draw(tmp_path, names := ["1.png", "2.png", "3.png"])
    rows = [f"{name},cat,{cell}" for name, cell in zip(names, cells.split(), strict=True)]
    with pytest.warns(UserWarning, match="has splits"):
        assert read(write(tmp_path / "t.csv", f"file,label,{column}", rows)).names == val
    valid = ["1.png,cat,True", "2.png,cat,True", "3.png,cat,False"]
    assert read(write(tmp_path / "t.csv", "file,label,is_valid", valid)).names == names
