"""ONNX Runtime's sessions, set up to share the process with torch."""

import ctypes
import os
import platform
import weakref
from functools import cache
from types import ModuleType
from typing import Any

import torch


def onnxruntime() -> ModuleType:
    # Its wheels report to their maker unless this is set when they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def saturates() -> bool:
    """Without VNNI, x86's fastest int8 product is exact only for weights of 7 bits."""
    return platform.machine() == "x86_64" and not torch.cpu.get_capabilities()["avx512_vnni"]


def open_session(graph: bytes, threads: int) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # a failure is raised, and need not be printed too
    # Its threads would otherwise keep the cores busy while the head needs them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", str(int(saturates())))
    session = onnxruntime().InferenceSession(graph, options, ["CPUExecutionProvider"])
    if threads > 1:
        _threaded().add(session)
    return session


@cache
def _threaded() -> "weakref.WeakSet[Any]":
    """A forked child lacks these sessions' threads, and would wait for ever to close them."""
    sessions: weakref.WeakSet[Any] = weakref.WeakSet()

    def keep_open() -> None:
        for session in sessions:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=keep_open)
    return sessions
