"""The head against its peers: `python -m bench --out folder`. Run it again to resume."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import cpuinfo
import torch

from bench import report
from bench.cells import grid
from bench.measure import gemm_rate, measure
from fastflow.common.files import atomic


def describe(device: str) -> dict:
    name = torch.cuda.get_device_name() if device == "cuda" else cpuinfo.get_cpu_info()["brand_raw"]
    packages = ("fastflow-engine", "torch", "onnxruntime", "torchdiffeq")
    return {"device": name, "threads": torch.get_num_threads(), **{p: version(p) for p in packages}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="default: %(default)s"
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.device}.json"
    run = json.loads(path.read_text()) if path.exists() else {"cells": []}
    machine = describe(args.device)
    if run.setdefault("machine", machine) != machine:
        parser.error(f"{path} is from another machine or other versions: choose another --out")

    # A new process for each cell: first calls are cold, and no threads or memory carry over.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.measure", "torch._inductor.compile_fx"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        if "gemm_flops" not in run:
            run["gemm_flops"] = pool.submit(gemm_rate, args.device).result()
        for cell in grid(args.device):
            if any(done["cell"] == asdict(cell) for done in run["cells"]):
                continue
            print(cell, flush=True)
            rows = pool.submit(measure, cell, args.device).result()
            run["cells"].append({"cell": asdict(cell), "rows": report.compare(cell, rows, run)})
            with atomic(path) as draft:
                draft.write_text(json.dumps(run, indent=1))
    tables = report.tables(run)
    path.with_suffix(".md").write_text(tables)
    report.plot(run, path.with_suffix(".png"))
    print(tables)


if __name__ == "__main__":
    main()
