"""What the real cuda-bindings hand to the driver, seen from a libcuda that only takes notes."""

import ctypes
import shutil
import subprocess
import sys
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint, c_void_p

import pytest
import torch

from fastflow.backends.cuda import compiler, driver
from fastflow.backends.cuda.job import Job, Variant, plan

pytest.importorskip("cuda.bindings")

LIBCUDA = """
extern "C" {
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, void*) {
  *function = find(name);
  return 0;
}
}
"""
DEVICE, CONTEXT, MODULE, STREAM = 3, 0x1000, 0x2000, 0x7F00_0000_3000
FUNCTIONS = {b"condition": 0x4000, b"solve": 0x5000}
OUT_OF_RESOURCES = 701


class Notes:
    """The driver's functions, with their C signatures."""

    def __init__(self):
        self.contexts, self.limits, self.launches, self.modules, self.status = [], {}, [], [], 0
        self.functions = {
            b"cuInit": self._function(lambda flags: None, c_uint),
            b"cuDeviceGet": self._function(self._device, c_void_p, c_int),
            b"cuDevicePrimaryCtxRetain": self._function(self._retain, c_void_p, c_int),
            b"cuCtxPushCurrent": self._function(self.contexts.append, c_void_p),
            b"cuCtxPopCurrent": self._function(self._pop, c_void_p),
            b"cuModuleLoadData": self._function(self._load, c_void_p, c_char_p),
            b"cuModuleGetFunction": self._function(self._get, c_void_p, c_void_p, c_char_p),
            b"cuFuncSetAttribute": self._function(self._set, c_void_p, c_int, c_int),
            b"cuLaunchKernel": self._function(
                self._launch, c_void_p, *[c_uint] * 7, *[c_void_p] * 3
            ),
        }
        self.find = CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self.functions.get(name), c_void_p).value
        )

    def _function(self, body, *types):
        return CFUNCTYPE(c_int, *types)(lambda *arguments: body(*arguments) or 0)

    def _device(self, out, index):
        c_int.from_address(out).value = index

    def _retain(self, out, device):
        c_void_p.from_address(out).value = CONTEXT + device

    def _pop(self, out):
        c_void_p.from_address(out).value = self.contexts.pop()

    def _load(self, out, image):
        self.modules.append((image, *self.contexts))
        c_void_p.from_address(out).value = MODULE

    def _get(self, out, module, name):
        c_void_p.from_address(out).value = FUNCTIONS[name] + module - MODULE

    def _set(self, function, attribute, value):
        self.limits[function, attribute] = value

    def _launch(self, *arguments):
        *leading, parameters, extra = arguments
        job = ctypes.string_at(c_void_p.from_address(parameters).value, ctypes.sizeof(Job))
        self.launches.append((*leading, job, extra, *self.contexts))
        return self.status


def check_calls(library):
    notes = Notes()
    c_void_p.in_dll(ctypes.CDLL(library), "find").value = ctypes.cast(notes.find, c_void_p).value
    compiler.cubin = lambda variant: b"cubin\0"
    torch._C._cuda_getCurrentRawStream = {DEVICE: STREAM}.get
    variant, job, context = Variant(8, 2), Job(images=33, table=0x7F00_0000_0010), CONTEXT + DEVICE

    kernels = driver.load(variant, DEVICE)
    assert driver.load(variant, DEVICE) is kernels
    assert notes.modules == [(b"cubin", context)]
    # Attribute 8 is the limit on dynamic shared memory.
    assert notes.limits[FUNCTIONS[b"solve"], 8] == 232448
    before, after = bytes(job), bytes(Job(images=33, table=job.table, turns=(0, 0, 13, 36)))
    kernels.launch(job, plan(variant, 33, 100, 36, 132))
    assert notes.launches == [
        (FUNCTIONS[b"condition"], 2, 10, 1, 256, 1, 1, 16384, STREAM, before, None, context),
        (FUNCTIONS[b"solve"], 26, 1, 1, 384, 1, 1, 232448, STREAM, after, None, context),
    ]
    notes.status = OUT_OF_RESOURCES
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        kernels.launch(job, plan(variant, 1, 1, 1, 132))
    assert notes.contexts == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead")
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_launches_reach_the_driver_whole_and_in_the_devices_context(tmp_path, request):
    library = tmp_path / "libcuda.so.1"
    build = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc++", "-", "-o", library]
    subprocess.run(build, input=LIBCUDA.encode(), check=True)
    # A library, once loaded, stays for the whole process.
    code = f"from {__name__} import check_calls; check_calls({str(library)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, check=True)
