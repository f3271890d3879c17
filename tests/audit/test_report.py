"""`evaluate`, tables of predictions, the report's files, and their commands."""

import base64
import hashlib
import json
import re

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from bs4 import BeautifulSoup

import fastflow
from tests.cli.test_cli import rows, run
from tests.heads import random_inputs, random_model, randomise
from tests.models import PREPROCESS, tiny_model
from tests.predictions import predictions

QUICK = {"resamples": 200, "progress": False}


@pytest.mark.parametrize(
    "follow, words", [("head", "helped"), ("classifier", "hurt"), (None, "made no measurable")]
)
def test_the_report_opens_with_who_is_served_worse_and_ends_with_the_head(follow, words):
    model = random_model((2,), 8) if follow else fastflow.Model.from_features(8, [0, 1])
    model.head.out.weight.detach().mul_(8)
    features, logits = random_inputs(model, 1500)
    labels = (
        fastflow.sample_features(model, features, logits).labels
        if follow == "head"
        else logits.argmax(dim=1)
    )
    group = np.arange(1500) % 3
    labels = torch.where(torch.tensor(group == 1) & (torch.rand(1500) < 0.3), 1 - labels, labels)
    report = fastflow.evaluate(model, (features, logits, labels), groups={"site": group}, **QUICK)
    first, *_, last = report.to_dict()["sections"][0]["findings"]
    assert first.startswith("By site, 1 of 3 groups is served worse. site = 1: ")
    assert last.startswith(f"The head {words}") and "worst group" in last and last in str(report)


def test_the_baseline_is_the_temperature_scaled_softmax():
    model = random_model((3, 2), 8)
    features, logits = random_inputs(model, 300)
    labels = torch.stack([torch.randint(3, (300,)), torch.randint(-1, 2, (300,))], dim=1)
    summary = fastflow.evaluate(model, (features, logits, labels), **QUICK).summary
    row = summary.query("attribute == 'attribute1' and system == 'classifier'").iloc[0]
    scaled = logits[:, 3:] / model.head.temperature[1]
    assert row.nll == pytest.approx(
        torch.nn.functional.cross_entropy(scaled, labels[:, 1], ignore_index=-1).item()
    )
    assert row.images == (labels[:, 1] >= 0).sum()


def test_faces_appear_only_on_request_and_never_in_the_json(photos):
    model, options = tiny_model(), {"label": "colour", "groups": "person", **QUICK}
    assert "image/png" not in fastflow.evaluate(model, photos / "val.csv", **options).to_html()
    report = fastflow.evaluate(model, photos / "val.csv", thumbnails=3, **options)
    assert report.to_html().count("image/png") == 3 and "png" not in json.dumps(report.to_dict())
    assert len(report.plot("groups").axes[0].get_yticks()) == 6


def test_users_text_stays_text_and_the_page_stands_alone(tmp_path):
    names = {"r0": "<script>alert(1)</script>", "r1": "$\\frac{$", "r2": "_東アジア"}
    table = predictions(300).replace(names).rename(columns={"race": "<b>race"})
    fastflow.evaluate_predictions(table, label="gender", groups="<b>race", resamples=20).save(
        tmp_path
    )
    html = (tmp_path / "report.html").read_text()
    page = BeautifulSoup(html, "html.parser")
    assert not page.find(["script", "b", "link", "a"]) and not re.search(r"url\(|@import", html)
    assert set(names.values()) <= {cell.text for cell in page.find_all("th")}
    plots = [
        base64.b64decode(image["src"].split("base64,")[1]).decode()
        for image in page.find_all("img")
    ]
    assert len(plots) == 6 and "_東アジア" in plots[0] and "$\\frac{$" in plots[0]
    assert not any("<script" in plot for plot in plots)


def test_other_systems_tables_in_their_own_forms(tmp_path):
    table = predictions(200)
    options = {"label": "gender", "groups": "race", "resamples": 5}
    columns = ["accuracy", "eod", "aurc", "ece"]
    expected = fastflow.evaluate_predictions(table, **options).summary[columns]
    table.to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    bare, confidence = table[["gender", "race"]], table[["p_c0", "p_c1"]].max(axis=1)
    for given, extra in (
        (tmp_path / "german.csv", {}),
        (table.drop(columns="prediction"), {}),
        (table.drop(columns=["prediction", "p_c1"]), {}),
        (bare.assign(score=table.p_c1), {"probability": "score", "positive": "c1"}),
        (
            bare.assign(guess=table.prediction, Confidence=(100 * confidence).map("{}%".format)),
            {"prediction": "guess"},
        ),
    ):
        pd.testing.assert_frame_equal(
            fastflow.evaluate_predictions(given, **options, **extra).summary[columns], expected
        )
    hard = fastflow.evaluate_predictions(bare.assign(pred=table.prediction), **options)
    assert (
        hard.summary.eod[0] == expected.eod[0]
        and "AURC" not in str(hard)
        and "<img" in hard.to_html()
    )


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda t: t.assign(p_c0=t.p_c0 * 100), "not from 0 to 1"),
        (lambda t: t.assign(p_c0=0.9), "do not add up to 1"),
        (lambda t: t.assign(prediction=None), "'prediction' is empty"),
        (lambda t: t.assign(accepted="maybe"), "true or false"),
        (lambda t: t[["gender", "race"]], "cannot find the predictions"),
        (lambda t: t[["gender", "race"]].assign(pred=1), "share no class"),
        (lambda t: t.assign(race=range(len(t))), "is 600, and the limit is 500"),
    ],
)
def test_unclear_predictions_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        fastflow.evaluate_predictions(spoil(predictions(600)), label="gender", groups="race")


