"""Checkpoints as training scripts save them."""

import argparse
import collections
import enum
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from fastflow.model.backbones import create_model
from fastflow.model.torch_files import read_torch_file


class Attributes(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def state(name="test_resnet", classes=2):
    return timm.create_model(name, num_classes=classes).state_dict()


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def baggage():
    return {
        "args": argparse.Namespace(out=Path("runs"), stage=Stage.FIT, classes={"a", "b"}),
        "best": np.float64(0.9),
        "random": np.random.RandomState(0).get_state(),
        "history": collections.defaultdict(list, loss=collections.deque([torch.ones(1)])),
        "by stage": {Stage.FIT: torch.device("cpu"), torch.float16: torch.Size([1])},
        "loss": torch.nn.CrossEntropyLoss(torch.ones(2)),
        "optimizer": {"state": {0: {"step": torch.tensor(1.0), "empty": torch.empty(0)}}},
        "callback": MakesFolder(),
    }


FORMS = {
    "lightning": lambda w: {"state_dict": under("net.", w) | {"loss.weight": torch.ones(2)}},
    "any key": lambda w: {"run": [Attributes(weights=w)]},
    "wrappers": lambda w: {"model_state_dict": under("module._orig_mod.model_", w)},
    "twice": lambda w: {"best": w, "last": under("module.", w)},
    "parameters": lambda w: {"net": {k: torch.nn.Parameter(t, False) for k, t in w.items()}},
}


def load(path, backbone="test_resnet"):
    return create_model(backbone, ["a", "b"], weights=path, size=32).classifier.state_dict()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "how", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_weights_load_from_anywhere_and_nothing_runs(tmp_path, monkeypatch, form, how):
    monkeypatch.chdir(tmp_path)
    torch.save(FORMS[form](weights := state()) | baggage(), "last.ckpt", **how)
    torch.testing.assert_close(load("last.ckpt"), weights, rtol=0, atol=0)
    assert not Path("made").exists()


def test_tensors_are_those_that_torch_loads(tmp_path):
    whole = torch.randn(4, 6)
    kinds = (torch.float64, torch.half, torch.bfloat16, torch.int16, torch.uint8, torch.bool)
    tensors = [whole, whole.T, whole[1:, ::2], whole[0, 3], *(whole.abs().to(k) for k in kinds)]
    torch.save(tensors, tmp_path / "t")
    torch.testing.assert_close(read_torch_file(tmp_path / "t"), tensors, rtol=0, atol=0)


def test_a_prefix_in_safetensors_and_one_logit_for_two_classes(tmp_path):
    save_file(under("backbone.", weights := state(classes=1)), tmp_path / "w")
    torch.testing.assert_close(load(tmp_path / "w"), weights, rtol=0, atol=0)


def test_transformers_takes_a_nested_checkpoint_with_its_older_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    network.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    torch.save({"state_dict": under("net.", weights), "args": Path()}, tmp_path / "w")
    torch.testing.assert_close(load(tmp_path / "w", tmp_path), network.state_dict(), rtol=0, atol=0)
    transformers.ViTConfig(**sizes, num_hidden_layers=11).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"names differ: found '\S+\.11\."):
        load(tmp_path / "w", tmp_path)


def test_of_several_sets_a_usual_key_is_named_and_others_are_refused(tmp_path):
    first, second = state(), state()
    torch.save({"model": first, "model_ema": second}, tmp_path / "w")
    with pytest.warns(UserWarning, match="using 'model_ema'"):
        torch.testing.assert_close(load(tmp_path / "w"), second, rtol=0, atol=0)
    torch.save({"state_dict": under("teacher.", first) | under("student.", second)}, tmp_path / "w")
    with pytest.raises(ValueError, match=r"several sets.*teacher.*student"):
        load(tmp_path / "w")
    uncounted = {name: t for name, t in second.items() if "num_batches" not in name}
    torch.save({"last": first, "average": uncounted}, tmp_path / "w")
    with pytest.raises(ValueError, match=r"several sets.*last.*average"):
        load(tmp_path / "w")


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: {"net": state("test_vit")}, "found 'net.cls_token'.*; wanted 'conv1."),
        (lambda: {"net": state() | {"layer5.weight": torch.ones(1)}}, "found 'layer5.weight'"),
        (lambda: {k: t for k, t in state().items() if k != "fc.bias"}, "wanted 'fc.bias'"),
        (lambda: state() | {"bn1.bias": torch.ones(1)}, "size mismatch for bn1.bias"),
        (
            lambda: {("head." if "fc." in k else "body.") + k: t for k, t in state().items()},
            "found 'head.fc.weight'.*; wanted 'fc.weight'",
        ),
        (lambda: torch.nn.Linear(2, 2), "holds no state dict"),
    ],
)
def test_a_mismatch_is_shown(tmp_path, make, message):
    torch.save(make(), tmp_path / "w")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_file_is_named(tmp_path, zipped):
    torch.save(state(), path := tmp_path / "w", _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="w is damaged"):
        load(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_named(tmp_path):
    torch.jit.script(torch.nn.Linear(2, 2)).save(path := tmp_path / "m.pt")
    for backbone, weights in ((path, None), ("test_resnet", path)):
        with pytest.raises(ValueError, match="is TorchScript"):
            create_model(backbone, ["a", "b"], weights=weights)
