"""A section's results in plain words: who is served worse, the classes, and then the comparison."""

import numpy as np
import pandas as pd

from fastflow.audit.formats import TITLES, cell, number, plural
from fastflow.audit.groups import EVERYONE
from fastflow.audit.section import HEAD, Section
from fastflow.audit.tables import pair_name

# Below this, a difference is the rounding of two equal systems, however tight its interval.
NEGLIGIBLE = 1e-4
NAMED = {"accuracy": 3, "true_positive_rate": 1, "coverage": 1}  # groups, in each grouping
OPENINGS = {
    "helped": "The head helped.",
    "hurt": "The head hurt.",
    "mixed": "The head helped in one way and hurt in another.",
    "no difference": "The head made no measurable difference.",
}


def findings(section: Section) -> list[str]:
    worse = [" ".join(sentences) for sentences in served_worse(section)]
    return worse + performance(section) + comparisons(section)


def served_worse(section: Section) -> list[list[str]]:
    """For each group column, and then for their intersection: a verdict, and its details."""
    if section.groupings == [EVERYONE]:
        return [["No groups were given, so this says nothing of how errors fall on them."]]
    lines = []
    for system in section.audited:
        tests = section.shortfalls[section.shortfalls["system"] == system]
        for grouping in dict.fromkeys([*section.groupings, *tests["grouping"]]):
            own = tests[tests["grouping"] == grouping]
            if grouping in section.groupings or own["worse"].any():
                verdict, *details = _grouping(own)
                lines.append([f"{_whose(section, system)}By {grouping}, {verdict}", *details])
    return lines


def _grouping(tests: pd.DataFrame) -> list[str]:
    if tests.empty:
        return ["there is only one group."]
    count, worse = tests["group"].nunique(), tests[tests["worse"]]
    if worse.empty:
        accuracy = tests[tests["metric"] == "accuracy"]
        last = accuracy.sort_values(["small", "value"], kind="stable").iloc[0]
        parts = [f"no group is measurably served worse, of {count}."]
        among = " of those large enough to judge" * int(accuracy["small"].any() > last["small"])
        if last["shortfall"] > 0:
            parts.append(f"The lowest{among} is {_shortfall(last)}. That could be chance.")
        elif among:
            parts.append("The groups that are too small to judge do no better, taken together.")
        return parts
    found = worse["group"].nunique()
    parts = [f"{found} of {count} groups {'is' if found == 1 else 'are'} served worse."]
    for metric, most in NAMED.items():
        own = worse[worse["metric"] == metric].sort_values("shortfall_low", ascending=False)
        for _, row in own[:most].iterrows():
            chance = "< 0.001" if row["p_value"] < 0.001 else f"= {row['p_value']:.3f}"
            parts.append(f"{_shortfall(row)}, p {chance}.")
    if more := len(worse) - len(parts) + 1:
        parts.append(f"And {more:,} more, in the page's tables and in the JSON.")
    return parts


def _shortfall(row: pd.Series) -> str:
    what = {"accuracy": "answered rightly", "coverage": "accepted"}.get(row["metric"], "recognised")
    images = plural(row["images"], "image") + (f" of {row['class']}" * (what == "recognised"))
    points, spread = cell(row, "shortfall")
    return (
        f"{row['name']}: {number('', row['value'])}% of {images} {what}, {points} points "
        f"({spread}) below everyone else"
    )


def performance(section: Section) -> list[str]:
    """Accuracy beside the majority baseline, and the classes that it can hide."""
    lines = []
    for system in section.audited:
        overall = section.rows(section.summary, system).iloc[0]
        classes = section.rows(section.by_class, system, EVERYONE)
        classes = classes[classes["images"] > 0]
        commonest = classes.iloc[classes["images"].argmax()]
        line = "{}Overall, {}% ({}) of {} are answered rightly.".format(
            _whose(section, system), *cell(overall, "accuracy"), plural(overall["images"], "image")
        )
        line += f" Always answering {commonest['class']} would get "
        line += f"{number('', commonest['base_rate'])}%."
        rarest, hardest = classes["images"].argmin(), classes["true_positive_rate"].argmin()
        for index, which in ({hardest: "most often missed", rarest: "rarest"}).items():
            row = classes.iloc[index]
            line += " Of the {} class, {}, {}% ({}) of {} are recognised.".format(
                which,
                row["class"],
                *cell(row, "true_positive_rate"),
                plural(row["images"], "image"),
            )
        lines.append(line)
    if section.positive is not None:
        lines.append(f"The positive class, for the two gaps, is {section.positive}.")
    elif section.groupings != [EVERYONE]:
        lines.append("No class is the positive one, so each gap is that of its widest class.")
    return lines


def outcome(section: Section) -> str | None:
    """Whether the head "helped", "hurt", was "mixed" or made "no difference"."""
    if HEAD not in section.pairs:
        return None
    row = section.rows(section.summary, pair_name(HEAD)).iloc[0]
    signs = {
        better * np.sign(row[m])
        for m, better in (("accuracy", 1), ("aurc", -1))
        if m in row and row[f"{m}_low"] * row[f"{m}_high"] > 0 and abs(row[m]) > NEGLIGIBLE
    }
    if len(signs) == 1:
        return "helped" if 1 in signs else "hurt"
    return "mixed" if signs else "no difference"


def comparisons(section: Section) -> list[str]:
    """What each system changed, with fairness beside accuracy."""
    lines = []
    for pair in section.pairs:
        row = section.rows(section.summary, pair_name(pair)).iloc[0]
        line = f"From {pair[1]} to {pair[0]}, "
        if verdict := outcome(section):
            line = f"{OPENINGS[verdict]} Against the classifier's temperature-scaled softmax, "
        line += "accuracy changed by {} points ({})".format(*cell(row, "accuracy", True))
        if not np.isnan(row.get("aurc", np.nan)):
            line += ", and the error averaged over all rejection rates (AURC) by {} ({})".format(
                *cell(row, "aurc", True)
            )
        if row["grouping"] != EVERYONE:
            shown = [m for m in ("min_group_accuracy", "eod") if not np.isnan(row[m])]
            changes = [
                "the {} {} ({})".format(
                    TITLES[m].lower() + (" by" if m == "eod" else "'s accuracy changed by"),
                    *cell(row, m, True),
                )
                for m in shown
            ]
            line += f". By {row['grouping']}, {', and '.join(changes)}"
            if not any(row[f"{m}_low"] * row[f"{m}_high"] > 0 for m in shown):
                line += ", which could be chance"
        lines.append(f"{line}.")
    return lines


def _whose(section: Section, system: str) -> str:
    return f"{system}: " if len(section.audited) > 1 else ""