def test_calibrate_predict_and_evaluate_from_the_command_line(photos, tmp_path, capsys):
    classifier = timm.create_model("test_resnet", num_classes=2)
    model = fastflow.Model(classifier, {"colour": ["blue", "red"]}, preprocess=PREPROCESS)
    randomise(model).save(folder := tmp_path / "model")
    val, predicted = photos / "val.csv", tmp_path / "p.csv"
    assert run("calibrate", folder, val, "--coverage", 0.75, "-n", 9, "--quiet") == 0
    assert run("calibrate", folder, val) == 1 and "--overwrite" in capsys.readouterr().err
    assert run("predict", folder, val, "--out", predicted) == 0
    assert [row["accepted"] for row in rows(predicted.read_text())].count("True") == 18
    assert run("predict", folder, val, "--solver", "heun") == 0
    output = capsys.readouterr()
    assert "accepted" not in output.out and "no accepted column" in output.err

    options = ["--label", "colour", "--group", "person", "--resamples", 20, "--quiet", "--out"]
    assert run("evaluate", folder, val, photos / "train.csv", *options, tmp_path / "a") == 0
    assert "Worst group" in capsys.readouterr().out
    assert run("evaluate", predicted, val, *options, tmp_path / "b") == 0
    assert run("evaluate", predicted, val, *options, tmp_path / "b") == 1
    direct, joined = (
        json.loads((tmp_path / n / "report.json").read_text())["sections"] for n in "ab"
    )
    assert [section["data"] for section in direct] == ["val.csv", "train.csv"]
    for metric in ("accuracy", "coverage", "std", "nll"):
        assert joined[0]["summary"][0][metric] == pytest.approx(
            direct[0]["summary"][0][metric], abs=1e-4
        )
    assert str(photos) not in (tmp_path / "a/report.html").read_text()


def test_the_order_of_columns_decides_nothing():
    table = predictions(300).drop(columns="prediction")
    table.loc[:20, ["p_c0", "p_c1"]] = 0.5
    first, second = (
        fastflow.evaluate_predictions(own, label="gender", groups="race", resamples=5)
        for own in (table, table.iloc[:, ::-1])
    )
    pd.testing.assert_frame_equal(first.summary, second.summary)
    assert "The positive class, for the two gaps, is c1." in str(second)


def test_a_rare_class_that_is_never_found_is_not_hidden():
    table = pd.DataFrame({"y": ["sick"] * 10 + ["healthy"] * 990, "prediction": "healthy"})
    text = str(fastflow.evaluate_predictions(table, label="y", resamples=5))
    assert "Always answering healthy would get 99.0%" in text
    assert "rarest class, sick, 0.0% (0.0 to 30.8) of 10 images" in text


def test_it_says_what_was_audited(tmp_path):
    predictions(50).to_csv(path := tmp_path / "p.csv")
    report = fastflow.evaluate_predictions(path, label="gender", resamples=5)
    facts = hashlib.sha256(path.read_bytes()).hexdigest(), report.about["date"], np.__version__
    assert all(map(report.to_html().__contains__, facts))

    def digests(model, *data):
        return fastflow.evaluate(model, data, resamples=2).sections[0].digests

    model = random_model((2,), 8)
    features, logits = random_inputs(model, 20)
    before = digests(model, features, logits, [0, 1] * 10)
    changed = {
        "Images of data": digests(model, features + 1, logits, [0, 1] * 10),
        "Labels of": digests(model, features, logits, [1, 0] * 10),
    }
    model.head.out.weight.detach().add_(1)
    changed["Weights of the head"] = digests(model, features, logits, [0, 1] * 10)
    for what, after in changed.items():
        assert [key[: len(what)] for key in before if before[key] != after[key]] == [what]


def test_a_numeric_column_is_cut_into_bands(tmp_path, capsys):
    table = predictions(8).assign(age=[3, 17.5, 18, "39,5", 40, 100, None, "NA"])
    options = {"label": "gender", "groups": "age", "resamples": 5}
    found = fastflow.evaluate_predictions(table, bands={"age": [18, 40]}, **options).groups
    assert list(found.group) == ["under 18", "18 to under 40", "40 and over", "(missing)"]
    assert set(found.images) == {2} and found.name[0] == "age = under 18"
    for bands, message in (({"race": [1]}, "not among"), ({"age": [40, 18]}, "rising numbers")):
        with pytest.raises(ValueError, match=message):
            fastflow.evaluate_predictions(table, bands=bands, **options)
    table.assign(age="20-29").to_csv(path := tmp_path / "p.csv")
    assert run("evaluate", path, "--label", "gender", "--group", "age", "--bands", "age=18") == 1
    assert "'20-29' is not a number" in capsys.readouterr().err
