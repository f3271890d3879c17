"""The checks of the cuDNN engine and its stem. Without a GPU they run small, on stand-ins."""

import pytest
import torch

from fastflow.backends import Triton
from fastflow.common import qualification
from fastflow.common.qualification import trials
from fastflow.engines.cudnn import qualify
from fastflow.engines.cudnn.stem import Stem
from tests.engines.test_gpu_engine import DEVICE, as_on_a_gpu  # noqa: F401

needs_triton = pytest.mark.skipif(Triton.missing(DEVICE) is not None, reason="needs Triton")


@pytest.fixture
def small(monkeypatch):
    sizes = {"SIDE": 16, "FULL": 3, "RAGGED": 2, "ODD_SIZES": ((9, 13), (7, 7))}
    for name, value in sizes.items():
        monkeypatch.setattr(qualify, name, value)
    preprocess = qualify.Preprocess(16, qualify.PREPROCESS.mean, qualify.PREPROCESS.std)
    monkeypatch.setattr(qualify, "PREPROCESS", preprocess)
    monkeypatch.setattr(trials, "REPEATS", 1)
    monkeypatch.setattr(trials, "ROUNDS", 1)
    with torch.no_grad():
        yield


def assert_right(found, jobs, timed):
    assert found.passed or "no faster" in found.reason, found.reason
    assert len(found.measurements) == jobs
    assert sum(row.seconds is not None for row in found.measurements) == timed
    assert all(0 < row.error < row.tolerance / 3 for row in found.measurements)


def test_the_engine_is_right_and_a_mix_up_of_images_is_not(small):
    jobs = list(qualify.engine_trials(DEVICE))
    assert_right(trials.examine(jobs, DEVICE), jobs=4, timed=2)
    mixed = jobs[1]._replace(run=lambda: [output.roll(1, 0) for output in jobs[1].run()])
    assert "its error" in trials.examine([mixed], DEVICE).reason


@needs_triton
def test_the_stem_is_right_and_one_wrong_pixel_is_not(small, monkeypatch):
    jobs = list(qualify.stem_trials(DEVICE))
    assert_right(trials.examine(jobs, DEVICE), jobs=6, timed=1)
    right = Stem.forward

    def forward(self, pixels):
        pooled = right(self, pixels)
        pooled[-1, :, -1, -1] = 0
        return pooled

    monkeypatch.setattr(Stem, "forward", forward)
    assert "its error" in trials.examine(jobs, DEVICE).reason


@pytest.mark.gpu
@pytest.mark.parametrize("check", [qualify.ENGINE, pytest.param(qualify.STEM, marks=needs_triton)])
def test_they_pass_on_a_real_card(check):
    found = qualification.verdict(check, DEVICE, wait=True)
    assert found.passed, found
