import onnx
import pytest
import timm
import torch

import fastflow
from fastflow.cli.main import main
from fastflow.engines import native
from tests.engines.test_engines import Branching, wrap
from tests.heads import randomise
from tests.models import tiny_model


@pytest.fixture
def model(photos, monkeypatch):
    """On a processor whose kernels have no int8, so that the graph runs."""
    monkeypatch.setattr(native, "precisions", lambda: ("float32", "half"))
    model = tiny_model()
    model.classifier.fc.weight.data.mul_(20)
    model.moved = fastflow.quantize(model, photos / "val.csv", label="colour", groups="person")
    return model


def test_int8_is_close_opt_in_and_reported_by_group(model, photos):
    exact, narrow = (fastflow.sample(model, photos / "val", precision=p) for p in ("auto", "int8"))
    assert (exact.precision, narrow.precision, narrow.engine) == ("half", "int8", "onnxruntime")
    assert 1e-4 < (exact.probs - narrow.probs).abs().max() < 0.05
    moved = model.moved.set_index("group")
    assert moved.images.to_dict() == {"all": 24} | {f"val{i}": 4 for i in range(6)}
    truth = torch.arange(24) // 12
    for column, result in (("float32", exact), ("int8", narrow)):
        assert moved[column]["all"] == pytest.approx((result.labels == truth).float().mean().item())
    one = fastflow.sample(model, photos / "val/blue/0.png", precision="int8")
    torch.testing.assert_close(one.probs, narrow.probs[:1], atol=2e-4, rtol=0)


def test_it_is_never_guessed_or_stale(model, photos):
    with pytest.raises(ValueError, match="fastflow.quantize"):  # noqa: RUF043
        fastflow.sample(tiny_model(), photos / "val", precision="int8")
    with pytest.raises(ValueError, match="shape"):
        fastflow.sample(model, torch.randn(1, 3, 20, 20), precision="int8")
    with pytest.raises(ValueError, match="precision of the classifier"):
        fastflow.sample_features(model, torch.ones(1, 12), torch.ones(1, 2), precision="int8")
    other = fastflow.Model(model.classifier, ["a", "b"], preprocess=model.preprocess)
    with pytest.raises(ValueError, match="needs calibrating"):
        fastflow.sample(other, photos / "val", precision="int8")
    model.classifier.body[2] = torch.nn.Tanh()
    with pytest.raises(ValueError, match="quantize it again"):
        fastflow.sample(model, photos / "val", precision="int8")
    model.classifier.body[2] = torch.nn.ReLU()
    model.classifier.fc.bias.data.add_(1)
    with pytest.raises(ValueError, match="quantize it again"):
        fastflow.sample(model, photos / "val", precision="int8")
    with pytest.raises(ValueError, match="no int8 form"):
        fastflow.quantize(wrap(Branching()), [(torch.randn(3, 16, 16), 0)])


def test_a_threshold_holds_in_every_precision(model, photos):
    for own in ("auto", "int8"):
        fastflow.calibrate(model, photos / "val", coverage=0.75, precision=own, progress=False)
        found = [fastflow.sample(model, photos / "val", precision=p) for p in ("float32", "int8")]
        assert found[0].accepted.sum() == 18 and found[0].accepted.equal(found[1].accepted)
    report = fastflow.evaluate(model, photos / "val", precision="int8", resamples=10)
    assert report.about["precision"] == "int8"


def test_a_graph_that_points_at_another_file_is_refused(model, photos):
    proto = onnx.load_from_string(model.quantised.graph)
    proto.graph.initializer[0].external_data.add(key="location", value="val.csv")
    model.keep_int8(proto.SerializeToString(), (3, 16, 16))
    with pytest.raises(ValueError, match="more than standard operators"):
        fastflow.sample(model, photos / "val", precision="int8")


def test_the_commands_and_saving(tmp_path, photos, capsys):
    classifier = timm.create_model("test_resnet", num_classes=2)
    preprocess = fastflow.Preprocess(32, [0.5] * 3, [0.25] * 3)
    model = fastflow.Model(classifier, {"colour": ["blue", "red"]}, preprocess=preprocess)
    randomise(model).save(tmp_path)
    command = ["quantize", str(tmp_path), str(photos / "val.csv"), "--group", "person", "--quiet"]
    assert main(command) == 0
    assert "val5" in capsys.readouterr().out
    assert main(command) == 1
    loaded = fastflow.load(tmp_path)
    operators = [node.op_type for node in onnx.load_from_string(loaded.quantised.graph).graph.node]
    assert operators.count("DequantizeLinear") > operators.count("Conv") > 5
    assert main(["predict", str(tmp_path), str(photos / "val"), "--precision", "int8"]) == 0
    first = float(capsys.readouterr().out.splitlines()[1].split(",")[-1])
    expected = fastflow.sample(loaded, photos / "val", precision="int8").probs[0, 1].item()
    assert first == pytest.approx(expected, abs=1e-5)
