"""The paper's tables 4 to 6 and its ablations, on FairFace. Run it again to resume."""

import argparse
import tarfile
from pathlib import Path

import torch

from bench.study.runs import SCALES, Seed

SEEDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.study", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder or .tar.gz with train.csv, val.csv and test.csv")
    add("--out", type=Path, default=Path("build/study"), help="default: %(default)s")
    add("--scale", choices=SCALES, help="default: full with a GPU, and small without")
    add("--seed", type=int, choices=range(SEEDS), help="train only this one, and write no report")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    scale = args.scale or ("full" if device == "cuda" else "small")
    out, data = args.out / scale, args.data
    out.mkdir(parents=True, exist_ok=True)
    if data.is_file():
        with tarfile.open(data) as archive:
            archive.extractall(data := args.out / "data", filter="data")
    tables = sorted(data.rglob("train.csv"))
    if not tables:
        parser.error(f"{args.data} holds no train.csv")
    for seed in range(SEEDS) if args.seed is None else [args.seed]:
        Seed(tables[0].parent, out, SCALES[scale], seed, device).run()
    if args.seed is None:
        from bench.study.report import report

        text = report(tables[0].with_name("test.csv"), out, SCALES[scale], SEEDS)
        (out / "report.md").write_text(text)
        print(text)


if __name__ == "__main__":
    main()
