"""Runs backend `cuda` on the CPU: its own packer, launch arguments and kernel source."""

import ctypes
import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fastflow.backends.cuda import Cuda, compiler, driver

HERE = Path(__file__).parent
# machine.cpp jumps between stacks, which the fortified longjmp refuses.
FLAGS = ["-std=c++20", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
NATIVE = ["-march=native"] if platform.machine() == "x86_64" else []
CHECK_ACCESSES = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]


class KernelFault(Exception):
    """The kernel deadlocked, or broke a rule of the hardware."""


class _Launch(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_uint32 * 6), ("spans", ctypes.c_void_p))


class _Allocations(TorchFunctionMode):
    """Notes the tensors that a call allocates, and fills them with NaN."""

    def __init__(self, tensors):
        super().__init__()
        self.tensors = list(tensors)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" in function.__name__:
            result.view(torch.int32).fill_(-1)
            self.tensors.append(result)
        return result


class _Kernels:
    def __init__(self, library, allocations, seed, launched):
        self.library, self.allocations, self.seed = library, allocations, seed
        self.launched = launched

    def launch(self, job, launches):
        tensors = self.allocations.tensors
        bounds = [t.data_ptr() + offset for t in tensors for offset in (0, t.nbytes)]
        spans = (ctypes.c_void_p * len(bounds))(*bounds)
        for kernel, grid, threads, shared_bytes, turns in launches:
            job.turns = turns
            self.launched.append(kernel)
            numbers = (*grid, threads, shared_bytes, self.seed, len(tensors))
            launch = _Launch(numbers, ctypes.addressof(spans))
            function = getattr(self.library, f"launch_{kernel}")
            function.restype = ctypes.c_char_p
            if fault := function(ctypes.byref(launch), ctypes.byref(job)):
                raise KernelFault(f"{kernel}: {fault.decode()}")


class Emulator:
    def __init__(self, folder):
        self.folder, self.libraries, self.used = folder, {}, None
        self.machine = folder / "machine.o"
        self._compile("-O3", *NATIVE, "-c", HERE / "machine.cpp", "-o", self.machine)

    def _compile(self, *arguments):
        subprocess.run(["g++", *FLAGS, *arguments], check=True)

    def _library(self, variant, edit):
        if (variant, edit) not in self.libraries:
            folder = self.folder / str(len(self.libraries))
            folder.mkdir(exist_ok=True)
            texts = compiler.sources()
            del texts["ptx.cuh"]
            if edit:
                name, old, new = edit
                assert texts[name].count(old.encode()) == 1
                texts[name] = texts[name].replace(old.encode(), new.encode())
            for name, text in texts.items():
                (folder / name).write_bytes(text)
            options = ["-O1", f"-I{folder}", f"-I{HERE}", *CHECK_ACCESSES, *variant.defines()]
            self._compile(*options, "-c", HERE / "kernels.cpp", "-o", folder / "kernels.o")
            objects = folder / "kernels.o", self.machine
            self._compile("-shared", "-Wl,-Bsymbolic", *objects, "-o", folder / "kernels.so")
            self.libraries[variant, edit] = ctypes.CDLL(str(folder / "kernels.so"))
        return self.libraries[variant, edit]

    def run(self, program, features, logits, noise, *, processors=132, seed=0, edit=None):
        """`Cuda.run`. `edit` is a file, a text in it and what replaces that text."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver, "processors", lambda device: processors)
            backend = Cuda(program, torch.device("cpu"), "half")
            allocations = _Allocations([features, logits, noise, *backend.arrays.values()])

            def load(variant, index):
                self.used, self.launched = variant, []
                return _Kernels(self._library(variant, edit), allocations, seed, self.launched)

            patch.setattr(driver, "load", load)
            with allocations:
                return backend.run(features, logits, noise)[:2]
