"""A classifier that exists only as an ONNX graph or a `torch.export` program."""

import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastflow.classifier.features import pool
from fastflow.classifier.probing import IMAGES, PROBABILITIES, Attributes, pick_logits, probe_images
from fastflow.common import openmp
from fastflow.common.checks import check_bytes
from fastflow.common.labels import listed, spelling
from fastflow.common.onnx import check_standard, from_program, open_session

SUFFIXES = (".onnx", ".pt2")
TORCHSCRIPT = (
    "TorchScript hides the layers that give the features: pass the nn.Module that it was made "
    "from, or export that with torch.onnx.export or torch.export.export and pass the result"
)
MAX_GRAPH_BYTES = 2**31 - 1  # protobuf's own limit
LINEAR = ("Gemm", "MatMul", "Conv")
PASSING = (
    "Identity",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "QuantizeLinear",
    "DequantizeLinear",
)
_NOTE = "fastflow"  # the key of a prepared graph's metadata


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def is_exported(given: object) -> bool:
    kinds = str | os.PathLike | torch.export.ExportedProgram
    return isinstance(given, kinds) or type(given).__name__ == "ModelProto"


def read_graph(given: Any) -> Any:
    """An `onnx.ModelProto` of our own, from one, from a program, or from the file of either."""
    import onnx.inliner
    from google.protobuf.message import DecodeError

    if isinstance(given, str | os.PathLike):
        path = Path(given)
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
        if is_torchscript(path):
            raise ValueError(f"{path} is TorchScript: {TORCHSCRIPT}")
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"a classifier's file must end in .onnx or .pt2, and {path} does not")
        try:
            is_onnx = path.suffix.lower() == ".onnx"
            given = onnx.load(path, "protobuf") if is_onnx else torch.export.load(path)
        except (
            DecodeError,
            RuntimeError,
            zipfile.BadZipFile,
            onnx.checker.ValidationError,
        ) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if isinstance(given, torch.export.ExportedProgram):
        given = from_program(given)
    graph = onnx.inliner.inline_local_functions(given)
    check_standard(graph, "the classifier's graph")
    return graph


def _input(graph: Any) -> tuple[str, list[int | None], bool]:
    """Its name, its sizes as [images, channels, height, width], and whether channels come last."""
    weights = {tensor.name for tensor in graph.graph.initializer}
    inputs = [one for one in graph.graph.input if one.name not in weights]
    if len(inputs) != 1:
        names = listed([one.name for one in inputs])
        raise ValueError(f"the classifier's graph must take images alone, and it takes {names}")
    sizes = [max(axis.dim_value, 0) or None for axis in inputs[0].type.tensor_type.shape.dim]
    if last := len(sizes) == 4 and sizes[3] in (1, 3) and sizes[1] not in (1, 3):
        sizes.insert(1, sizes.pop())
    return inputs[0].name, sizes, last


def image_size(graph: Any) -> tuple[int, int] | None:
    """The height and width, where the graph fixes them."""
    sides = _input(graph)[1][2:]
    return (sides[0], sides[1]) if len(sides) == 2 and sides[0] and sides[1] else None


def input_shape(graph: Any) -> tuple[int, ...]:
    sizes = _input(graph)[1][1:]
    if not (sizes and all(sizes)):
        raise ValueError("the graph leaves its input's size open: pass preprocess= or input_shape=")
    return tuple(filter(None, sizes))


