"""What `fit` makes of the reader and the UNet, and when it keeps them."""

import warnings

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import nll_loss

import fastflow
from fastflow.head.space import Space
from fastflow.inference.encoded import EncodedSet
from fastflow.training import design, reader_trainer, unet_trainer
from fastflow.training.design import Design, Scaling, all_rows
from fastflow.training.evidence import Gain
from fastflow.training.ridge import Ridge

pytestmark = pytest.mark.filterwarnings("ignore:training the head did not lower")


def fitted(train, val, classes=None, options=None, **kind):
    model = fastflow.Model.from_features(train[0].shape[1], classes or range(2), **kind)
    options = {"steps": 1} if options is None else options
    return model, fastflow.fit_features(model, train, val, progress=False, **options)


def probs(model, data):
    return fastflow.sample_features(model, *data[:2], n=8, solver="euler", steps=1).probs


def accuracy(model, data):
    return (probs(model, data).argmax(dim=1) == data[2]).float().mean()


def product(count, width=24):
    features = torch.randn(count, width)
    return features, torch.zeros(count, 2), (features[:, 0] * features[:, 1] > 0).long()


def linear(count, width=10, classes=2, sharpness=2.0):
    """The classifier knows nothing."""
    features = torch.randn(count, width)
    labels = torch.multinomial((sharpness * features[:, :classes]).softmax(dim=1), 1)[:, 0]
    return features, torch.randn(count, classes), labels


@pytest.mark.parametrize("method", ["ccfm", "vp", "ve", "edm"])
def test_a_product_of_two_features_takes_the_mlp(method):
    model, report = fitted(product(4000), product(800), method=method)
    assert report.improved and "MLP" in report.reader and not report.unet
    assert accuracy(model, product(2000)) > 0.93


def test_a_linear_signal_takes_the_linear_reader_in_any_units():
    def scaled(count):
        features, logits, labels = linear(count)
        return features * torch.logspace(-1, 1, 10) + 1000, logits, labels

    model, report = fitted(scaled(2000), scaled(500))
    assert report.reader == "linear, on the features" and report.gains["reader"].real
    assert accuracy(model, scaled(2000)) > 0.8


def test_the_reader_adds_to_what_only_the_logits_know():
    def both(count):
        features, logits = torch.randn(count, 8), 6 * torch.randn(count, 3)
        truth = (logits / 3 + 2 * features[:, :3]).softmax(dim=1)
        return features, logits, torch.multinomial(truth, 1)[:, 0], truth

    model, report = fitted(both(3000)[:3], both(1500)[:3], range(3))
    test = both(500)
    assert (probs(model, test) - test[3]).abs().mean() < 0.025
    assert report.temperature[0] > 3.5  # the classifier's own, which knows less


def test_a_class_that_the_classifier_rules_out_stays_out():
    def masked(count):
        features, logits, labels = linear(count, classes=3)
        logits[::2, 2] = -torch.inf
        return features, logits, labels

    model, report = fitted(masked(1000), masked(400), range(3))
    found = probs(model, masked(50))
    assert report.reader and not found[::2, 2].any() and found[1::2, 2].max() > 0.5


def test_missing_labels_and_an_attribute_with_nothing_to_find():
    def pair(count):
        features, _, first = linear(count)
        logits = torch.cat([torch.zeros(count, 2), 2 * torch.randn(count, 3)], dim=1)
        second = torch.multinomial(logits[:, 2:].softmax(dim=1), 1)[:, 0]
        return features, logits, torch.stack([first.where(torch.rand(count) < 0.5, -1), second], 1)

    model, report = fitted(pair(2000), pair(1000), {"a": range(2), "b": range(3)})
    features, logits, _ = test = pair(300)
    expected = torch.cat([(2 * features[:, :2]).softmax(1), logits[:, 2:].softmax(1)], dim=1)
    assert report.reader and (probs(model, test) - expected).abs().mean() < 0.03


