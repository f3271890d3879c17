"""Unfamiliar images, on every route."""

import copy
import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import fastflow
from fastflow.common.thresholds import for_coverage
from fastflow.head.familiarity import Familiarity
from fastflow.inference.familiar import with_limit
from tests.models import PREPROCESS, TinyNet

pytestmark = pytest.mark.filterwarnings("ignore:training the head did not")


def smooth(count, seed):
    generator = torch.Generator().manual_seed(seed)
    colours = torch.randint(100, 156, (count, 3, 1, 1), generator=generator)
    images = (colours + torch.randint(-8, 8, (count, 3, 16, 16), generator=generator)).byte()
    return torch.utils.data.TensorDataset(images, (colours[:, 0] > colours[:, 2]).long().flatten())


def noise(count):
    return (torch.rand(count, 3, 16, 16, generator=torch.Generator().manual_seed(0)) * 256).byte()


def new_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return fastflow.Model(TinyNet().eval(), ["a", "b"], preprocess=PREPROCESS)


@pytest.fixture(scope="module")
def model():
    fastflow.calibrate(model := new_model(), smooth(400, 0), coverage=0.9, sets=0.8, n=2)
    return model


def test_calibrate_learns_what_is_familiar_and_a_file_keeps_it(model, tmp_path):
    model.save(tmp_path)
    loaded = fastflow.load(tmp_path, TinyNet())
    assert fastflow.sample(loaded, smooth(400, 0).tensors[0]).accepted.sum() == 360
    assert fastflow.sample(loaded, smooth(400, 1).tensors[0]).familiar.float().mean() > 0.97
    many, one = (fastflow.sample(loaded, noise(count)) for count in (20, 1))
    assert not many.accepted.any() and set(many.columns()["reason"]) == {"unfamiliar"}
    torch.testing.assert_close(one.novelty, many.novelty[:1], rtol=1e-3, atol=0)
    assert fastflow.sample(loaded, noise(0)).familiar.shape == (0,)


def test_features_without_the_taps_give_probabilities_and_no_decision(model):
    features, logits = model.encode(model.prepare(noise(3)))
    whole = fastflow.sample_features(model, features, logits)
    bare = fastflow.sample_features(model, features[:, :12], logits)
    assert not whole.familiar.any() and bare.probs.equal(whole.probs)
    torch.testing.assert_close(model(noise(3)).exp(), whole.probs)
    with pytest.raises(ValueError, match="lack the taps"):
        _ = bare.accepted


def test_fit_learns_it_and_calibrate_keeps_what_describes_its_data():
    model = new_model()
    fastflow.fit(model, smooth(100, 0), smooth(100, 1), steps=1, progress=False)
    assert not fastflow.sample(model, noise(9)).familiar.any()
    width, mean = model.head.input_width, model.head.familiarity.mean.clone()
    fastflow.calibrate(model, smooth(120, 2), n=2)
    assert model.head.familiarity.mean.equal(mean)
    fastflow.calibrate(model, list(zip(noise(120), [0, 1] * 60, strict=True)), n=2)
    assert fastflow.sample(model, noise(150)[120:]).familiar.float().mean() > 0.8
    fastflow.calibrate(model, smooth(120, 2), coverage=1, n=2)
    assert fastflow.sample(model, noise(9)).accepted.all()
    sets = [
        (*model.encode(model.prepare(x)), y) for x, y in (smooth(90, s).tensors for s in (3, 4))
    ]
    fastflow.fit_features(model, *sets, steps=1, progress=False)
    assert model.head.input_width == width and not fastflow.sample(model, noise(9)).familiar.any()


def test_false_alarms_hold_unless_the_limit_is_set_on_the_rows_that_were_learnt():
    def flagged(seed):
        learnt, held, new = torch.randn(3, 99, 64, generator=torch.Generator().manual_seed(seed))
        test = Familiarity.learn(64, (), learnt)
        return [(with_limit(test, own, 0.05)(new) > 0).float().mean() for own in (held, learnt)]

    right, mutant = np.mean([flagged(seed) for seed in range(30)], axis=0)
    assert 0.035 < right < 0.065 and mutant > 0.1


