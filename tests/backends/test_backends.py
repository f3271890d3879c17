"""Every backend, precision and instruction set against the float64 reference and a closed form."""

import copy
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import fastflow
from fastflow import backends
from fastflow.backends import cpu, triton
from fastflow.head.methods import METHODS
from tests.heads import random_inputs, random_model

GPU = torch.cuda.is_available()
# The worst element. A 16-bit path rounds each of five blocks to about 2**-11.
TOLERANCE = {"float32": 2e-5, "half": 2e-3}


@dataclass(frozen=True)
class Route:
    backend: str
    precision: str
    isa: str | None = None
    device: str = "cpu"

    def __str__(self):
        return "-".join(filter(None, vars(self).values()))

    def sample(self, model, features, logits, **options):
        with pytest.MonkeyPatch.context() as patch:
            if self.isa:
                patch.setattr(cpu._cpu, "instruction_sets", lambda: [self.isa])
            model = copy.deepcopy(model).to(self.device)
            result = fastflow.sample_features(
                model, features, logits, backend=self.backend, precision=self.precision, **options
            )
        assert (result.backend, result.precision) == (self.backend, self.precision)
        assert result.probs.device.type == self.device
        return result


# A bare checkout, as `make gpu-check` may run in, has no extension.
INSTRUCTION_SETS = [] if cpu.UNAVAILABLE else cpu._cpu.instruction_sets()
CPU_ROUTES = [Route("cpu", p, isa) for isa in INSTRUCTION_SETS for p in TOLERANCE]
TRITON_ROUTES = [Route("triton", p, device="cuda" if GPU else "cpu") for p in TOLERANCE]
ROUTES = [Route("torch", "float32"), *CPU_ROUTES, *TRITON_ROUTES]
ROUTES += [Route("torch", "float32", device="cuda")] if GPU else []
if backends.Cuda.missing(torch.device("cuda")) is None:
    ROUTES.append(Route("cuda", "half", device="cuda"))
every_route = pytest.mark.parametrize("route", ROUTES, ids=str)
cached_model = cache(random_model)


def check(route, model, images, n, **options):
    compare(route, model, *random_inputs(model, images), n, **options)


def compare(route, model, features, logits, n, slack=1, **options):
    result = route.sample(model, features, logits, n=n, **options)
    exact = fastflow.sample_features(model, features, logits, n, precision="float64", **options)
    assert result.unet and exact.unet
    assert result.draws.shape == (len(logits), n, model.space.width)
    assert result.draws.dtype == torch.float32
    tolerance = slack * TOLERANCE[route.precision]
    assert (result.probs.cpu() - exact.probs).abs().max() <= tolerance
    # An anchored head's draws are of the prototypes' size, which grows with the classes.
    size = max(1, exact.draws.abs().max())
    assert (result.draws.cpu() - exact.draws).abs().max() <= 2 * tolerance * size


@every_route
@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("solver, steps", [("single", None), ("euler", 3), ("heun", 2)])
def test_solvers(route, anchored, solver, steps):
    check(route, cached_model((2,), 37, anchored=anchored), 2, 7, solver=solver, steps=steps)


@every_route
@pytest.mark.parametrize("method", ["vp", "ve", "edm"])
@pytest.mark.parametrize("anchored", [True, False])
def test_diffusion_methods(route, method, anchored):
    model = cached_model((2, 3), 37, method=method, anchored=anchored)
    check(route, model, 1, 7, solver="euler", steps=3)


@every_route
@pytest.mark.parametrize("images, n", [(1, 1), (1, 99), (1, 101), (19, 1), (5, 13)])
def test_batch_shapes(route, images, n):
    check(route, cached_model((3,), 37), images, n)


@every_route
@pytest.mark.parametrize("sizes", [(11,), (17,), (128,), (2, 9), (2,) * 13, (4, 4, 4)], ids=str)
def test_state_widths(route, sizes):
    check(route, cached_model(sizes, 16), 2, 5, solver="heun", steps=1)


@every_route
@pytest.mark.parametrize("features", [1, 31, 33, 1280])
def test_feature_widths(route, features):
    check(route, cached_model((2,), features), 3, 4)


@every_route
def test_noise_for_each_image(route):
    check(route, cached_model((3,), 37), 3, 9, solver="euler", steps=2, noise="independent")


