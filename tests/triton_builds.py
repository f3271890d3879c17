"""Compiles Triton kernels for real GPUs, which needs none."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys

# By compute capability.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
SHARED_BYTES |= dict.fromkeys((86, 89, 120), 99 * 1024)
TENSOR_MEMORY_COLUMNS = 512


class Loader:
    """Stands in for a kernel. A launch compiles it, and refuses it as a GPU of this kind would."""

    def __init__(self, kernel, architecture):
        self.kernel, self.architecture, self.spilled = kernel, architecture, None

    def __getitem__(self, grid):
        return self._load

    def _load(self, *arguments, num_warps, num_stages, **constants):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        types = [mangle_type(argument) for argument in arguments]
        aligned = {(i,): [["tt.divisibility", 16]] for i, t in enumerate(types) if t[0] == "*"}
        types += ["constexpr"] * len(constants)
        named = zip(self.kernel.arg_names, arguments, strict=False)
        constants |= {name: None for name, argument in named if argument is None}
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
        target = GPUTarget("cuda", self.architecture, 32)
        with contextlib.redirect_stdout(io.StringIO()) as report:
            options = {"num_warps": num_warps, "num_stages": num_stages}
            needs = triton.compile(source, target, options).metadata
        for needed, limit, what in (
            (needs.shared, SHARED_BYTES[self.architecture], "shared memory"),
            (needs.tmem_size or 0, TENSOR_MEMORY_COLUMNS, "tensor memory"),
        ):
            if needed > limit:
                raise triton.OutOfResources(needed, limit, what)
        self.spilled = int(re.search(r"(\d+) bytes spill stores", report.getvalue())[1])


class Cramped:
    """A kernel on a GPU that has no room for it once `option` is over `limit`."""

    def __init__(self, kernel, option, limit):
        self.kernel, self.option, self.limit, self.tried = kernel, option, limit, []

    def __getitem__(self, grid):
        import triton

        def launch(*arguments, **options):
            self.tried.append(options[self.option])
            if self.tried[-1] > self.limit:
                raise triton.OutOfResources(self.tried[-1], self.limit, self.option)
            self.kernel[grid](*arguments, **options)

        return launch


def without_the_interpreter(function, cases, request):
    """What `function` returns for each case. The interpreter, once chosen, holds for a process."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= {"TRITON_DUMP_PTXAS_LOG": "1", "TRITON_ALWAYS_COMPILE": "1"}
    code = (
        f"import json; from {function.__module__} import {function.__name__} as function\n"
        f"print(json.dumps([function(*case) for case in {list(cases)}]))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, cwd=request.config.rootpath
    )
    return dict(zip(cases, json.loads(output), strict=True))
