"""Several attributes in one head."""

import pandas as pd
import pytest
import torch

import fastflow
from fastflow.training.loss import Corruption, head_loss
from tests.heads import random_inputs, random_model, randomise
from tests.models import PREPROCESS, TinyNet

CLASSES = {"gender": ["F", "M"], "age": ["young", "middle", "old"]}


def test_the_result_of_one_attribute():
    model = randomise(fastflow.Model.from_features(8, CLASSES))
    result = fastflow.sample_features(model, *random_inputs(model, 4), n=9, solver="heun")
    age = result["age"]
    assert model.classes == CLASSES and result.labels.shape == result.confidence.shape == (4, 2)
    assert torch.equal(age.probs, result.probs[:, 2:]) and torch.equal(
        age.labels, result.labels[:, 1]
    )
    assert torch.equal(age.votes, result.votes[:, 2:]) and age.draws.shape == (4, 9, 3)
    torch.testing.assert_close(age.interval(), result.interval()[:, 2:])
    assert result.label_names["age"] == age.label_names == [CLASSES["age"][i] for i in age.labels]
    assert list(result.to_pandas())[3:6] == ["gender_p_M", "age_label", "age_confidence"]
    with pytest.raises(KeyError, match="no attribute 'race'"):
        result["race"]


def test_thirteen_sigmoids():
    classifier, images = TinyNet(13).eval(), torch.randn(2, 3, 16, 16)
    model = fastflow.Model(classifier, {f"a{i}": ["no", "yes"] for i in range(13)})
    probs = fastflow.sample(model, images).probs
    torch.testing.assert_close(probs[:, 1::2], classifier(images).sigmoid().detach())


@pytest.mark.parametrize("method", ["ccfm", "edm"])
def test_draws_are_joint(method):
    def never_both(count):
        first = torch.rand(count) < 0.5
        labels = torch.stack([first, ~first & (torch.rand(count) < 0.9)], dim=1).long()
        return torch.randn(count, 4), 0.01 * torch.randn(count, 2), labels

    model = fastflow.Model.from_features(4, {"a": [0, 1], "b": [0, 1]}, method=method)
    fastflow.fit_features(
        model, never_both(4000), never_both(600), steps=300, lr=2e-3, progress=False
    )
    inputs = never_both(5)[:2]

    def labels(**options):
        result = fastflow.sample_features(model, *inputs, n=1000, **options)
        return torch.stack([result[name].draws.argmax(dim=2).float() for name in "ab"])

    heun, multirate = labels(solver="heun"), labels(solver="multirate")
    for a, b in (heun, multirate):
        assert (a.mean() - 0.5).abs() < 0.1 and (b.mean() - 0.45).abs() < 0.1
        assert (a * b).mean() < 0.25 * a.mean() * b.mean()
    held_throughout = labels(solver="multirate", steps=1)
    assert (multirate != heun).float().mean() < 0.02 < (held_throughout != heun).float().mean()


@pytest.mark.parametrize("anchored", [True, False])
def test_a_missing_label_adds_nothing_to_the_loss(anchored):
    model = random_model((2, 3), 8, anchored=anchored)
    labels = torch.tensor([[1, -1], [0, -1]])
    corruption = Corruption.draw(2, model.space)._replace(quantiles=torch.zeros(2, 1))
    head_loss(model.head, *random_inputs(model, 2), labels, corruption).sum().backward()
    gradient = model.head.out.bias.grad
    assert gradient[:2].all() and not gradient[2:].any()


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_fit_and_save_with_empty_cells(photos, tmp_path):
    def table(split):
        frame = pd.read_csv(photos / f"{split}.csv")
        return frame.assign(
            gender=frame.colour.map({"red": "F", "blue": "M"}),
            age=["old", None, "young", "middle"] * (len(frame) // 4) + ["old"] * (len(frame) % 4),
        )

    model = fastflow.Model(TinyNet(5), CLASSES, preprocess=PREPROCESS)
    options = {"root": photos, "steps": 60, "lr": 2e-3, "batch_size": 32, "progress": False}
    report = fastflow.fit(model, table("train"), table("val"), label=["age", "gender"], **options)
    model.save(tmp_path)
    loaded = fastflow.load(tmp_path, classifier=TinyNet(5))
    assert len(report.temperature) == 2 and loaded.classes == CLASSES
    assert set(fastflow.sample(loaded, photos / "val/red")["gender"].label_names) == {"F"}
    with pytest.raises(ValueError, match="val has no label for 'age'"):
        fastflow.fit(model, table("train"), table("val").assign(age=None), **options)
