"""No edit of a weight gives a stale answer, and `optimize` is a snapshot."""

import copy

import pytest
import torch
from torch import nn

import fastflow
from fastflow.common import weight_cache, weights
from fastflow.engines import costs
from tests.heads import random_inputs, random_model, randomise
from tests.models import PREPROCESS, TinyNet, tiny_model

IMAGES = torch.randint(256, (5, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()


class Scaled(TinyNet):
    """With tensors that are neither parameters nor buffers."""

    def __init__(self):
        super().__init__()
        self.scale, self.shifts = torch.ones(()), [torch.zeros(2)]
        self.adapters = nn.Sequential()

    def forward(self, x):
        return super().forward(self.adapters(x)) * self.scale + self.shifts[0]


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


UNRECORDED = {
    "one number": lambda m: m.classifier.body[0].weight.data[5, 1, 2, 1:2].add_(30),
    "through NumPy": lambda m: m.classifier.body[1].running_mean.numpy().__setitem__(7, -9),
    "a tensor in a list": lambda m: m.classifier.shifts[0].data[1:].add_(3),
    "the head": lambda m: m.head.blocks[4].linear.weight.data[1:30].add_(1),
    "a transpose": lambda m: setattr(w := m.head.time_hidden.weight, "data", w.data.t()),
}
RECORDED = {
    "a first child": lambda m: m.classifier.adapters.append(nn.ReLU()),
    "a new item": lambda m: m.classifier.shifts.__setitem__(0, torch.tensor([0.0, 3.0])),
    "a buffer": lambda m: m.classifier.body[1].running_mean.add_(1),
    "a plain tensor": lambda m: m.classifier.scale.fill_(9),
    "new data": lambda m: setattr(m.classifier.fc.bias, "data", torch.tensor([0.0, 3.0])),
    "a layer": lambda m: m.classifier.body.__setitem__(2, nn.Tanh()),
    "the last layer": lambda m: setattr(m.classifier, "fc", nn.Linear(12, 2)),
    "an attribute": lambda m: setattr(m.classifier.body[1], "eps", 10.0),
    "a method": lambda m: setattr(m.classifier.body[2], "forward", torch.tanh),
    "a hook": lambda m: m.classifier.body.register_forward_hook(lambda *args: 3 * args[2]),
    "a layer of the head": lambda m: setattr(m.head, "out", nn.Linear(512, 2)),
    "a state dict": lambda m: m.load_state_dict(randomise(copy.deepcopy(m), 1).state_dict()),
    "a fused optimiser": fused_step,
}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(costs, "LEAST_IMAGES", 0)
    monkeypatch.setattr(costs.Work, "pays", lambda *_: True)
    model = randomise(fastflow.Model(Scaled(), ["a", "b"], preprocess=PREPROCESS))
    return model.to(memory_format=torch.channels_last).eval()


def assert_follows(model, change, monkeypatch):
    before = fastflow.sample(model, IMAGES, precision="float32")
    assert before.engine == "native"
    with torch.no_grad():
        model(IMAGES)
    monkeypatch.setattr(costs.Work, "pays", lambda *_: False)
    change(model)
    right = fastflow.sample(copy.deepcopy(model), IMAGES, backend="torch").probs
    assert (right - before.probs).abs().max() > 1e-3
    torch.testing.assert_close(fastflow.sample(model, IMAGES, precision="float32").probs, right)
    with torch.no_grad():
        torch.testing.assert_close(model(IMAGES), copy.deepcopy(model)(IMAGES))


@pytest.mark.parametrize("change", UNRECORDED | RECORDED)
def test_no_edit_gives_a_stale_answer(model, change, monkeypatch):
    assert_follows(model, (UNRECORDED | RECORDED)[change], monkeypatch)


@pytest.mark.parametrize("change", RECORDED)
def test_an_edit_that_torch_records_ends_the_snapshot(model, change, monkeypatch):
    fastflow.optimize(model)
    assert_follows(model, RECORDED[change], monkeypatch)


@pytest.mark.parametrize("change", ["one number", "the head"])
def test_optimize_takes_a_new_snapshot(model, change, monkeypatch):
    fastflow.optimize(model)
    assert_follows(model, lambda m: (UNRECORDED[change](m), fastflow.optimize(m)), monkeypatch)


def test_after_optimize_no_call_reads_the_weights(monkeypatch):
    whole, alone = tiny_model().eval(), random_model().eval()
    fastflow.calibrate(whole, [(image, 0) for image in IMAGES], progress=False)
    assert (fastflow.optimize(whole), fastflow.optimize(alone)) == ("native", "cpu")
    monkeypatch.setattr(weight_cache, "checksum", None)
    assert fastflow.sample(whole, IMAGES).accepted.shape == (5,)
    inputs = random_inputs(alone, 3)
    with torch.no_grad():
        found = alone(*inputs).exp()
    torch.testing.assert_close(found, fastflow.sample_features(alone, *inputs).probs)


def test_a_threshold_does_not_outlive_an_edit_of_one_number():
    model = tiny_model()
    fastflow.calibrate(model, [(image, 0) for image in IMAGES], progress=False)
    assert fastflow.sample(model, IMAGES).calibration
    UNRECORDED["one number"](model)
    with pytest.raises(ValueError, match="weights have changed"):
        _ = fastflow.sample(model, IMAGES).accepted


def test_an_accelerators_sums_show_any_bit_and_any_swap(monkeypatch):
    monkeypatch.setattr(weights, "BLOCK_WORDS", 4)
    parts = [torch.randint(256, (size,), dtype=torch.uint8) for size in (3, 0, 41, 16, 2)]
    before = weights.block_sums(parts)
    assert weights.block_sums(parts) == before
    for part in parts:
        for i in range(8 * len(part)):
            part[i // 8] ^= 1 << i % 8
            assert weights.block_sums(parts) != before
            part[i // 8] ^= 1 << i % 8
    parts[2][1:9] = parts[2][1:9].roll(4)
    assert weights.block_sums(parts) != before


@pytest.mark.gpu
def test_one_number_on_a_gpu():
    model = random_model().cuda()
    inputs = random_inputs(model, 3)
    before = fastflow.sample_features(model, *inputs).probs
    model.head.out.bias.data[1:].add_(1)
    assert (fastflow.sample_features(model, *inputs).probs - before).abs().max() > 0.01


def test_a_call_in_eager_torch_reads_no_weight_and_spoils_no_engine(model, monkeypatch):
    small, read = torch.randn(2, 3, 8, 8), []
    before = fastflow.sample(model, IMAGES).probs
    bias = model.classifier.fc.bias.data
    bias[1:] += 4
    with monkeypatch.context() as patch:
        patch.setattr(costs.Work, "pays", lambda *_: False)
        patch.setattr(weight_cache, "checksum", lambda t: read.append(t) or weights.checksum(t))
        assert fastflow.sample(model, small).engine == "torch"
        assert len(read) == 1  # the head's
    assert fastflow.sample(model, small).engine == "native"
    bias[1:] -= 4
    right = fastflow.sample(model, small, backend="torch").probs
    torch.testing.assert_close(fastflow.sample(model, small, precision="float32").probs, right)
    torch.testing.assert_close(fastflow.sample(model, IMAGES).probs, before, atol=1e-4, rtol=0)
