"""Classifiers that exist only as ONNX or as a `torch.export` program."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import fastflow
from tests.models import PREPROCESS, TinyNet

TWO = ["blue", "red"]
IMAGES = torch.randint(256, (5, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
WEIGHT = np.float32([[-4, 4], [0, 0], [4, -4]])
SOFTMAX = helper.make_node("Softmax", ["z"], ["p"])
NOISE = helper.make_node("RandomNormalLike", ["z"], ["r"], scale=9.0)


def colour_graph(batch="n", last=(), channels_last=False, outputs=("y",)):
    """Its features are the mean colour."""
    nodes = [
        helper.make_node(
            "ReduceMean", ["x"], ["h"], axes=[1, 2] if channels_last else [2, 3], keepdims=0
        ),
        helper.make_node("MatMul", ["h", "w"], ["z"]),
        *(last or [helper.make_node("Identity", ["z"], ["y"])]),
    ]
    shape = [batch, 16, 16, 3] if channels_last else [batch, 3, 16, 16]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]
    results = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs]
    graph = helper.make_graph(nodes, "g", inputs, results, [numpy_helper.from_array(WEIGHT, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch": 1},
        {"batch": 4},
        {"channels_last": True},
        {"last": [helper.make_node("Softmax", ["z"], ["y"])]},
        {"last": [helper.make_node("Squeeze", ["z"], ["y"])], "batch": 1},
        {"outputs": ("h", "y")},
        {
            "last": [
                SOFTMAX,
                helper.make_node("Constant", [], ["step"], value_float=1 / 255),
                helper.make_node("QuantizeLinear", ["p", "step"], ["q"]),
                helper.make_node("DequantizeLinear", ["q", "step"], ["y"]),
            ]
        },
    ],
    ids=[
        "free",
        "one",
        "four",
        "channels last",
        "softmax",
        "squeezed",
        "features first",
        "quantised",
    ],
)
def test_a_graph_gives_its_own_features_and_probabilities(options):
    graph = colour_graph(**options)
    before = graph.SerializeToString()
    model, colour = (
        fastflow.Model(graph, TWO, preprocess=PREPROCESS),
        PREPROCESS.normalise(IMAGES).mean((2, 3)),
    )
    torch.testing.assert_close(model.encode(model.prepare(IMAGES)).features, colour)
    for count in (1, 5):
        result = fastflow.sample(model, IMAGES[:count], precision="float32")
        torch.testing.assert_close(result.probs, (colour[:count] @ torch.tensor(WEIGHT)).softmax(1))
    assert result.engine == fastflow.optimize(model) == "onnxruntime"
    assert graph.SerializeToString() == before


@pytest.mark.filterwarnings("ignore:training the head did not lower")
@pytest.mark.parametrize("probe", [False, True])
def test_a_graph_is_trained_on_saved_and_loaded(photos, tmp_path, probe):
    onnx.save(
        colour_graph(outputs=["h"] if probe else ["y"]),
        tmp_path / "net.onnx",
        save_as_external_data=True,
        size_threshold=0,
    )
    model = fastflow.Model(tmp_path / "net.onnx", TWO, preprocess=PREPROCESS, probe=probe)
    fastflow.fit(model, photos / "train", photos / "val", steps=5, progress=False)
    fastflow.calibrate(model, photos / "val", progress=False)
    model.save(tmp_path / "model")
    for path in filter(lambda path: path.is_file(), tmp_path.iterdir()):
        path.unlink()
    expected = fastflow.sample(model, photos / "val/red")
    assert set(expected.label_names) == {"red"} and not model.trainable
    for again in (
        fastflow.load(tmp_path / "model"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        found = fastflow.sample(again, photos / "val/red")
        assert found.probs.equal(expected.probs) and found.accepted.equal(expected.accepted)
    with pytest.raises(ValueError, match=r"ONNX graph already.*head_only"):
        fastflow.export(model, tmp_path / "whole.onnx")


def test_a_program_is_saved_as_a_graph(tmp_path):
    net = TinyNet().eval()
    program = torch.export.export(net, (torch.zeros(2, 3, 16, 16),))
    torch.export.save(program, tmp_path / "net.pt2")
    fastflow.Model(tmp_path / "net.pt2", TWO).save(tmp_path / "model")
    images = PREPROCESS.normalise(IMAGES)
    found = fastflow.load(tmp_path / "model").encode(images)
    torch.testing.assert_close(found, fastflow.Model(net, TWO).encode(images))
    assert __file__.encode().rpartition(b"tests")[0] not in b"".join(
        p.read_bytes() for p in (tmp_path / "model").iterdir()
    )
    with pytest.raises(TypeError, match="program itself"):
        fastflow.Model(program.module(), TWO)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_shown_the_way_forward(tmp_path):
    scripted = torch.jit.script(TinyNet())
    scripted.save(tmp_path / "net.pt")
    for given in (scripted, tmp_path / "net.pt"):
        with pytest.raises((TypeError, ValueError), match=r"TorchScript.*torch\.onnx\.export"):
            fastflow.Model(given, TWO)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ({"last": [helper.make_node("Run", ["z"], ["y"], domain="own")]}, {}, "operators.*own.Run"),
        ({"last": [SOFTMAX, helper.make_node("Add", ["p", "p"], ["y"])]}, {}, "probabilities that"),
        ({"last": [NOISE, helper.make_node("Add", ["z", "r"], ["y"])]}, {}, r"after eval\(\)"),
        ({}, {"classes": ["a", "b", "c"]}, "a logit for each of the 3"),
        ({}, {"feature_layer": "pool"}, "no tensor 'pool'.*'h'"),
        ({}, {"preprocess": fastflow.Preprocess(8, [0] * 3, [1] * 3)}, r"fails on the \[3, 8, 8\]"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused(graph, options, message):
    with pytest.raises(ValueError, match=message):
        fastflow.Model(colour_graph(**graph), **{"classes": TWO} | options)


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"net\.onnx"):
        fastflow.Model(tmp_path / "net.onnx", TWO)
    for name in ("net.onnx", "net.pt2"):
        (tmp_path / name).write_bytes(colour_graph().SerializeToString()[:-9])
        with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
            fastflow.Model(tmp_path / name, TWO)
