"""A section's results in plain words, and its tables as text."""

import numpy as np
import pandas as pd

from fastflow.audit.groups import EVERYONE
from fastflow.audit.section import Section

DIFFERENCE = "head - classifier"
# Below this, a difference is the rounding of two equal systems, however tight its interval.
NEGLIGIBLE = 1e-4

TITLES = {
    "accuracy": "Accuracy",
    "avg_group_accuracy": "Average group",
    "min_group_accuracy": "Worst group",
    "max_group_accuracy": "Best group",
    "std": "STD",
    "ser": "SeR",
    "parity": "Parity gap",
    "eod": "Opportunity gap",
    "coverage": "Coverage",
    "accepted_accuracy": "Accuracy if accepted",
    "unfamiliar": "Rejected as unfamiliar",
    "doubtful": "Rejected as doubtful",
    "set_coverage": "Set holds the label",
    "set_size": "Mean set size",
    "aurc": "AURC",
    "ece": "ECE",
    "ks": "KS",
    "nll": "NLL",
    "brier": "Brier",
    "true_positive_rate": "True-positive rate",
}
SPREADS = ("avg_group_accuracy", "min_group_accuracy", "max_group_accuracy", "std", "ser")
OF_GROUPS = (*SPREADS, "parity", "eod")
OPENINGS = {
    "helped": "The head helped.",
    "hurt": "The head hurt.",
    "mixed": "The head helped in one way and hurt in another.",
    "no difference": "The head made no measurable difference.",
}


def number(metric: str, value: float, signed: bool = False) -> str:
    """A percentage without its sign, except for the two losses."""
    if np.isnan(value):
        return "undefined"
    places = 3 if metric in ("nll", "brier", "set_size") else 2 if metric in ("aurc", "std") else 1
    shown = round(value if places == 3 else 100 * value, places) + 0.0
    return f"{shown:{'+' if signed and shown else ''}.{places}f}"


def cell(row: pd.Series, metric: str) -> tuple[str, str]:
    """An estimate, and its interval."""
    signed = row["system"] == DIFFERENCE
    value, low, high = (number(metric, row[metric + end], signed) for end in ("", "_low", "_high"))
    return value, "" if np.isnan(row[f"{metric}_low"]) else f"{low} to {high}"


def main_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """The audited system's rows in the finest grouping, both of which come first."""
    first = frame.iloc[0]
    return frame[(frame["grouping"] == first["grouping"]) & (frame["system"] == first["system"])]


def outcome(section: Section) -> str | None:
    """Whether the head "helped", "hurt", was "mixed" or made "no difference"."""
    rows = section.summary[section.summary["system"] == DIFFERENCE]
    if rows.empty:
        return None
    row = rows.iloc[0]
    signs = {
        better * np.sign(row[m])
        for m, better in (("accuracy", 1), ("aurc", -1))
        if row[f"{m}_low"] * row[f"{m}_high"] > 0 and abs(row[m]) > NEGLIGIBLE
    }
    if len(signs) == 1:
        return "helped" if 1 in signs else "hurt"
    return "mixed" if signs else "no difference"


def findings(section: Section) -> list[str]:
    overall = section.summary.iloc[0]
    accuracy, spread = cell(overall, "accuracy")
    lines = [f"The predictions are {accuracy}% right ({spread}) on {overall['images']:,} images."]
    if verdict := outcome(section):
        row = section.summary[section.summary["system"] == DIFFERENCE].iloc[0]
        opening = OPENINGS[verdict]
        lines[0] = (
            "{} It is {}% right on {:,} images. Against the classifier's temperature-scaled "
            "softmax, accuracy changed by {} points ({}), and the error averaged over all "
            "rejection rates (AURC, where lower is better) by {} points ({})."
        ).format(opening, accuracy, overall["images"], *cell(row, "accuracy"), *cell(row, "aurc"))
    groups = main_rows(section.groups)
    if overall["grouping"] == EVERYONE:
        return [*lines, "No groups were given, so this says nothing of how errors fall on them."]
    worst = groups.iloc[groups["accuracy"].argmin()]
    chance = "That could be chance: its interval reaches the overall accuracy."
    if worst["accuracy_high"] < overall["accuracy"]:
        chance = "Its whole interval is below the overall accuracy."
    lines.append(
        "{} fares worst: {}% right ({}) on {:,} images. {}".format(
            worst["group"], *cell(worst, "accuracy"), worst["images"], chance
        )
    )
    if "coverage" in groups and overall["coverage"] < 1:
        least = groups.iloc[groups["coverage"].argmin()]
        lines.append(
            "Rejection falls hardest on {}: {}% accepted ({}), against {}% overall.".format(
                least["group"], *cell(least, "coverage"), cell(overall, "coverage")[0]
            )
        )
    return lines


def summary_table(rows: pd.DataFrame) -> list[tuple[str, list[tuple[str, str]]]]:
    """One grouping's metrics, each with a cell for each system."""
    hidden = ("true_positive_rate", *(OF_GROUPS if rows["grouping"].iloc[0] == EVERYONE else ()))
    return [
        (title, [cell(row, metric) for _, row in rows.iterrows()])
        for metric, title in TITLES.items()
        if metric in rows and metric not in hidden
    ]


def as_text(section: Section) -> str:
    first = section.summary[section.summary["grouping"] == section.summary["grouping"].iloc[0]]
    table = {
        title: [f"{value} ({spread})" if spread else value for value, spread in cells]
        for title, cells in summary_table(first)
    }
    frame = pd.DataFrame(table, index=list(first["system"])).T
    heading = f"{section.attribute} on {section.data}, by {first['grouping'].iloc[0]}"
    return "\n".join([heading, *findings(section), *section.notes, "", frame.to_string()])
