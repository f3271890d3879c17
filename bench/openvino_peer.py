"""OpenVINO as a peer. `pip install --no-deps openvino` leaves out its reports to its maker."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import torch

INSTALL = "pip install --no-deps openvino"


@cache
def library():
    if find_spec("openvino_telemetry"):
        raise RuntimeError(
            "importing openvino would report to an analytics service: "
            "pip uninstall openvino-telemetry"
        )
    if not find_spec("openvino"):
        raise RuntimeError(f"OpenVINO is the fastest peer on a CPU, and is missing: {INSTALL}")
    import openvino

    return openvino


def held_to_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def compiled(graph: bytes, shape, **config):
    """At its defaults, which are bfloat16 where the processor has it, but for `config`."""
    core = library().Core()
    model = core.read_model(graph)
    model.reshape(list(shape))
    if held_to_avx2():  # it asks for bfloat16 even then
        config["INFERENCE_PRECISION_HINT"] = "f32"
    return core.compile_model(model, "CPU", config)


def latency(graph: bytes, shape):
    """All threads on one request at a time."""
    request = compiled(graph, shape).create_infer_request()
    return lambda images: request.infer(images.numpy(), share_inputs=True).to_tuple()


def throughput(graph: bytes, shape):
    """A request on each thread, of `shape`, for a batch of any multiple of it."""
    model = compiled(graph, shape, PERFORMANCE_HINT="THROUGHPUT")
    queue, answers = library().AsyncInferQueue(model, 2 * torch.get_num_threads()), {}
    queue.set_callback(lambda request, i: answers.update({i: list(request.results.values())}))

    def run(images):
        parts = images.split(shape[0])
        for i, part in enumerate(parts):
            queue.start_async(part.numpy(), i, share_inputs=True)
        queue.wait_all()
        return list(map(np.concatenate, zip(*map(answers.pop, range(len(parts))), strict=True)))

    return run
