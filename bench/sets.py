"""Prediction sets beside MAPIE's: `python -m bench.sets FAIRFACE MODEL`."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from mapie.classification import SplitConformalClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import fastflow
from bench.tables import markdown
from fastflow.engines.runner import encode_images
from fastflow.head.rows import Encoded

LEVEL, SPLITS, TRAIN = 0.9, 20, 1500


def by_mapie(score: str, linear, x: np.ndarray, y: np.ndarray, _: dict) -> Callable:
    peer = SplitConformalClassifier(linear, LEVEL, conformity_score=score, random_state=0)
    peer.conformalize(x, y)
    return lambda new: peer.predict_set(new)[1][:, :, 0]


def by_fastflow(scope: str, linear, x: np.ndarray, y: np.ndarray, groups: dict) -> Callable:
    """A head with no training gives the classifier's own probabilities, as MAPIE has them."""
    model = fastflow.Model.from_features(x.shape[1], [*map(str, linear.classes_)])
    options = {"groups": groups if scope == "groups" else (), "false_alarms": 0, "n": 1}
    fastflow.calibrate(model, (x, linear.decision_function(x), y), sets=LEVEL, **options)
    return lambda new: fastflow.sample_features(
        model, new, linear.decision_function(new)
    ).sets.numpy()


METHODS = {
    "MAPIE, LAC": (by_mapie, "lac"),
    "MAPIE, APS": (by_mapie, "aps"),
    "fastflow": (by_fastflow, "all"),
    "fastflow, `groups=`": (by_fastflow, "groups"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sets", description=__doc__)
    parser.add_argument("fairface", type=Path, help="with val.csv and test.csv")
    parser.add_argument("model", help="on whose features a logistic regression is fitted")
    args = parser.parse_args()
    table = pd.concat(pd.read_csv(args.fairface / f"{name}.csv") for name in ("val", "test"))
    model, rows = fastflow.load(args.model), []
    features = Encoded.join(encode_images(model, [args.fairface / f for f in table.file])).features
    x = StandardScaler().fit_transform(features[:, : model.head.feature_width]).astype(np.float32)
    race = table.race.to_numpy()
    for label in ("gender", "age"):
        y = np.unique(table[label], return_inverse=True)[1]
        linear = LogisticRegression(C=0.003, max_iter=300).fit(x[:TRAIN], y[:TRAIN])
        for name, (method, kind) in METHODS.items():
            if kind == "aps" and len(linear.classes_) == 2:  # which MAPIE refuses
                continue
            runs = []
            for seed in range(SPLITS):
                order = TRAIN + np.random.default_rng(seed).permutation(len(y) - TRAIN)
                (held, new), start = np.array_split(order, 2), time.process_time()
                predict = method(kind, linear, x[held], y[held], {"race": race[held]})
                middle, sets, end = time.process_time(), predict(x[new]), time.process_time()
                covered = pd.Series(sets[np.arange(len(new)), y[new]])
                times = 1e3 * (middle - start), 1e3 * (end - middle)
                each = covered.groupby(race[new]).mean()
                runs.append([covered.mean(), sets.sum(axis=1).mean(), *times, *each])
            coverage, size, _, _, *each = np.mean(runs, axis=0)
            cells = [f"{coverage:.1%}", f"{min(each):.1%}", f"{size:.2f}"]
            rows.append([label, name, *cells, *(f"{t:.1f}" for t in np.median(runs, axis=0)[2:4])])
    header = ["Label", "Sets", "Coverage", "Worst race", "Size", "Calibrate, ms", "Predict, ms"]
    print(markdown(header, rows))


if __name__ == "__main__":
    with torch.no_grad():
        main()
