"""Compiles the Triton kernel for real GPUs, which needs none, and checks that it fits them."""

import sysconfig
from unittest import mock

import pytest
import torch

from fastflow.backends import triton as backend
from fastflow.backends.triton import Triton
from tests.cuda_emulator.cases import assert_right, make_job, make_skipping_job
from tests.triton_builds import SHARED_BYTES, Cramped, Loader, without_the_interpreter

triton = pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The bytes that a thread may spill, by architecture, classes, precision, images and draws. Each
# tile is here where it is most used, and where it needs the most memory.
SPILLS = {
    (90, 2, "half", 1024, 100): 320,
    (90, 2, "half", 64, 100): 250,
    (90, 32, "half", 1024, 100): 600,
    (90, 32, "half", 10_000, 1): 400,
    (80, 2, "half", 1024, 100): 200,
    (86, 32, "half", 10_000, 1): 850,
    (89, 128, "half", 1, 1): 64,
    (86, 128, "float32", 1, 1): 1200,
    (100, 2, "half", 1024, 100): 600,
    (120, 2, "half", 1024, 100): 320,
    # With a net that is held.
    (90, 2, "half", 1024, 100, True, "multirate"): 320,
    (90, 32, "half", 1024, 100, True, "multirate"): 800,
    (86, 32, "half", 10_000, 1, True, "multirate"): 400,
    (100, 2, "half", 1024, 100, True, "multirate"): 600,
    # Without the UNet.
    (80, 2, "half", 1024, 100, False): 0,
    (90, 26, "float32", 1, 1, False): 0,
    (120, 128, "half", 1, 100, False): 0,
}


def spilled(architecture, classes, precision, images, n, unet=True, solver="single"):
    from fastflow.kernels import head

    shape = (classes,), images, n
    program, *inputs = make_job(*shape, solver) if unet else make_skipping_job(*shape)[0]
    launcher = Triton(program, torch.device("cpu"), precision)
    launcher.hardware = (132, SHARED_BYTES[architecture])
    with mock.patch.object(head, "solve", Loader(head.solve, architecture)) as loader:
        launcher.run(*inputs)
    return loader.spilled


def test_every_gpu_gets_a_tile_that_fits_and_spills_little(request):
    found = without_the_interpreter(spilled, SPILLS, request)
    assert {case: size for case, size in found.items() if size > SPILLS[case]} == {}


def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one_and_is_not_tried_again(monkeypatch):
    from fastflow.kernels import head

    program, *inputs = job = make_job((3,), 2, 33, "single")
    launcher, cramped = Triton(program, DEVICE, "half"), Cramped(head.solve, "rows", 32)
    launcher.hardware, inputs = (1, SHARED_BYTES[100]), [tensor.to(DEVICE) for tensor in inputs]
    monkeypatch.setattr(head, "solve", cramped)
    for _ in range(2):
        assert_right(job, *launcher.run(*inputs)[:2])
    assert cramped.tried == [128, 64, 32, 32]
    cramped.limit = 0
    with pytest.raises(triton.OutOfResources):
        launcher.run(*inputs)


@pytest.fixture
def missing(monkeypatch):
    """What is missing beside an Ampere GPU, in a process that has not asked before."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))

    def afresh():
        backend._missing_tools.cache_clear()
        return Triton.missing(torch.device("cuda"))

    yield afresh
    backend._missing_tools.cache_clear()


def test_missing_names_the_c_compiler_and_the_headers(missing, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "C compiler, and gcc or clang is not" in missing()
    (tmp_path / "clang").touch(0o755)
    assert "C headers" in missing()
    (tmp_path / "Python.h").touch()
    assert missing() is None
    monkeypatch.setenv("CC", "no-such-compiler")
    assert Triton.missing(torch.device("cuda")) is None  # it does not look at every call
    assert "no-such-compiler is not" in missing()
