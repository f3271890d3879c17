"""`Model` as an nn.Module in other people's code, and the sampler as an operator."""

import copy
import io
import pickle

import pytest
import torch
from torch import distributed, nn
from torch.nn.functional import nll_loss
from torch.utils._python_dispatch import TorchDispatchMode

import fastflow
from fastflow import operators
from fastflow.common.thresholds import Calibration
from tests.heads import random_inputs, random_model
from tests.models import PREPROCESS, TinyNet, tiny_model

KINDS = [(m, anchored) for m in ("ccfm", "vp", "ve", "edm") for anchored in (True, False)]


@pytest.fixture
def images():
    torch.compiler.reset()
    return torch.randn(3, 3, 16, 16)


def assert_sampled(log_probs, model, images, atol=2e-4):
    expected = fastflow.sample(model, images).probs
    torch.testing.assert_close(log_probs.detach().exp(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("method, anchored", KINDS)
def test_eval_mode_gives_the_log_of_the_probs(method, anchored, images):
    model = tiny_model(("a", "b", "c"), method=method, anchored=anchored).eval()
    with torch.no_grad():
        found = model(images)
    assert found.isfinite().all()
    assert_sampled(found, model, images)
    assert torch.equal(model(images), found)


def test_pixels_and_files_are_read_as_sample_reads_them(photos):
    model = tiny_model().eval()
    for images in (photos / "val/red/1.png", torch.randint(256, (2, 3, 30, 20)).byte()):
        assert_sampled(model(images), model, images)
    with pytest.raises(ValueError, match="0-255"):
        model(torch.rand(2, 3, 16, 16) * 255)
    assert model(torch.empty(0, 3, 16, 16)).shape == (0, 2)


def test_a_calibrated_model_uses_its_own_options():
    model = random_model((2, 3), 8, anchored=False)
    features, logits = random_inputs(model, 40)
    labels = torch.randint(2, (40, 2))
    fastflow.calibrate(model, (features, logits, labels), n=7, solver="euler", steps=3, seed=5)
    expected = fastflow.sample_features(model, features, logits).probs
    torch.testing.assert_close(model(features, logits).exp(), expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("method", ["ccfm", "edm"])
def test_a_confident_classifier_does_not_underflow(method, training):
    model = random_model((3,), 8, method=method).train(training)
    features = random_inputs(model, 3)[0]
    logits = torch.tensor([[0, -70, -300], [400, 0, 399.5], [0, -torch.inf, 1]], requires_grad=True)
    exact = fastflow.sample_features(model, features, logits, precision="float64").probs.log()
    found = model(features, logits)
    torch.testing.assert_close(found[:2].double(), exact[:2], rtol=0, atol=5e-3)
    assert -1e5 < found[2, 1] < -1e3
    (slope,) = torch.autograd.grad(found[0, 2] + found[2, 0], logits)
    assert slope.isfinite().all() and slope[0, 2] == pytest.approx(1 / 1.3, rel=1e-3)


@pytest.mark.parametrize("method, anchored", KINDS)
def test_an_ordinary_loop_trains_a_new_model(method, anchored):
    classifier, labels = TinyNet(), torch.arange(4) % 2
    classifier.drop = nn.Identity()
    images = torch.randn(4, 3, 16, 16) + labels[:, None, None, None]
    model = fastflow.Model(classifier, ["a", "b"], method=method, anchored=anchored)
    # Few draws and steps, for speed.
    options = {"n": 4, "solver": "heun", "steps": 3, "seed": 0}
    model.calibration = Calibration("confidence", [0], options, {}, [], [], {})
    optimiser, losses = torch.optim.Adam(model.parameters(), 1e-5), []
    for _ in range(6):
        optimiser.zero_grad()
        losses.append(nll_loss(model(images), labels))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert classifier.body[0].weight.grad.any() and classifier.body[1].num_batches_tracked == 6
    assert not model.head.blocks[0].norm.running_mean.any()


@pytest.mark.parametrize("anchored", [True, False])
def test_gradients_are_those_of_the_values(anchored):
    model = random_model((3,), 4, anchored=anchored).double().train()
    features, logits = (t.double().requires_grad_() for t in random_inputs(model, 1))
    assert torch.autograd.gradcheck(model, (features + torch.rand(4), logits), eps=1e-8, atol=1e-4)
    exact = fastflow.sample_features(model, features, logits).probs
    torch.testing.assert_close(model(features, logits).exp(), exact, rtol=0, atol=0.01)


def test_input_gradients_in_eval_mode(images):
    model = tiny_model().eval().requires_grad_(False)
    (found,) = torch.autograd.grad(model(images.requires_grad_())[:, 0].sum(), images)
    each = torch.vmap(torch.func.grad(lambda image: model(image[None])[0, 0]))(images.detach())
    assert found.any()
    torch.testing.assert_close(found, each)


def test_each_module_keeps_its_own_mode(images):
    assert not fastflow.Model(TinyNet().eval(), ["a", "b"]).training
    model = tiny_model().train()
    assert not torch.equal(model(images), model(images))
    model.classifier.eval()
    assert_sampled(model(images), model, images, atol=2e-3)


@pytest.mark.parametrize("training", [False, True])
def test_the_head_stays_float32(images, training):
    model = tiny_model().train(training)
    model.classifier.eval()
    expected = model(images)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(images)
    for found in (mixed, copy.deepcopy(model).bfloat16()(images)):
        found.sum().backward()
        torch.testing.assert_close(found, expected, rtol=0, atol=0.05)


def test_copies_have_their_own_weights(images):
    model = tiny_model().eval()
    with torch.inference_mode():
        before = model(images)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(images), before)
        twin.head.out.bias.data[0] += 1
        assert (twin(images)[:, 0] > before[:, 0]).all()
    assert torch.equal(model(images), before)


def test_ddp_finds_a_gradient_for_every_weight(images, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for conditioning in ("both", "prediction"):
            model = tiny_model(conditioning=conditioning)
            wrapped = nn.parallel.DistributedDataParallel(model)
            for _ in range(2):  # the second fails if a weight was left out of the first
                wrapped(images)[:, 0].sum().backward()
            assert_sampled(wrapped.eval()(images), model, images)
    finally:
        distributed.destroy_process_group()


class Calls(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.fastflow.sample.default:
            self.arguments = args
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("keep_draws", [False, True])
def test_the_operators_pass_opcheck(keep_draws):
    model = random_model((2, 3), 8)
    inputs = random_inputs(model, 3)
    with Calls() as calls:
        found = operators.sample_head(model.head, *inputs, 5, "heun", 2, 1, keep_draws=keep_draws)
    expected = fastflow.sample_features(model, *inputs, 5, solver="heun", steps=2, seed=1)
    assert torch.equal(found[0], expected.probs)
    assert torch.equal(found[1], expected.draws[:, : 5 * keep_draws])
    features, logits, weights, *options = calls.arguments
    weights = [weight.detach() for weight in weights]
    torch.library.opcheck(torch.ops.fastflow.sample, (features, logits, weights, *options))
    torch.library.opcheck(torch.ops.fastflow.noise, (5, 2, 0, torch.device("cpu")))


@pytest.mark.parametrize("compiled", [False, True])
def test_no_change_of_weights_is_missed(images, compiled):
    model = tiny_model().eval()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    weight = model.head.out.weight

    def fused_step():
        weight.grad = torch.randn_like(weight)
        weight.grad[0, :16] = 0  # out of sight of the check on first values, as on a GPU
        torch.optim.Adam([weight], 0.05, fused=True).step()

    changes = [
        lambda: weight[1, 100:].add_(0.01),
        fused_step,
        lambda: weight.data.mul_(0.5),
        lambda: model.head.temperature.fill_(0.1),
        lambda: model.load_state_dict(tiny_model().state_dict(), assign=True),
    ]
    with torch.no_grad():
        last = run(images)
        for change in changes:
            change()
            found = run(images)
            assert not torch.allclose(found, last, atol=1e-3)
            assert_sampled(last := found, copy.deepcopy(model), images)


def test_one_compiled_graph_serves_every_batch_size(images):
    graphs, model = [], tiny_model().eval()
    run = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    with torch.no_grad():
        for count in (2, 5, 9):
            batch = torch.randn(count, 3, 16, 16)
            assert torch.equal(run(batch), model(batch))
    (graph,) = graphs
    assert "fastflow.sample" in graph.code
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("training, anchored", [(True, True), (False, True), (True, False)])
def test_compiled_gradients(images, training, anchored):
    model = tiny_model(method="edm", anchored=anchored).train(training)
    model.classifier.drop.eval()
    options = {"n": 4, "solver": "euler", "steps": 2, "seed": 0}
    model.calibration = Calibration("confidence", [0], options, {}, [], [], {})
    found = [
        torch.autograd.grad(run(images)[:, 0].sum(), list(model.parameters()))
        for run in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_a_classifier_that_breaks_the_graph(images):
    class Breaks(TinyNet):
        def forward(self, x):
            return super().forward(x * x.abs().max().item())

    model = fastflow.Model(Breaks(), ["a", "b"], preprocess=PREPROCESS).eval()
    run = torch.compile(model, backend="eager")
    with torch.no_grad():
        for _ in range(2):
            assert_sampled(run(images), model, images)
    assert not any(module._forward_hooks for module in model.modules())


def test_an_exported_program_holds_the_operator(images):
    model, file = tiny_model().eval(), io.BytesIO()
    with torch.no_grad():
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(model, (images,), dynamic_shapes=shapes), file)
        assert_sampled(torch.export.load(file).module()(images[:2]), model, images[:2])
