"""`balance` beside the class-balanced control and Fairlearn's ThresholdOptimizer."""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import pandas as pd
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator

import fastflow
from bench.study.runs import SCALES, Seed
from bench.study.tasks import TASKS, Task
from bench.tables import markdown
from fastflow.inputs.datasets import LabelledImages
from fastflow.training.balancing.cells import Cells
from fastflow.training.features import encode
from fastflow.training.settings import Settings

CAP = 0.03


class Scores(BaseEstimator):
    """A fitted classifier whose input is its own score."""

    def fit(self, x, y):
        return self

    def __sklearn_is_fitted__(self):
        return True

    def decision_function(self, x):
        return np.asarray(x)[:, 0]


def threshold_optimizer(val, truth, groups, test, test_groups) -> np.ndarray:
    """The chance that it answers the second class. It needs each test image's group."""
    options = {"constraints": "equalized_odds", "objective": "balanced_accuracy_score"}
    peer = ThresholdOptimizer(
        estimator=Scores(), prefit=True, predict_method="decision_function", **options
    )
    peer.fit(val[:, None], truth, sensitive_features=groups)
    draws = (
        peer.predict(test[:, None], sensitive_features=test_groups, random_state=seed)
        for seed in range(10)
    )
    return np.mean(list(draws), axis=0)


def measure(model, task: Task) -> str:
    def arrays(split):
        images = LabelledImages(task.tables[split], task.classes)
        found = encode(model, images, Settings(progress=False), taps=model.head.taps)
        features = found.features[0].numpy()
        if found.pooled is not None:
            features = np.hstack([features, found.pooled[0].float().numpy()])
        return features, found.logits[0].numpy(), found.labels.numpy()

    def margins(own, data):
        probs = fastflow.sample_features(own, *data[:2], keep_draws=False).probs.double()
        return (probs[:, 1::2].log() - probs[:, ::2].log()).numpy()

    val, test = arrays("val"), arrays("test")
    known, hidden = (task.tables[split][task.group].to_numpy() for split in ("val", "test"))
    seen, new = margins(model, val), margins(model, test)
    share = val[2].mean(axis=0)
    answers = {"none": new > 0, "class-balanced control": new > np.log(share / (1 - share))}
    promised, given = {}, {"groups": {task.group: known}}
    runs = {"balance, no groups": {}, "balance": given}
    runs[f"balance, max_price={CAP}"] = given | {"max_price": CAP}
    for name, options in runs.items():
        own, start = copy.deepcopy(model), time.process_time()
        summary = fastflow.balance(own, val, progress=False, **options).summary
        seconds, changed = time.process_time() - start, summary.outcome == "balanced"
        answers[name] = margins(own, test) > 0
        promised[name] = [
            f"{100 * summary[f'{m}_after'].where(changed, summary[f'{m}_before']).mean():.1f}"
            for m in ("accuracy", "worst")
        ] + [f"{changed.sum()} of {len(changed)}", f"{seconds:.1f}"]
    columns = zip(seen.T, val[2].T, new.T, strict=True)
    peer = [threshold_optimizer(x, y, known, z, hidden) for x, y, z in columns]
    answers["ThresholdOptimizer"] = np.stack(peer, axis=1)

    cells = [Cells(truth, pd.factorize(hidden)[0], 1) for truth in test[2].T]
    means, each = [], []
    for name, second in answers.items():
        right = 1 - np.abs(second - test[2])
        worst = [100 * own.worst(column) for own, column in zip(cells, right.T, strict=True)]
        figures = [f"{100 * right.mean():.1f}", f"{np.mean(worst):.1f}"]
        means.append([name, *figures, *promised.get(name, [""] * 4)])
        each.append([f"{w:.0f} ({100 * a:.0f})" for w, a in zip(worst, right.mean(0), strict=True)])
    header = ["", "Accuracy", "Worst cell", "Its table's accuracy", "Its table's worst cell"]
    rows = zip(task.classes, (str(own.sizes.min()) for own in cells), *each, strict=True)
    tables = (
        markdown([*header, "Changed", "Seconds"], means),
        markdown(["Worst cell (accuracy)", "Rarest cell", *answers], list(map(list, rows))),
    )
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.balance", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder, as docs/study.md describes for each task")
    add("--task", choices=TASKS, default="skewed", help="default: %(default)s")
    add("--model", type=Path, help="a saved model (default: the study's small base, with no head)")
    add("--out", type=Path, default=Path("build/study"), help="default: %(default)s")
    args = parser.parse_args()
    task = TASKS[args.task](args.data)
    if args.model:
        model = fastflow.load(args.model)
    else:
        (out := args.out / "small" / args.task).mkdir(parents=True, exist_ok=True)
        runs = Seed(task, out, SCALES["small"], 0, "cpu")
        runs.once("base", runs.base_run)
        model = runs.base()
    print(measure(model, task))


if __name__ == "__main__":
    main()
