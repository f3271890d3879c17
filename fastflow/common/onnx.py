"""ONNX graphs that are safe to open, and sessions that share the process with torch."""

import ctypes
import os
import platform
import weakref
from functools import cache
from types import ModuleType
from typing import Any

import torch

OPSET = 18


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


def check_standard(proto: Any, what: str) -> None:
    """It may come from a stranger's file, so it gets no loops, plug-ins or other files."""
    graphs, extras = [proto.graph], ["functions"] * len(proto.functions)
    for graph in graphs:
        fields = [field for node in graph.node for field in node.attribute]
        graphs += [field.g for field in fields if field.HasField("g")]
        extras += [
            f"{node.domain}.{node.op_type}".lstrip(".")
            for node in graph.node
            if node.domain not in ("", "ai.onnx")
            or (node.op_type != "If" and any(f.HasField("g") or f.graphs for f in node.attribute))
        ]
        if graph.sparse_initializer or any(
            f.tensors or f.HasField("sparse_tensor") for f in fields
        ):
            extras.append("sparse tensors or lists of tensors")
        if any(t.external_data for t in (*graph.initializer, *(field.t for field in fields))):
            extras.append("the names of other files")
    if extras:
        raise ValueError(
            f"{what} holds more than standard operators and their weights: {extras[0]}"
        )


def from_program(program: torch.export.ExportedProgram, **names: Any) -> Any:
    """An `onnx.ModelProto`, by torch's exporter."""
    try:
        exported: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"the program has no ONNX form: {cause}") from error
    proto = exported.model_proto
    for part in (proto.graph, *proto.graph.node):
        part.ClearField("metadata_props")  # they name files of this machine
    return proto
