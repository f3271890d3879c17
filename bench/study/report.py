"""The study's tables, from the runs' probabilities."""

from pathlib import Path

import numpy as np
import pandas as pd

from bench.study.runs import CLASSES, FROZEN, MC_PASSES, TUNED, Scale, load_runs, probabilities
from bench.tables import markdown
from fastflow.audit.bootstrap import Bootstrap, interval
from fastflow.audit.findings import TITLES, number
from fastflow.audit.groups import Groups
from fastflow.audit.tally import Predictions

METRICS = ("accuracy", "std", "ser", "parity", "min_group_accuracy", "max_group_accuracy", "aurc")
COMPARED = ("accuracy", "min_group_accuracy", "aurc")


def report(test: Path, out: Path, scale: Scale, seeds: int) -> str:
    table = pd.read_csv(test)
    truth = table["gender"].map(CLASSES["gender"].index).to_numpy()
    groups = Groups({name: list(table[name]) for name in ("race", "gender")}, len(truth), "gender")
    runs = {name: load_runs(out, name, seeds) for name in ("base", "mc dropout", *FROZEN, *TUNED)}
    probs = {name: probabilities(records) for name, records in runs.items()}
    probs["deep ensemble"] = probs["base"].mean(axis=0, keepdims=True)

    def measure(own: np.ndarray) -> dict[str, np.ndarray]:
        """[seeds, resamples] for each metric. Every call takes the same resamples."""
        systems = {str(seed): Predictions.from_probs(truth, p) for seed, p in enumerate(own)}
        found = Bootstrap(systems, groups, 1, 1000, 0).summary(groups.finest).values()
        return {metric: np.stack([one[metric] for one in found]) for metric in METRICS}

    def spread(scores: dict[str, np.ndarray]) -> list[str]:
        return [
            number(m, s[:, 0].mean())
            + (f" ± {number(m, s[:, 0].std(ddof=1))}" if len(s) > 1 else "")
            for m, s in scores.items()
        ]

    scores = {name: measure(own) for name, own in probs.items()}

    def gain(name: str, over: str) -> list[str]:
        differences = {m: (scores[name][m] - scores[over][m]).mean(axis=0) for m in COMPARED}
        cells = ([number(m, v, True) for v in interval(d)] for m, d in differences.items())
        return [name, over, *("{} ({} to {})".format(*cell) for cell in cells)]

    def trained(name: str) -> list[str]:
        headless = name in ("base", "control")
        kept = "" if headless else f"{sum(run['trained'] for run in runs[name])} of {seeds}"
        return [name, *spread(scores[name]), kept]

    solvers = []
    for name in ("tuned ccfm", "tuned ccfm published"):
        solvers.append([f"{name}, single", "1", *spread(scores[name])])
        for solver in ("heun", "dopri5"):
            records = [run[solver] for run in runs[name]]
            nfe = str(max(record["nfe"] for record in records))
            solvers.append([f"{name}, {solver}", nfe, *spread(measure(probabilities(records)))])
    costs = {"base": (1, 1), "mc dropout": (1, MC_PASSES), "deep ensemble": (seeds, seeds)}
    costs["frozen ccfm"] = (1, 1)
    titles = [TITLES[metric] for metric in METRICS]
    pairs = [
        ("control", "base"),
        ("tuned ccfm", "base"),
        *((n, "control") for n in list(TUNED)[1:]),
    ]
    curves = [
        ", ".join(f"{loss:.3f}" for loss in list(run["losses"].values())[-4:])
        for run in runs["base"]
    ]
    sections = {
        "Frozen": markdown(["", *titles, "Head trained"], [trained(n) for n in ("base", *FROZEN)]),
        "Fine-tuned": markdown(["", *titles, "Head trained"], [trained(n) for n in TUNED]),
        "Paired gains": markdown(
            ["", "Over", *map(TITLES.get, COMPARED)], [gain(*p) for p in pairs]
        ),
        "Solvers": markdown(["", "NFE", *titles], solvers),
        "Other sources of doubt": markdown(
            ["", "Classifiers trained", "Passes an image", *titles],
            [[name, *map(str, cost), *spread(scores[name])] for name, cost in costs.items()],
        ),
        "Settings": (
            f"{scale}. Fine-tuning rate: {runs['control'][0]['rate']} of the base's. "
            "The bases' last "
            f"validation losses: {'; '.join(curves)}. A joint step over the classifier's own: "
            f"{np.median([run['step_ratio'] for run in runs['base']]):.2f}."
        ),
    }
    return "\n".join(f"### {title}\n\n{text}\n" for title, text in sections.items())
