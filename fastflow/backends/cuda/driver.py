"""Loads and launches the kernels through the CUDA driver."""

from collections.abc import Iterable
from ctypes import addressof, c_void_p
from typing import Any

import torch

from fastflow.backends.cuda import compiler
from fastflow.backends.cuda.job import Job, Launch, Variant, plan
from fastflow.common.locks import Lock


def _checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which returns its status first."""
    if returned[0]:
        raise RuntimeError(f"backend 'cuda': the driver returned {returned[0].name}")
    return returned[-1]


class Kernels:
    """One variant on one device. It stays loaded, since a CUDA graph may refer to it."""

    def __init__(self, variant: Variant, index: int) -> None:
        from cuda.bindings import driver

        self.api, self.index = driver, index
        cubin = compiler.cubin(variant)
        _checked(driver.cuInit(0))
        # The primary context is the one that torch uses.
        device = _checked(driver.cuDeviceGet(index))
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.functions = {}
        _checked(driver.cuCtxPushCurrent(self.context))
        try:
            module = _checked(driver.cuModuleLoadData(cubin))
            for launch in plan(variant, 1, 1, 1, 1):
                function = _checked(driver.cuModuleGetFunction(module, launch.kernel.encode()))
                _checked(driver.cuFuncSetAttribute(function, limit, launch.shared_bytes))
                self.functions[launch.kernel] = function
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, job: Job, launches: Iterable[Launch]) -> None:
        """On torch's current stream. The driver copies `job` before this returns."""
        api = self.api
        # `torch.cuda.current_stream` builds an object, which takes as long as a launch.
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        arguments = c_void_p(addressof(job))
        # This thread may have another device's context, or none yet.
        _checked(api.cuCtxPushCurrent(self.context))
        try:
            for kernel, grid, threads, shared_bytes, turns in launches:
                job.turns = turns
                shape = (*grid, 1, threads, 1, 1, shared_bytes)
                function = self.functions[kernel]
                _checked(api.cuLaunchKernel(function, *shape, stream, addressof(arguments), 0))
        finally:
            api.cuCtxPopCurrent()


_loaded: dict[tuple[Variant, int], Kernels] = {}
_loading = Lock()


def load(variant: Variant, index: int) -> Kernels:
    key = variant, index
    if key not in _loaded:
        with _loading:
            if key not in _loaded:
                _loaded[key] = Kernels(variant, index)
    return _loaded[key]


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