def test_the_export_gives_the_reason_and_the_sets(model, tmp_path):
    images = torch.cat([smooth(60, 1).tensors[0], noise(3)])
    done = fastflow.export(model, path := tmp_path / "model.onnx")
    values = onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})
    found, result = dict(zip(done.outputs, values, strict=True)), fastflow.sample(model, images)
    for name in ("accepted", "familiar", "sets"):
        assert found[name].tolist() == getattr(result, name).tolist()
    assert found["reason"].tolist() == result.reasons.tolist() and {*found["reason"]} == {0, 1, 2}
    assert "familiar" in fastflow.export(model, tmp_path / "head.onnx", head_only=True).outputs


def test_predict_and_evaluate_say_when_an_input_is_unlike_the_data(model, tmp_path):
    for i, image in enumerate(noise(6)):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"{i}.png")
    with pytest.warns(UserWarning, match="unlike the model's calibration data.*6 of its 6"):
        fastflow.predict(model, tmp_path, out := io.StringIO())
    table = pd.read_csv(io.StringIO(out.getvalue()))
    assert [*table.columns[-4:]] == ["accepted", "reason", "set", "familiar"]
    mixed = [*smooth(40, 1), *zip(noise(40), torch.arange(40) % 2, strict=True)]
    with pytest.warns(UserWarning, match="unlike the model's calibration data"):
        report = fastflow.evaluate(model, mixed, resamples=10, progress=False)
    report.save(tmp_path / "report")
    page = (tmp_path / "report" / "report.html").read_text()
    assert "looks unlike" in page and "Rejected as unfamiliar" in page


def test_more_unfamiliar_images_than_the_coverage_spares_leave_the_rest_accepted():
    assert for_coverage(np.array([-np.inf, 0.6, 0.7, 0.9]), 0.94) == -np.inf


def test_a_small_calibration_keeps_the_test_and_its_limit(model):
    model = copy.deepcopy(model)
    fastflow.calibrate(model, smooth(200, 1), coverage=1, n=2)
    assert fastflow.sample(model, noise(5)).accepted.all()
    fastflow.calibrate(model, smooth(80, 2), n=2)
    assert not fastflow.sample(model, noise(5)).familiar.any()
    with pytest.raises(ValueError, match="false_alarms needs 100 distinct images"):
        fastflow.calibrate(model, smooth(80, 2), false_alarms=0.02, n=2)
    images, labels = smooth(80, 2).tensors
    features, logits = model.encode(model.prepare(images))
    with pytest.warns(UserWarning, match="that test is dropped"):
        fastflow.calibrate(model, (features[:, :12], logits, labels), n=2)


def test_no_component_is_one_unusual_image():
    rows = 3 + 0.3 * torch.randn(500, 256)
    rows[0] = 3 + 2 * torch.randn(256)
    test, unit = Familiarity.learn(256, (), rows), torch.nn.functional.normalize
    own = unit(unit(rows[:1] / test.deviation) - test.mean * test.rest)
    assert (own @ unit(test.basis, dim=0)).abs().max() < 0.3


def test_a_set_survives_a_table_or_is_refused():
    logits, labels = torch.randn(300, 3), torch.randint(3, (300,))
    data = torch.randn(300, 4), logits, labels
    with pytest.raises(ValueError, match="would read as a set"):
        fastflow.calibrate(fastflow.Model.from_features(4, ["a", "b", "a|b"]), data, sets=0.5)
    model = fastflow.Model.from_features(4, classes := ["train", "test", "car"])
    fastflow.calibrate(model, data, sets=0.5)
    result = fastflow.sample_features(model, *data[:2])
    table = result.to_pandas().assign(y=np.take(classes, labels))
    found = fastflow.evaluate_predictions(table, label="y", resamples=5).summary["set_coverage"]
    assert found[0] == pytest.approx(result.sets[range(300), labels].double().mean().item())
