import copy
import gc
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from torch import nn

import fastflow
from fastflow.engines import costs, native, processor, tracing
from fastflow.engines.base import Unfit
from fastflow.engines.torch import TorchEngine
from tests.heads import randomise
from tests.models import PREPROCESS, TinyNet, tiny_model


def pixels(count, side=16):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8)


def eager(model, images):
    return fastflow.sample(model, images, backend="torch").probs


def wrap(classifier, preprocess=PREPROCESS):
    return randomise(fastflow.Model(classifier, ["a", "b"], preprocess=preprocess))


@pytest.fixture
def eager_to_prepare(monkeypatch):
    monkeypatch.setattr(costs, "LEAST_IMAGES", 0)
    monkeypatch.setattr(costs.Work, "pays", lambda *_: True)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.fixture(params=["native", "onnxruntime"])
def engine(request, monkeypatch):
    if request.param == "onnxruntime":
        monkeypatch.setattr(native, "precisions", tuple)
    return request.param


@pytest.mark.parametrize(
    "name", ["resnet10t", "test_efficientnet", "test_convnext", "test_vit", "mobilenetv3_small_050"]
)
def test_families_give_eagers_answer_for_any_batch(name, two_threads, engine):
    options = {"img_size": 64} if "vit" in name else {}
    classifier = timm.create_model(name, num_classes=2, **options)
    model = wrap(classifier, fastflow.Preprocess(64, [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]))
    before = copy.deepcopy(classifier.state_dict())
    assert fastflow.optimize(model) == engine
    for count in (1, 3, 7):
        images = pixels(count, 64)
        for given in (images, model.preprocess.normalise(images)):
            result = fastflow.sample(model, given, precision="float32")
            assert result.engine == engine
            torch.testing.assert_close(result.probs, eager(model, images), atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in classifier.modules())


def test_a_short_job_prepares_nothing_and_a_long_one_does(monkeypatch):
    model = wrap(timm.create_model("resnet18", num_classes=2), None)
    with monkeypatch.context() as patch:
        patch.setattr(costs, "Work", None)
        assert fastflow.sample(model, pixels(2, 224)).engine == "torch"
    work = costs.Work(model, (3, 224, 224))
    assert work.multiply_adds == pytest.approx(1.81e9, rel=0.01)
    assert not work.pays(costs.Load(25, 4, 1))
    assert work.pays(costs.Load(10_000, 1250, 1))


def test_repeated_calls_add_up_and_the_engine_is_kept(monkeypatch):
    model, traces, trace = tiny_model(), [], processor.prepare
    monkeypatch.setattr(costs.Work, "pays", lambda _, load: load.images > 50)
    monkeypatch.setattr(processor, "prepare", lambda *a, **k: traces.append(1) or trace(*a, **k))
    engines = [fastflow.sample(model, pixels(1)).engine for _ in range(60)]
    assert engines == ["torch"] * 50 + ["native"] * 10
    assert len(traces) == 1


class Branching(TinyNet):
    def forward(self, x):
        # No probe is this bright, so only the watch on reads can find the branch.
        return super().forward(-x if x.min() > 1 else x)


class OneBatchSize(TinyNet):
    def forward(self, x):
        return super().forward(torch.stack([x[i] for i in range(len(x))]))


class Random(TinyNet):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


class NoSuchOperator(TinyNet):
    def forward(self, x):
        return super().forward(torch.special.bessel_j0(x))


class Binary(TinyNet):
    def forward(self, x):
        h = self.body(x).mean(dim=(2, 3))
        h.data = h.data.sign()
        return self.fc(h)


@pytest.mark.parametrize("kind", [Binary, Branching, OneBatchSize, Random, NoSuchOperator])
def test_what_a_trace_would_get_wrong_stays_eager(kind, eager_to_prepare, capfd):
    model, white = wrap(kind()), torch.full((5, 3, 16, 16), 255, dtype=torch.uint8)
    with pytest.warns(UserWarning, match=r"runs in eager torch: ."):
        result = fastflow.sample(model, white, precision="float32")
    assert result.engine == "torch"
    if kind is not Random:
        torch.testing.assert_close(result.probs, eager(model, white))
    with pytest.raises(Unfit, match=r"runs in eager torch: ."):
        fastflow.optimize(model)
    assert capfd.readouterr() == ("", "")


class Cosine(TinyNet):
    def forward(self, x):
        return super().forward(x.cos())


def test_an_operator_without_a_kernel_runs_in_onnx_runtime(caplog):
    model, images = wrap(Cosine()), pixels(5)
    with caplog.at_level("INFO", "fastflow"):
        assert fastflow.optimize(model) == "onnxruntime"
    assert "cos has no kernel" in caplog.text
    result = fastflow.sample(model, images)
    assert result.classifier_precision == "float32"
    torch.testing.assert_close(result.probs, eager(model, images), atol=2e-4, rtol=0)


