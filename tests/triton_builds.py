"""Compiles Triton kernels for real GPUs, which needs none."""

import os
import subprocess
import sys


def shared_memory(kernel, types, constants, architecture):
    """In bytes. `types` are those of the arguments before the constants, pointers first."""
    import triton
    from triton.backends.compiler import GPUTarget

    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind[0] == "*"}
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options).metadata.shared


def without_the_interpreter(code, request):
    """What `code` prints. The interpreter, once chosen, holds for the whole process."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    return subprocess.check_output(
        [sys.executable, "-c", code], env=environment, cwd=request.config.rootpath
    )
