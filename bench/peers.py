"""The folded head on each runtime. A peer maps (features, logits) to (draws, probs)."""

import itertools
import logging
import warnings

import torch

from bench.folded import FoldedHead
from fastflow.common.onnx import onnxruntime

# On a CPU every peer is fastest when it takes about this many draws at a time, since its
# activations then stay in cache.
CPU_ROWS = 800


def in_chunks(build, head: FoldedHead, features, logits):
    """The peer that `build` makes, fed as many images at a time as suits the device."""
    size = len(features)
    if features.is_cpu:
        fitting = range(1, min(size, max(1, CPU_ROWS // len(head.noise))) + 1)
        size = max(images for images in fitting if size % images == 0)
    peer = build(head, features[:size], logits[:size])
    if size == len(features):
        return peer

    def run(features, logits):
        parts = map(peer, features.split(size), logits.split(size))
        return [torch.cat(list(map(torch.as_tensor, part))) for part in zip(*parts, strict=True)]

    return run


def eager(head, features, logits):
    return head


def torchdiffeq(head, features, logits, levels, method):
    """torchdiffeq's own fixed-step loop. The time gates are looked up, not computed."""
    from torchdiffeq import odeint

    def run(features, logits):
        conditioning, count, posteriors = head.condition(features, logits), itertools.count(), []
        net = None

        def velocity(t, y):
            nonlocal net
            if head.fresh[i := next(count)]:
                net = head.net(y, conditioning, head.scale[i], head.shift[i])
            slope, posterior = head.slope(y, conditioning, net, head.table[i])
            posteriors.append(posterior if i == 0 else None)
            return slope

        start = head.noise.expand(len(features), -1, -1)
        return odeint(velocity, start, levels, method=method)[-1], posteriors[0].mean(dim=1)

    return run


def compiled(head, features, logits, graph=True):
    """torch.compile, and on a GPU the whole solver loop in one CUDA graph."""
    options = {"freezing": True, "max_autotune": features.is_cuda, "cpp_wrapper": features.is_cpu}
    with torch._inductor.config.patch(freezing=True):
        if head.single:
            run = torch.compile(head, dynamic=False, options=options)
        else:  # one step is compiled, since compiling the unrolled loop takes minutes
            head.condition = torch.compile(head.condition, dynamic=False, options=options)
            head.step = torch.compile(head.step, dynamic=False, options=options)
            if not all(head.fresh):
                head.held_step = torch.compile(head.held_step, dynamic=False, options=options)
            run = head
        run(features, logits)
    return graphed(run, features, logits) if graph and features.is_cuda else run


def graphed(run, *inputs):
    """`run` replayed as a CUDA graph. Inputs other than those it was captured on are copied in."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs = run(*inputs)

    def replay(*given):
        for static, tensor in zip(inputs, given, strict=True):
            if tensor is not static:
                static.copy_(tensor)
        graph.replay()
        return outputs

    replay.run = run  # the graph reads its weights, and holds no reference to them
    return replay


def onnx_runtime(module, *inputs):
    """One ONNX graph of fixed shapes, with every optimisation on and torch's number of threads."""
    runtime = onnxruntime()
    names = ["images"] if len(inputs) == 1 else ["features", "logits"]
    logging.getLogger("onnxscript").setLevel(logging.ERROR)  # a line for each split that it keeps
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module.eval(), inputs, input_names=names, verbose=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    graph = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda *given: session.run(
        None, dict(zip(names, map(torch.Tensor.numpy, given), strict=True))
    )


def card(head, features, logits):
    """CARD's way to sample: a step for each row of a long table, with fresh noise at each."""

    def run(features, logits):
        conditioning, x = head.condition(features, logits), head.start(len(features))
        for scale, shift, row in zip(head.scale, head.shift, head.table, strict=True):
            net = head.net(x, conditioning, scale, shift)
            slope, posterior = head.slope(x, conditioning, net, row)
            x = x + row[4] * (slope + torch.randn_like(x))
        return x, posterior.mean(dim=1)

    return run