def test_a_second_preparation_reads_the_disk_and_trusts_no_stale_file(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTFLOW_CACHE", str(tmp_path))
    net, seen, call = TinyNet(), [], TorchEngine.__call__
    monkeypatch.setattr(TorchEngine, "__call__", lambda e, x: seen.append(len(x)) or call(e, x))

    def eager_images(classifier):
        seen.clear()
        fastflow.optimize(wrap(classifier), precision="float32")
        return sum(seen)

    assert [eager_images(copy.deepcopy(net)) for _ in range(2)] == [12, 1]
    (file,) = (tmp_path / "engines").iterdir()
    file.write_bytes(file.read_bytes()[:200])
    assert [eager_images(copy.deepcopy(net)) for _ in range(2)] == [12, 1]
    # Its trace is the same, as a write to .data leaves none.
    (twin := Binary()).load_state_dict(net.state_dict())
    with pytest.raises(Unfit):
        eager_images(twin)
    net.fc.weight.data[0, 0] += 1e-6
    assert eager_images(net) == 12
    monkeypatch.setenv("FASTFLOW_CACHE", str(file))  # where no folder can be made
    assert eager_images(net) == 12


def test_an_engine_that_fails_later_gives_way(monkeypatch):
    model, images = tiny_model(), pixels(5)
    fastflow.optimize(model)
    monkeypatch.setattr(native.NativeEngine, "__call__", None)
    with pytest.warns(UserWarning, match="native failed, so eager torch takes over"):
        result = fastflow.sample(model, images, precision="float32")
    assert result.engine == "torch"
    torch.testing.assert_close(result.probs, eager(model, images))


def test_a_batch_is_halved_until_it_fits_in_memory(monkeypatch):
    model, images, sizes = tiny_model(), pixels(21), []
    expected, encode = eager(model, images), fastflow.Model.encode

    def tight(self, batch):
        sizes.append(len(batch))
        if len(batch) > most:
            raise torch.OutOfMemoryError
        return encode(self, batch)

    monkeypatch.setattr(fastflow.Model, "encode", tight)
    most = 6
    torch.testing.assert_close(eager(model, images), expected)
    assert sizes == [21, 10, 5, 5, 5, 5, 1]
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        eager(model, images)


def test_a_result_tells_the_classifiers_precision_from_the_heads():
    model, images = tiny_model(), pixels(2)
    result = fastflow.sample(model, images, precision="half")
    assert (result.classifier_precision, result.head_precision) == ("float32", "half")
    result = fastflow.sample(model.bfloat16(), images, precision="float64")
    assert (result.classifier_precision, result.head_precision) == ("bfloat16", "float64")
    assert fastflow.sample_features(model, *model.encode(images / 1)).classifier_precision is None


def test_a_model_and_its_engines_are_freed():
    net = TinyNet()
    net.run = net.forward
    fastflow.optimize(model := wrap(net))
    weights = weakref.ref(net.fc.weight.untyped_storage())
    model.double()
    assert weights() is None
    fastflow.optimize(model.float())
    alive = weakref.ref(net)
    del model, net
    gc.collect()
    assert alive() is None


def test_torchs_own_attention_is_traced():
    net = torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=2)
    nn.init.normal_(net.heads.head.weight)
    model, images = wrap(net), pixels(3)
    assert fastflow.optimize(model) == "native"
    torch.testing.assert_close(
        fastflow.sample(model, images).probs, eager(model, images), atol=1e-3, rtol=0
    )
    with pytest.raises(ValueError, match="unknown precision"):
        fastflow.optimize(model, precision="fp16")


def test_the_engine_is_the_same_inside_autocast_and_inference_mode(eager_to_prepare):
    model, images = tiny_model(), pixels(5)
    with torch.inference_mode(), torch.autocast("cpu"):
        results = [fastflow.sample(model, images, backend=b) for b in ("auto", "torch")]
    assert [result.engine for result in results] == ["native", "torch"]
    for result in results:
        torch.testing.assert_close(result.probs, eager(model, images), atol=2e-4, rtol=0)


def test_a_thread_does_not_wait_for_another_to_prepare(eager_to_prepare):
    model, images = tiny_model(), pixels(5)
    with tracing.LOCK, ThreadPoolExecutor(1) as pool:
        assert pool.submit(fastflow.sample, model, images).result(30).engine == "torch"
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: fastflow.sample(model, images), range(40)):
            torch.testing.assert_close(result.probs, eager(model, images), atol=2e-4, rtol=0)
    assert result.engine == "native"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_samples_and_lets_go_of_the_model(two_threads, engine):
    models, images = [tiny_model()], pixels(5)
    fastflow.optimize(models[0])
    expected = eager(models[0], images)

    def child():
        for count in (1, 5):
            found = fastflow.sample(models[0], images[:count]).probs
            torch.testing.assert_close(found, expected[:count], atol=2e-4, rtol=0)
        models.clear()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
