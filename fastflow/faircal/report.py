"""What `evaluate` returns: tables, findings, the figure and the page."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastflow import __version__
from fastflow.audit.pages import Document, records, render
from fastflow.audit.provenance import digest, stamp
from fastflow.common.labels import listed
from fastflow.faircal.measures import BY_GROUP, MIXED, RATES, measure
from fastflow.faircal.uncertainty import People

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLES = ("summary", "groups", "folds", "curves")
LOOKS = [f"C{i}{('-', '--', '-.', ':')[i % 4]}" for i in range(10)]  # of the groups that are named
TITLES = {"auroc": "AUROC", "ks": "KS", "ece": "ECE", "brier": "Brier"}
TITLES |= {
    f"{kind}@{at}": f"{kind.upper()} at {at}" for at in RATES for kind in ("tpr", "fpr", "fnr")
}
METHOD_TITLES = {name.lower(): name for name in ("Baseline", "FairCal", "FSN", "Oracle", "GST")}


def percent(value: float) -> str:
    return "undefined" if np.isnan(value) else f"{100 * value:.2f}"


def ends(row: Any, metric: str) -> str:
    """A metric's interval, if it has one."""
    low, high = row[f"{metric}_low"], row[f"{metric}_high"]
    return "" if np.isnan(low) else f"{percent(low)} to {percent(high)}"


def title(method: str) -> str:
    return METHOD_TITLES.get(method, method)