def world(seed, train, val, kind):
    """A classifier that is right but for its temperature, and features that add little."""
    torch.manual_seed(seed)
    mixing = torch.randn(48, 48) / 7

    def draw(count, memorised=False):
        hidden = torch.randn(count, 48) + (kind == "shifted") * 0.5
        logits = 1.5 * hidden[:, :2]
        labels = torch.multinomial(
            (logits + (kind == "shifted") * hidden[:, 2:4] / 3).softmax(1), 1
        )
        if memorised:
            logits = logits + 4 * torch.eye(2)[labels[:, 0]]
        return (hidden @ mixing).relu(), 3 * logits, labels[:, 0]

    return draw(train, kind == "memorised"), draw(val), draw(3000)


def harms(seeds, train, val, kind):
    """For each seed, by how much `fit` raised the test loss over the classifier's own."""
    found = []
    for seed in seeds:
        *sets, test = world(seed, train, val, kind)
        model, report = fitted(*sets, options={"steps": 50, "batch_size": 32, "lr": 2e-3})
        own = nll_loss((test[1] / report.temperature[0]).log_softmax(dim=1), test[2])
        found.append(nll_loss(probs(model, test).log(), test[2]) / own - 1)
    return torch.stack(found)


@pytest.mark.parametrize(
    ("train", "val", "kind"), [(40, 20, "same"), (200, 60, "shifted"), (300, 100, "memorised")]
)
def test_fit_does_not_make_things_worse(train, val, kind):
    found = harms(range(12), train, val, kind)
    assert found.mean() < 0.01 and (found > 0.02).sum() <= 1


def test_it_would_if_any_gain_counted(monkeypatch):
    monkeypatch.setattr(Gain, "real", property(lambda gain: gain.mean + 1 / gain.images > 0))
    assert harms(range(6), 40, 20, "same").mean() > 0.03


@pytest.mark.parametrize(("images", "low", "high"), [(300, 0.035, 0.065), (30, 0.001, 0.012)])
def test_no_gain_is_rarely_called_real_and_more_rarely_on_few_images(images, low, high):
    losses = torch.randn(3000, 2, images).exp()
    real = [Gain.of(before, after, torch.ones(images)).real for before, after in losses]
    assert low < sum(real) / len(real) < high
    assert not Gain.of(torch.ones(1), torch.zeros(1), torch.ones(1)).real


def test_a_second_fit_on_little_data_keeps_what_the_first_learnt():
    model, _ = fitted(linear(3000, 40), linear(500, 40))
    before = probs(model, test := linear(100, 40))
    with pytest.warns(UserWarning, match="kept the model's earlier weights"):
        report = fastflow.fit_features(model, linear(30, 40), linear(200, 40), steps=1)
    assert not report.improved and torch.equal(probs(model, test), before)


def test_a_second_fit_on_other_labels_replaces_the_reader():
    model, _ = fitted(linear(500, 24), linear(300, 24))
    with warnings.catch_warnings(action="error"):
        report = fastflow.fit_features(model, product(3000), product(500), steps=1, progress=False)
    assert report.improved and accuracy(model, product(500)) > 0.9


def test_the_unet_learns_what_goes_together_behind_a_reader_that_has_memorised():
    def twins(count):
        features, _, first = linear(count, width=400)
        return features, torch.zeros(count, 4), torch.stack([first, first], dim=1)

    options = {"steps": 200, "lr": 2e-3, "batch_size": 128}
    model, report = fitted(twins(600), twins(600), {"a": range(2), "b": range(2)}, options)
    result = fastflow.sample_features(model, *twins(30)[:2], n=64, solver="heun", steps=6)
    a, b = (result[name].draws.argmax(dim=2) for name in "ab")
    assert report.reader and report.unet and result.unet and (a == b).float().mean() > 0.87


