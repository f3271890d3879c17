"""Labels and acceptance are float32's, however roughly the classifier runs."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import fastflow
from fastflow.common.thresholds import Calibration
from fastflow.engines import native
from fastflow.engines.runner import Runner
from fastflow.head.space import Space
from fastflow.inference import reruns
from fastflow.sampler import scores
from fastflow.sampler.boundaries import Margins
from tests.heads import randomise
from tests.models import PREPROCESS, TinyNet

pytestmark = pytest.mark.skipif(not native.precisions(), reason="the kernels are for x86")
COUNT = 600


@pytest.fixture(autouse=True)
def rough(monkeypatch):
    """Every narrow engine errs by enough to change some decisions, and the same for one image."""
    run = native.NativeEngine.run

    def roughly(self, pixels):
        features, logits, coarseness = run(self, pixels)
        return features, logits + self.narrow * 0.008 * np.sin(1e4 * logits), coarseness

    monkeypatch.setattr(native.NativeEngine, "run", roughly)


@pytest.fixture
def images():
    colours = torch.randint(40, 216, (COUNT, 3, 1, 1))
    return (colours + torch.randint(-40, 40, (COUNT, 3, 16, 16))).byte()


def undecided(images, classes=None, unet=False, preprocess=PREPROCESS):
    """A model whose labels are all close."""
    classes = classes or {"x": ["a", "b"]}
    net = TinyNet(sum(map(len, classes.values()))).eval()
    with torch.no_grad():
        net.fc.weight *= 4
        net.fc.bias -= net(PREPROCESS.normalise(images)).mean(dim=0)
    model = fastflow.Model(net, classes, preprocess=preprocess)
    fastflow.optimize(randomise(model) if unet else model)
    return model


def labelled(images, model):
    labels = torch.randint(2, (len(images), len(model.attributes))).squeeze(1)
    return torch.utils.data.TensorDataset(images, labels)


@pytest.mark.parametrize("precision", ["auto", *native.precisions()[2:]])
@pytest.mark.parametrize("score", ["confidence", "entropy"])
@pytest.mark.parametrize("unet", [False, True])
def test_decisions_are_those_of_float32(images, precision, score, unet, monkeypatch):
    model = undecided(images, {"x": ["a", "b"], "y": ["c", "d", "e"]}, unet)
    fastflow.calibrate(model, labelled(images, model), coverage=0.6, score=score, n=4)
    exact = fastflow.sample(model, images, precision="float32")
    found = fastflow.sample(model, images, precision=precision)
    assert found.classifier_precision == {"auto": "half"}.get(precision, precision)
    assert found.labels.equal(exact.labels) and found.accepted.equal(exact.accepted)
    assert exact.reruns == 0 < found.reruns < COUNT
    assert (found.probs - exact.probs).abs().max() < 0.02
    monkeypatch.setattr(reruns, "MARGINS", {"half": 0, "int8": 0})
    model = copy.deepcopy(model)  # with no margins yet
    fastflow.optimize(model, precision=precision)
    assert not fastflow.sample(model, images, precision=precision).accepted.equal(exact.accepted)


@pytest.mark.parametrize("noise", ["shared", "independent", "given"])
@pytest.mark.parametrize("keep_draws", [True, False])
def test_an_image_that_runs_again_keeps_its_own_noise(images, noise, keep_draws):
    model = undecided(images)
    noise = torch.randn(COUNT, 9, 2) if noise == "given" else noise
    options = {"n": 9, "noise": noise, "solver": "euler", "keep_draws": keep_draws}
    exact = fastflow.sample(model, images, precision="float32", **options)
    found = fastflow.sample(model, images, **options)
    again = (found.probs - exact.probs).abs().amax(dim=1) < 1e-6
    assert 0 < found.reruns <= again.sum() < found.reruns + 9 and found.labels.equal(exact.labels)
    assert found.votes[again].equal(exact.votes[again])
    if keep_draws:
        torch.testing.assert_close(found.draws[again], exact.draws[again], atol=1e-3, rtol=0)


class Once:
    """A stream that cannot seek, and that nothing can remember."""

    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    def read(self):
        data, self.data = self.data, b""
        return data


def test_tables_reports_and_uploads_have_them_too(images, tmp_path):
    """With a crop, which must not be taken twice."""
    cropping = fastflow.Preprocess(16, PREPROCESS.mean, PREPROCESS.std, resize=24)
    model, uploads = undecided(images, preprocess=cropping), []
    for i, image in enumerate(images[:300]):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path := tmp_path / f"{i:03}.png")
        uploads.append(Once(path.read_bytes()))
    fastflow.calibrate(model, data := labelled(images, model), coverage=0.6)
    exact = fastflow.sample(model, images, precision="float32")
    fastflow.predict(model, tmp_path, out := io.StringIO())
    table = pd.read_csv(io.StringIO(out.getvalue()))
    assert table.label.tolist() == exact.label_names[:300]
    assert table.accepted.tolist() == exact.accepted[:300].tolist()
    assert fastflow.sample(model, uploads).accepted.equal(exact.accepted[:300])

    truth = torch.utils.data.TensorDataset(data.tensors[0], exact.labels)
    seen = fastflow.inference.labelled.observe(
        job := fastflow.inference.job.Job(model), truth, progress=False
    )
    assert seen.runner.rows and seen.result(job).accepted.equal(exact.accepted)
    assert seen.result(job).labels.equal(exact.labels)


def test_a_channel_that_no_probe_excites_does_not_drown_the_others():
    net = nn.Sequential(
        *(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)),
    ).requires_grad_(False)
    net[0].weight[0], net[0].bias[0], net[2].weight[:, 0] = 1e4, -2e5, 0
    images = torch.randn(40, 3, 16, 16)
    images[::2, :, 4:12, 4:12] += 12
    model = fastflow.Model(net, ["a", "b"], input_shape=(3, 16, 16))
    fastflow.optimize(model, (3, 16, 16))
    exact, found = Runner(model, 40, None)(images), Runner(model, 40)(images)
    errors = (found.features - exact.features).norm(dim=1) / exact.features.norm(dim=1)
    assert errors[::2].max() < 1e-5 < errors[1::2].max() < 1e-3


def test_a_classifier_that_16_bits_spoil_on_stark_images_runs_once_in_float32(images, monkeypatch):
    run = native.NativeEngine.run

    def spoilt(self, pixels):
        features, *rest = run(self, pixels)
        stark = (pixels == 255).float().mean(dim=(1, 2, 3)).numpy() > 0.01
        return features * (1 + self.narrow * stark[:, None]).astype("f"), *rest

    monkeypatch.setattr(native.NativeEngine, "run", spoilt)
    result = fastflow.sample(undecided(images), images)
    assert (result.engine, result.classifier_precision, result.reruns) == ("native", "float32", 0)


def test_floats_that_passed_as_a_batch_are_not_judged_again(images):
    floats = PREPROCESS.normalise(images)
    floats[:, 0, 0, 0], floats[-1, 0, 0, 1] = 30, -30
    assert fastflow.sample(undecided(images), floats).reruns


def test_an_attribute_with_no_margin_hides_no_tie_in_another():
    margins = Margins(Space((2, 2)), np.array([0, 0.05]), 0.02)
    assert margins.near(np.array([[0.9, 0.1, 0.5001, 0.4999]]), None).all()


def test_a_threshold_on_draws_keeps_the_classifier_in_float32(images):
    model = undecided(images)
    fastflow.calibrate(model, labelled(images, model), coverage=1, score="votes", n=9)
    assert fastflow.sample(model, images[:3]).classifier_precision == "float32"


@pytest.mark.parametrize("name", ["confidence", "entropy"])
@pytest.mark.parametrize("margin", [0.01, 0.5])
def test_no_error_within_the_margin_changes_what_is_not_near(name, margin):
    space, logits = Space((2, 5)), 3 * torch.randn(20_000, 7)
    probs = space.softmax(logits)
    limits = scores.score(name, space, probs, None).median(dim=0).values
    calibration = Calibration(name, limits.tolist(), {}, {}, [], [], {})
    far = ~Margins(space, np.full(2, margin), 0.1).near(probs.numpy(), calibration)
    assert 0.02 < far.mean() < 1

    def decisions(probs):
        labels = [part.argmax(dim=1) for part in probs.split(space.sizes, dim=1)]
        return np.column_stack([*labels, scores.score(name, space, probs, None) > limits])

    for _ in range(8):
        moved = space.softmax(logits + margin * torch.randint(2, logits.shape))
        assert (decisions(moved) == decisions(probs))[far].all()
        assert (moved - probs)[far].abs().max() <= 0.1


def test_familiarity_and_sets_are_those_of_float32(images, monkeypatch):
    run = native.NativeEngine.run

    def roughly(self, pixels):
        features, *rest = run(self, pixels)
        return features * (1 + self.narrow * 0.01 * np.sin(1e4 * features)), *rest

    monkeypatch.setattr(native.NativeEngine, "run", roughly)
    model = undecided(images, {"x": ["a", "b", "c"]})
    fastflow.calibrate(model, labelled(images, model), coverage=0.3, sets=0.7, false_alarms=0.5)
    exact, found = (fastflow.sample(model, images, precision=p) for p in ("float32", "auto"))
    assert found.familiar.equal(exact.familiar) and found.sets.equal(exact.sets)
    assert 0 < found.reruns < COUNT
    monkeypatch.setattr(reruns, "MARGINS", {"half": 0})
    fastflow.optimize(model := copy.deepcopy(model))
    rough = fastflow.sample(model, images)
    assert not rough.familiar.equal(exact.familiar) and not rough.sets.equal(exact.sets)
