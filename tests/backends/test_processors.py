"""One x86 build serves every x86 processor. qemu stands in for the old ones, and has no AVX-512."""

import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastflow import _cpu
from tests.backends.test_cpu_extension import sampler_arguments
from tests.heads import random_inputs, random_model

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


def run_on(processor, code, given=b""):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    start = f"import pickle, sys; sys.path.append({str(Path(_cpu.__file__).parent)!r}); import _cpu"
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", f"{start}; {code}"]
    return subprocess.check_output(command, input=given)


def test_a_processor_with_no_avx2_gets_no_kernel():
    assert run_on("Nehalem", "print(_cpu.instruction_sets())") == b"[]\n"


def test_a_processor_with_no_avx512_runs_avx2():
    model = random_model((2, 3), 37)
    _, *arguments = sampler_arguments(model).values()
    inputs = [*(t.numpy() for t in random_inputs(model, 2)), np.eye(7, 5, dtype=np.float32), 1]
    code = (
        "arguments, inputs = pickle.load(sys.stdin.buffer); (isa,) = _cpu.instruction_sets(); "
        "pickle.dump(_cpu.Sampler(isa, *arguments).run(*inputs)[0], sys.stdout.buffer)"
    )
    found = pickle.loads(run_on("Haswell", code, pickle.dumps((arguments, inputs))))
    np.testing.assert_allclose(found, _cpu.Sampler("avx2", *arguments).run(*inputs)[0], atol=1e-5)


@pytest.mark.parametrize("isa, flag", [("avx512", "avx512bw"), ("avx512vnni", "avx512_vnni")])
def test_the_backends_tests_cover_avx512(isa, flag):
    if flag not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor has no {flag}, so that build is compiled and not run")
    assert isa in _cpu.instruction_sets()
