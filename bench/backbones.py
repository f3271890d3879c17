"""The whole `sample` call against peers that run backbone and head: `python -m bench.backbones`."""

import argparse
import json
import os
import statistics
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import timm
import torch

import fastflow
from bench import isolated, openvino_peer, runtimes
from bench.isolated import step, wanted
from bench.measure import ROUNDS, repeat, timed
from bench.tables import markdown
from fastflow.classifier.preprocessing import from_timm
from fastflow.engines.base import probes
from fastflow.engines.costs import LEAST_IMAGES
from tests.heads import randomise

# For torch and our kernels, for oneDNN in torch and in OpenVINO, and for MKL.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
OTHERS = (
    *("resnet50", "tf_efficientnetv2_s", "convnext_tiny"),
    *("vit_small_patch16_224", "mobilenetv3_large_100"),
)


@dataclass(frozen=True)
class Cell:
    backbone: str = "resnet18"
    images: int = 1
    size: int = 224
    solver: str = "single"
    unet: bool = True


def grid(device: str) -> list[Cell]:
    many, fewer = (32, 12) if device == "cpu" else (256, 125)
    cells = [Cell(images=images) for images in (1, many)]
    cells += [Cell(name, images) for name in OTHERS for images in (1, fewer)]
    cells += [Cell(images=3, size=160), Cell(images=1, size=112), Cell(images=44, size=112)]
    return [replace(cell, unet=unet) for cell in cells for unet in (True, False)]


def targets(device: str) -> dict[Cell, float | None]:
    """How many times as fast as the best peer the whole call must be on an H100."""
    return {Cell(): None} if device == "cpu" else {Cell(images=256): 1.6, Cell(): None}


def random_classifier(
    name: str, size: int, unet: bool = True, crop: bool = False
) -> fastflow.Model:
    """Unless it is to `crop`, it takes pixels of its size as they are, which is what peers get."""
    torch.manual_seed(0)
    classifier = timm.create_model(name, num_classes=2).eval()
    preprocess = from_timm(classifier.pretrained_cfg, size)
    if not crop:
        preprocess = fastflow.Preprocess(size, preprocess.mean, preprocess.std)
    model = fastflow.Model(classifier, ["a", "b"], preprocess=preprocess)
    return randomise(model) if unet else model


def race(ours: dict, peers, images, rounds: int = 2 * ROUNDS) -> dict[str, float]:
    """Each contender's median seconds. Of a peer's ways, the fastest goes on to the rounds."""
    runs, first = dict(ours), {}
    for name, run in peers:
        seconds = min(timed(run, (images,), images.device) for _ in range(2 + 8 // len(images)))
        if wanted(name) and seconds < first.get(name, float("inf")):
            runs[name], first[name] = run, seconds
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if not times[name] or first.get(name, 0) < 1.4 * min(first.values()):
                with step(name):
                    times[name] += repeat(run, (images,), images.device)
    return {name: statistics.median(own) for name, own in times.items()}


def graph_path(cell: Cell, folder: str | None) -> Path | None:
    return folder and Path(folder, f"{cell.backbone}-{cell.size}-{cell.solver}-{cell.unet}.onnx")


@torch.no_grad()
def measure(fields: dict, device: str, backend: str = "auto", graphs: str | None = None) -> dict:
    """One row for each contender. The peers' ONNX graphs are kept in the folder `graphs`."""
    cell, own = Cell(**fields), f"fastflow {backend}"
    model = random_classifier(cell.backbone, cell.size, cell.unet).to(device)
    images = probes(model, (3, cell.size, cell.size), cell.images).to(device)
    runs, rows = {}, {}
    if wanted(own):
        with step(own):
            runs[own], rows[own] = ours(model, cell, images, backend)
    if device == "cpu":
        graph = runtimes.exported(model, cell.solver, images, graph_path(cell, graphs))
        peers = chain(
            runtimes.graph_peers(images, graph), runtimes.torch_peers(model, cell.solver, images)
        )
    else:
        peers = runtimes.gpu_peers(model, cell.solver, images)
    times = race(runs, peers, images)
    return {name: rows.get(name, {}) | {"seconds": seconds} for name, seconds in times.items()}


def ours(model, cell, images, backend):
    """The call, and what is known of it before it is timed. A CPU's batches get no `optimize`."""
    run = partial(fastflow.sample, model, solver=cell.solver, backend=backend)
    exact = run(images, backend="torch").probs
    if cell.images < 4 or images.is_cuda:
        fastflow.optimize(model, backend=backend)
    eager = next(calls for calls in range(100) if (result := run(images)).engine != "torch")
    for _ in range(LEAST_IMAGES * 2 * (result.reruns > 0)):  # until those have an engine too
        run(images)
    assert result.unet == cell.unet, "the peers run the same head"
    row = {"engine": result.engine, "backend": result.backend, "eager_calls": eager}
    row |= {"precision": result.classifier_precision, "reruns": result.reruns}
    return run, row | {"probs_error": (result.probs - exact).abs().max().item()}


def table(results: list[dict], device: str, own: str) -> str:
    """A peer's time over ours, with the UNet and then without it."""
    names = list(dict.fromkeys(n for result in results for n in result["rows"] if n != own))
    found: dict[tuple, list[dict]] = {}
    for result in (result for result in results if own in result["rows"]):
        found.setdefault(tuple(result["cell"].values())[:3], []).append(result["rows"])
    lines = []
    for cell, both in found.items():
        ratios = [
            ", ".join(f"{r[n]['seconds'] / r[own]['seconds']:.2f}" for r in both if n in r)
            for n in names
        ]
        error = max(rows[own]["probs_error"] for rows in both)
        time = [", ".join(f"{1000 * r[own]['seconds']:.3g}" for r in both)] * (device == "cuda")
        lines.append([*map(str, cell), *ratios, f"{error:.0e}", *time])
    header = ["Backbone", "Images", "Size", *names, "Error"]
    return markdown(header + ["ms"] * (device == "cuda"), lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.backbones", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--cells", default="", help="text that a cell's description must hold")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    args = parser.parse_args()
    if args.device == "cpu":
        openvino_peer.library()
    os.environ.update(AVX2 if args.avx2 else {})
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"backbones-{'avx2' if args.avx2 else args.device}.json"
    results = json.loads(path.read_text()) if path.exists() else []
    measure_apart = partial(
        isolated.call, "bench.backbones:measure", without=["torch.compile"] * args.no_compile
    )
    for cell in grid(args.device):
        if args.cells in str(cell) and asdict(cell) not in [r["cell"] for r in results]:
            rows, failures = measure_apart(asdict(cell), args.device, args.backend, str(args.out))
            for name, failure in failures.items():
                print(f"{name} {failure['outcome']} in {cell}:\n{failure['output']}", flush=True)
            results.append({"cell": asdict(cell), "rows": rows, "failures": failures})
            path.write_text(json.dumps(results, indent=1))
    print(table(results, args.device, f"fastflow {args.backend}"))


if __name__ == "__main__":
    main()
