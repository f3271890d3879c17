"""Time and memory of the commands on a job and on ten times it: `python -m bench.scale FAIRFACE`.

The classifier is tiny, so that whatever grows faster than the job would show.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from bench.commands import measure

if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            table, model = Path(name, "rows.csv"), Path(name, "model")
            rows = pd.concat([pd.read_csv(root / "train.csv")] * times)
            rows.to_csv(table, index=False)
            small = ["--backbone", "test_resnet", "--from-scratch", "--size", 32, "--epochs", 1]
            commands = {
                "train": [table, "--val", root / "val.csv", "--label", "gender", *small],
                "predict": [model, table],
                "evaluate": [model, table, "--group", "race", "--group", "gender"],
            }
            for command, arguments in commands.items():
                out = model if command == "train" else Path(name, command)
                found = measure(command, *arguments, "--root", root, "--out", out, "--quiet")
                print(f"{command}, {len(rows):,} images: {found}", flush=True)
