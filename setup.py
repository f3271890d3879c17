"""Builds the C++ sampler with ninja. It needs pybind11's headers, and neither torch nor CUDA."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from ninja.ninja_syntax import Writer, escape
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("csrc/cpu")
AVX512 = "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"
# kernel.cpp is compiled once for each of these, and the processor picks one at run time.
X86 = {"avx2": "-mfma -mavx2", "avx512": AVX512, "avx512vnni": f"{AVX512} -mavx512vnni"}
INSTRUCTION_SETS = {"x86_64": X86, "aarch64": {"neon": ""}}
# No -ffast-math: the kernels rely on NaN to carry an overflow to the caller.
FLAGS = " ".join((SOURCES / "compile_flags.txt").read_text().split())


class NinjaBuild(build_ext):
    def build_extension(self, ext):
        if platform.machine() not in INSTRUCTION_SETS:
            raise CompileError(f"no kernels for {platform.machine()}")
        folder = Path(self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        includes = [f"-isystem{p}" for p in (pybind11.get_include(), sysconfig.get_path("include"))]
        units = {"module": ("module", shlex.join(includes))}
        if platform.machine() == "x86_64":  # the classifier's kernels
            units["engine-bindings"] = ("engine/bindings", shlex.join(includes))
            units["engine-network"] = ("engine/network", "")
            for isa, flags in X86.items():
                units[f"engine-{isa}"] = ("engine/kernels", f"{flags} -DISA={isa}")
        units |= {name: (name, "") for name in ("sampler", "pairs")}
        for isa, flags in INSTRUCTION_SETS[platform.machine()].items():
            units[isa] = ("kernel", f"{flags} -DISA={isa}")

        compiler = escape(
            f"{os.environ.get('CXX', 'c++')} {FLAGS} {os.environ.get('CXXFLAGS', '')}"
        )
        with (folder / "build.ninja").open("w") as file:
            writer = Writer(file)
            compile_command = f"{compiler} $flags -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", compile_command, depfile="$out.d", deps="gcc")
            writer.rule("link", f"{compiler} -shared $in -o $out")
            for name, (source, flags) in units.items():
                path = str(SOURCES.resolve() / f"{source}.cpp")
                writer.build(f"{name}.o", "compile", path, variables={"flags": escape(flags)})
            writer.build(str(target), "link", [f"{name}.o" for name in units])
        if subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=False).returncode:
            raise CompileError("the C++ sampler did not compile")


files = sorted(str(path) for path in SOURCES.rglob("*") if path.is_file())
setup(
    # Optional: without a compiler the package still installs, and `fastflow info` says so.
    ext_modules=[Extension("fastflow._cpu", files, optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
