"""The C++ kernels against torch, on each instruction set and in each precision."""

import math
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fastflow.backends import cpu
from fastflow.engines import native, tracing
from fastflow.engines.base import Beyond, Unfit
from fastflow.engines.native import memory, packing
from fastflow.engines.native.lowering import lower
from fastflow.engines.native.steps import Kind
from fastflow.engines.onnxruntime.operators import RULES
from fastflow.inputs.preprocess import Preprocess

pytestmark = pytest.mark.skipif(not native.precisions(), reason="the kernels are for x86")
SETS = cpu._cpu.instruction_sets() if native.precisions() else []
# Of the worst element, as a share of the largest. Each is a few times what rounding gives.
TOLERANCES = {"float32": 2e-5, "half": 2e-3, "int8": 8e-2}


def weight(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))


def program_of(function, shape):
    def run(x):
        return function(x).flatten(1), x.mean((2, 3))

    return lower(tracing.trace(run, [torch.randn(3, *shape)], RULES))


def engine_of(program, precision, isa, preprocess=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "instruction_set", lambda: isa)
        return native.NativeEngine(program, preprocess, precision)


def on_threads(engine, x, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        return engine(x).features


def agrees(function, shape):
    """With torch. An image's bits do not depend on its batch, or on the threads."""
    program, x = program_of(function, shape), torch.randn(5, *shape)
    right = function(x).flatten(1)
    for isa in SETS:
        for precision, tolerance in TOLERANCES.items():
            engine = engine_of(program, precision, isa)
            found = on_threads(engine, x, 1)
            assert (found - right).abs().max() <= tolerance * right.abs().max(), (isa, precision)
            assert on_threads(engine, x[3:4], 1).equal(found[3:4])
        assert on_threads(engine, x, 3).equal(found)
    return program


def conv(x, outputs, side=1, **options):
    inputs = x.shape[1] // options.get("groups", 1)
    return F.conv2d(x, weight(outputs, inputs, side, side), weight(outputs), **options)


def norm(x):
    one = weight(x.shape[1])
    return F.batch_norm(x, one, one.abs() + 0.5, one.flip(0), -one)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def attention(x, mask=None):
    q, k, v = F.linear(tokens(x), weight(78, 20)).unflatten(2, (3, 2, 13)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def excited(x):
    x = F.silu(conv(x, 20, 3, padding=1, groups=20))
    return conv(x * conv(conv(x.mean((2, 3), True), 5).relu(), 20).sigmoid(), 33)


def read_twice(x):
    y = conv(x, 20)
    return (y + 1).relu() * y + y * y


# Each takes [images, 20, 7, 9].
CASES = {
    "residual": lambda x: (norm(conv(norm(conv(x, 70, 3, padding=1)).relu(), 20)) + x).relu(),
    "residual after": lambda x: F.gelu(conv(x, 20, 3, padding=1)) + x,
    "residual made later": lambda x: conv(x, 24, stride=2) + conv(x, 24, 3, stride=2, padding=1),
    "residual read again": lambda x: (conv(y := conv(x, 20), 20) + y).relu() * y,
    "residual from a part": lambda x: conv(x[:, :, :2], 20) + conv(x, 20)[:, :, 3:5],
    "squeeze and excite": excited,
    "read twice": read_twice,
    "gain of each column": lambda x: conv(x, 9) * weight(9) + weight(7, 1),
    "layer scale": lambda x: (F.linear(x.movedim(1, 3), weight(20, 20)) * weight(20)).movedim(3, 1),
    "norm alone": lambda x: norm(torch.cat([x, conv(x, 5)], 1)).relu(),
    "rectifiers": lambda x: F.leaky_relu(x) + F.relu6(9 * x) + F.prelu(x, weight(20)),
    "gates": lambda x: F.hardswish(3 * x) + F.hardsigmoid(3 * x) + F.silu(40 * x) / 40 + x.tanh(),
    "gelu": lambda x: 20 * (F.gelu(2 * x) - F.gelu(2 * x, approximate="tanh")) + x,
    "arithmetic": lambda x: (1 - x).sub(x, alpha=2).addcmul(x, -x) / (x**2 + 1).rsqrt() - x**3,
    "attention": attention,
    "masked attention": lambda x: attention(x, weight(63, 63) > -0.1),
    "products": lambda x: (x @ x.transpose(2, 3)).softmax(1) @ x @ weight(9, 4),
    "layer norms": lambda x: F.layer_norm(x + 30, (7, 9)) + F.layer_norm(x, (9,), *weight(2, 9)),
    "sums": lambda x: x.sum(1, True) + x.mean(-1, True) + x.norm(2, (2, 3), True),
    "max pool": lambda x: F.max_pool2d(x - 5, (2, 3), 2, (0, 1), ceil_mode=True),
    "average pool": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, True) + F.avg_pool2d(x, 3, 2, 1, True, False)
    ),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "uneven padding": lambda x: conv(F.pad(x, (0, 1, 2, 0)), 8, 3, stride=2),
    "padding with a value": lambda x: conv(F.pad(x, (1, 1, 1, 1), value=2), 8, 3),
    "orders": lambda x: torch.stack(x.roll((2, -1), (2, 3))[:, 3:, 1::2].unbind(2), -1),
    "shuffle": lambda x: conv(x.unflatten(1, (2, 10)).transpose(1, 2).flatten(1, 2)[:, 3:], 6),
    "a token for each": lambda x: torch.cat([weight(1, 20).expand(len(x), 1, 20), tokens(x)], 1),
    "one line": lambda x: F.conv1d(x.mean((2, 3))[:, None], weight(1, 1, 5), padding=2),
    "one column": lambda x: conv(x[..., :1], 20, 3, padding=1) + x[..., 1:2],
    "one token": lambda x: F.linear(tokens(x)[:, 5], weight(3, 20)),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_and_their_fusions(name):
    agrees(CASES[name], (20, 7, 9))


def test_a_block_of_each_family_is_fused():
    kinds = [step.kind for step in program_of(excited, (20, 7, 9)).steps[1:]]
    assert kinds[:5] == [Kind.DEPTHWISE, Kind.MEAN, *[Kind.CONVOLUTION] * 3]
    assert len(program_of(CASES["residual"], (20, 7, 9)).steps) == 5  # with the pixels and outputs


@given(st.data())
def test_convolutions_of_any_geometry(data):
    def pair(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    window, stride, padding, dilation = pair(1, 7), pair(1, 3), pair(0, 3), pair(1, 2)
    sides = [k * d + more for k, d, more in zip(window, dilation, pair(0, 16), strict=True)]
    shapes = [
        (3, 17, 1),
        (18, 70, 1),
        (37, 37, 37),
        (12, 40, 2),
        (12, 24, 12),
        (8, 16, 2),
        (1, 1, 1),
    ]
    inputs, outputs, groups = data.draw(st.sampled_from(shapes))
    kernel = weight(outputs, inputs // groups, *window)
    agrees(lambda x: F.conv2d(x, kernel, None, stride, padding, dilation, groups), (inputs, *sides))


@pytest.mark.parametrize("side", [3, 5, 7])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_usual_depthwise_windows(side, stride):
    options = {"stride": stride, "padding": side // 2, "groups": 70}
    agrees(lambda x: F.hardswish(conv(x, 70, side, **options)), (70, 9, 17))


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(("padding", "sides"), [(1, (7, 7)), (0, (3, 14)), (2, (21, 26))])
def test_winograd(monkeypatch, tile, padding, sides):
    monkeypatch.setattr(packing, "cycles", lambda _, math, own: -math - 9 * (own == tile))

    def block(x):
        return F.silu(conv(x, 70, 3, padding=padding)) + conv(x, 70, 3, padding=padding).relu()

    steps = packing.pack(agrees(block, (19, *sides)), "half", SETS[0])
    assert [step.tile for step in steps if step.kind is Kind.WINOGRAD] == [tile, tile]


@pytest.mark.parametrize("large", [0, 600, 1500])
def test_images_take_the_early_steps_alone_and_the_rest_together(monkeypatch, large):
    monkeypatch.setattr(memory, "LARGE", large)
    monkeypatch.setattr(memory, "GROUP", 2)

    def net(x):
        wide = conv(x, 30).relu()
        middle = conv(wide, 40, 3, stride=2, padding=1)
        small = conv((conv(middle, 40) + middle).relu(), 8, stride=2)
        return torch.cat([wide.mean((2, 3)), small.flatten(1)], 1)

    assert (agrees(net, (20, 7, 9)).layout.group == 2) == bool(large)


@pytest.mark.parametrize("isa", SETS)
def test_no_values_overflow_a_sum_and_none_that_is_not_a_number_is_lost(isa):
    ones = torch.ones(16, 4096, 1, 1)  # in line with the row, which is the worst case
    program = program_of(lambda x: F.max_pool2d(F.conv2d(x, ones).relu(), 2), (4096, 2, 2))
    for precision in TOLERANCES:
        engine = engine_of(program, precision, isa)
        for size in (1e-12, 1.0, 1e15):
            found = engine(torch.full((1, 4096, 2, 2), size)).features
            torch.testing.assert_close(found, torch.full((1, 16), 4096 * size), rtol=1e-3, atol=0)
        assert not engine(torch.zeros(1, 4096, 2, 2)).features.any()
        for place in range(4):
            x = torch.ones(2, 4096, 2, 2)
            x[1, 77].view(-1)[place] = math.nan
            features, _, coarseness = engine.run(x)
            assert torch.tensor(features).isnan().all(dim=1).tolist() == [False, True]
            assert coarseness[:, 0].tolist() == [0, math.inf]


@pytest.mark.parametrize("name", ["residual", "attention", "squeeze and excite"])
@pytest.mark.parametrize("threads", [1, 3])
def test_an_image_far_beyond_the_probes_is_named(name, threads):
    engine, x = (
        engine_of(program_of(CASES[name], (20, 7, 9)), "half", SETS[0]),
        torch.randn(7, 20, 7, 9),
    )
    engine.set_limits(x)
    on_threads(engine, 1.1 * x, threads)
    x[1, 3, 0, 0], x[4, 19, 6, 8], x[6, 0, 3, 3] = 1e4, -1e25, math.nan
    with pytest.raises(Beyond) as caught:
        on_threads(engine, x, threads)
    assert caught.value.rows == [1, 4, 6]


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("channels", [1, 3])
def test_pixels_of_any_layout(isa, channels):
    preprocess = Preprocess((5, 37), [0.5, 0.4, 0.3][:channels], [0.2, 0.25, 0.3][:channels])
    engine = engine_of(program_of(lambda x: x, (channels, 5, 37)), "float32", isa, preprocess)
    wide = torch.randint(256, (4, channels, 5, 74), dtype=torch.uint8)
    last = wide[..., :37].contiguous(memory_format=torch.channels_last)
    for x in (wide[..., :37], wide[::2, :, :, ::2], last, wide[:1, ..., :37].expand(3, -1, -1, -1)):
        right = preprocess.normalise(x)
        for given_ in (x, right, right.double()):
            torch.testing.assert_close(engine(given_).features, right.flatten(1))
    with pytest.raises(ValueError, match="wrong shape"):
        engine(wide)


def test_callers_on_several_threads_each_have_their_own_memory():
    engine = engine_of(program_of(CASES["residual"], (20, 7, 9)), "half", SETS[0])
    batches = [torch.randn(1 + i % 9, 20, 7, 9) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(engine, batches))
    assert all(
        own.features.equal(engine(x).features) for own, x in zip(found, batches, strict=True)
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.cos(), "cos"),
        (lambda x: x.long().float(), "to"),
        (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), "pad"),
        (lambda x: F.max_pool2d(x, 2, dilation=2), "max_pool2d"),
        (lambda x: F.conv_transpose2d(x, weight(20, 4, 2, 2)), "convolution"),
    ],
)
def test_what_has_no_kernel_is_named(function, name):
    with pytest.raises(Unfit, match=f"operator .*{name}"):
        program_of(function, (20, 7, 9))


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitized build keeps nothing there")
def test_a_products_sums_stay_in_registers():
    """A small change of the source has made the compiler spill them, at half the speed."""
    command = ["objdump", "-d", "-C", "--no-show-raw-insn", cpu._cpu.__file__]
    functions = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    named = (body for body in functions.split("\n\n") if "multiply_group<" in body.split("\n")[0])
    bodies = [body for body in named if "6, 4>" in body.split("\n")[0]]
    assert len(bodies) >= 5
    assert not any(re.search(r"%zmm\d+,.*\(%r[sb]p\)", body) for body in bodies)
