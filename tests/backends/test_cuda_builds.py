"""Compiles the CUDA kernels for Hopper, which needs no GPU, and checks the cache of cubins."""

import multiprocessing
import re
import subprocess
import sys

import pytest
import torch

from fastflow.backends.cuda import Cuda, compiler
from fastflow.backends.cuda.job import Variant, pad_state, pick_variant, plan
from fastflow.common.files import cache_folder

pytest.importorskip("cuda.bindings")

VARIANTS = sorted(
    {
        pick_variant(pad_state(state), rows, 132, unet)
        for state in range(2, Cuda.max_state + 1)
        for rows in (1, 10**6)
        for unet in (True, False)
    }
)
NARROW = Variant(8, 1)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_variant_compiles_without_spills_or_serialised_products(variant):
    # Where there is a driver, NVRTC may answer from the driver's cache without running ptxas.
    fresh = ["--no-cache"] if compiler.nvrtc_version() >= (13, 0) else []
    cubin, log = compiler.compile_cubin(compiler.sources(), compiler.options(variant) + fresh)
    assert cubin.startswith(b"\x7fELF")
    sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert sizes == ["0"] * 3 * len(plan(variant, 1, 1, 1, 1)), log
    # ptxas numbers its remarks on wgmma and setmaxnreg from C7500.
    assert not re.search(r"warning|serialized|\(C75\d\d\)", log), log
    if variant.consumers == 2:
        # With fewer, the consumers would wait for ever for the registers that they ask for.
        assert re.search(r"for solve\n.*\n.*Used 168 registers", log), log


def test_every_wait_for_a_barrier_can_end_in_a_trap(tmp_path):
    knobs = pytest.importorskip("triton.knobs")  # for the disassembler that it brings
    path = tmp_path / "head.cubin"
    path.write_bytes(compiler.cubin(NARROW))
    code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", path], text=True)
    # Each wait tries once, and then again in a loop that reads the clock.
    assert code.count("SR_CLOCKHI") >= code.count("TRYWAIT") / 2 > 20
    assert "BPT.TRAP" in code


def test_a_compiler_error_is_shown():
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compiler.compile_cubin(compiler.sources(), compiler.options(Variant(128, 2)))


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The flags of each compilation, by a compiler that takes no time."""
    calls = []

    def compile_cubin(texts, flags):
        calls.append(flags)
        return " ".join(flags).encode(), ""

    monkeypatch.setenv("FASTFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_cubin", compile_cubin)
    return calls


def test_a_variant_is_compiled_once(compiled, tmp_path):
    assert compiler.cubin(NARROW) == compiler.cubin(NARROW) == " ".join(compiled[0]).encode()
    assert len(compiled) == 1
    assert [path.suffix for path in (tmp_path / "cuda").iterdir()] == [".cubin"]


def test_the_key_has_the_options_the_sources_and_the_compiler(compiled, monkeypatch):
    assert compiler.cubin(NARROW) != compiler.cubin(Variant(8, 2))
    edited = {**compiler.sources(), "ring.cuh": b""}
    monkeypatch.setattr(compiler, "sources", lambda: edited)
    compiler.cubin(NARROW)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.cubin(NARROW)
    assert len(compiled) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: b"?" + entry[1:]],
    ids=["empty", "cut short", "changed"],
)
def test_a_damaged_entry_is_built_again(compiled, damage):
    cubin = compiler.cubin(NARROW)
    (path,) = cache_folder("cuda").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cubin(NARROW) == compiler.cubin(NARROW) == cubin
    assert len(compiled) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("damaged", [False, True])
def test_processes_that_race_leave_one_whole_entry(compiled, monkeypatch, damaged):
    if damaged:
        compiler.cubin(NARROW)
        next(cache_folder("cuda").iterdir()).write_bytes(b"?")
    context = multiprocessing.get_context("fork")
    all_missed = context.Barrier(4, timeout=30)

    def compile_cubin(texts, flags):
        all_missed.wait()
        return bytes(2**22), ""

    def fill():
        assert compiler.cubin(NARROW) == compiler.cubin(NARROW) == bytes(2**22)

    monkeypatch.setattr(compiler, "compile_cubin", compile_cubin)
    processes = [context.Process(target=fill) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    all_missed.abort()
    fill()
    assert len(list(cache_folder("cuda").iterdir())) == 1


def test_a_cache_that_cannot_be_written_only_warns(compiled, tmp_path):
    (tmp_path / "cuda").touch()
    with pytest.warns(UserWarning, match="set FASTFLOW_CACHE"):
        assert compiler.cubin(NARROW) == " ".join(compiled[0]).encode()


def test_the_cache_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FASTFLOW_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder("cuda") == tmp_path / "xdg/fastflow/cuda"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder("cuda") == tmp_path / ".cache/fastflow/cuda"


def test_importing_needs_no_bindings():
    block = "import sys, torch; sys.modules['cuda.bindings'] = None"
    subprocess.run([sys.executable, "-c", f"{block}; import fastflow.backends.cuda"], check=True)


def test_missing_says_what_is_missing(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Cuda.missing(gpu) == "torch finds no NVIDIA GPU"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "the model is on cpu" in Cuda.missing(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "B200")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    assert Cuda.missing(gpu) == "B200 is not a Hopper GPU (sm_90)"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert Cuda.missing(gpu) is None
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert Cuda.missing(gpu) == "the cuda-bindings package is not installed"
