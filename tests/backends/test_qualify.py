"""The checks of the GPU backends, and what `auto` makes of them."""

import subprocess
import sys

import pytest
import torch

from fastflow import backends
from fastflow.backends import CHECKS, Cuda, Reference, Triton, qualify
from fastflow.common import qualification
from fastflow.common.qualification import trials

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
interpreted = pytest.mark.skipif(
    Triton.missing(CPU) is not None, reason="needs Triton's interpreter"
)


@pytest.fixture
def passing(monkeypatch):
    """The checks that pass, on a card where both kernels could run."""
    checks = set()
    for backend in CHECKS:
        monkeypatch.setattr(backend, "missing", lambda device: None)
    monkeypatch.setattr(qualification, "passed", lambda check, device, wait: check in checks)
    for name in ("_kernels", "_kernel_unfit"):
        monkeypatch.setattr(backends, name, getattr(backends, name).__wrapped__)
    return checks


def test_auto_takes_triton_only_in_a_precision_that_passed(passing):
    assert backends.choose("auto", "auto", GPU, 2) == (Reference, "float32")
    passing |= {CHECKS[Triton]["half"], CHECKS[Cuda]["half"]}
    assert backends.choose("auto", "auto", GPU, 2) == (Triton, "half")
    assert backends.choose("auto", "float32", GPU, 2) == (Reference, "float32")
    assert backends.choose("auto", "auto", GPU, 129) == (Reference, "float32")
    assert backends.choose("auto", "auto", CPU, 2)[0] is not Triton
    passing.add(CHECKS[Triton]["float32"])
    assert backends.choose("auto", "float32", GPU, 2) == (Triton, "float32")


def test_a_named_backend_needs_no_check(passing):
    assert backends.choose("triton", "auto", GPU, 2) == (Triton, "half")
    assert backends.choose("cuda", "auto", GPU, 2) == (Cuda, "half")


def test_a_model_on_the_cpu_starts_nothing():
    code = """
import sys, psutil, torch
from fastflow import backends
backends.choose("auto", "auto", torch.device("cpu"), 2, wait=True)
assert "triton" not in sys.modules and not psutil.Process().children()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_source_of_a_check_exists():
    for check in (check for own in CHECKS.values() for check in own.values()):
        assert all(qualification._files(name) for name in {*check.sources} - {"triton"})


@pytest.fixture
def quick(monkeypatch):
    """Jobs of up to three images and three draws."""
    monkeypatch.setattr(trials, "REPEATS", 1)
    monkeypatch.setattr(trials, "ROUNDS", 1)
    jobs = [job._replace(n=3, load=6 * bool(job.load)) for job in qualify.JOBS]
    monkeypatch.setattr(qualify, "JOBS", jobs)
    monkeypatch.setattr(qualify, "_processors", lambda device: 1)


@interpreted
@pytest.mark.parametrize("precision", Triton.precisions)
def test_the_interpreter_is_right_and_too_slow(quick, precision):
    if precision == "float32":  # whose small tiles take the interpreter four times as long
        del qualify.JOBS[1:]
    found = trials.examine(qualify.trials(CPU, "triton", precision), CPU)
    assert "no faster" in found.reason and len(found.measurements) == len(qualify.JOBS)
    assert all(0 < row.error < row.tolerance / 3 for row in found.measurements)


@pytest.mark.parametrize("fault", ["a dead unit", "one image's noise", "the anchor alone"])
def test_a_subtle_fault_is_found(quick, monkeypatch, fault):
    def init(self, program, device, precision):
        self.reference = Reference(program, device, "float32")
        if fault == "a dead unit" and program.unet:
            self.reference.program.hidden_weights[2][-1] = 0
        if fault == "the anchor alone" and not program.unet:
            self.reference.program.inverse_temperature.mul_(1.005)

    def run(self, features, logits, noise):
        shared = noise[0] if fault == "one image's noise" and noise.ndim == 3 else noise
        return self.reference.run(features, logits, shared)

    monkeypatch.setattr(Triton, "__init__", init)
    monkeypatch.setattr(Triton, "run", run)
    assert "its error" in trials.examine(qualify.trials(CPU, "triton", "half"), CPU).reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "precision"), [(b, p) for b in CHECKS for p in b.precisions], ids=str
)
def test_the_kernels_pass_on_a_real_card(backend, precision):
    if reason := backend.missing(GPU):
        pytest.skip(reason)
    found = qualification.verdict(CHECKS[backend][precision], GPU, wait=True)
    assert found.passed, found
    if backend in backends.AUTO:
        assert backends.choose("auto", precision, GPU, 2) == (backend, precision)
