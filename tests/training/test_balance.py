"""What `balance` gains, what it says of that, and when it leaves a model alone."""

import copy
import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import fastflow
from fastflow.cli.main import main
from fastflow.common.weights import digest
from fastflow.head.reader import Reader
from fastflow.training.balancing.cells import Cells
from fastflow.training.balancing.correction import Attribute, Correction, Refit
from fastflow.training.balancing.inferred import infer_groups
from fastflow.training.balancing.rewrite import correct
from fastflow.training.design import Scaling
from tests.heads import add_reader, random_inputs, random_model
from tests.models import PREPROCESS, TinyNet

WIDTH = 8


def people(count, skew=0.9, seed=0):
    """The class goes with the site in `skew` of them, and the logits are the best for accuracy."""
    generator = torch.Generator().manual_seed(seed)
    site = torch.randint(2, (count,), generator=generator)
    labels = site.where(torch.rand(count, generator=generator) < skew, 1 - site)
    features = torch.randn(count, WIDTH, generator=generator)
    features[:, 0] += 0.8 * (2 * labels - 1)
    features[:, 1:5] += 1.5 * (2 * site[:, None] - 1)
    margin = 1.6 * features[:, 0] + np.log(skew / (1 - skew)) * (2 * site - 1)
    return (features, torch.stack([0 * margin, margin], dim=1), labels), {"site": site}


def new_model():
    return fastflow.Model.from_features(WIDTH, ["no", "yes"])


def balanced(data, groups=(), model=None, **options):
    model = model or new_model()
    return model, fastflow.balance(model, data, groups=groups, progress=False, **options)


@cache
def _usual():
    return balanced(*people(1500))


def usual():
    return copy.deepcopy(_usual())


def on_new_people(model):
    """The accuracy, and the worst cell's."""
    (features, logits, labels), groups = people(20_000, seed=99)
    right = (fastflow.sample_features(model, features, logits, n=1).labels == labels).numpy()
    return right.mean(), pd.Series(right).groupby(
        [labels.numpy(), groups["site"].numpy()]
    ).mean().min()


def test_the_worst_cell_gains_what_the_table_says():
    model, report = usual()
    row, (accuracy, worst) = report.summary.iloc[0], on_new_people(model)
    assert report.changed and row.worst_before < 0.4 and row.worst_control < 0.4
    assert worst > 0.65  # with no use of the site, every cell would have 0.79
    assert row.worst_after == pytest.approx(worst, abs=0.08)
    assert row.accuracy_after == pytest.approx(accuracy, abs=0.03)
    assert row.price_low < row.price == pytest.approx(row.accuracy_before - row.accuracy_after)
    assert report.cells.images.sum() == 1500 and "site = 1" in str(report)


def test_the_cap_holds_in_the_table_and_on_new_images():
    model, report = balanced(*people(1500), max_price=np.float32(0.04))
    (before, low), (after, worst) = on_new_people(new_model()), on_new_people(model)
    assert report.changed and report.summary.price[0] <= 0.04
    assert before - after <= 0.045 and worst > low + 0.15


def test_groups_are_inferred_where_the_control_is_no_help():
    model, report = balanced(people(1500)[0], max_price=0.2)
    assert report.inferred and model.head.balanced["label"]["groups"] == "inferred"
    assert report.summary.worst_control[0] < 0.4 and on_new_people(model)[1] > 0.6


def test_a_guess_at_the_groups_costs_no_mean_recall_unasked():
    model, _ = balanced(people(1500)[0])
    assert on_new_people(model)[0] > on_new_people(new_model())[0] - 0.01


def test_the_class_itself_is_not_taken_for_a_group():
    labels, site = torch.randint(2, (2, 500)) * 2.0 - 1
    features = torch.stack([3 * labels, 2 * site, 0 * site], dim=1) + 0.3 * torch.randn(500, 3)
    log_probs = torch.stack([0 * site, features[:, 0]], dim=1).log_softmax(dim=1)
    found = infer_groups(features - features.mean(dim=0), log_probs)
    assert abs(np.corrcoef(found, site)[0, 1]) > 0.98


