"""Tables of predictions as other systems write them."""

import numpy as np
import pandas as pd
import pytest

import fastflow

BASE = {"y": list("abab"), "prediction": list("abba")}


def summary(*tables, label="y", **options):
    return fastflow.evaluate_predictions(*tables, label=label, resamples=5, **options).summary


@pytest.mark.parametrize(
    "column, form, file",
    [("crop", "x/{}.jpg", "crop"), ("id", "{}", None), ("path", "/srv/data/x/{}.jpg", None)],
)
def test_tables_are_joined_however_each_names_its_files(column, form, file):
    ours = pd.DataFrame({"file": [f"x/{i}.jpg" for i in range(4)]})
    theirs = pd.DataFrame({column: [form.format(i) for i in range(4)]})
    for said, true in ((ours, theirs), (theirs, ours)):
        tables = said.assign(pred=list("abbb"))[::-1], true.assign(y=list("aabb"))
        assert summary(*tables, file=file).accuracy[0] == 0.75


def test_an_id_that_fits_two_files_is_refused():
    paths = pd.DataFrame({"file": ["a/1.jpg", "b/1.jpg"], "y": list("ab"), "pred": "a"})
    ids = pd.DataFrame({"file": ["1"], "y": "a", "pred": "a"})
    with pytest.raises(ValueError, match="fits several rows"):
        summary(paths, ids)
    with pytest.raises(ValueError, match="names both"):
        summary(ids, paths)


def test_labels_in_one_hot_columns_and_in_splits():
    said = pd.DataFrame({"file": list("1234"), "pred": list("abbb")})
    true = pd.DataFrame({"file": list("12345"), "a": [1, 1, 0, 0, 1], "b": [0, 0, 1, 1, 0]})
    with pytest.warns(UserWarning, match="using 'test'; leaving out 'train'"):
        assert summary(said, true.assign(split=["test"] * 4 + ["train"])).accuracy[0] == 0.75


def test_columns_are_named_as_loosely_as_elsewhere():
    assert "nll" in summary(pd.DataFrame(BASE | {"P a": 0.5, "P b": 0.5}))
    several = pd.DataFrame(
        {"hair_tone": list("ab"), "Hair Tone label": list("ab"), "hair tone p a": 1}
    )
    assert summary(several, label="HAIR TONE").accuracy[0] == 1


def test_many_probabilities_must_still_add_up():
    table = pd.DataFrame(np.eye(500)[:5] * 0.02).add_prefix("p_")
    with pytest.raises(ValueError, match="do not add up"):
        summary(pd.concat([table, pd.DataFrame({"y": range(5)})], axis=1))


@pytest.mark.parametrize("prefix", ["", "y_"])
def test_rejections_by_reason_and_prediction_sets(prefix):
    own = {"label": ["a", *["b|c"] * 3], "accepted": [True, True, False, True]}
    own["set"] = ["a|b|c", "", "b|c", "b|c"]
    table = pd.DataFrame(own).add_prefix(prefix)
    table = table.assign(y=["a", "b|c"] * 2, g=list("uuvv"), familiar=[True, False, True, True])
    report = fastflow.evaluate_predictions(table, label="y", groups="g", resamples=5)
    found = report.groups[["coverage", "unfamiliar", "doubtful", "set_coverage", "set_size"]]
    assert found.to_numpy().tolist() == [[0.5, 0.5, 0, 0.5, 1], [0.5, 0, 0.5, 0.5, 1]]
    assert "Rejected as unfamiliar" in report.to_html()


def test_a_column_called_set_may_hold_something_else():
    assert "set_size" not in summary(pd.DataFrame(BASE | {"set": "holiday"}))
