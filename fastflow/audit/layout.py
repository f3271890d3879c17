"""A section's tables as text, for the page and for the terminal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from fastflow.audit import findings
from fastflow.audit.formats import OF_GROUPS, TITLES, Cell, cell, missed, number, plural, span
from fastflow.audit.groups import EVERYONE
from fastflow.audit.section import Section
from fastflow.audit.tables import pair_name

MAX_ROWS = 150  # of a table that grows with groups × classes
# Each has few enough columns for a phone.
OTHER_TABLES = {
    "Rejection and calibration": ("coverage", "accepted_accuracy", "ece"),
    "Reasons for rejection": ("unfamiliar", "doubtful"),
    "Prediction sets": ("set_coverage", "set_size"),
}
TESTED = {"accuracy": "right", "coverage": "accepted"}


class Row(NamedTuple):
    name: str
    cells: list[Cell]
    marked: bool = False


class Grid(NamedTuple):
    caption: str
    header: list[str]
    rows: list[Row]


def summary(section: Section, grouping: str, metrics: Sequence[str] = tuple(TITLES)) -> Grid:
    """Each metric, with a column for each system and pair."""
    rows = section.summary[section.summary["grouping"] == grouping]
    lines = [
        Row(TITLES[m], [cell(r, m, r["system"] not in section.systems) for _, r in rows.iterrows()])
        for m in metrics
        if m in rows and not (m in OF_GROUPS and (grouping == EVERYONE or rows[m].isna().all()))
    ]
    return Grid("", ["", *rows["system"]], lines)


def requirements(section: Section) -> Grid:
    lines = []
    for _, row in section.requirements.iterrows():
        name = row["requirement"]
        if row["grouping"] != EVERYONE and not name.endswith(f" {row['grouping']}"):
            name += f", by {row['grouping']}"
        name += f" ({row['system']})" * (len(section.audited) > 1)
        found = span(row["metric"], row["value"], row["low"], row["high"])
        lines.append(Row(name, [found, (row["verdict"], "")], row["verdict"] == "fail"))
    return Grid("", ["Requirement", "Measured", "Verdict"], lines)


def overall_classes(section: Section) -> Iterator[Grid]:
    for system in section.audited:
        rows = section.rows(section.by_class, system, EVERYONE)
        yield _classes(_of(section, system, "Errors by class"), section.attribute, rows)


def of_grouping(section: Section, grouping: str) -> Iterator[Grid]:
    """The tables of one group column, or of the intersection."""
    groups = section.groups[section.groups["grouping"] == grouping]
    yield from _accuracy(section, groups, grouping)
    for system in section.audited:
        tests = section.rows(section.shortfalls, system, grouping)
        if tests["worse"].any():
            yield _findings(_of(section, system, "Every finding"), grouping, tests[tests["worse"]])
        if len(rows := section.rows(section.by_class, system, grouping)):
            caption = _of(section, system, "Base rates, and errors by class")
            table = _two_classes if len(section.classes) == 2 else _classes
            yield table(caption, grouping, rows)
        own = section.rows(groups, system, grouping)
        for caption, metrics in OTHER_TABLES.items():
            if shown := [m for m in metrics if m in own and own[m].notna().any()]:
                lines = [Row(_name(r), [cell(r, m) for m in shown]) for _, r in own.iterrows()]
                header = [grouping, *(TITLES[m] for m in shown)]
                yield Grid(_of(section, system, caption), header, lines)
    yield summary(section, grouping, OF_GROUPS)._replace(caption="How far the groups differ")


def _accuracy(section: Section, groups: pd.DataFrame, grouping: str) -> Iterator[Grid]:
    """From the worst group up, with those that are too small in a table of their own."""
    tests = section.shortfalls
    tests = tests[(tests["grouping"] == grouping) & (tests["metric"] == "accuracy")]
    worse = set(tests.loc[tests["worse"], "group"])
    columns = [*section.systems, *map(pair_name, section.pairs)]
    cells = {
        (row["group"], row["system"]): cell(row, "accuracy", row["system"] not in section.systems)
        for row in groups.to_dict("records")
    }
    main = section.rows(groups, section.audited[0], grouping).sort_values("accuracy", kind="stable")
    header = [grouping, "Images", *(columns if section.pairs else ["Accuracy"])]
    apart = f"Too small to judge: under {section.min_images} images, and in no gap or spread"
    for caption, rows in (("Accuracy", main[~main["small"]]), (apart, main[main["small"]])):
        lines = [
            Row(name, [(f"{count:,}", ""), *(cells[name, own] for own in columns)], name in worse)
            for name, count in zip(rows["group"], rows["images"], strict=True)
        ]
        if lines:
            yield Grid(caption, header, lines)


def _findings(caption: str, grouping: str, tests: pd.DataFrame) -> Grid:
    lines = []
    for _, row in tests.sort_values("p_value", kind="stable")[:MAX_ROWS].iterrows():
        what = TESTED.get(row["metric"], f"of {row['class']} recognised")
        rates = [(number("", row["value"]), what), (number("", row["others"]), "")]
        lines.append(Row(row["group"], [*rates, cell(row, "shortfall")]))
    header = [grouping, "The group", "Everyone else", "Points below"]
    return Grid(caption + _cut(tests, "surest"), header, lines)


def _two_classes(caption: str, grouping: str, rows: pd.DataFrame) -> Grid:
    first, second = rows[::2].to_dict("records"), rows[1::2].to_dict("records")
    a, b = first[0]["class"], second[0]["class"]
    lines = [
        Row(_name(x), [cell(y, "base_rate"), missed(y), missed(x)])
        for x, y in zip(first, second, strict=True)
    ]
    header = [grouping, f"Share that is {b}", f"{b} taken for {a}", f"{a} taken for {b}"]
    return Grid(caption, header, lines)


def _classes(caption: str, heading: str, rows: pd.DataFrame) -> Grid:
    lines = []
    for _, row in rows.nsmallest(MAX_ROWS, "true_positive_rate_high").sort_index().iterrows():
        name = row["class"] if row["grouping"] == EVERYONE else f"{_name(row)}: {row['class']}"
        rates = [cell(row, "base_rate"), missed(row), cell(row, "false_positive_rate")]
        lines.append(Row(name, [(f"{row['images']:,}", ""), *rates]))
    header = [heading, "Images", "Base rate", "Missed", "Others taken for it"]
    return Grid(caption + _cut(rows, "most surely missed"), header, lines)


def _cut(rows: pd.DataFrame, which: str) -> str:
    return f" (the {MAX_ROWS} {which} of {len(rows):,})" * (len(rows) > MAX_ROWS)


def _name(row: "pd.Series | dict") -> str:
    return row["group"] + " (small)" * bool(row["small"])


def _of(section: Section, system: str, caption: str) -> str:
    return f"{caption}: {system}" if len(section.audited) > 1 else caption


def notes(section: Section) -> list[str]:
    lines = []
    for grouping in section.groupings:
        rows = section.rows(section.groups, section.systems[0], grouping)
        if small := int(rows["small"].sum()):
            lines.append(
                f"Too small to judge, and left out of gaps and spreads by {grouping}: "
                f"{plural(small, 'group')} of under {section.min_images} images."
            )
    return lines + section.notes


def as_text(section: Section) -> str:
    finest = section.groupings[-1]
    heading = f"{section.attribute} on {section.data}, by {finest}"
    lines = [heading, *map("\n  ".join, findings.served_worse(section))]
    lines += [*findings.performance(section), *findings.comparisons(section), *notes(section)]
    for grid in (summary(section, finest), requirements(section)):
        if grid.rows:
            cells = [[f"{a} ({b})" if b else a for a, b in row.cells] for row in grid.rows]
            frame = pd.DataFrame(cells, [row.name for row in grid.rows], grid.header[1:])
            lines += ["", frame.to_string()]
    return "\n".join(lines)
