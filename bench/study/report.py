"""The study's tables, from the runs' probabilities."""

from pathlib import Path

import numpy as np

from bench.study.ladder import STEPS
from bench.study.rivals import RIVALS
from bench.study.runs import FROZEN, MC_PASSES, TUNED, Scale, load_runs, probabilities
from bench.study.tasks import Task
from bench.tables import markdown
from fastflow.audit.bootstrap import Bootstrap, interval
from fastflow.audit.formats import TITLES, number
from fastflow.audit.groups import Groups
from fastflow.audit.tally import Predictions
from fastflow.training.balancing.cells import Cells

METRICS = ("accuracy", "std", "ser", "parity", "min_group_accuracy", "max_group_accuracy", "aurc")
COMPARED = ("accuracy", "min_group_accuracy", "aurc")

Scores = dict[str, np.ndarray]  # [seeds, resamples] for each metric


def scores_of(task: Task, probs: np.ndarray) -> Scores:
    """The mean over the attributes. Every call takes the same resamples."""
    table, found = task.tables["test"], []
    for i, (attribute, classes) in enumerate(task.classes.items()):
        truth = table[attribute].map(classes.index).to_numpy()
        groups = Groups({name: list(table[name]) for name in task.groups}, len(truth), attribute)
        systems = {str(seed): Predictions.from_probs(truth, p[i]) for seed, p in enumerate(probs)}
        found.append(Bootstrap(systems, groups, 1, 1000, 0).summary(groups.finest).values())
    return {m: np.mean([[one[m] for one in own] for own in found], axis=0) for m in METRICS}


def spread(scores: Scores, metrics: tuple[str, ...] = METRICS) -> list[str]:
    first = {metric: scores[metric][:, 0] for metric in metrics}
    return [
        number(m, s.mean()) + (f" ± {number(m, s.std(ddof=1))}" if len(s) > 1 else "")
        for m, s in first.items()
    ]


def paired(scores: Scores, over: Scores) -> list[str]:
    differences = {m: (scores[m] - over[m]).mean(axis=0) for m in COMPARED}
    cells = ([number(m, v, True) for v in interval(d)] for m, d in differences.items())
    return ["{} ({} to {})".format(*cell) for cell in cells]


def ladder_report(task: Task, out: Path, scale: Scale, seeds: int) -> str:
    rows, gains, reads = [], [], []
    titles = [TITLES[metric] for metric in COMPARED]
    for kind in ("probed", "fine-tuned"):
        runs = load_runs(out, f"{kind} ladder", seeds)
        steps = {step: [run[step] for run in runs] for step in STEPS}
        scores = {step: scores_of(task, probabilities(own)) for step, own in steps.items()}
        for step, own in steps.items():
            path = f"{np.mean([one['path'] for one in own]):.4f}" if "path" in own[0] else ""
            kept = f"{sum(one['kept'] for one in own)} of {seeds}" if "kept" in own[0] else ""
            rows.append([kind, step, *spread(scores[step], COMPARED), path, kept])
        for over in ("classifier", "logistic regression"):
            gains.append([kind, over, *paired(scores[STEPS[-1]], scores[over])])
        reads += [f"- {kind}: {one['reads']}" for one in steps["reader"]]
    tables = [
        markdown(["Classifier", "Answer of", *titles, "Path loss", "Kept"], rows),
        markdown(["Classifier", "The head over", *titles], gains),
    ]
    return "\n\n".join([f"{scale}", *tables, "\n".join(reads)]) + "\n"


def paper_report(task: Task, out: Path, scale: Scale, seeds: int) -> str:
    runs = {name: load_runs(out, name, seeds) for name in ("base", "mc dropout", *FROZEN, *TUNED)}
    probs = {name: probabilities(records) for name, records in runs.items()}
    probs["deep ensemble"] = probs["base"].mean(axis=0, keepdims=True)
    scores = {name: scores_of(task, own) for name, own in probs.items()}

    def gain(name: str, over: str) -> list[str]:
        return [name, over, *paired(scores[name], scores[over])]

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
            solvers.append(
                [f"{name}, {solver}", nfe, *spread(scores_of(task, probabilities(records)))]
            )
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


def worst_cell(task: Task, probs: np.ndarray) -> float:
    """The lowest accuracy of a class in a group, as the mean over seeds and attributes."""
    table, found = task.tables["test"], []
    for i, (attribute, classes) in enumerate(task.classes.items()):
        truth = table[attribute].map(classes.index).to_numpy()
        cells = Cells(truth, table[task.group].factorize()[0], 1)
        found += [cells.worst(own[i].argmax(axis=1) == truth) for own in probs]
    return float(np.mean(found))


def rivals_report(task: Task, out: Path, scale: Scale, seeds: int) -> str:
    names = ("base", *RIVALS, "balance")
    probs = {name: probabilities(load_runs(out, name, seeds)) for name in names}
    scores = {name: scores_of(task, own) for name, own in probs.items()}
    rows = [[n, *spread(scores[n]), number("", worst_cell(task, probs[n]))] for n in names]
    control, *others = RIVALS
    pairs = [(control, "base"), *((name, control) for name in others), ("balance", "base")]
    gains = [[name, over, *paired(scores[name], scores[over])] for name, over in pairs]
    tables = [
        markdown(["", *map(TITLES.get, METRICS), "Worst cell"], rows),
        markdown(["", "Over", *map(TITLES.get, COMPARED)], gains),
    ]
    return "\n\n".join([f"{scale}", *tables]) + "\n"


REPORTS = {"ladder": ladder_report, "paper": paper_report, "rivals": rivals_report}
