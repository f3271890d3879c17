"""Backend `cuda` on a Hopper GPU."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastflow.backends.cuda import Cuda
from tests.cuda_emulator.cases import SKIPPING_TOLERANCE, assert_right, make_job, make_skipping_job

GPU = torch.device("cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(Cuda.missing(GPU)), reason=str(Cuda.missing(GPU))),
]
# One multiprocessor is crowded by any job of two tiles, and a million by none. With the card's
# own number, the batches of a large job's last waves take turns.
SCHEDULES = {"latency": 10**6, "throughput": 1, "own": None}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def prepare(job, schedule="latency"):
    program, *inputs = job
    backend = Cuda(program, GPU, "half")
    backend.processors = SCHEDULES[schedule] or backend.processors
    return backend, [tensor.to(GPU) for tensor in inputs]


def check(job, schedule):
    backend, inputs = prepare(job, schedule)
    assert_right(job, *backend.run(*inputs)[:2])


@each_schedule
@pytest.mark.parametrize("sizes", [(2,), (3, 11), (2,) * 13, (33, 2, 7), (128,)], ids=str)
def test_state_widths(schedule, sizes):
    check(make_job(sizes, 2, 35, "euler", 2), schedule)
    check(make_job(sizes, 3, 101, "heun", 18, anchored=False, own_noise=True), schedule)


@each_schedule
@pytest.mark.parametrize("method, steps", [("ccfm", 3), ("edm", 6)])
def test_multirate(schedule, method, steps):
    check(make_job((2, 3), 2, 35, "multirate", steps, method=method), schedule)


@each_schedule
@pytest.mark.parametrize("images, n", [(1, 1), (1000, 1), (400, 100)])
def test_batch_shapes(schedule, images, n):
    check(make_job((2,), images, n, "single", width=512), schedule)


@pytest.mark.parametrize("sizes", [(2,), (3, 11), (2,) * 13, (33, 2, 7), (128,)], ids=str)
def test_the_anchor_alone(sizes):
    job, whole = make_skipping_job(sizes, 2, 35)
    backend, inputs = prepare(job)
    assert_right(whole, *backend.run(*inputs)[:2], SKIPPING_TOLERANCE)


def test_a_full_card_gives_the_same_bits_every_time_and_in_every_schedule():
    job = make_job((2,), 1024, 100, "heun", 18)
    runs = [
        backend.run(*inputs)[0] for backend, inputs in (prepare(job, s) for s in [*SCHEDULES] * 3)
    ]
    assert all(torch.equal(runs[0], draws) for draws in runs[1:])


def test_a_bad_image_is_nan_and_spoils_no_other():
    backend, (features, logits, noise) = prepare(make_job((2,), 5, 3, own_noise=True))
    features[1, 0], logits[2, 1], noise[3, 2, 0] = torch.nan, torch.inf, 1e6
    mean = backend.run(features, logits, noise)[1]
    assert mean[1:4].isnan().all() and mean[[0, 4]].isfinite().all()


def test_it_runs_on_the_current_stream():
    job = make_job((2,), 3, 20)
    backend, (features, *rest) = prepare(job)
    backend.run(features, *rest)
    late, side = torch.full_like(features, torch.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        # On any other stream, the kernels would start before their features are there.
        torch.cuda._sleep(10**8)
        draws, mean, _ = backend.run(late.copy_(features), *rest)
    side.synchronize()
    assert_right(job, draws, mean)


@each_schedule
def test_a_graph_replays_it_on_new_inputs(schedule):
    job = make_job((2,), 3, 50)
    backend, inputs = prepare(job, schedule)
    static = [torch.zeros_like(tensor) for tensor in inputs]
    backend.run(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        draws, mean, _ = backend.run(*static)
    for slot, tensor in zip(static, inputs, strict=True):
        slot.copy_(tensor)
    graph.replay()
    assert_right(job, draws, mean)


def test_new_threads_can_share_a_backend():
    backend, (features, logits, noise) = prepare(make_job((2,), 16, 20))
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(
            lambda f, z: backend.run(f, z, noise)[0], features.split(1), logits.split(1)
        )
        assert torch.equal(torch.cat(list(parts)), backend.run(features, logits, noise)[0])


def run_every_schedule():
    for schedule in ("latency", "throughput"):
        for sizes in ((2,), (17,), (100,)):
            check(make_job(sizes, 2, 35, "euler", 2), schedule)
    test_the_anchor_alone((33, 2, 7))
    backend, inputs = prepare(make_job((2,), 3, 260, "euler", 5))
    backend.processors = 6  # four batches take turns on three clusters
    assert backend.run(*inputs)[0].isfinite().all()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, request, monkeypatch):
    # Inside one of torch's pooled allocations, an access out of bounds would go unseen.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    code = f"from {__name__} import run_every_schedule; run_every_schedule()"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable]
    subprocess.run([*command, "-c", code], cwd=request.config.rootpath, check=True)
