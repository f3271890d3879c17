"""The whole `sample` call against peers that run backbone and head: `python -m bench.backbones`."""

import argparse
import copy
import json
import statistics
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn

import fastflow
from bench import isolated, peers
from bench.folded import FoldedHead
from bench.isolated import step, wanted
from bench.measure import ROUNDS, repeat, timed
from bench.tables import markdown
from fastflow.classifier.preprocessing import from_timm
from fastflow.engines.base import probes
from fastflow.engines.onnxruntime import int8
from fastflow.head.noise import shared_noise
from fastflow.head.program import exact_copy, fold_weights
from fastflow.head.solvers import schedule
from tests.heads import randomise

OTHERS = (
    *("resnet50", "efficientnetv2_s", "convnext_tiny"),
    *("vit_small_patch16_224", "mobilenetv3_large_100"),
)


@dataclass(frozen=True)
class Cell:
    backbone: str = "resnet18"
    images: int = 1
    size: int = 224
    solver: str = "single"
    precision: str = "auto"


def grid(device: str) -> list[Cell]:
    many = 32 if device == "cpu" else 256
    cells = [Cell(images=images) for images in (1, many)]
    cells += [Cell(images=many, solver="heun"), Cell(images=3, size=160), Cell(images=45, size=112)]
    if device == "cpu":
        cells += [Cell(images=images, precision="int8") for images in (1, many)]
    return cells + [Cell(name, images) for name in OTHERS for images in (1, many // 2 - 3)]


def targets(device: str) -> dict[Cell, float | None]:
    """How many times as fast as the best peer the whole call must be on an H100."""
    return {Cell(): None} if device == "cpu" else {Cell(images=256): 1.6, Cell(): None}


def random_classifier(name: str, size: int) -> fastflow.Model:
    torch.manual_seed(0)
    classifier = timm.create_model(name, num_classes=2).eval()
    preprocess = from_timm(classifier.pretrained_cfg, size)
    return randomise(fastflow.Model(classifier, ["a", "b"], preprocess=preprocess))


class Backbone(nn.Module):
    def __init__(self, model: fastflow.Model, dtype: torch.dtype, layout: torch.memory_format):
        super().__init__()
        self.net = copy.deepcopy(model.classifier).to(dtype=dtype, memory_format=layout)
        self.dtype, self.layout = dtype, layout

    def forward(self, images):
        maps = self.net.forward_features(images.to(self.dtype, memory_format=self.layout))
        features = self.net.forward_head(maps, pre_logits=True)
        return features.float(), self.net.get_classifier()(features).float()


def folded_head(model: fastflow.Model, solver: str, dtype: torch.dtype) -> FoldedHead:
    program = fold_weights(exact_copy(model.head), schedule(model.method, solver, None, [2]))
    return FoldedHead(program, shared_noise(100, 2, 0, model.device), dtype).to(model.device)


def in_parts(run, size):
    def whole(images):
        parts = zip(*map(run, images.split(size)), strict=True)
        return [torch.cat(list(map(torch.as_tensor, part))) for part in parts]

    return whole


def cpu_peers(model, cell, images):
    """Each backbone, whole and in smaller parts, with the head that is fastest beside it."""
    plain = Backbone(model, torch.float32, torch.contiguous_format)
    last = Backbone(model, torch.float32, torch.channels_last)
    head, rows = folded_head(model, cell.solver, torch.float32), plain(images)
    eager_head = peers.in_chunks(peers.eager, head, *rows)
    onnx_head = peers.in_chunks(peers.onnx_runtime, head, *rows)

    def then(backbone, head):
        return lambda images: head(*map(torch.as_tensor, backbone(images)))

    def narrowed(graph):
        return int8.quantise(graph, [model.prepare(probes(model, images.shape[1:])).numpy()])

    class Both(nn.Sequential):
        def forward(self, images):
            return self[1](*self[0](images))

    sizes = {len(images)} | {size for size in (1, 4, 8, 15) if len(images) % size == 0}
    for size in sizes:
        part = images[:size]
        yield "ONNX Runtime", in_parts(peers.onnx_runtime(Both(plain, head), part), size)
        if cell.precision == "int8":
            narrow = peers.onnx_runtime(plain, part[:1], change=narrowed, free=True)
            yield "ONNX Runtime int8", then(in_parts(narrow, size), onnx_head)
        else:
            yield "eager", then(in_parts(plain, size), eager_head)
            yield "eager channels-last", then(in_parts(last, size), eager_head)
    if wanted("torch.compile") and cell.precision != "int8":
        size = max(size for size in sizes if size <= 15)
        with step("torch.compile"), torch._inductor.config.patch(freezing=True):
            run = torch.compile(last, dynamic=False, options={"cpp_wrapper": True})
            run(images[:size])
        yield "torch.compile", then(in_parts(run, size), eager_head)


def gpu_peers(model, cell, images):
    last = Backbone(model, torch.float16, torch.channels_last)
    head = folded_head(model, cell.solver, torch.float16)
    yield "eager channels-last", lambda images: head(*last(images))
    if wanted("torch.compile"):
        with step("torch.compile"), torch._inductor.config.patch(freezing=True):
            run = torch.compile(last, dynamic=False, options={"max_autotune": True})
            tail = peers.compiled(copy.deepcopy(head), *run(images), graph=False)
            replay = peers.graphed(lambda images: tail(*run(images)), images)
        yield "torch.compile", replay


@torch.no_grad()
def measure(fields: dict, device: str, backend: str = "auto") -> dict:
    """One row for each contender."""
    cell, own = Cell(**fields), f"fastflow {backend}"
    model = random_classifier(cell.backbone, cell.size).to(device)
    images = model.prepare(probes(model, (3, cell.size, cell.size), cell.images))
    exact = fastflow.sample(model, images, solver=cell.solver, backend="torch").probs
    runs, rows, first = {}, {}, {}
    if wanted(own):
        with step(own):
            runs[own], rows[own] = ours(model, cell, images, backend, exact)

    # Of each peer's ways to cut the batch, the fastest goes on to the rounds.
    for name, run in (cpu_peers if device == "cpu" else gpu_peers)(model, cell, images):
        seconds = min(timed(run, (images,), images.device) for _ in range(2 + 8 // cell.images))
        if wanted(name) and seconds < first.get(name, float("inf")):
            runs[name], first[name] = run, seconds
    times = {name: [] for name in runs}
    for _ in range(4 * ROUNDS):
        for name, run in runs.items():
            if len(times[name]) < 2 or first.get(name, 0) < 1.3 * min(first.values()):
                with step(name):
                    times[name] += repeat(run, (images,), images.device)
    return {name: rows.get(name, {}) | {"seconds": statistics.median(times[name])} for name in runs}


def ours(model, cell, images, backend, exact):
    """The call after `optimize`, and what is known of it before it is timed."""
    if cell.precision == "int8":
        fastflow.quantize(model, [(x, i % 2) for i, x in enumerate(images[:8])], progress=False)
    how = {"backend": backend, "precision": cell.precision}
    prepare = timed(partial(fastflow.optimize, model, images.shape[1:], **how), (), model.device)
    run = partial(fastflow.sample, model, solver=cell.solver, **how)
    result = run(images)
    assert result.unet, "the peers run the network, and so must we"
    row = {"engine": result.engine, "backend": result.backend, "optimize_s": prepare}
    return run, row | {"probs_error": (result.probs - exact).abs().max().item()}


def table(results: list[dict], device: str, own: str) -> str:
    names = list(dict.fromkeys(n for result in results for n in result["rows"] if n != own))
    lines = []
    for result in (result for result in results if own in result["rows"]):
        rows = result["rows"]
        seconds, error = rows[own]["seconds"], rows[own]["probs_error"]
        ratios = [f"{rows[n]['seconds'] / seconds:.2f}×" if n in rows else "" for n in names]
        time = [f"{1000 * seconds:.3g}"] * (device == "cuda")
        lines.append([*map(str, result["cell"].values()), *ratios, f"{error:.0e}", *time])
    header = ["Backbone", "Images", "Size", "Solver", "Precision", *names, "Error"]
    return markdown(header + ["ms"] * (device == "cuda"), lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.backbones", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--cells", default="", help="text that a cell's description must hold")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"backbones-{args.device}.json"
    results = json.loads(path.read_text()) if path.exists() else []
    measure_apart = partial(
        isolated.call, "bench.backbones:measure", without=["torch.compile"] * args.no_compile
    )
    for cell in grid(args.device):
        if args.cells in str(cell) and asdict(cell) not in [r["cell"] for r in results]:
            rows, failures = measure_apart(asdict(cell), args.device, args.backend)
            for name, failure in failures.items():
                print(f"{name} {failure['outcome']} in {cell}:\n{failure['output']}", flush=True)
            results.append({"cell": asdict(cell), "rows": rows, "failures": failures})
            path.write_text(json.dumps(results, indent=1))
    print(table(results, args.device, f"fastflow {args.backend}"))


if __name__ == "__main__":
    main()
