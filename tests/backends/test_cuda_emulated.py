"""The CUDA kernels, run on a model of the GPU and compared with the float64 reference."""

import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastflow.backends.cuda.job import Variant, plan, share_out
from tests.cuda_emulator import Emulator, KernelFault
from tests.cuda_emulator.cases import SKIPPING_TOLERANCE, assert_right, make_job, make_skipping_job

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
# One multiprocessor is crowded by any job of two tiles.
PROCESSORS = {1: 132, 2: 1}
each_schedule = pytest.mark.parametrize("consumers", [1, 2], ids=["latency", "throughput"])


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


def check(emulator, job, consumers=1, **options):
    draws, mean = emulator.run(*job, processors=PROCESSORS[consumers], **options)
    assert emulator.used.consumers == consumers
    assert_right(job, draws, mean)


@each_schedule
@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("solver, steps", [("single", None), ("euler", 3), ("heun", 2)])
def test_solvers(emulator, consumers, anchored, solver, steps):
    check(emulator, make_job((2,), 2, 67, solver, steps, anchored=anchored), consumers)


@pytest.mark.parametrize("method", ["vp", "ve", "edm"])
def test_diffusion(emulator, method):
    check(emulator, make_job((3,), 2, 5, "heun", 18, method=method))


@pytest.mark.parametrize(
    "images, n, consumers",
    [(1, 1, 1), (1, 99, 1), (1, 129, 1), (70, 1, 1), (70, 1, 2), (3, 101, 2), (2, 128, 2)],
)
@pytest.mark.parametrize("own_noise", [False, True])
def test_batch_shapes(emulator, images, n, consumers, own_noise):
    check(emulator, make_job((3,), images, n, "single", own_noise=own_noise), consumers)


@pytest.mark.parametrize(
    "sizes, variant",
    [
        ((3, 5), Variant(8, 2)),
        ((2, 9), Variant(16, 1)),
        ((3, 11), Variant(16, 2)),
        ((17,), Variant(32, 1)),
        ((2,) * 13, Variant(32, 2)),
        ((33, 2, 7), Variant(64, 1)),
        ((100,), Variant(128, 1)),
        ((128,), Variant(128, 1)),
    ],
    ids=str,
)
def test_state_widths(emulator, sizes, variant):
    # An anchored draw between two classes magnifies any rounding, the more so the more steps.
    check(emulator, make_job(sizes, 2, 35, "euler", 2), variant.consumers)
    check(emulator, make_job(sizes, 2, 35, "heun", 2, anchored=False), variant.consumers)
    assert emulator.used == variant


@pytest.mark.parametrize("width", [1, 255, 256, 257, 1280])
def test_feature_widths(emulator, width):
    check(emulator, make_job((2,), 3, 4, "single", width=width))


def test_an_image_gets_the_same_bits_in_any_batch_schedule_and_order_of_warps(emulator):
    program, features, logits, noise = make_job((2,), 5, 30)
    alone, _ = emulator.run(program, features[3:4], logits[3:4], noise)
    for seed in range(1, 4):
        together, _ = emulator.run(program, features, logits, noise, processors=1, seed=seed)
        assert torch.equal(together[3:4], alone)


@pytest.mark.parametrize(
    "sizes, n, processors, anchored",
    [((2,), 260, 6, True), ((3,), 280, 6, False), ((33, 2, 7), 130, 6, True)],
    ids=str,
)
def test_batches_that_take_turns_get_the_same_bits(emulator, sizes, n, processors, anchored):
    # Four batches, the last one ragged, on three clusters. A last turn is shorter than the others.
    job = make_job(sizes, 3, n, "euler", 5, anchored=anchored)
    in_turns = emulator.run(*job, processors=processors)
    assert emulator.launched.count("solve") > 2
    at_once = emulator.run(*job)
    assert emulator.launched.count("solve") == 1
    assert all(map(torch.equal, in_turns, at_once))


@each_schedule
@pytest.mark.parametrize("method, steps", [("ccfm", 1), ("ccfm", 3), ("edm", 6)])
def test_multirate(emulator, consumers, method, steps):
    job = make_job((2, 3), 2, 35, "multirate", steps, method=method)
    draws, mean = emulator.run(*job, processors=PROCESSORS[consumers])
    assert emulator.used.consumers == consumers
    assert_right(job, draws, mean)


def test_turns_do_not_lose_a_held_net(emulator):
    job = make_job((2, 3), 3, 260, "multirate", 5)
    in_turns = emulator.run(*job, processors=6)
    assert emulator.launched.count("solve") > 2
    assert all(map(torch.equal, in_turns, emulator.run(*job)))


def test_whole_waves_run_before_those_that_take_turns(emulator):
    job = make_job((2,), 7, 250, "euler", 3, anchored=False, own_noise=True)
    assert_right(job, *emulator.run(*job, processors=6))
    assert emulator.launched.count("solve") > 3


