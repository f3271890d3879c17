"""Many calls from many threads, and long calls that the user gives up on."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import fastflow
from fastflow.common.weight_cache import weight_cache
from fastflow.sampler.plans import plan
from tests.heads import random_inputs, random_model


def test_eight_threads_get_right_answers_in_flat_memory():
    model = random_model((3,), 37)
    features, logits = random_inputs(model, 40)
    noise = torch.randn(24, 3)
    solvers = [{"solver": "single"}, {"solver": "euler", "steps": 2}]
    # A draw has the same bits in any batch, so one large call holds every answer.
    expected = [
        fastflow.sample_features(model, features, logits, 24, noise=noise, **solver).draws
        for solver in solvers
    ]

    def call(seed):
        rng = random.Random(seed)
        first, n, solver = rng.randrange(40), rng.randint(1, 24), rng.randrange(2)
        rows = slice(first, first + rng.choice([1, 1, 1, 2, 2, 3, 4, rng.randint(1, 40)]))
        result = fastflow.sample_features(
            model, features[rows], logits[rows], n, noise=noise[:n], **solvers[solver]
        )
        assert torch.equal(result.draws, expected[solver][rows, :n])

    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, 10_000, 1000):
            list(pool.map(call, range(start, start + 1000)))
            sizes.append(psutil.Process().memory_info().rss)
    # Half a kilobyte for each call.
    assert sizes[-1] - sizes[1] < 4e6, sizes


def seconds_to_stop(call):
    """Of this process's own processor time, which a busy machine does not stretch."""
    sent = []

    def press():
        sent.append(time.process_time())
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, press)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
        stopped = time.process_time()
        time.sleep(0.1)
        assert time.process_time() - stopped < 0.08 * torch.get_num_threads(), "the work goes on"
        return (stopped - sent[0]) / torch.get_num_threads()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    "images, n, steps", [(10**5, 100, 18), (1, 10**7, 18), (1, 256, 4000)], ids=str
)
def test_ctrl_c_stops_a_long_call(backend, images, n, steps):
    model = random_model((2,), 8)
    inputs = random_inputs(model, images)
    plan(
        weight_cache(model.head), "heun", steps, backend, "auto"
    )  # so that the signal finds the solver running
    options = {"solver": "heun", "backend": backend, "keep_draws": False}

    def call(n, steps, rows=slice(None)):
        given = (tensor[rows] for tensor in inputs)
        return fastflow.sample_features(model, *given, n, steps=steps, **options).probs

    before = call(10, 2, slice(1))
    assert seconds_to_stop(lambda: call(n, steps)) < 1
    assert torch.equal(call(10, 2, slice(1)), before)


def test_a_call_long_enough_to_listen_gives_the_same_bits():
    model = random_model((2,), 8)
    backend = plan(weight_cache(model.head), "heun", 200, "cpu", "auto").backend
    inputs, noise = random_inputs(model, 1), torch.randn(256, 2)
    parts = [backend.run(*inputs, part)[0] for part in noise.split(128)]
    assert torch.equal(backend.run(*inputs, noise)[0], torch.cat(parts, dim=1))
