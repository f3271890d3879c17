"""Labels, groups and subjects stay with their images."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import fastflow
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.indices import index_labels
from tests.models import tiny_model

QUICK = {"resamples": 5, "progress": False}


@pytest.mark.parametrize(
    "classes, labels, expected",
    [
        (["1", "2", "3"], [1, 2, 3], [0, 1, 2]),
        (["1", "2", "3"], [0, 1, 2], [0, 1, 2]),
        (["20", "10"], [10.0, 20.0], [1, 0]),
        (["20", "10"], [1, 0], [1, 0]),
        (["True", "False"], [True, False], [0, 1]),
        (["1", "0"], ["1", "0"], [0, 1]),
        (["1", "0"], [1, 0], None),
        (["1", "2", "3"], [1, 2], None),
    ],
)
def test_numbers_that_name_classes(classes, labels, expected):
    data = [(torch.zeros(3, 2, 2), label) for label in labels]
    for source in (data, DataLoader(data, 2)):
        if expected is None:
            with pytest.raises(ValueError, match="names or indices"):
                list(LabelledImages(source, {"label": classes}).batches(1))
        else:
            found = LabelledImages(source, {"label": classes}).batches(1)
            assert [own.item() for _, own in found] == expected
            assert index_labels(labels, {"label": classes})[:, 0].tolist() == expected


@pytest.mark.filterwarnings("ignore:val is split", "ignore:training the head did not")
def test_a_table_of_numbered_classes_trains(photos):
    table = pd.read_csv(photos / "train.csv").assign(label=lambda t: (t.colour == "red") * 1)
    report = fastflow.fit(tiny_model([1, 0]), table, root=photos, steps=2, progress=False)
    assert len(report.val_rows) == 10


def test_a_series_of_groups_goes_by_its_index(photos):
    def by(data, groups, **options):
        report = fastflow.evaluate(model, data, label="colour", groups=groups, **QUICK, **options)
        return report.groups[["group", "accuracy"]].to_numpy().tolist()

    model, table = tiny_model(), pd.read_csv(photos / "val.csv")
    table["site"] = table.colour
    some = table.sample(20, random_state=0)
    assert by(some, {"site": table.site}, root=photos) == by(some, ["site"], root=photos)
    named = table.sample(frac=1, random_state=0).set_index("file").site
    assert by(photos / "val.csv", {"site": named}) == by(table, ["site"], root=photos)
    with pytest.raises(ValueError, match=r"lacks \d+ of the data's rows"):
        by(some, {"site": some.site.reset_index(drop=True)}, root=photos)
    with pytest.raises(ValueError, match="row numbers in another order"):
        by(photos / "val.csv", {"site": table.site[::-1]})


def test_a_series_of_labels_goes_by_its_index():
    labels = pd.Series([0, 0, 1, 1, 1], list("abcde"))
    logits = pd.DataFrame(9.0 * np.eye(2)[labels], labels.index)
    model = fastflow.Model.from_features(2, ["x", "y"])
    report = fastflow.evaluate(model, (logits, logits, labels[::-1]), **QUICK)
    assert report.summary.accuracy[0] == 1


@pytest.mark.filterwarnings("ignore:val is split", "ignore:training the head did not")
def test_subjects_are_exact_and_may_be_a_series(photos):
    options = {"label": "colour", "root": photos, "steps": 2, "progress": False}
    train, val = (pd.read_csv(photos / f"{name}.csv") for name in ("train", "val"))
    fastflow.fit(
        tiny_model(), train.assign(who="007"), val.assign(who="7"), subject="who", **options
    )
    with pytest.raises(ValueError, match=r"shares subjects .* '007'"):
        sets = train.assign(who="007"), val.assign(who="007")
        fastflow.fit(tiny_model(), *sets, subject="who", **options)
    shuffled = train.sample(frac=1, random_state=0)
    found = [
        fastflow.fit(tiny_model(), shuffled, subject=s, **options) for s in ("person", train.person)
    ]
    assert found[0].val_rows == found[1].val_rows
