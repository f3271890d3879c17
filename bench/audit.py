"""Times the report's metrics with 1,000 resamples, beside Fairlearn: `python -m bench.audit`.

With the argument `command`, it times `fastflow evaluate` on files instead.
"""

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

from fairlearn.metrics import MetricFrame, selection_rate, true_positive_rate
from sklearn.metrics import accuracy_score

from bench.commands import measure
from fastflow import evaluate_predictions
from tests.predictions import predictions


def ours(table):
    evaluate_predictions(table, label="gender", groups=["race", "gender"], resamples=1000)


def fairlearn(table):
    """Three metrics on the intersection alone, which is far less than ours computes."""
    MetricFrame(
        metrics={"accuracy": accuracy_score, "rate": selection_rate, "tpr": true_positive_rate},
        y_true=(table["gender"] == "c1").astype(int),
        y_pred=(table["prediction"] == "c1").astype(int),
        sensitive_features=table[["race", "gender"]],
        n_boot=1000,
        ci_quantiles=[0.025, 0.975],
        random_state=0,
    )


def compare():
    small, large = predictions(10_000, races=7), predictions(1_000_000, races=7)
    cases = {"ours, 10,000 rows": (ours, small), "Fairlearn, 10,000 rows": (fairlearn, small)}
    for name, case in (cases | {"ours, 1,000,000 rows": (ours, large)}).items():
        print(f"{name}: {timeit.timeit(partial(*case), number=1):.2f} s", flush=True)


def command():
    """Predictions and labels in two CSV files, joined by their column of files."""
    for rows in (100_000, 1_000_000):
        table = predictions(rows, races=7).rename("images/{}.jpg".format).rename_axis("file")
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "predictions.csv"), Path(folder, "labels.csv")
            table.drop(columns=["gender", "race"]).to_csv(files[0])
            table[["gender", "race"]].sample(frac=1, random_state=0).to_csv(files[1])
            options = ["--label", "gender", "--group", "race", "--group", "gender", "--out", folder]
            print(f"{rows:,} rows: {measure('evaluate', *files, *options)}", flush=True)


if __name__ == "__main__":
    command() if sys.argv[1:] == ["command"] else compare()