class VerificationReport(Document):
    """DataFrames whose first column is `method`. What is undefined is NaN.

    In `summary` and `groups`, a metric has its 95% interval in `<metric>_low` and `<metric>_high`.

    Attributes:
        summary: A row for each method, from the held-out probabilities of all folds together.
        groups: A row for each method and group.
        folds: The summary of each fold alone.
        curves: Each group's false-positive rate against the global one.
    """

    def __init__(
        self,
        scores: Mapping[str, np.ndarray],
        same: np.ndarray,
        group: np.ndarray,
        group_names: Sequence[str],
        fold: np.ndarray,
        fold_names: Sequence[str],
        notes: Sequence[str],
        identities: np.ndarray | None = None,
    ) -> None:
        """`identities` is [2, pairs]. Without it, no two pairs share a person."""
        sides = np.tile(np.arange(len(same)), (2, 1)) if identities is None else identities
        people: dict[int | None, People] = {None: People(sides)}
        people |= {i: People(sides.compress(group == i, axis=1)) for i in np.unique(group).tolist()}
        self.about = stamp() | {"pairs": digest(sides, same, group, fold)}
        self.about["scores"] = {method: digest(own) for method, own in scores.items()}
        rows: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
        for method, own in scores.items():
            summary, groups, curves = measure(own, same, group, group_names, people)
            folds = [
                {"fold": name} | measure(own[kept], same[kept], group[kept], group_names)[0]
                for name, kept in ((name, fold == i) for i, name in enumerate(fold_names))
            ]
            for name, found in zip(TABLES, ([summary], groups, folds, curves), strict=True):
                rows[name] += [{"method": method} | row for row in found]
        self.summary, self.groups, self.folds, self.curves = map(pd.DataFrame, rows.values())
        self.curves = self.curves.drop_duplicates(ignore_index=True)
        self.notes, self.fold_count = list(notes), len(fold_names)
        self.grouped = len(set(self.groups["group"]) - {MIXED}) > 1
        if (impostors := int((~same).sum())) < 10_000:
            self.notes.append(
                f"With {impostors:,} impostor pairs, a rate of 0.1% is {impostors // 1000} false "
                "matches, so the figures at that rate are rough."
            )

    def findings(self) -> list[str]:
        first = self.summary.iloc[0]
        how = f", by cross-validation over {self.fold_count} folds" if self.fold_count > 1 else ""
        lines = [f"{first['matches']:,} matches and {first['impostors']:,} impostor pairs{how}."]
        shown = self.summary[self.summary["method"].isin(["baseline", "faircal"])]
        for _, row in (shown if len(shown) else self.summary[:2]).iterrows():
            line = (
                f"{title(row['method'])} finds {percent(row['tpr@1%'])}% of the matches at a "
                f"global false-positive rate of {percent(row['fpr@1%'])}%."
            )
            own = self.groups[self.groups["method"] == row["method"]]
            own = own[own["group"] != MIXED].dropna(subset="fpr@1%").sort_values("fpr@1%")
            if len(own) > 1:
                low, high = (
                    f"{percent(r['fpr@1%'])}% ({r['group']})" for r in (own.iloc[0], own.iloc[-1])
                )
                chance = "is more than" if row["fpr@1%_gap_low"] > 0 else "could be"
                line += (
                    f" The groups' rates run from {low} to {high}. That gap of "
                    f"{percent(row['fpr@1%_gap'])} points ({ends(row, 'fpr@1%_gap')}) {chance} "
                    f"chance. Their mean calibration error (KS) is {percent(row['ks_mean'])}%."
                )
            lines.append(line)
        if not self.grouped:
            lines.append("There are no groups to compare, so this says nothing of fairness.")
        return lines

    def headline(self, intervals: bool = False) -> pd.DataFrame:
        """The main figures as text, or else their intervals, with a column for each method."""
        names = {name: TITLES[name] for name in ("auroc", *(f"tpr@{at}" for at in RATES))}
        if self.grouped:
            names |= {f"{name}_mean": f"{TITLES[name]}, mean of groups" for name in BY_GROUP[:3]}
            names |= {f"{name}_std": f"{TITLES[name]}, STD" for name in BY_GROUP[3:]}
        else:
            names |= {name: TITLES[name] for name in BY_GROUP[:3]}
        summary = self.summary.set_index("method")
        table = summary[list(names)].map(percent).T
        if intervals:
            table[:] = [[ends(row, name) for _, row in summary.iterrows()] for name in names]
        return table.rename(index=names, columns=title).rename_axis(columns=None)

    def plot(self, method: str = "faircal") -> "Figure":
        """Each group's false-positive rate against the global one, on the scale of all methods."""
        import matplotlib

        from fastflow.audit import plots

        if method not in (methods := list(self.summary["method"])):
            raise ValueError(f"the report has no method {method!r}: it has {listed(methods)}")
        curves = self.curves[self.curves["group"] != MIXED].dropna()
        order = curves[curves["method"] == methods[0]].groupby("group")["fpr"].mean()
        names = list(order.sort_values(ascending=False).index)
        with matplotlib.rc_context(plots.FONT):
            figure, axes = plots.blank()
            axes.axline((0, 0), slope=1, color="#555", linewidth=0.6)
            own = curves[curves["method"] == method]
            lines = [own.loc[own["group"] == name, ["global_fpr", "fpr"]] for name in names]
            plots.group_lines(axes, lines, names[: len(LOOKS)], LOOKS, "upper left")
            axes.set(xlabel="global false-positive rate", ylabel="the group's false-positive rate")
            axes.set(xlim=(0, 0.1), ylim=(0, 1.05 * max([0.1, *curves["fpr"]])))
            axes.set_title(title(method), parse_math=False)
        return figure

    def to_dict(self) -> dict[str, Any]:
        """What report.json holds."""
        words: dict[str, Any] = {
            "fastflow": __version__,
            "findings": self.findings(),
            "notes": self.notes,
        }
        words["about"] = self.about
        return words | {name: records(getattr(self, name)) for name in TABLES}

    def to_html(self) -> str:
        names = {"percent": percent, "title": title, "titles": TITLES, "by_group": BY_GROUP}
        return render(__package__, "report.html", report=self, ends=ends, **names)

    def __str__(self) -> str:
        return "\n".join([*self.findings(), *self.notes, "", self.headline().to_string()])