class _Graph:
    """It never changes, so copies of a module share it."""

    def __init__(self, data: bytes) -> None:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            graph = onnx.load_from_string(data)
        except DecodeError as error:
            raise ValueError(f"the classifier's graph is damaged: {error}") from error
        check_standard(graph, "the classifier's graph")
        self.data, (self.input, self.sizes, self.channels_last) = bytearray(data), _input(graph)
        element = next(v for v in graph.graph.input if v.name == self.input).type.tensor_type
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(element.elem_type)
        if self.dtype.kind != "f":
            raise ValueError(f"the classifier's graph must take floats, and it takes {self.dtype}")
        self.outputs = [output.name for output in graph.graph.output]
        notes = {note.key: note.value for note in graph.metadata_props}
        # For each of the first outputs, which are the features: whether its channels come last.
        self.features: list[bool] = json.loads(notes.get(_NOTE, "[]"))
        self.sessions: dict[tuple[int, int], Any] = {}

    def __deepcopy__(self, memo: Any) -> "_Graph":
        return self

    def __reduce__(self) -> Any:
        return _Graph, (bytes(self.data),)

    def run(self, images: Tensor) -> list[Tensor]:
        array = images.float().numpy(force=True).astype(self.dtype, copy=False)
        array = np.moveaxis(array, 1, -1) if self.channels_last else array
        count = len(array)
        # A graph for one size of batch takes the images in parts, of which the last is filled up.
        size = (self.sizes[0] if self.sizes else None) or max(count, 1)
        if spare := -count % size or size * (not count):
            array = np.concatenate([array, np.zeros((spare, *array.shape[1:]), array.dtype)])
        openmp.stop()
        key = os.getpid(), torch.get_num_threads()  # a forked child has none of a session's threads
        try:
            if (session := self.sessions.get(key)) is None:
                session = open_session(bytes(self.data), key[1])
                self.sessions = {key: session}
            parts = [
                session.run(None, {self.input: p}) for p in np.split(array, len(array) // size)
            ]
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise RuntimeError(" ".join(str(error).split())) from error
        joined = (
            np.concatenate([_rows(one, size) for one in output])
            for output in zip(*parts, strict=True)
        )
        found = (torch.from_numpy(output[:count]).to(images.device) for output in joined)
        return [output.float() if output.is_floating_point() else output for output in found]


def _rows(output: np.ndarray, images: int) -> np.ndarray:
    """With the first axis that a squeeze took from one image's output."""
    return output[None] if images == 1 and output.shape[:1] != (1,) else output


class OnnxClassifier(nn.Module):
    """Runs a graph in ONNX Runtime, on the CPU. Its features pass through the layer `features`."""

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self.graph, self.features = _Graph(data), nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        if type(images) is not Tensor:
            raise ValueError("it is an ONNX graph already, which cannot be traced")
        outputs, layouts = self.graph.run(images), self.graph.features
        if layouts:
            self.features(torch.cat(list(map(pool, outputs, layouts)), dim=1))
        rest = outputs[len(layouts) :]
        return rest[0] if len(rest) == 1 else torch.cat([t.reshape(len(t), -1) for t in rest], 1)

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(self.graph.data, dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if (data := state.numpy(force=True).tobytes()) != self.graph.data:
            self.graph = _Graph(data)


def wrap(
    graph: Any,
    shape: tuple[int, ...],
    attributes: Attributes,
    feature_layer: str | None,
    encoder: bool,
) -> OnnxClassifier:
    """The graph, with its features and logits as its outputs. An encoder's is its features."""
    check_bytes("the classifier's graph", graph.ByteSize(), MAX_GRAPH_BYTES)
    images = probe_images(shape, torch.device("cpu"))
    whole = _Graph(graph.SerializeToString())
    outputs = dict(zip(whole.outputs, whole.run(images), strict=True))
    makers = {name: node for node in graph.graph.node for name in node.output}
    if feature_layer is not None and feature_layer not in makers:
        near = listed(list(makers)[::-1], 12)
        raise ValueError(f"the graph has no tensor {feature_layer!r}: its last are {near}")
    if encoder:
        vectors = [name for name, output in outputs.items() if output.ndim == 2]
        if feature_layer is None and len(vectors) != 1:
            raise ValueError(
                f"an encoder's graph must have one output of shape [images, width], and it has "
                f"{listed(list(outputs))}: name the features with feature_layer="
            )
        features, results = {}, [feature_layer or vectors[0]]
    else:
        # Names such as "output_1" say nothing, and the outputs are then read as a tuple is.
        named = not {"logits", *map(spelling, attributes)}.isdisjoint(map(spelling, outputs))
        paths = pick_logits(outputs if named else list(outputs.values()), attributes)
        names = [key if isinstance(key, str) else whole.outputs[key] for (key,) in paths]
        results, squashed = [_unsquashed(name, makers) for name in names], _varying(graph)
        if any(squashed.get(name) and outputs[name].min() >= 0 for name in {*results} & {*names}):
            raise ValueError(PROBABILITIES)
        features = {feature_layer: True} if feature_layer else _last_inputs(results, graph, makers)
    del graph.graph.output[:], graph.graph.value_info[:], graph.metadata_props[:]
    for name in (*features, *results):
        graph.graph.output.add().name = name
    graph.metadata_props.add(key=_NOTE, value=json.dumps(list(features.values())))
    classifier = OnnxClassifier(graph.SerializeToString())
    found, *_ = both = classifier.graph.run(images)
    for one, again in zip(both, classifier.graph.run(images[[0, 0]]), strict=True):
        if (one[0] - again[0]).norm() > 0.03 * one[0].norm():
            raise ValueError(
                "the graph's answer for an image is random or depends on its batch, as with "
                "dropout or BatchNorm in training: export the classifier after eval()"
            )
    if feature_layer and found.shape[:-1] != (IMAGES,):
        raise ValueError(
            f"the tensor {feature_layer!r} has shape {list(found.shape)} for {IMAGES} images: "
            "name one of shape [images, width]"
        )
    return classifier.eval()


def _unsquashed(name: str, makers: dict[str, Any]) -> str:
    """The tensor before a last softmax or sigmoid."""
    node = makers.get(name)
    while node is not None and node.op_type in PASSING:
        node = makers.get(node.input[0])
    return node.input[0] if node is not None and node.op_type in ("Softmax", "Sigmoid") else name


def _varying(graph: Any) -> dict[str, bool]:
    """The tensors that depend on the images, and whether each is made of probabilities alone."""
    found = {_input(graph)[0]: False}
    for node in graph.graph.node:  # which are in the order that they run
        if node.op_type != "Shape" and (inputs := [found[n] for n in node.input if n in found]):
            stays = all(inputs) and node.op_type not in (*LINEAR, "Log")
            found |= dict.fromkeys(node.output, stays or node.op_type in ("Softmax", "Sigmoid"))
    return found


def _last_inputs(logits: Iterable[str], graph: Any, makers: dict[str, Any]) -> dict[str, bool]:
    """What the last linear layers read, and whether each has its channels last."""
    varying = _varying(graph)
    found, waiting, visited = {}, list(logits), set()
    for name in waiting:
        if name in visited or name not in varying or (node := makers.get(name)) is None:
            continue
        visited.add(name)
        if node.op_type in LINEAR and node.input[1] not in varying:
            found[node.input[0]] = node.op_type != "Conv"
        elif node.op_type.endswith("Integer") or node.op_type.startswith("QLinear"):
            found = {}
            break
        else:
            waiting += node.input
    if not found:
        raise ValueError(
            "no float Gemm, MatMul or Conv makes the graph's logits: name the tensor of its "
            "features with feature_layer="
        )
    return found
