"""The head against its peers: `python -m bench --out folder`. Run it again to resume."""

import argparse
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import cpuinfo
import torch

import fastflow
from bench import isolated, report
from bench.cells import grid
from fastflow.common.files import atomic


def describe(device: str) -> dict:
    name = torch.cuda.get_device_name() if device == "cuda" else cpuinfo.get_cpu_info()["brand_raw"]
    own = {"device": name, "threads": torch.get_num_threads(), "fastflow": fastflow.__version__}
    return own | {package: version(package) for package in ("torch", "onnxruntime", "torchdiffeq")}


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

    if "gemm_flops" not in run:
        run |= isolated.call("bench.measure:gemm_rate", args.device)[0]
    for cell in grid(args.device):
        if any(done["cell"] == asdict(cell) for done in run["cells"]):
            continue
        print(cell, flush=True)
        # A new process for each cell: first calls are cold, and no threads or memory carry over.
        rows, failures = isolated.call("bench.measure:measure", asdict(cell), args.device)
        for name, failure in failures.items():
            print(f"{name} {failure['outcome']}:\n{failure['output']}", flush=True)
        rows = report.compare(cell, rows, run)
        run["cells"].append({"cell": asdict(cell), "rows": rows, "failures": failures})
        with atomic(path) as draft:
            draft.write_text(json.dumps(run, indent=1))
    tables = report.tables(run)
    path.with_suffix(".md").write_text(tables)
    report.plot(run, path.with_suffix(".png"))
    print(tables)


if __name__ == "__main__":
    main()
