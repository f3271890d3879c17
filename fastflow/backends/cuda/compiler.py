"""Compiles csrc/cuda with NVRTC, and keeps the cubins on disk."""

import hashlib
import warnings
from contextlib import suppress
from importlib.resources import files
from typing import Any

from fastflow.backends.cuda.job import Variant
from fastflow.common.files import atomic, cache_folder

MAIN = "head.cu"
_DIGEST_BYTES = hashlib.sha256().digest_size


def sources() -> dict[str, bytes]:
    paths = sorted(files("fastflow.cuda_sources").iterdir(), key=lambda path: path.name)
    return {path.name: path.read_bytes() for path in paths if path.name.endswith((".cu", ".cuh"))}


def options(variant: Variant) -> list[str]:
    # Above -O1, ptxas moves arithmetic across the waits for barriers until registers spill.
    ptxas = ["--ptxas-options=-O1", "--ptxas-options=-v"]
    return ["--gpu-architecture=sm_90a", "--std=c++17", *ptxas, *variant.defines()]


def _nvrtc(name: str, *arguments: object) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results


def nvrtc_version() -> tuple[int, ...]:
    return tuple(_nvrtc("nvrtcVersion"))


def compile_cubin(texts: dict[str, bytes], flags: list[str]) -> tuple[bytes, str]:
    """The cubin, and the log with ptxas's report. It needs no GPU."""
    names = [name.encode() for name in texts]
    headers = len(texts), list(texts.values()), names
    (program,) = _nvrtc("nvrtcCreateProgram", texts[MAIN], MAIN.encode(), *headers)

    def fetch(what: str) -> bytes:
        buffer = bytearray(*_nvrtc(f"nvrtcGet{what}Size", program))
        _nvrtc(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    def log() -> str:
        return fetch("ProgramLog").decode(errors="replace").rstrip("\0")

    try:
        _nvrtc("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        return fetch("CUBIN"), log()
    except RuntimeError as error:
        raise RuntimeError(f"backend 'cuda' did not compile: {error}\n{log()}") from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def cubin(variant: Variant) -> bytes:
    """From the cache if it is there and whole. An entry is a cubin followed by its digest."""
    texts, flags = sources(), options(variant)
    key = hashlib.sha256(repr((texts, flags, nvrtc_version())).encode()).hexdigest()
    path = cache_folder("cuda") / f"{key[:32]}.cubin"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry == _seal(entry[:-_DIGEST_BYTES]):
            return entry[:-_DIGEST_BYTES]
    binary, _ = compile_cubin(texts, flags)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as draft:
            draft.write_bytes(_seal(binary))
    except OSError as error:
        warnings.warn(
            f"cannot cache the CUDA kernel ({error}), so every process will compile it again: "
            "set FASTFLOW_CACHE to a folder that can be written",
            stacklevel=2,
        )
    return binary


def _seal(binary: bytes) -> bytes:
    return binary + hashlib.sha256(binary).digest()
