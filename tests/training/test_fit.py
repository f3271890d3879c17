"""Training the head."""

import shutil

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import fastflow
from fastflow.classifier.probing import IMAGES as PROBES
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.images import read_batch
from fastflow.inputs.indices import index_labels
from fastflow.training.ema import MovingAverage
from fastflow.training.split import split_rows
from tests.models import PREPROCESS, TinyNet

QUICK = {"steps": 20, "batch_size": 32, "progress": False}


def only_in_features(count):
    """The logits are noise, and the label is which of the first three features is largest."""
    features = torch.randn(count, 16)
    return features, torch.randn(count, 3), features[:, :3].argmax(dim=1)


def only_in_logits(count, sharpness=1.0):
    logits = 2 * torch.randn(count, 3)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    return torch.randn(count, 16), logits * sharpness, labels


def head(**options):
    return fastflow.Model.from_features(16, ["a", "b", "c"], **options)


@pytest.mark.parametrize("method", ["ccfm", "vp", "ve", "edm"])
@pytest.mark.parametrize("anchored", [True, False])
def test_the_unet_learns_a_signal_that_is_only_in_the_features(method, anchored):
    model = head(method=method, anchored=anchored, taps=None)
    train, val, test = map(only_in_features, (4000, 500, 500))
    report = fastflow.fit_features(
        model, train, val, steps=300 if anchored else 600, lr=1e-3, progress=False
    )
    assert report.improved and report.losses[report.best_step] == min(report.losses.values())
    assert (fastflow.sample_features(model, *test[:2]).labels == test[2]).float().mean() > 0.85
    votes = fastflow.sample_features(model, *test[:2], n=16, solver="heun").votes
    assert (votes.argmax(dim=1) == test[2]).float().mean() > 0.8


def test_fit_says_when_it_keeps_the_untrained_head():
    model, val = head(), only_in_logits(3000, sharpness=3)
    with pytest.warns(UserWarning, match="kept the untrained head"):
        report = fastflow.fit_features(
            model, only_in_logits(40, 3), val, batch_size=32, progress=False
        )
    assert not report.improved and max(report.losses) < 2000
    assert report.temperature == pytest.approx([3], rel=0.1)
    expected = (val[1][:9] / report.temperature[0]).softmax(dim=1)
    torch.testing.assert_close(
        fastflow.sample_features(model, val[0][:9], val[1][:9]).probs, expected
    )


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_a_perfect_validation_score_does_not_make_the_model_certain():
    def separable(count):
        features, logits, _ = only_in_logits(count)
        labels = logits.argmax(dim=1)
        return features, 3 * torch.eye(3)[labels], labels

    model, val = head(), separable(50)
    fastflow.fit_features(model, separable(50), val, steps=1, progress=False)
    assert 0.95 < fastflow.sample_features(model, *val[:2]).confidence.max() < 0.999


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_the_seed_decides_the_weights():
    train, val = only_in_features(2000), only_in_features(100)

    def weights(seed):
        model = head(taps=None)
        fastflow.fit_features(
            model, train, val, seed=seed, **QUICK | {"steps": 50, "lr": 3e-3, "batch_size": 128}
        )
        return model.head.out.weight

    assert torch.equal(weights(1), weights(1)) and not torch.equal(weights(1), weights(2))


def test_the_average_warms_up_and_covers_batchnorm():
    module = nn.BatchNorm1d(1)
    average = MovingAverage(module, decay=0.999)
    module.running_mean.fill_(1)
    for _ in range(10):
        average.update(module)
    assert average.module.running_mean > 0.99


def colour_model():
    torch.manual_seed(1)
    return fastflow.Model(TinyNet(), ["red", "blue"], preprocess=PREPROCESS)


