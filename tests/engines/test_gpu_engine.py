"""The GPU's engine. Without a GPU, cuDNN's two calls and the CUDA graph have stand-ins."""

import operator
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

import fastflow
from fastflow.common import cuda_graphs
from fastflow.engines import costs, runner
from fastflow.engines.cudnn import fusion, qualify
from fastflow.engines.cudnn.stem import Stem
from fastflow.engines.torch import TorchEngine, holds_in_half
from fastflow.inference import pipeline
from fastflow.inference.job import Job
from tests.heads import add_reader, randomise
from tests.models import PREPROCESS, TinyNet

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
aten = torch.ops.aten


class Recorder:
    def __init__(self, device):
        pass

    def record(self, run):
        outputs = run()
        return lambda: torch._foreach_copy_(outputs, run()), outputs

    def wait(self):
        pass


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    if DEVICE.type == "cuda":
        yield
        return

    def add_relu(x, weight, z, alpha, *rest):
        return relu(functional.conv2d(x, weight, *rest) + alpha * z)

    def relu(x):
        return x.fmax(x.new_zeros(()))  # as in cuDNN, a NaN does not survive

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_relu", lambda *a: relu(functional.conv2d(*a)), "CPU")
    library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    monkeypatch.setattr(runner, "GPU", "cpu")
    yield
    library._destroy()


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """The card's verdicts by check: True unless a test sets False, or None for one under way."""
    known = {}

    def verdict(check, device, wait=False):
        passed = known.get(check, True)
        return (
            None
            if passed is None
            else SimpleNamespace(passed=passed, reason="it was slower", expires=None)
        )

    gate = SimpleNamespace(verdict=verdict, passed=lambda check, *_, **__: known.get(check, True))
    monkeypatch.setattr(runner, "qualification", gate)
    return known


def wrap(classifier, preprocess=PREPROCESS):
    with torch.no_grad():
        for norm in (m for m in classifier.modules() if isinstance(m, nn.BatchNorm2d)):
            norm.running_mean.normal_(0, 0.1)
            for tensor in (norm.running_var, *norm.parameters()):
                tensor.uniform_(0.7, 1.3)
    return randomise(fastflow.Model(classifier, ["a", "b"], preprocess=preprocess)).to(DEVICE)


def pixels(count, side=16):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8, device=DEVICE)


def close(result, model, images, seed=0):
    exact = fastflow.sample(model, images, backend="torch", solver=result.solver, seed=seed)
    torch.testing.assert_close(result.probs, exact.probs, atol=5e-3, rtol=0)
    assert (result.draws - exact.draws).abs().median() < 5e-3


