"""Models and tables side by side."""

import json

import pandas as pd
import pytest
import timm

import fastflow
from tests.cli.test_cli import run
from tests.heads import randomise
from tests.models import PREPROCESS
from tests.predictions import predictions

OPTIONS = {"label": "gender", "groups": "race", "resamples": 20}


def test_each_system_has_its_own_figures_and_a_paired_difference_from_the_first():
    old = predictions(1500).rename("{}.jpg".format).rename_axis("file").reset_index()
    labels = old[["file", "gender", "race"]]
    new = old[["file"]].assign(pred=old.prediction.mask(old.index < 150, old.gender))
    odd = new.assign(pred=new.pred.mask(new.index < 9, "a third class"))
    systems = {"old": old, "new": new[::-1], "$\\odd{$": odd}
    report = fastflow.compare(systems, labels, require="accuracy >= 50%", **OPTIONS)
    rows = report.summary.set_index("system")
    assert list(rows.index) == [*systems, "new - old", "$\\odd{$ - old"]
    for name, own in systems.items():
        alone = fastflow.evaluate_predictions(own, labels, **OPTIONS).summary.iloc[0]
        same = ["accuracy", "accuracy_low", "std", "min_group_accuracy_high"]
        assert list(rows.loc[name, same]) == pytest.approx(list(alone[same]))
    assert rows.accuracy_low["new"] < rows.accuracy_high["old"]
    assert rows.accuracy_low["new - old"] > 0
    assert list(report.requirements.system) == list(systems)[1:]
    assert "From old to new, accuracy changed by +" in report.to_html()


def test_a_model_agrees_with_its_own_table(photos, tmp_path, capsys):
    classifier = timm.create_model("test_resnet", num_classes=2)
    model = fastflow.Model(classifier, {"colour": ["red", "blue"]}, preprocess=PREPROCESS)
    randomise(model).save(folder := tmp_path / "model")
    val, table = photos / "val.csv", tmp_path / "p.csv"
    assert run("predict", folder, val, "--out", table) == 0
    options = ["--data", val, "--label", "colour", "--group", "person", "--resamples", 5]
    options += ["--quiet", "--require", "worst group at least 99%", "--out", tmp_path / "r"]
    assert run("compare", folder, f"its table={table}", *options) in (4, 5)
    assert "From model to its table" in capsys.readouterr().out
    (section,) = json.loads((tmp_path / "r/report.json").read_text())["sections"]
    change = section["summary"][2]
    assert [change[m] for m in ("accuracy", "eod", "nll")] == pytest.approx([0] * 3, abs=1e-4)
    assert {"model: Weights of the head", "its table: File of predictions"} < {*section["digests"]}


def test_tables_that_hold_their_labels_must_hold_the_same_rows():
    table = predictions(60).assign(file=[f"{i}.jpg" for i in range(60)])
    assert fastflow.compare({"a": table, "b": table}, **OPTIONS).summary.accuracy[2] == 0
    for column in ("gender", "race", "file"):
        other = table.assign(**{column: table[column][::-1].to_numpy()})
        with pytest.raises(ValueError, match="do not have the same images"):
            fastflow.compare({"a": table, "b": other}, **OPTIONS)


@pytest.mark.parametrize(
    "names, options, message",
    [("a", {}, "two or more"), ("ab", {"n": 5}, "no effect"), ("ab", {"label": None}, "one label")],
)
def test_refusals(names, options, message):
    with pytest.raises(ValueError, match=message):
        fastflow.compare(dict.fromkeys(names, pd.DataFrame()), **OPTIONS | options)