@pytest.mark.parametrize("route", CPU_ROUTES, ids=str)
def test_a_thousand_classes(route):
    check(route, cached_model((1000,), 16), 2, 7, solver="heun", steps=2)


@pytest.mark.parametrize("route", CPU_ROUTES, ids=str)
def test_more_images_than_a_block(route):
    check(route, cached_model((3,), 37), 600, 3, noise="independent")


@given(
    route=st.sampled_from(CPU_ROUTES),
    sizes=st.lists(st.integers(2, 20), min_size=1, max_size=3).map(tuple),
    features=st.integers(1, 100),
    images=st.integers(1, 70),
    n=st.integers(1, 70),
    threads=st.integers(1, 5),
)
def test_any_shape_on_any_threads(route, sizes, features, images, n, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(route, random_model(sizes, features), images, n)
    finally:
        torch.set_num_threads(before)


@st.composite
def jobs(draw):
    """A model, its inputs and options, from the ordinary to the absurd but finite."""
    sizes = draw(st.lists(st.integers(2, 42), min_size=1, max_size=3).map(tuple))
    method = draw(st.sampled_from(list(METHODS)))
    anchored = draw(st.booleans())
    model = random_model(sizes, draw(st.integers(1, 100)), method=method, anchored=anchored)
    images, n = draw(st.integers(1, 4)), draw(st.integers(1, 20))
    seed = draw(st.integers(0, 2**32))
    features, logits = random_inputs(model, images, seed)
    noise = torch.randn(images, n, sum(sizes), generator=torch.Generator().manual_seed(seed))

    def scaled(values, *factors):
        """Each image by a factor of its own, so that neighbours in a tile differ."""
        rows = st.lists(st.sampled_from(factors), min_size=images, max_size=images)
        return (values.movedim(0, -1) * torch.tensor(draw(rows))).movedim(-1, 0)

    features = scaled(features, 1, 0, -1, 1e-42, 1e-20, 1e-3, 1e4, 1e15)
    logits = scaled(logits, 1, 0, 1e-42, 30, 1e4, 1e30)
    if draw(st.booleans()):
        logits[0, draw(st.integers(0, sum(sizes) - 1))] = -torch.inf
    noise = scaled(noise, 1, 0, 1e-42, 1e-10, 2)
    # Heun's correction over so few steps of σ would multiply any rounding by thousands.
    solver = draw(st.sampled_from(["single", "euler", "heun"])) if method == "ccfm" else "euler"
    options = {"solver": solver, "steps": 1 if solver == "single" else draw(st.integers(1, 2))}
    return model, features, logits, n, options | {"noise": draw(st.sampled_from([noise, noise[0]]))}


@every_route
def test_any_shape_and_values(route):
    interpreted = route in TRITON_ROUTES and not GPU

    # Shrinking a failure would take minutes.
    @settings(max_examples=4 if interpreted else 25, phases=[Phase.generate])
    @given(jobs())
    def agrees(job):
        # Diffusion starts from states near 1,000, whose float32 rounding alone is 3e-5.
        compare(route, *job[:-1], slack=2, **job[-1])

    agrees()


@pytest.mark.parametrize(
    "tile", [triton.WIDE, triton.TALL, triton.SMALL, triton.DEEP, triton.SHORT], ids=str
)
@pytest.mark.parametrize("one_image", [True, False])
def test_every_triton_tile(monkeypatch, tile, one_image):
    monkeypatch.setattr(triton, "pick_tile", lambda *_: (tile, one_image))
    check(TRITON_ROUTES[1], cached_model((3,), 37), 2, tile.rows + 3, solver="euler", steps=2)


@every_route
@pytest.mark.parametrize("unet", [True, False])
def test_heun_reproduces_the_classifier_when_net_is_zero(route, unet, monkeypatch):
    # One large tile keeps Triton's interpreter quick.
    if not GPU:
        monkeypatch.setattr(triton, "pick_tile", lambda *_: (triton.Tile(1024, 256, 8, 1), True))
    prior = torch.tensor([[0.1, 0.25, 0.65]])
    model = fastflow.Model.from_features(4, ["a", "b", "c"])
    # The same bias for every class changes no softmax, but it makes the UNet run.
    torch.nn.init.constant_(model.head.out.bias, 0.5 * unet)
    result = route.sample(model, torch.randn(1, 4), prior.log(), n=1024, solver="heun")
    assert result.unet == unet
    assert (result.probs.cpu() - prior).abs().max() < 1e-6
    assert (result.votes.cpu() - prior).abs().max() < 0.015


@pytest.mark.parametrize(
    "classes, solver, steps", [(2, "heun", 18), (2, "euler", 100), (300, "heun", 18)]
)
def test_closed_form_across_solvers_and_classes(classes, solver, steps):
    prior = torch.full((1, classes), 0.2 / (classes - 1))
    prior[0, 1] = 0.8
    model = fastflow.Model.from_features(4, list(range(classes)))
    options = {"n": 4096, "solver": solver, "steps": steps}
    result = fastflow.sample_features(model, torch.randn(1, 4), prior.log(), **options)
    assert (result.votes - prior).abs().max() < 0.015


@every_route
def test_a_class_that_is_ruled_out_stays_out(route):
    logits = torch.tensor([[0.3, -torch.inf, 0.0]])
    model = cached_model((3,), 37)
    result = route.sample(model, torch.randn(1, 37), logits, n=8, solver="heun", steps=2)
    assert result.probs[0, 1] == 0 and result.draws.isfinite().all()


def assert_refused_or_nan(route, model, features, logits, error, match):
    if route.device == "cpu":
        with pytest.raises(error, match=match):
            route.sample(model, features, logits, n=5)
    else:
        result = route.sample(model, features, logits, n=5)
        assert result.probs[1].isnan().all() and result.labels[1] == -1


@every_route
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("name", ["features", "logits"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_row_never_gets_a_label(route, anchored, name, value):
    model = cached_model((2,), 37, anchored=anchored)
    inputs = dict(zip(("features", "logits"), random_inputs(model, 3), strict=True))
    inputs[name][1, 1] = value
    assert_refused_or_nan(route, model, *inputs.values(), ValueError, f"image 1: its {name}")


@every_route
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_never_gets_a_label(route):
    model = random_model((2,), 37)
    with torch.no_grad():
        for block in model.head.blocks:
            block.norm.weight *= 1e12
    assert_refused_or_nan(route, model, *random_inputs(model, 3), OverflowError, "overflowed")


@every_route
@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_weights_and_features_far_from_one(route, factor):
    model = random_model((2,), 37)
    with torch.no_grad():
        block = model.head.blocks[2]
        block.linear.weight *= factor
        block.linear.bias *= factor
        block.norm.running_mean *= factor
        block.norm.weight /= factor
    features, logits = random_inputs(model, 2)
    result = route.sample(model, features * 1e7, logits, n=5)
    exact = fastflow.sample_features(model, features * 1e7, logits, n=5, precision="float64")
    assert (result.probs.cpu() - exact.probs).abs().max() <= TOLERANCE[route.precision]


@pytest.mark.parametrize("route", CPU_ROUTES, ids=str)
@pytest.mark.parametrize("classes", [2, 41])  # with many, a batch shares its first product
def test_an_image_gets_the_same_bits_in_any_batch(route, classes):
    model = cached_model((classes,), 37)
    features, logits = random_inputs(model, 9)
    together = route.sample(model, features, logits, n=20, solver="heun", steps=2)
    alone = route.sample(model, features[4:5], logits[4:5], n=20, solver="heun", steps=2)
    assert torch.equal(together.draws[4:5], alone.draws)
    assert torch.equal(together.probs[4:5], alone.probs)


def test_auto_takes_the_fastest_backend_that_fits(monkeypatch):
    model = cached_model((2,), 37)
    inputs = random_inputs(model, 1)
    assert fastflow.sample_features(model, *inputs).backend == "cpu"
    assert fastflow.sample_features(model, *inputs, precision="float64").backend == "torch"
    monkeypatch.setattr(backends.cpu, "UNAVAILABLE", "no compiler")
    with pytest.warns(UserWarning, match="plain torch, as the cpu backend cannot run: no compiler"):
        assert fastflow.sample_features(copy.deepcopy(model), *inputs).backend == "torch"
    with pytest.raises(ValueError, match="'cpu' cannot run: no compiler"):
        fastflow.sample_features(copy.deepcopy(model), *inputs, backend="cpu")


def test_a_named_backend_raises_on_a_state_too_wide():
    model = cached_model((129,), 4)
    with pytest.raises(ValueError, match="up to 128 classes"):
        fastflow.sample_features(model, *random_inputs(model, 1), backend="triton")