@pytest.mark.parametrize(("losses", "taps", "last"), [
    ([1.0] * 20 + [0.5] + [0.6] * 99, None, 1400),  # a plateau, a fall, and then overfitting
    ([1.0] * 99, None, 2000),
    ([1.0] + [1.1] * 99, None, 400),
    ([1.0] * 99, "auto", 400),
])  # fmt: skip
def test_a_plateau_ends_training_only_after_a_reader(losses, taps, last, monkeypatch):
    scripted = iter(losses)
    monkeypatch.setattr(unet_trainer.Validation, "loss", lambda *_: next(scripted))
    monkeypatch.setattr(unet_trainer, "head_loss", lambda head, *_: head.out.bias)
    monkeypatch.setattr(unet_trainer.MovingAverage, "update", lambda *_: None)
    _, report = fitted(linear(20), linear(20), options={"batch_size": 2}, taps=taps)
    assert max(report.losses) == last


@pytest.mark.parametrize("kept", [design.KEPT_VALUES, 0])
def test_the_ridge_finds_scikit_learns_optimum(kept, monkeypatch):
    monkeypatch.setattr(design, "KEPT_VALUES", kept)
    features, _, labels = linear(700, 150, 3)
    features, weights = features + features[:, :1], torch.rand(700) + 0.1
    data = EncodedSet(features[None], torch.empty(0), labels[:, None], torch.empty(0), weights)
    rows = Design(
        data, (), Scaling(torch.zeros(150), torch.ones(())), all_rows(data), labels.device
    )
    (weight,), _ = Ridge(Space((3,)), rows, tolerance=1e-9).fit(0.05)
    peer = LogisticRegression(C=1 / (0.05 * weights.sum().item()), tol=1e-8, max_iter=999)
    expected = peer.fit(features.double(), labels, weights.double()).coef_
    torch.testing.assert_close(weight.double(), torch.from_numpy(expected), rtol=0, atol=2e-3)


def test_the_chosen_shape_is_fitted_on_all_images(monkeypatch):
    monkeypatch.setattr(reader_trainer, "SEARCH_IMAGES", 150)
    model, _ = fitted(linear(4000, 60), linear(1000, 60))
    assert accuracy(model, linear(4000, 60)) > 0.8


def test_a_signal_in_a_quiet_direction_is_found_behind_a_flat_start():
    mixing, direction = torch.randn(4, 128), torch.randn(128) / 11

    def quiet(count):
        loud, soft = torch.randn(count, 4), torch.randn(count, 128)
        labels = (torch.rand(count) < (loud[:, 0] + 5 * soft @ direction).sigmoid()).long()
        return loud @ mixing + 0.1 * soft, loud[:, 0], labels

    model, _ = fitted(quiet(1500), quiet(400))
    assert accuracy(model, quiet(1000)) > 0.8


def test_each_attribute_needs_evidence_of_its_own():
    def many(count):
        features, _, first = linear(count, sharpness=0.8)
        logits = torch.cat([torch.zeros(count, 1), torch.randn(count, 12)], dim=1)
        labels = (torch.rand(count, 13) < logits.sigmoid()).long()
        labels[:, 0] = first
        return features, logits, labels

    model, _ = fitted(many(1000), many(200), {str(i): range(2) for i in range(13)})
    assert model.head.reader.scale.nonzero().flatten().tolist() == [0, 1]
    assert (model.head.reader.gain[2:] == 1).all()


def test_other_types_huge_features_and_a_frozen_model():
    def huge(count):
        features, logits, labels = linear(count)
        return features * 1e20, logits, labels

    assert accuracy(fitted(huge(500), huge(200))[0], huge(500)) > 0.75
    model = fastflow.Model.from_features(24, range(2)).requires_grad_(False)
    torch.set_default_dtype(torch.float64)
    try:
        fastflow.fit_features(model, product(2000), product(300), steps=1, progress=False)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert accuracy(model.half(), product(5000)) > 0.9


def test_an_absent_class_and_an_idle_focus_are_named():
    def two_of_three(count):
        features, _, labels = linear(count)
        return features, torch.zeros(count, 3), labels

    with pytest.warns(UserWarning) as caught:
        fitted(two_of_three(300), two_of_three(200), ["a", "b", "c"], {"steps": 1, "focus": 0.5})
    assert ["focus had no effect" in str(w.message) for w in caught] == [True, False]
    assert "'c'" in str(caught[1].message)