class Residual(nn.Module):
    """With a skip that is changed in place, an add that broadcasts, and a `view`."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 7, 2, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        )
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, affine=False))
        self.shared, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.fc = nn.Linear(8 * 4 * 4, 2)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        x = x.mul_(0.5).add_(y).relu_()
        y = self.shared(x)
        x = (self.last(y.relu()) + y.mean(dim=(2, 3), keepdim=True)).relu()
        return self.fc(x.view(x.shape[0], -1))


def test_the_reader_replays_in_the_graph_and_follows_an_edit():
    model, images = add_reader(wrap(Residual())), pixels(5)
    assert model.head.taps and fastflow.optimize(model) == "cudnn"
    close(before := fastflow.sample(model, images), model, images)
    with torch.no_grad():
        model.head.reader.biases[0][0] += 1
    close(after := fastflow.sample(model, images), model, images)
    assert after.engine == "cudnn" and (after.probs - before.probs).abs().max() > 0.05


def test_patterns_fuse_and_the_rest_runs_through_torch():
    model, images = wrap(Residual()), pixels(3)
    module = fusion.fuse(model, model.prepare(images[:2]), torch.float16, stem=True)
    targets = [node.target for node in module.graph.nodes]
    assert isinstance(module.entrance, Stem)
    assert targets.count(aten.cudnn_convolution_add_relu.default) == 1
    assert targets.count(aten.conv2d.default) == 2
    assert not {aten.max_pool2d.default, operator.getitem} & set(targets)
    torch.testing.assert_close(module(images), TorchEngine(model)(images), atol=0.01, rtol=0)
    assert all(weight.dtype is torch.float32 for weight in model.parameters())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_families_give_the_right_answer(name):
    options = {"img_size": 32} if "vit" in name else {}
    classifier = timm.create_model(name, num_classes=2, **options)
    model = wrap(classifier, fastflow.Preprocess(32, PREPROCESS.mean, PREPROCESS.std))
    assert fastflow.optimize(model) == "cudnn"
    images = pixels(5, 32)
    result = fastflow.sample(model, images)
    assert (result.engine, result.classifier_precision) == ("cudnn", "half")
    close(result, model, images)


def test_the_head_runs_in_the_graph_and_sizes_are_padded():
    model = wrap(TinyNet())
    fastflow.optimize(model)
    engine = runner.Runner(model, 1).prepare((3, 16, 16))
    graphs = engine.graphs.graphs
    graphs.clear()
    batches = [pixels(count) for count in (17, 18, 17)]
    results = [
        fastflow.sample(model, images, solver="heun", seed=i) for i, images in enumerate(batches)
    ]
    assert [key[1] for key in graphs] == [18]
    assert len(next(iter(graphs.values())).outputs) == 5  # with draws and their mean
    for seed, (result, images) in enumerate(zip(results, batches, strict=True)):
        close(result, model, images, seed)
    assert len({cuda_graphs.padded_size(count) for count in range(1, 257)}) == 48
    assert all(count <= cuda_graphs.padded_size(count) <= 1.125 * count for count in range(1, 1025))

    with torch.no_grad():
        model.classifier.fc.weight.mul_(-3)
    close(fastflow.sample(model, batches[0]), model, batches[0])


@pytest.mark.parametrize("prepared", [False, True])
def test_an_image_that_overflows_runs_again_in_float32(prepared):
    model = wrap(TinyNet(), fastflow.Preprocess(16, [0.5] * 3, [0.25] * 3))
    model.classifier.fc.weight.data.mul_(0.01)
    if prepared:
        fastflow.optimize(model)
    images = 1e5 * torch.randn(2, 3, 16, 16, device=DEVICE)
    exact = TorchEngine(model)(images)
    with pytest.raises(OverflowError):
        TorchEngine(model, half=True)(images)
    torch.testing.assert_close(runner.Runner(model, 2)(images), exact)
    close(fastflow.sample(model, images), model, images)


def test_a_classifier_that_always_overflows_runs_in_float32():
    model, images = wrap(TinyNet()), pixels(3)
    model.classifier.body[0].weight.data.mul_(1e6)
    model.classifier.fc.weight.data.mul_(1e-6)
    assert not holds_in_half(model, (3, 16, 16))
    close(fastflow.sample(model, images), model, images)
    fastflow.optimize(model)
    close(fastflow.sample(model, images), model, images)


def test_the_engine_waits_for_its_verdict_and_no_job_does(verdicts, monkeypatch):
    monkeypatch.setattr(costs.Work, "pays", lambda *_: True)
    model, images = wrap(Residual()), pixels(40)
    verdicts.update({qualify.ENGINE: None, qualify.STEM: False})
    assert fastflow.sample(model, images).engine == "torch"
    verdicts[qualify.ENGINE] = True
    assert fastflow.sample(model, images).engine == "cudnn"
    assert not isinstance(runner.Runner(model, 1).prepare((3, 16, 16)).module.entrance, Stem)
    verdicts[qualify.ENGINE] = False
    with pytest.raises(ValueError, match="failed its check on this card: it was slower"):
        fastflow.optimize(wrap(Residual()))


def test_a_stem_that_fails_leaves_the_rest_of_the_engine(monkeypatch):
    model, images = wrap(Residual()), pixels(3)
    monkeypatch.setattr(Stem, "forward", None)
    with pytest.warns(UserWarning, match="stem runs in cuDNN"):
        assert fastflow.optimize(model) == "cudnn"
    close(fastflow.sample(model, images), model, images)


def test_a_head_that_cannot_be_recorded_leaves_the_engine(monkeypatch):
    model, images = wrap(TinyNet()), pixels(3)
    fastflow.optimize(model)
    monkeypatch.setattr(pipeline, "_both", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="head runs outside"):
        first = fastflow.sample(model, images)
    for result in (first, fastflow.sample(model, images)):
        assert result.engine == "cudnn"
        close(result, model, images)


def test_a_head_of_many_nodes_stays_out_of_the_graph():
    model = wrap(TinyNet())
    fastflow.optimize(model)
    graphs = runner.Runner(model, 1).prepare((3, 16, 16)).graphs.graphs
    for steps, joins in ((200, False), (18, True)):
        job = Job(model, 4, "heun", steps, backend="torch")
        pipeline.Pipeline(job, runner.Runner(model, 2))(pixels(2))
        assert any(name for name, *_ in graphs) == joins


def test_a_job_of_a_second_or_two_on_an_h100_pays_for_the_engine():
    model = wrap(timm.create_model("resnet18", num_classes=2), None)
    work = costs.Work(model, (3, 224, 224))
    work.rates, work.units = costs.GPU, 132
    assert not work.pays(costs.Load(5_000, 20, 1))
    assert work.pays(costs.Load(64_000, 250, 1))  # 1.5 s in eager torch


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_thread_on_its_stream():
    own, ones = torch.cuda.current_stream(), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        cuda_graphs.Recorder(ones.device).record(lambda: ones.sum().item())
    assert torch.cuda.current_stream() == own


def test_a_classifier_that_splits_its_batch_loses_no_row():
    class Splitting(TinyNet):
        def forward(self, x):
            return self.fc(torch.cat([self.body(part) for part in x.split(16)]).mean((2, 3)))

    model, images = wrap(Splitting()), pixels(40)
    fastflow.optimize(model)
    with pytest.warns(UserWarning):
        close(fastflow.sample(model, images), model, images)


def test_a_frozen_norm_fuses_in_half():
    net = TinyNet()
    net.body[1] = FrozenBatchNorm2d(12)
    net.body.append(nn.Conv2d(12, 12, 1))
    assert fastflow.optimize(wrap(net)) == "cudnn"