@pytest.mark.parametrize("kind", ["table", "frame", "folder", "dataset", "loader"])
def test_fit_takes_every_kind_of_data(photos, kind):
    def data(split):
        if kind == "loader":
            folder = ImageFolder(
                photos / split, lambda x: PREPROCESS.normalise(read_batch([x], PREPROCESS))[0]
            )
            return DataLoader(folder, batch_size=16, shuffle=True)
        table = photos / f"{split}.csv"
        others = {"frame": pd.read_csv(table), "folder": photos / split}
        return (others | {"table": table, "dataset": ImageFolder(photos / split)})[kind]

    model = colour_model()
    options = QUICK | {"steps": 60, "lr": 2e-3}
    if isinstance(data("val"), pd.DataFrame):
        options["root"] = photos
    if kind not in ("dataset", "loader"):
        options["label"] = "colour"
    fastflow.fit(model, data("train"), data("val"), **options)
    for colour in ("red", "blue"):
        assert set(fastflow.sample(model, photos / "val" / colour).label_names) == {colour}


def test_a_class_missing_from_a_folder_shifts_no_index(photos, tmp_path):
    shutil.copytree(photos / "val/red", tmp_path / "red")
    folder = ImageFolder(tmp_path)
    for data in (tmp_path, Subset(folder, range(5)), folder + folder):
        ((_, labels),) = LabelledImages(data, {"colour": ["blue", "red"]}).batches(100)
        assert labels.unique().tolist() == [1]


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_views_are_cached_so_the_classifier_runs_once_for_each(photos):
    model, seen = colour_model(), []
    model.classifier.body.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    fastflow.fit(model, photos / "train", photos / "val", views=3, **QUICK)
    assert len(torch.cat(seen)) == len(torch.cat(seen).unique(dim=0)) == 3 * 65 + 24 + PROBES


def test_val_must_be_held_out(photos):
    images = TensorDataset(torch.randn(9, 3, 16, 16), torch.arange(9) % 2)
    for train, val in ((photos / "train", photos / "train"), (images, Subset(images, [1, 2]))):
        with pytest.raises(ValueError, match="also in train"):
            fastflow.fit(colour_model(), train, val, **QUICK)
    data = only_in_features(20)
    with pytest.raises(ValueError, match="also in train"):
        fastflow.fit_features(head(), data, data)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda f, z, y: (f, z, y + 1), "label 3 is not a class index"),
        (lambda f, z, y: (f, z, y - 0.5), "is not a class index"),
        (lambda f, z, y: (f, z, torch.eye(3)[y]), "not a one-hot row"),
        (lambda f, z, y: (f, z, ["d"] * len(y)), "no class for the labels 'd'"),
        (lambda f, z, y: (f, z, y[1:]), "30 rows of features and 29 labels"),
        (lambda f, z, y: (f * torch.nan, z, y), "in train, image 0: its features hold NaN"),
        (lambda f, z, y: (f, (3 * z).softmax(dim=1), y), "look like probabilities"),
        (lambda f, z, y: (f, z), r"must be \(features, logits, labels\)"),
    ],
)
def test_bad_arrays_are_named(spoil, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastflow.fit_features(head(), spoil(*only_in_features(30)), spoil(*only_in_features(30)))


def test_folders_with_other_names_are_not_matched_by_position(photos):
    with pytest.raises(ValueError, match="no class for the labels 'blue', 'red'"):
        LabelledImages(ImageFolder(photos / "val"), {"colour": ["warm", "cold"]})


def test_columns_of_labels_are_matched_by_name_and_minus_one_is_never_guessed():
    attributes = {"a": ["-1", "1"], "b": ["-1", "1"]}
    labels = pd.DataFrame({"b": [-1], "a": [1]})
    assert index_labels(labels.astype(str), attributes).tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="'-1' is also a class"):
        index_labels(labels, attributes)


def test_a_split_keeps_subjects_together_and_classes_on_both_sides():
    labels, subjects = [i % 10 // 9 for i in range(400)], [i % 100 for i in range(400)]
    train, val = split_rows(labels, subjects, 0.15, seed=0)
    assert sorted(train + val) == list(range(400)) and 60 <= len(val) <= 68
    assert not {subjects[i] for i in train} & {subjects[i] for i in val}
    assert {labels[i] for i in train} == {labels[i] for i in val} == {0, 1}
