"""How often the report's findings are false and its intervals hold: `python -m bench.soundness`.

Give `findings`, `intervals` or `faircal` for one table. The simulated systems have known truths.
"""

import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from bench.tables import markdown
from fastflow.audit.bootstrap import Bootstrap
from fastflow.audit.counts import Counts
from fastflow.audit.groups import Groups
from fastflow.audit.shortfalls import shortfalls
from fastflow.audit.tables import Tables
from fastflow.audit.tally import Predictions
from fastflow.faircal.measures import RATES, Scores, measure
from fastflow.faircal.uncertainty import People

ACCEPTED = 0.9
GRID = (np.arange(4000) + 0.5) / 4000


class World(NamedTuple):
    """An image of difficulty u, from 0 to 1, is wrong with chance 3u² × its group's error rate."""

    sizes: list[int]
    errors: list[float]
    prevalence: float = 0.5

    def groups(self):
        group = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return Groups({"g": group}, len(group), "y")

    def systems(self):
        """The error rates of two systems, and the ones that their confidence claims."""
        errors = np.array(self.errors)
        return {"a": (errors, 0.12), "b": (errors / 2 + 0.07, 0.06)}

    def draw(self, rng):
        count = sum(self.sizes)
        truth, (hard, luck) = (rng.random(count) < self.prevalence) * 1, rng.random((2, count))
        found = {}
        for name, (errors, claimed) in self.systems().items():
            own = np.where(rng.random(count) < 0.8, luck, rng.random(count))
            said = truth ^ (own < 3 * hard**2 * errors.repeat(self.sizes))
            sure = 1 - 3 * hard**2 * claimed
            probs = np.where(said[:, None] == [0, 1], sure[:, None], 1 - sure[:, None])
            found[name] = Predictions(truth, said, 2, sure, probs, sure, hard < ACCEPTED)
        return found

    def truths(self):
        """For each system and their difference: each group's metrics, and the summary's."""
        each, summary = {}, {}
        for name, (errors, claimed) in self.systems().items():
            each[name] = self._metrics(errors, claimed)
            overall = self._metrics(np.average(errors, weights=self.sizes)[None], claimed)
            accuracy = 1 - errors
            summary[name] = {metric: own[0] for metric, own in overall.items()} | {
                "avg_group_accuracy": accuracy.mean(),
                "min_group_accuracy": accuracy.min(),
                "max_group_accuracy": accuracy.max(),
                "std": accuracy.std(),
                "ser": accuracy.min() / accuracy.max(),
                "parity": np.ptp(each[name]["selection_rate"]),
                "eod": np.ptp(accuracy),
            }
        for own in (each, summary):
            own["a - b"] = {metric: own["a"][metric] - own["b"][metric] for metric in own["a"]}
        return each, summary

    def _metrics(self, errors, claimed):
        wrong, doubt = 3 * GRID**2 * errors[:, None], 3 * GRID**2 * claimed
        return {
            "accuracy": 1 - errors,
            "true_positive_rate": 1 - errors,
            "selection_rate": self.prevalence * (1 - 2 * errors) + errors,
            "accepted_accuracy": 1 - errors * ACCEPTED**2,
            "aurc": errors / 3,
            "ece": abs(errors - claimed),
            "ks": abs(errors - claimed),
            "nll": -(wrong * np.log(doubt) + (1 - wrong) * np.log1p(-doubt)).mean(axis=1),
            "brier": (wrong * (1 - doubt) ** 2 + (1 - wrong) * doubt**2).mean(axis=1),
        }


def finding_rates(world, runs):
    """The share of runs with any finding, and with one about the first group."""
    rng, groups, found = np.random.default_rng(0), world.groups(), []
    for _ in range(runs):
        tests = shortfalls({"a": Counts(world.draw(rng)["a"], groups)}, groups, ["no", "yes"])
        named = set(tests["group"][tests["worse"]])
        found.append((bool(named), "0" in named))
    return np.mean(found, axis=0)