@settings(max_examples=300)
@given(st.integers(1, 500), st.integers(1, 101), st.integers(1, 72))
def test_each_batch_has_each_evaluation_once_and_in_order(batches, evaluations, wave):
    done = [0] * batches
    for clusters, turns in share_out(batches, evaluations, wave):
        before = done.copy()
        for turn in range(turns.first, turns.first + clusters):
            laps, place = divmod(turn, turns.batches)
            batch = turns.first_batch + place
            assert before[batch] == laps * turns.length < evaluations
            done[batch] = min(evaluations, before[batch] + turns.length)
    assert done == [evaluations] * batches


def test_a_nearly_empty_last_wave_does_not_cost_a_whole_one():
    # 400 batches on an H100's 66 clusters are 6.06 waves.
    _, *launches = plan(Variant(8, 2), 1024, 100, 36, 132)
    evaluations = sum(-(-each.grid[0] // 132) * each.turns.length for each in launches)
    assert evaluations / 36 < 6.15 and len(launches) <= 11


def test_a_class_that_is_ruled_out_stays_out(emulator):
    job = make_job((3,), 1, 8)
    job[2][0, 1] = -torch.inf
    draws, mean = emulator.run(*job)
    assert mean[0, 1] == 0
    assert_right(job, draws, mean)


@pytest.mark.parametrize("anchored", [True, False])
def test_a_bad_image_is_nan_and_spoils_no_other(emulator, anchored):
    program, features, logits, noise = make_job((2, 3), 9, 3, anchored=anchored, own_noise=True)
    features[1, 5], features[2, 0], features[3, 7] = torch.nan, torch.inf, 1e30
    logits[4, 1], logits[5, 4] = torch.nan, torch.inf
    # Too large for float16, in one draw.
    noise[6, 2, 0] = 1e6
    draws, mean = emulator.run(program, features, logits, noise)
    assert mean[1:7].isnan().all()
    good = [0, 7, 8]
    assert_right((program, features[good], logits[good], noise[good]), draws[good], mean[good])


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("unit", [0, 512, 768, 896, 1152])
def test_one_unit_that_overflows_at_the_last_evaluation_makes_the_mean_nan(
    emulator, anchored, unit
):
    program, *inputs = make_job((2,), 1, 3, anchored=anchored)
    shift = program.shift.clone()
    shift[-1, unit] = 1e5
    assert emulator.run(replace(program, shift=shift), *inputs)[1].isnan().all()


def check_skip(emulator, *arguments, **options):
    job, whole = make_skipping_job(*arguments, **options)
    assert_right(whole, *emulator.run(*job), SKIPPING_TOLERANCE)
    assert emulator.launched == ["anchor"]


@pytest.mark.parametrize(
    "method, solver, steps",
    [
        ("ccfm", "single", None),
        ("ccfm", "heun", 18),
        ("ccfm", "multirate", 6),
        *((m, "euler", 6) for m in ("vp", "ve", "edm")),
    ],
)
@pytest.mark.parametrize("own_noise", [False, True])
def test_the_anchor_alone(emulator, method, solver, steps, own_noise):
    check_skip(emulator, (2, 3), 3, 23, solver, steps, method=method, own_noise=own_noise)


@pytest.mark.parametrize(
    "sizes, images, n",
    [((2,), 1, 1), ((3,), 70, 1), ((2, 9), 2, 64), ((2,) * 13, 1, 101), ((33, 2, 7), 9, 5),
     ((128,), 2, 35)],
    ids=str,
)  # fmt: skip
def test_the_anchor_alone_in_any_shape(emulator, sizes, images, n):
    check_skip(emulator, sizes, images, n)


def test_the_anchor_alone_spoils_a_bad_image_and_no_other(emulator):
    (program, *inputs), (whole, *_) = make_skipping_job((2, 3), 9, 3, method="edm", own_noise=True)
    features, logits, noise = inputs
    features[1, 36], features[2, 0], features[3, 7] = torch.nan, torch.inf, -torch.inf
    logits[4, 1], logits[5, 4], noise[6, 2, 0] = torch.nan, torch.inf, 3e38
    logits[7, 2] = -torch.inf
    draws, mean = emulator.run(program, *inputs)
    assert mean[1:7].isnan().any(dim=1).all() and mean[7, 2] == 0
    good = [0, 7, 8]
    assert_right((whole, *(tensor[good] for tensor in inputs)), draws[good], mean[good])


@pytest.mark.parametrize(
    "edit, fault",
    [
        (("network.cuh", "release_trunk(TRUNK_2 + 1);", ""), "deadlock"),
        (("ring.cuh", "piece / STAGES % 2);", "1);"), "is read (while|before)"),
        (("network.cuh", "if (c > 1) release_trunk(TRUNK_1 + c - 2);",
          "if (c > 0) release_trunk(TRUNK_1 + c - 1);"), "while a product reads"),
        (("solve.cuh", "ptx::fence_async_proxy();", ""), "not fenced"),
        (("draw.cuh", "if (real) array", "array"), "out of bounds"),
        (("shared.cuh", "= 227 * 1024", "= 300 * 1024"), "out of bounds of shared"),
    ],
    ids=["no release", "wrong phase", "early release", "no fence", "past global", "past shared"],
)  # fmt: skip
def test_the_emulator_catches_a_broken_kernel(emulator, edit, fault):
    with pytest.raises(KernelFault, match=fault):
        emulator.run(*make_job((2,), 1, 5), edit=edit)
