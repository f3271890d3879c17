"""What a user could run in place of `sample`: uint8 pixels through a classifier and a head."""

import copy
import logging
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import onnx
import torch
from torch import nn

import fastflow
from bench import openvino_peer, peers
from bench.folded import FoldedHead
from bench.isolated import step, wanted
from fastflow.common.onnx import onnxruntime
from fastflow.head.network import needs_unet
from fastflow.head.noise import shared_noise
from fastflow.head.program import exact_copy, fold_weights
from fastflow.head.solvers import schedule

LAST = torch.channels_last


class Backbone(nn.Module):
    """A timm classifier's features and logits, of uint8 pixels or of preprocessed ones."""

    def __init__(self, model: fastflow.Model, dtype: torch.dtype, layout: torch.memory_format):
        super().__init__()
        self.net = copy.deepcopy(model.classifier).to(dtype=dtype, memory_format=layout)
        self.dtype, self.layout = dtype, layout
        self.register_buffer("affine", model.preprocess.affine()[..., None, None].to(model.device))

    def forward(self, images):
        if not images.is_floating_point():
            images = images.float() * self.affine[0] + self.affine[1]
        maps = self.net.forward_features(images.to(self.dtype, memory_format=self.layout))
        features = self.net.forward_head(maps, pre_logits=True)
        return features.float(), self.net.get_classifier()(features).float()


class Softmax(nn.Module):
    """All that a peer needs of a head whose UNet is skipped."""

    def forward(self, features, logits):
        return features, logits.softmax(dim=1)


class Both(nn.Sequential):
    def forward(self, images):
        return self[1](*self[0](images))


def folded_head(model: fastflow.Model, solver: str, dtype: torch.dtype) -> nn.Module:
    if not needs_unet(model.head):
        return Softmax()
    program = fold_weights(exact_copy(model.head), schedule(model.method, solver, None, [2]))
    return FoldedHead(program, shared_noise(100, 2, 0, model.device), dtype).to(model.device)


def in_parts(run, size):
    def whole(images):
        parts = zip(*map(run, images.split(size)), strict=True)
        return [torch.cat(list(map(torch.as_tensor, part))) for part in parts]

    return whole


def exported(model: fastflow.Model, solver: str, images, path: Path | None) -> bytes:
    """Classifier and head by torch's exporter, with a free batch. It is kept at `path`."""
    if path and path.exists():
        return path.read_bytes()
    backbone = Backbone(model, torch.float32, torch.contiguous_format)
    both = Both(backbone, folded_head(model, solver, torch.float32)).eval()
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            both,
            (images[[0, 0]],),
            input_names=["images"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            verbose=False,
        )
    graph = program.model_proto.SerializeToString()
    if path:
        path.write_bytes(graph)
    return graph


def onnx_runtime(graph: bytes, size: int):
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    batch = onnx.load_from_string(graph).graph.input[0].type.tensor_type.shape.dim[0].dim_param
    options.add_free_dimension_override_by_name(batch, size)
    session = onnxruntime().InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images.numpy()})


def narrowed(graph: bytes, images) -> bytes:
    """Every convolution in 8 bits, as a graph that both runtimes take."""
    from onnxruntime import quantization

    feeds = ({"images": part.numpy()} for part in images[:32].split(4))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory() as folder:
        kinds = ["Conv", "Relu", "Add", "MaxPool"]
        quantization.quantize_static(
            onnx.load_from_string(graph),
            path := Path(folder, "int8.onnx"),
            reader,
            op_types_to_quantize=kinds,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return path.read_bytes()


def _parts(count: int) -> list[int]:
    return [size for size in (1, 2, 4, 16) if size < count and count % size == 0]


def graph_peers(images, graph: bytes, with_int8: bool = False):
    """Each runtime's ways to cut the batch. Of those with one name, the fastest counts."""
    count, shape, sizes = len(images), images.shape[1:], _parts(len(images))
    graphs = {"": graph} | ({" int8": narrowed(graph, images)} if with_int8 else {})
    for kind, own in graphs.items():
        name = f"OpenVINO{kind or ' tuned'}"
        yield f"OpenVINO{kind}", openvino_peer.latency(own, images.shape)
        for size in sizes:
            yield name, openvino_peer.throughput(own, (size, *shape))
        if not openvino_peer.held_to_avx2():  # which nothing holds ONNX Runtime to
            for size in {count, *sizes[-1:]}:
                yield f"ONNX Runtime{kind}", in_parts(onnx_runtime(own, size), size)


def torch_peers(model, solver: str, images):
    count, sizes = len(images), _parts(len(images))
    dtypes = {"eager": torch.float32, "eager bfloat16": torch.bfloat16}
    for name, dtype in list(dtypes.items())[: 1 if openvino_peer.held_to_avx2() else 2]:
        both = Both(Backbone(model, dtype, LAST), folded_head(model, solver, dtype))
        for size in {count, *sizes[-1:]}:
            yield name, in_parts(both, size)
    if wanted("torch.compile"):
        size = max(sizes, default=count)
        with step("torch.compile"), torch._inductor.config.patch(freezing=True):
            run = torch.compile(both, dynamic=False, options={"cpp_wrapper": True})
            run(images[:size])
        yield "torch.compile", in_parts(run, size)


def gpu_peers(model, solver: str, images):
    last = Backbone(model, torch.float16, LAST)
    head = folded_head(model, solver, torch.float16)
    yield "eager channels-last", Both(last, head)
    if wanted("torch.compile"):
        with step("torch.compile"), torch._inductor.config.patch(freezing=True):
            run = torch.compile(last, dynamic=False, options={"max_autotune": True})
            if isinstance(head, FoldedHead):
                head = peers.compiled(copy.deepcopy(head), *run(images), graph=False)
            replay = peers.graphed(lambda images: head(*run(images)), images)
        yield "torch.compile", replay