class Record:
    """How often each metric's interval held, and its width over that of the estimate's own 95%."""

    def __init__(self):
        self.held, self.widths, self.errors = (defaultdict(list) for _ in range(3))

    def add(self, key, rows, metric, truth):
        value, low, high = (np.atleast_1d(rows[metric + end]) for end in ("", "_low", "_high"))
        known = ~np.isnan(value)
        self.held[key] += [*((low - 1e-9 <= truth) & (truth <= high + 1e-9))[known]]
        self.widths[key] += [*(high - low)[known]]
        self.errors[key] += [*(value - truth)[known]]

    def coverage(self):
        return {key: np.mean(own) for key, own in self.held.items()}

    def width(self, key):
        """Over that of a fixed interval that holds the estimate, and in 95% of runs the truth."""
        low, high = np.quantile(self.errors[key], [0.025, 0.975])
        return np.mean(self.widths[key]) / (max(high, 0) - min(low, 0))


def interval_record(world, runs, resamples=100):
    rng, groups, record = np.random.default_rng(0), world.groups(), Record()
    each, summary = world.truths()
    for run in range(runs):
        tables = Tables(Bootstrap(world.draw(rng), groups, 1, resamples, run), [("a", "b")])
        for scope, frame, truths in (
            ("summary", tables.summary(), summary),
            ("group", tables.by_group(), each),
        ):
            for system in ("a", "a - b"):
                rows = frame[frame["system"] == system].to_dict("list")
                for metric, truth in truths[system].items():
                    record.add((scope, system, metric), rows, metric, truth)
    return record