@pytest.mark.parametrize("sites", [None, 2, 12])
def test_a_model_with_nothing_to_gain_is_left_alone(sites):
    """Its cells are all alike, so one comes last by luck, and any change tends to lift that one."""
    for seed in range(6):
        data, _ = people(400, skew=0.5, seed=seed)
        groups = {"site": torch.randint(sites, (400,))} if sites else ()
        model = new_model()
        weights = digest(model)
        assert not balanced(data, groups, model)[1].changed and digest(model) == weights


def test_luck_seldom_passes_for_a_gain_and_levelling_down_never():
    rng, passed = np.random.default_rng(0), 0
    cells = Cells(np.arange(600) % 2, np.arange(600) // 50, 10)
    for _ in range(300):
        before = rng.random(600) < 0.8
        after = np.where(rng.random(600) < 0.3, rng.random(600) < 0.8, before)
        passed += cells.gain(before, after).low > 0
    assert passed <= 8
    before = rng.random(600) < np.where(cells.index == 0, 0.5, 0.95)
    assert cells.gain(before, before & ((cells.index == 0) | (rng.random(600) < 0.6))).low <= 0


def test_a_fold_is_answered_without_its_own_labels():
    """Not even through the choice of the penalty or of the step."""
    (features, logits, labels), groups = people(400)
    before = (logits.argmax(dim=1) == labels).numpy()

    def answers(spoil):
        cells = Cells(labels.numpy().copy(), groups["site"].numpy(), 10)
        own, scaling = cells.folds(0) == 0, Scaling(torch.zeros(WIDTH), torch.full([WIDTH], 4))
        cells.labels[own] ^= spoil
        given = Attribute(features, scaling, logits, before ^ (own & spoil), cells)
        return Refit(given, 0.05, False, 0).held_out()[own] ^ spoil

    assert (answers(False) == answers(True)).all()


@pytest.mark.parametrize("hidden", [None, 0, 5])
def test_any_reader_takes_a_correction_and_the_unet_leaves_it_alone(hidden):
    model = random_model((2, 3, 2), WIDTH)
    head = model.head
    head.temperature.copy_(torch.tensor([1.5, 0.7, 2.0]))
    if hidden is not None:
        head.reader = Reader(WIDTH, (), 7, hidden)
        for tensor in (*head.reader.parameters(), *head.reader.buffers()):
            tensor.data.uniform_(0.2, 1)
    features, logits = random_inputs(model, 20)

    def anchor():
        return head.log_prior(head.reader(features, logits) if head.reader else logits).detach()

    old, scaling = anchor(), Scaling(torch.randn(WIDTH), torch.rand(WIDTH) + 1)
    change = Correction(scaling, torch.randn(3, WIDTH), torch.randn(3), 1.3)
    correct(head, 1, change, {"attribute1": {}})
    added = (features - scaling.mean) / scaling.deviation @ change.weight.T + change.bias
    probs = fastflow.sample_features(model, features, logits, precision="float32").probs
    expected = ((old[:, 2:5] + added) / 1.3).softmax(dim=1)
    torch.testing.assert_close(probs[:, 2:5], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(anchor()[:, [0, 1, 5, 6]], old[:, [0, 1, 5, 6]])
    assert head.out.weight[:2].any() and head.temperature[1] == pytest.approx(0.7)


def test_it_is_saved_recorded_and_not_done_twice(tmp_path):
    model, report = usual()
    model.save(tmp_path)
    loaded, (data, groups) = fastflow.load(tmp_path), people(100, seed=5)
    assert on_new_people(loaded) == on_new_people(model)
    record = loaded.head.balanced["label"]
    assert record["worst_after"] == pytest.approx(report.summary.worst_after[0], abs=1e-4)
    assert json.dumps(record) in (tmp_path / "README.md").read_text()
    assert "was balanced" in str(fastflow.evaluate(loaded, data, groups=groups, resamples=2))
    with pytest.raises(ValueError, match="already balanced"):
        balanced(data, groups, loaded)
    with pytest.raises(ValueError, match="a risk needs images that were not"):
        fastflow.calibrate(loaded, people(1500)[0], risk=0.3)


def test_only_a_change_clears_thresholds_and_what_is_familiar_stays():
    model = new_model()
    fastflow.calibrate(model, people(1000, seed=1)[0])
    familiar = digest(model.head.familiarity)
    assert not balanced(*people(600), model, max_price=0)[1].changed and model.calibration
    with pytest.warns(UserWarning, match="calibrate again"):
        balanced(*people(600), model)
    assert model.calibration is None and digest(model.head.familiarity) == familiar


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_a_new_fit_says_that_it_undoes_it_and_its_images_are_refused():
    model, (train, groups) = usual()[0], people(600, seed=1)
    with pytest.warns(UserWarning, match="balance again"):
        fastflow.fit_features(model, train, people(600, seed=2)[0], steps=1, progress=False)
    assert not model.head.balanced
    with pytest.raises(ValueError, match="not in train"):
        balanced(train, groups, model)


def test_several_attributes_with_missing_labels_and_copies():
    (features, logits, labels), groups = people(700)
    labels[:100], features[-1], logits[-1] = -1, features[-2], logits[-2]
    model = fastflow.Model.from_features(WIDTH, {"other": [*"abc"], "own": ["no", "yes"]})
    logits, other = torch.cat([9 * features[:, 5:], logits], dim=1), features[:, 5:].argmax(dim=1)
    with pytest.warns(UserWarning, match="1 images repeat"):
        _, report = balanced((features, logits, torch.stack([other, labels], dim=1)), groups, model)
    assert [*model.head.balanced] == ["own"] and [*report.summary.images] == [699, 599]
    rest = features[:-1], logits[:-1], other[:-1]
    assert [*balanced(rest, (), model, label="other")[1].summary.outcome] == ["no gain"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_price": 3}, "0.03 for three points"),
        ({"min_images": 2}, "at least 5"),
        ({"seed": -1}, "seed must be"),
        ({"min_images": 90}, "fewer than two cells"),
        ({"groups": {"site": [0, 1]}}, "a value for each of 100"),
        ({"groups": ["site"]}, "only a table has columns"),
        ({"bands": {"age": [3]}}, "not among the groups"),
        ({"data": (*people(100)[0][:2], [0] * 100)}, "every class"),
        ({"model": random_model(features=WIDTH, anchored=False)}, "only an anchored head"),
    ],
)
def test_refusals(options, message):
    data, groups = people(100)
    with pytest.raises(ValueError, match=message):
        balanced(**{"data": data, "groups": groups} | options)


def test_the_command_on_images_with_taps(photos, tmp_path, monkeypatch, capsys):
    network = TinyNet().eval()
    network.fc.bias.data[0] += 3  # so it always says blue
    model = fastflow.Model(network, {"colour": ["blue", "red"]}, preprocess=PREPROCESS)
    add_reader(model).save(tmp_path / "model")
    load = fastflow.load
    monkeypatch.setattr(fastflow, "load", lambda folder, **own: load(folder, network, **own))
    table = pd.read_csv(photos / "train.csv")
    table.assign(age=table.index).to_csv(tmp_path / "held.csv")
    monkeypatch.chdir(tmp_path)
    command = f"balance model held.csv --root {photos} --group age --bands age=32 --quiet".split()
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*command, "--out", "even"]) == 0 and "age = under 32" in capsys.readouterr().out
    old, new = fastflow.load("model"), fastflow.load("even")
    assert new.head.taps == old.head.taps != ()
    images = sorted((photos / "val" / "red").iterdir())
    assert [set(fastflow.sample(m, images).label_names) for m in (old, new)] == [{"blue"}, {"red"}]
