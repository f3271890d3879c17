"""`sample_features` and its result, as users call them."""

import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastflow
from fastflow import sample_features
from fastflow.sampler import draw
from tests.heads import random_inputs, random_model, randomise
from tests.models import tiny_model


@pytest.fixture
def model():
    return randomise(fastflow.Model.from_features(12, ["cat", "dog", "NA"]))


@pytest.fixture
def inputs(model):
    return random_inputs(model, 5)


def test_the_result(model, inputs):
    result = sample_features(model, *inputs, n=50, solver="heun")
    assert (len(result), result.solver, result.nfe) == (5, "heun", 36)
    torch.testing.assert_close(result.probs.sum(dim=1), torch.ones(5))
    assert torch.equal(result.labels, result.probs.argmax(dim=1))
    assert torch.equal(result.confidence, result.probs.amax(dim=1))
    assert result.label_names == [model.classes[i] for i in result.labels]
    nearest = torch.cdist(result.draws, model.space.to_state(torch.eye(3))[None]).argmin(dim=2)
    torch.testing.assert_close(result.votes, torch.eye(3)[nearest].mean(dim=1))
    table = result.to_pandas()
    assert list(table) == ["label", "confidence", "p_cat", "p_dog", "p_NA"]
    assert table["p_dog"].tolist() == result.probs[:, 1].tolist()


def test_intervals_are_wide_only_for_a_doubtful_image():
    model = fastflow.Model.from_features(4, ["a", "b"])
    logits = torch.tensor([[0.0, 0.0], [0.0, 9.0]])
    bounds = sample_features(model, torch.randn(2, 4), logits, solver="heun").interval(0.95)
    assert bounds.shape == (2, 2, 2)
    assert bounds[0, 1, 0] < 0.05 and bounds[0, 1, 1] > 0.95 and bounds[1, 1, 0] > 0.9


@pytest.mark.parametrize("options", [{}, {"solver": "euler", "steps": 1}])
def test_one_step_of_an_anchored_head_has_no_spread_to_report(model, inputs, options):
    result = sample_features(model, *inputs, **options)
    for read in (lambda: result.votes, result.interval):
        with pytest.raises(ValueError, match='solver="multirate"'):
            read()


def test_one_logit_is_a_sigmoid():
    model = fastflow.Model.from_features(4, ["no", "yes"])
    logit = torch.tensor([-1.0, 2.0])
    for logits in (logit, logit[:, None]):
        result = sample_features(model, torch.randn(2, 4), logits)
        torch.testing.assert_close(result.probs[:, 1], logit.sigmoid())


@pytest.mark.parametrize("noise", ["shared", "independent", torch.randn(5, 20, 3)])
@pytest.mark.parametrize("keep_draws", [True, False])
def test_a_job_cut_into_calls_gives_the_same_answer(model, inputs, monkeypatch, noise, keep_draws):
    options = {"n": 20, "solver": "heun", "steps": 3, "noise": noise}
    whole = sample_features(model, *inputs, **options)
    monkeypatch.setattr(draw, "CALL_VALUES", 2 * 20 * 3)
    parts = sample_features(model, *inputs, **options, keep_draws=keep_draws)
    assert torch.equal(parts.probs, whole.probs) and torch.equal(parts.votes, whole.votes)
    if keep_draws:
        assert torch.equal(parts.draws, whole.draws)
    else:
        with pytest.raises(ValueError, match="keep_draws=True"):
            parts.interval()


@pytest.mark.parametrize("noise", ["shared", "independent", torch.randn(5, 20, 3)])
@pytest.mark.parametrize("anchored", [True, False])
def test_the_draws_of_one_image_cut_into_calls(inputs, monkeypatch, noise, anchored):
    model = random_model((3,), 12, anchored=anchored)
    options = {"n": 20, "solver": "heun", "steps": 3, "noise": noise}
    whole = sample_features(model, *inputs, **options)
    monkeypatch.setattr(draw, "CALL_VALUES", 7 * 3)
    monkeypatch.setattr("fastflow.head.noise.CACHED_VALUES", 0)
    assert torch.equal(sample_features(model, *inputs, **options).draws, whole.draws)
    parts = sample_features(model, *inputs, **options, keep_draws=False)
    torch.testing.assert_close([parts.probs, parts.votes], [whole.probs, whole.votes])


def test_noise(model, inputs):
    twins = [tensor[:1].repeat(2, 1) for tensor in inputs]

    def draws(**options):
        return sample_features(model, *twins, solver="euler", **options).draws

    state = torch.get_rng_state()
    assert torch.equal(*draws()) and not torch.equal(*draws(noise="independent"))
    for noise in ("shared", "independent"):
        assert torch.equal(draws(noise=noise, seed=3), draws(noise=noise, seed=np.int64(3)))
        assert not torch.equal(draws(noise=noise, seed=3), draws(noise=noise, seed=4))
    assert torch.equal(torch.get_rng_state(), state)


