"""What each part of the head adds, the paper's tables, and its rivals. Run it again to resume."""

import argparse
import tarfile
from pathlib import Path

import torch

from bench.study.runs import SCALES, Seed
from bench.study.tasks import TASKS

PARTS = ("ladder", "paper", "rivals")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.study", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder or .tar.gz, as docs/study.md describes for each task")
    add("--task", choices=TASKS, default="fairface", help="default: %(default)s")
    add("--part", choices=PARTS, default="ladder", help="default: %(default)s")
    add("--out", type=Path, default=Path("build/study"), help="default: %(default)s")
    add("--scale", choices=SCALES, help="default: full with a GPU, and small without")
    add("--seeds", type=int, default=3, help="default: %(default)s")
    add("--seed", type=int, help="train only this one, and write no report")
    args = parser.parse_args()
    if args.part == "paper" and args.task != "fairface":
        parser.error("the paper's tables 4 to 6 are on fairface")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    scale = args.scale or ("full" if device == "cuda" else "small")
    out, data = args.out / scale / args.task, args.data
    out.mkdir(parents=True, exist_ok=True)
    if data.is_file():
        with tarfile.open(data) as archive:
            archive.extractall(data := args.out / "data" / args.task, filter="data")
    task = TASKS[args.task](data)
    for seed in range(args.seeds) if args.seed is None else [args.seed]:
        runs = Seed(task, out, SCALES[scale], seed, device)
        getattr(runs, f"run_{args.part}")()
    if args.seed is None:
        from bench.study.report import REPORTS

        report = REPORTS[args.part]
        (out / f"{args.part}.md").write_text(text := report(task, out, SCALES[scale], args.seeds))
        print(text)


if __name__ == "__main__":
    main()