def draw_pairs(rng, people, each):
    """One group's scores. A person shifts all of theirs, and so does a couple of lookalikes."""
    own = np.arange(people).repeat(each)
    first, second = rng.integers(people, size=(2, people * each // 2)).repeat(6, axis=1)
    first, second = first[first != second], second[first != second]
    alike = rng.normal(size=(people, people))[np.minimum(first, second), np.maximum(first, second)]
    steady, common = rng.normal(size=(2, people))
    matches = 4 + 0.6 * steady[own] + 0.8 * rng.normal(size=len(own))
    noise = np.sqrt(0.66) * rng.normal(size=len(first))
    impostors = 0.3 * (common[first] + common[second]) + 0.4 * alike + noise
    scores = np.concatenate([matches, impostors])
    return scores, np.arange(len(scores)) < len(own), np.hstack([[own, own], [first, second]])


def faircal_record(people, shifts, runs, each=20, population=1_000_000):
    """Impostors score N(shift, 1) and matches N(4, 1). Rates are at the threshold that is found."""
    rng, record, count = np.random.default_rng(0), Record(), len(shifts)
    shifts, names = np.array(shifts), list(map(str, range(count)))

    def probability(scores):
        return expit(3 * (scores - 2.5))

    same = np.arange(population) < population / (1 + 3 * (1 - 1 / people))
    noise = rng.normal(size=len(same))
    large = [
        Scores(probability(np.where(same, 4, shift) + noise), same).row(np.ones(2))
        for shift in shifts
    ]
    fixed = {m: np.array([row[m] for row in large]) for m in ("auroc", "ks", "ece", "brier")}
    for _ in range(runs):
        parts = [draw_pairs(rng, people, each) for _ in shifts]
        scores, same, sides = (np.concatenate(own, axis=-1) for own in zip(*parts, strict=True))
        group = np.repeat(np.arange(count), [len(part[0]) for part in parts])
        scores, sides = scores + shifts[group] * ~same, sides + people * group
        who = {i: People(sides[:, group == i]) for i in range(count)} | {None: People(sides)}
        summary, groups, _ = measure(probability(scores), same, group, names, who)
        truths = dict(fixed)
        for at, limit in zip(
            RATES, Scores(scores, same).thresholds([*RATES.values()]), strict=True
        ):
            truths |= {f"fpr@{at}": ndtr(shifts - limit), f"fnr@{at}": ndtr([limit - 4] * count)}
        for metric, truth in truths.items():
            rows = {key: [row[key] for row in groups] for key in groups[0]}
            record.add(("group", metric), rows, metric, truth)
            gaps = abs(truth - truth.mean())
            spreads = {"mean": truth.mean(), "std": truth.std(), "gap": np.ptp(truth)}
            spreads |= {"mean_deviation": gaps.mean(), "max_deviation": gaps.max()}
            for name, own in spreads.items():
                if f"{metric}_{name}" in summary:
                    record.add(("spread", f"{metric}_{name}"), summary, f"{metric}_{name}", own)
    return record


def fair(sizes, error=0.12, prevalence=0.5):
    return World(sizes, [error] * len(sizes), prevalence)


def one_worse(world):
    return World([180, *world.sizes[1:]], [world.errors[0] + 0.1, *world.errors[1:]], *world[2:])


FAIR = {
    "2 groups of 180": fair([180] * 2),
    "14 of 180": fair([180] * 14),
    "100 of 180": fair([180] * 100),
    "500 of 30": fair([30] * 500),
    "14 of 3 to 1,000": fair([180, 3, 3, 5, 5, 10, 10, 30, 30, 100, 100, 300, 1000, 1000]),
    "14 of 180, 2% positive": fair([180] * 14, prevalence=0.02),
    "14 of 180, 98% right": fair([180] * 14, error=0.02),
}


def findings_table():
    rows = []
    for name, world in FAIR.items():
        false, found = finding_rates(world, 500)[0], finding_rates(one_worse(world), 200)[1]
        rows.append([name, f"{false:.1%}", f"{found:.0%}"])
    return markdown(["Groups", "Fair runs with a finding", "Finds 180 that are 10 worse"], rows)


def _cells(record, kinds):
    """For each kind of metric: the mean and the least coverage, and the median relative width."""
    coverage, cells = record.coverage(), []
    for keys in ([*filter(kind, coverage)] for kind in kinds.values()):
        held = [coverage[key] for key in keys]
        width = np.median([record.width(key) for key in keys])
        cells.append(f"{np.mean(held):.0%}, {min(held):.0%} ({width:.1f})")
    print({key: f"{own:.0%}" for key, own in coverage.items() if own < 0.92}, file=sys.stderr)
    return cells


def intervals_table(runs=200):
    spreads = ("avg_group_accuracy", "min_group_accuracy", "max_group_accuracy", "ser")
    scores = ("aurc", "ece", "ks", "nll", "brier")
    kinds = {
        "Rates": lambda k: k[1] == "a" and k[2] not in (*spreads, *scores, "std", "eod", "parity"),
        "Worst, best, mean, SeR": lambda k: k[1] == "a" and k[2] in spreads,
        "Gaps": lambda k: k[1] == "a" and k[2] in ("eod", "parity"),
        "STD": lambda k: k[1:] == ("a", "std"),
        "Scores": lambda k: k[1] == "a" and k[2] in scores,
        "Differences": lambda k: k[1] != "a",
    }
    worlds = {name: own for name, own in FAIR.items() if name != "100 of 180"}
    for name in ("14 of 180", "14 of 3 to 1,000", "500 of 30"):
        errors = np.linspace(0.04, 0.24, len(FAIR[name].sizes))
        worlds[f"{name}, unequal"] = FAIR[name]._replace(errors=list(errors))
    rows = [
        [name, *_cells(interval_record(own, runs // (4 if len(own.sizes) > 99 else 1)), kinds)]
        for name, own in worlds.items()
    ]
    return markdown(["Groups", *kinds], rows)


def faircal_table(runs=200):
    kinds = {
        "FPR and FNR": lambda k: k[0] == "group" and "@" in k[1],
        "AUROC, KS, ECE, Brier": lambda k: k[0] == "group" and "@" not in k[1],
        "Spreads": lambda k: k[0] == "spread",
    }
    cases = {
        "4 groups of 200 people": (200, [0] * 4),
        "4 of 200, unequal": (200, [0, 0.2, 0.4, 0.6]),
    }
    cases |= {"2 of 30": (30, [0, 0]), "12 of 30, unequal": (30, [0, 0.3, 0.6] * 4)}
    rows = [[name, *_cells(faircal_record(*own, runs), kinds)] for name, own in cases.items()]
    return markdown(["Groups", *kinds], rows)


TABLES = {"findings": findings_table, "intervals": intervals_table, "faircal": faircal_table}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        print(TABLES[table](), end="\n\n", flush=True)
