import json

import numpy as np
import pytest
import torch

import fastflow
from fastflow.cli.main import main
from fastflow.common.onnx import open_session
from fastflow.sampler.scores import SCORES
from tests.engines.test_engines import Branching, OneBatchSize, pixels, wrap
from tests.heads import random_inputs, random_model, randomise
from tests.models import TinyNet, tiny_model


def run(path, **inputs):
    session = open_session(path.read_bytes(), 1)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    names = [output.name for output in session.get_outputs()]
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    return dict(zip(names, map(torch.as_tensor, outputs), strict=True)), facts


SOLVED = [(m, s) for m in ("ccfm", "vp", "ve", "edm") for s in ("euler", "heun")]
CASES = [(*case, anchored) for case in [("ccfm", "single"), *SOLVED] for anchored in (True, False)]


@pytest.mark.parametrize(
    ("method", "solver", "anchored"),
    [*CASES, ("ccfm", "multirate", True), ("edm", "multirate", True)],
)
def test_every_method_and_solver(tmp_path, method, solver, anchored):
    model = random_model((2, 3), 8, method=method, anchored=anchored)
    options = {"n": 20, "solver": solver, "steps": None if solver == "single" else 3}
    fastflow.export(model, tmp_path / "head.onnx", **options)
    features, logits = random_inputs(model, 7)
    found, facts = run(tmp_path / "head.onnx", features=features, logits=logits)
    expected = fastflow.sample_features(model, features, logits, precision="float32", **options)
    torch.testing.assert_close(found["probs"], expected.probs, atol=1e-4, rtol=0)
    size = max(1, expected.draws.abs().max().item())
    torch.testing.assert_close(found["draws"], expected.draws, atol=1e-4 * size, rtol=0)
    assert torch.equal(found["labels"], expected.labels)
    assert facts["classes"] == model.classes


@pytest.mark.filterwarnings("ignore:many images share")
@pytest.mark.parametrize("score", SCORES)
def test_the_whole_model_with_its_decision_for_any_batch(tmp_path, score):
    model, path = tiny_model(("é", "=1+1", "c")), tmp_path / "model.onnx"
    model.classifier.fc.weight.data.mul_(6)
    images = (pixels(40) * torch.rand(40, 3, 1, 1)).byte()
    data = list(zip(images, [0, 1] * 20, strict=True))
    fastflow.calibrate(model, data, coverage=0.8, score=score, solver="heun", steps=2, n=30)
    done = fastflow.export(model, path, images=images[:3])
    assert (done.images, done.outputs[-2:]) == (15, ["accepted", "reason"])
    assert model.classifier.training
    for count in (1, 40):
        found, facts = run(path, images=images[:count])
        expected = fastflow.sample(model, images[:count], precision="float32")
        assert found.pop("reason").equal(expected.reasons)
        for name, tensor in found.items():
            torch.testing.assert_close(tensor, getattr(expected, name), atol=1e-4, rtol=0)
    assert 0 < found["accepted"].sum() < 40
    assert facts["classes"] == ["é", "=1+1", "c"]
    assert fastflow.Preprocess(**facts["preprocess"]) == model.preprocess
    assert __file__.encode().rpartition(b"tests")[0] not in path.read_bytes()


def test_a_sigmoid_in_half_precision_with_no_preprocessing(tmp_path):
    model = randomise(fastflow.Model(TinyNet(1).half(), ["no", "yes"]))
    with pytest.raises(ValueError, match="pass images="):
        fastflow.export(model, tmp_path / "model.onnx")
    images = torch.randn(4, 3, 9, 9)
    fastflow.export(model, tmp_path / "model.onnx", images=images)
    found, _ = run(tmp_path / "model.onnx", images=images)
    torch.testing.assert_close(
        found["probs"], fastflow.sample(model, images).probs, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("kind", [Branching, OneBatchSize])
def test_a_wrong_export_is_not_kept(tmp_path, kind):
    model = wrap(kind())
    with pytest.raises(ValueError, match="cannot be exported"):
        fastflow.export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert fastflow.export(model, tmp_path / "model.onnx", head_only=True).inputs[0] == "features"


def test_a_file_that_gives_other_numbers_is_not_kept(tmp_path):
    class Drifting(TinyNet):
        def forward(self, x):
            return super().forward(x + float(torch.is_inference_mode_enabled()))

    with pytest.raises(ValueError, match="not kept"):
        fastflow.export(wrap(Drifting()), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command(tmp_path, capsys):
    random_model((2,), 8).save(tmp_path / "model")
    command = ["export", str(tmp_path / "model"), "--out", str(tmp_path / "m.onnx")]
    assert main(command) == 0
    assert "features, logits → probs" in capsys.readouterr().out
    kept = (tmp_path / "m.onnx").read_bytes()
    assert main([*command, "-n", "5"]) == 1
    assert main([*command, "--solver", "dopri5", "--overwrite"]) == 1
    assert (tmp_path / "m.onnx").read_bytes() == kept
    found, _ = run(tmp_path / "m.onnx", features=torch.ones(0, 8), logits=torch.ones(0, 2))
    assert np.shape(found["draws"]) == (0, 100, 2)
