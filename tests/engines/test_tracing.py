"""The tracer that both engines share, and the ONNX rules."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
import torchvision
from torch import fx, nn
from torch.nn import functional as F

import fastflow
from fastflow.common import onnx as sessions
from fastflow.engines import onnxruntime, tracing
from fastflow.engines.base import Unfit
from fastflow.engines.cudnn import fusion
from fastflow.engines.onnxruntime import graph
from fastflow.engines.onnxruntime.operators import RULES
from tests.models import PREPROCESS, TinyNet

aten = torch.ops.aten
GENERATOR = torch.Generator().manual_seed(0)
CHANNELS, SQUARE, KERNEL = (
    torch.randn(shape, generator=GENERATOR) for shape in (4, (6, 6), (4, 2, 3, 3))
)


def through_views(x):
    x = x + 1
    x[:, 1:4:2, -1] += x[:, :2, 0]
    x[..., 0] = 5
    return x.flatten(2).relu_()


def filled(x):
    out = x.new_zeros(len(x), 2, 6)
    out[:, -1] = x[:, 0, 0]
    return out


# Each takes [images, 4, 5, 6].
CASES = {
    "arithmetic": lambda x: (1 - x).sub(x, alpha=2).addcmul(x, x, value=3) / 2 + (x > 0),
    "curves": lambda x: (-x).abs().rsqrt().log().sin().cos().exp().erf().tanh().reciprocal() ** 2,
    "steps": lambda x: x.floor() + x.ceil() * x.round() - x.sign(),
    "bounds": lambda x: x.clamp(max=1).maximum(-x).minimum(x * 2).clamp_min(-1).clamp_max(0.5),
    "masks": lambda x: torch.where(
        ((x < 1) & (x >= 0)) | ~(x <= -1) | x.isnan(), x.masked_fill(x.long() != 0, 2), 0.5
    ),
    "rectifiers": lambda x: F.leaky_relu(x) + F.relu6(9 * x) + F.elu(x, 2) + F.prelu(x, CHANNELS),
    "gates": lambda x: F.hardswish(x) + F.hardsigmoid(x) + F.silu(x) + F.mish(x) + F.softplus(x),
    "gelu": lambda x: 100 * (F.gelu(x) - F.gelu(x, approximate="tanh")),
    "convolution": lambda x: F.conv2d(x, KERNEL, CHANNELS, (1, 2), (2, 1), (2, 1), 2),
    "same padding": lambda x: F.conv2d(x, KERNEL[..., :2, :], padding="same", groups=2),
    "transposed": lambda x: F.conv_transpose2d(x, KERNEL, None, 2, 1, 1),
    "products": lambda x: torch.einsum("bchw,bcgw->bhg", F.linear(x, SQUARE), x @ SQUARE),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, SQUARE[:5, :5] > -0.5, scale=2),
    "norms": lambda x: F.group_norm(x, 2, CHANNELS, CHANNELS) + F.layer_norm(x, (5, 6)),
    "more norms": lambda x: F.normalize(x) + F.rms_norm(x, (6,)) + x.log_softmax(1),
    "max pool": lambda x: F.max_pool2d(x, (2, 3), 2, (0, 1), ceil_mode=True),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "even factors": lambda x: F.adaptive_avg_pool2d(F.interpolate(x, (10, 18)), (5, 2)),
    "resize": lambda x: F.interpolate(F.interpolate(x, scale_factor=1.5), (4, 9), mode="bicubic"),
    "pads": lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (0, -1, 2, 0, 1, 0), value=3),
    "orders": lambda x: x.roll((2, -1), (2, 3)).flip(1, 3)[:, [2, 0], 1::2].mT,
    "windows": lambda x: x.unfold(2, 3, 2),
    "patches": lambda x: F.fold(F.unfold(x, 3, 1, (1, 0), 2), (5, 6), 3, 1, (1, 0), 2),
    "parts": lambda x: torch.stack([*x.unbind(1), x.split(3, 1)[1].squeeze(1)], -1),
    "batch in a size": lambda x: x.view(len(x) * 4, 30).softmax(1).reshape(len(x), 2, -1),
    "a token for each": lambda x: torch.cat([SQUARE.expand(len(x), -1, -1), x[:, 0]], 1),
    "repeats": lambda x: x[:, :1].expand(-1, 2, -1, -1).repeat(1, 1, 2, 1),
    "moments": lambda x: x.var((2, 3)) + x.std((2, 3), correction=0) + x.amin((2, 3)),
    "through views": through_views,
    "filled": filled,
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_both_forms_of_a_trace_hold_for_other_batch_sizes(name):
    def run(x):
        return [CASES[name](x)]

    example = [torch.randn(3, 4, 5, 6)]
    written = graph.to_onnx(tracing.trace(run, example, RULES), ["x"], ["y"])
    onnx.checker.check_model(written, full_check=True)
    whole = tracing.trace(run, example)
    session, module = (
        sessions.open_session(written, 1),
        fx.GraphModule(whole.constants, whole.graph),
    )
    for count in (1, 7):
        x = torch.randn(count, 4, 5, 6)
        torch.testing.assert_close(list(module(x)), run(x))
        found = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
        torch.testing.assert_close([found], run(x), atol=1e-4, rtol=1e-4)


def written_through_another_view(x):
    x.flatten(1).relu_()
    return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (written_through_another_view, "another view"),
        (lambda x: torch.zeros(x.shape).add_(x), "writes into"),
        (lambda x: x * x.max().item(), "depends on the image"),
        (lambda x: x * x.tolist()[0][0][0], "depends on the image"),
        (lambda x: torch.from_numpy(x.numpy()), "depends on the image"),
        (lambda x: x[: len(x) - 1], "one batch size"),
        (lambda x: x / float(len(x)), "one batch size"),
        (lambda x: x + torch.rand(2), "other values"),
        (lambda x: x + torch.arange(len(x))[:, None, None], "other values"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, cause):
    with pytest.raises(Unfit, match=cause):
        tracing.trace(lambda x: [function(x)], [torch.randn(3, 2, 2)])


def wrap(classifier):
    return fastflow.Model(classifier, ["a", "b"], preprocess=PREPROCESS)


def test_shifted_windows_whose_mask_is_made_in_each_pass():
    net = torchvision.models.SwinTransformer([2, 2], 8, [2], [2], [4, 4], num_classes=2)
    model, images = wrap(net.eval()), torch.randn(5, 3, 16, 16)
    _, engine = onnxruntime.trace(model, (3, 16, 16))
    torch.testing.assert_close(engine(images).logits, net(images))


def test_onnx_runtime_finds_what_it_can_fuse(tmp_path):
    layers = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6()
    tail = nn.Flatten(2), nn.Linear(225, 4), nn.GELU(), nn.Flatten(), nn.Linear(16, 2)
    written, _ = onnxruntime.trace(wrap(nn.Sequential(*layers, *tail)), (3, 16, 16))
    options = sessions.onnxruntime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    sessions.onnxruntime().InferenceSession(written, options, ["CPUExecutionProvider"])
    left = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert not left & {"Pad", "BatchNormalization", "Clip", "Erf", "Shape"}


class Rare(TinyNet):
    def forward(self, x):
        return super().forward(x.atan())


def test_a_rare_operator_takes_torchs_exporter_but_not_for_an_engine(tmp_path, capfd):
    model, path = wrap(Rare()), tmp_path / "model.onnx"
    with pytest.raises(Unfit, match="operator atan"):
        onnxruntime.trace(model, (3, 16, 16))
    onnxruntime.trace(model, (3, 16, 16), general=True)
    assert fastflow.export(model, path).probs_error < 1e-4
    assert sessions.open_session(path.read_bytes(), 1).get_outputs()[0].shape == ["images", 2]
    assert __file__.encode() not in path.read_bytes()
    assert capfd.readouterr().out == ""


def settings():
    return (
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        torch.backends.mha.get_fastpath_enabled(),
        torch.compiler.is_compiling(),
        torch.onnx.is_in_onnx_export(),
        torch.is_grad_enabled(),
        type(torch.ones(1) + 1),
        nn.Module.__call__,
    )


PREPARATIONS = {
    "cpu": lambda model: onnxruntime.trace(model, (3, 16, 16)),
    "gpu": lambda model: fusion.fuse(model, torch.randn(2, 3, 16, 16), torch.float16, False),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("engine", PREPARATIONS)
def test_other_threads_see_no_change_during_a_preparation_or_after(engine, fails):
    seen, armed = [], threading.Event()

    def look():
        return settings(), [(m.training, len(m._forward_hooks)) for m in net.modules()]

    class Watched(TinyNet):
        def forward(self, x):
            if armed.is_set():
                with ThreadPoolExecutor(1) as pool:
                    seen.append(pool.submit(look).result())
                if fails:
                    raise ZeroDivisionError
            return super().forward(x)

    model, before = wrap(net := Watched()), look()
    armed.set()
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        PREPARATIONS[engine](model)
    assert seen and all(found == before for found in [*seen, look()])


def test_a_failure_of_torchs_exporter_leaves_onednn_on(monkeypatch):
    def fail(*_, **__):
        torch.backends.mkldnn.enabled = False
        raise RuntimeError("no")

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    monkeypatch.setattr(torch.export, "export", fail)
    with pytest.raises(Unfit, match="no"):
        onnxruntime.trace(wrap(Rare()), (3, 16, 16), general=True)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(("size", "fused"), [(3, True), (7, False)])
def test_a_large_kernel_does_not_take_cudnns_fused_call(size, fused):
    layers = nn.Conv2d(3, 4, size), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = wrap(nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2)))
    targets = {node.target for node in PREPARATIONS["gpu"](model).graph.nodes}
    assert (aten.cudnn_convolution_relu.default in targets) == fused
    assert (aten.conv2d.default in targets) != fused
    assert aten.batch_norm.default not in targets