def test_arrays_of_any_type_and_stride(model, inputs):
    features, logits = inputs
    expected = sample_features(model, features, logits).probs
    frozen = features.numpy().copy()
    frozen.flags.writeable = False
    for same in (
        features.double().numpy(),
        features.tolist(),
        features.T.contiguous().T,
        features.flip(0).numpy()[::-1],
        features.clone().requires_grad_(),
        frozen,
    ):
        assert torch.equal(sample_features(model, same, logits.numpy()).probs, expected)


def test_no_images(model):
    result = sample_features(model, torch.empty(0, 12), torch.empty(0, 3), n=7, solver="heun")
    assert result.draws.shape == (0, 7, 3) and result.interval().shape == (0, 3, 2)
    assert result.label_names == [] and result.to_pandas().empty


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n": 0}, "n must be a positive integer"),
        ({"n": 2.5}, "n must be a positive integer"),
        ({"solver": "rk4"}, "unknown solver"),
        ({"steps": 5}, "single-step solver cannot take 5"),
        ({"solver": "heun", "steps": 0}, "steps must be"),
        ({"backend": "tpu"}, "unknown backend"),
        ({"precision": "fp8"}, "unknown precision"),
        ({"backend": "cpu", "precision": "float64"}, "its precisions are"),
        ({"seed": -1}, "seed must be"),
        ({"noise": "pink"}, "noise must be"),
        ({"noise": torch.zeros(7, 3)}, r"n=100 needs \[100, 3\]"),
        ({"noise": torch.full((100, 3), torch.nan)}, "noise holds NaN"),
        ({"features": torch.zeros(5, 11)}, r"needs \[images, 12\]"),
        ({"logits": torch.zeros(5, 2)}, r"need \[images, 3\]"),
        ({"logits": torch.zeros(4, 3)}, "5 rows of features but 4"),
    ],
)
def test_bad_arguments_are_named(model, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        sample_features(model, **{"features": inputs[0], "logits": inputs[1]} | options)


def train_one_step(model):
    optimiser = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    rows = torch.randn(4, 3), torch.rand(4, 1), torch.randn(4, 12), torch.rand(4, 3)
    model.head(*rows)[:, 0].sum().backward()
    optimiser.step()


CHANGES = {
    "optimiser": train_one_step,
    "load": lambda m: m.load_state_dict(random_model((3,), 12).state_dict() | bias(m)),
    "assign": lambda m: m.load_state_dict(m.state_dict() | bias(m), assign=True),
    "data": lambda m: m.head.out.weight.data.mul_(2),
    "one element": lambda m: m.head.out.weight.detach()[2, 500].add_(9),
    "temperature": lambda m: m.head.temperature.fill_(3),
    "half": lambda m: m.half(),
}


def bias(model):
    return {"head.out.bias": torch.tensor([1.0, 0.0, 0.0])}


@pytest.mark.parametrize("change", CHANGES)
def test_new_weights_are_used_at_once(model, inputs, change):
    before = sample_features(model, *inputs).probs
    CHANGES[change](model)
    after = sample_features(model, *inputs).probs
    assert not torch.equal(after, before)
    assert torch.equal(after, sample_features(copy.deepcopy(model), *inputs).probs)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_autocast_and_inference_mode_change_nothing(inputs, backend):
    options = {"solver": "heun", "steps": 2, "backend": backend}
    expected = sample_features(random_model((3,), 12), *inputs, **options).draws
    model = random_model((3,), 12)
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(sample_features(model, *inputs, **options).draws, expected)
        copied = copy.deepcopy(model)
        assert torch.equal(sample_features(copied, *inputs, **options).draws, expected)


def test_threads_get_the_same_answers():
    model, images = tiny_model(), torch.randn(6, 3, 16, 16)

    def draws(i):
        return fastflow.sample(model, images[: 1 + i % 6], n=10 + i).draws

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(draws, range(24)))
    assert all(torch.equal(result, draws(i)) for i, result in enumerate(together))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_gets_the_same_answers():
    model, images = tiny_model(), torch.randn(64, 3, 64, 64)
    expected = fastflow.sample(model, images).probs.numpy()
    context = multiprocessing.get_context("fork")
    receive, send = context.Pipe(duplex=False)
    worker = context.Process(target=lambda: send.send(fastflow.sample(model, images).probs.numpy()))
    worker.start()
    try:
        assert receive.poll(60), "the worker hangs"
        assert np.array_equal(receive.recv(), expected)
    finally:
        worker.kill()


@pytest.mark.gpu
def test_a_model_moved_to_the_gpu_samples_there(model, inputs):
    on_cpu = sample_features(model, *inputs)
    on_gpu = sample_features(model.cuda(), *inputs)
    assert on_gpu.probs.is_cuda and on_gpu.draws.is_cuda
    torch.testing.assert_close(on_gpu.probs.cpu(), on_cpu.probs, rtol=0, atol=2e-3)
