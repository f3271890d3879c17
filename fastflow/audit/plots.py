"""The report's figures. Each is narrow enough to read on a phone."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastflow.audit.section import Section

# Told apart by dash as well as by colour, for print, and by width where they coincide.
STYLES: list[dict[str, Any]] = [
    {"color": "#0b5fa5", "marker": "o", "linestyle": "-", "linewidth": 3},
    {"color": "#c4610a", "marker": "s", "linestyle": "--", "linewidth": 1.3},
    {"color": "#2a7d46", "marker": "^", "linestyle": "-.", "linewidth": 1.3},
    {"color": "#8a3ea0", "marker": "D", "linestyle": ":", "linewidth": 1.3},
]
FONT: Any = {"font.size": 9}
GREY: Any = {"color": "#b5b5b5", "linewidth": 0.8}
MOST_GROUPS = 40  # that fit a printed page
COVERAGE_LOOKS = ("C2-", "C3--", "C4-.")  # of the groups that the plot names, from the lowest


def blank(height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure((4.2, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e3e3e3", linewidth=0.6)
    axes.set_axisbelow(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure, axes


def short(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def group_lines(
    axes: Axes, curves: Sequence[pd.DataFrame], names: Sequence[str], looks: Sequence[str], loc: Any
) -> None:
    """A line for each frame of x and y: grey, once `looks` run out. The first ones get `names`."""
    lines = []
    for i, curve in enumerate(curves):
        x, y = curve.to_numpy().T
        lines += axes.plot(x, y, looks[i], zorder=3) if i < len(looks) else axes.plot(x, y, **GREY)
    _legend(axes, lines[: len(names)], names[: len(lines)], fontsize=8, loc=loc)


def groups(section: Section, grouping: str | None = None) -> Figure:
    """Accuracy in each group that is large enough, with its interval, from the worst down."""
    main = section.rows(section.groups, section.audited[0], grouping)
    judged = main[~main["small"]].sort_values("accuracy", kind="stable")
    main, systems = judged[:MOST_GROUPS], section.systems
    figure, axes = blank(1.2 + min(0.27 * len(main) * max(1, len(systems) / 2), 7.5))
    for i, style in zip(range(len(systems)), cycle(STYLES)):
        own = section.groups.loc[main.index + i]
        errors = (own["accuracy"] - own["accuracy_low"], own["accuracy_high"] - own["accuracy"])
        heights = np.arange(len(own)) + 0.6 / len(systems) * (i - (len(systems) - 1) / 2)
        look: Any = style | {"linestyle": "", "markersize": 4, "elinewidth": 1.2}
        axes.errorbar(own["accuracy"], heights, xerr=np.abs(errors), **look)
    overall = axes.axvline(section.summary["accuracy"].iloc[0], color="#555", linewidth=0.8)
    axes.set_yticks(range(len(main)), list(map(short, main["group"])), parse_math=False)
    cut = f" (the lowest {len(main)} of {len(judged)})" * (len(judged) > len(main))
    axes.set(xlabel=f"accuracy{cut}", ylim=(len(main) - 0.4, -0.6))
    axes.set_ylabel(short(main["grouping"].iloc[0]), parse_math=False)
    axes.locator_params(axis="x", nbins=4)
    names = [*systems, f"overall ({systems[0]})" if len(systems) > 1 else "overall"]
    _legend(figure, [*axes.containers, overall], names, loc="outside upper right", ncols=3)
    return figure


def _legend(owner: Axes | Figure, marks: Sequence[Any], names: Sequence[str], **look: Any) -> None:
    """Names are users' text, so they are never read as mathematics."""
    for text in owner.legend(marks, [*map(short, names)], frameon=False, **look).texts:
        text.set_parse_math(False)


def _by_system(rows: pd.DataFrame) -> Iterator[tuple[Any, dict[str, Any]]]:
    return zip(rows.groupby("system", sort=False), cycle(STYLES))


def against_rate(metric: str, name: str, section: Section) -> Figure:
    figure, axes = blank()
    for (system, own), style in _by_system(section.curves):
        axes.plot(own["rate"], own[metric], label=system, markersize=2.5, **style)
    axes.set(xlabel="share of images accepted", ylabel=name)
    _legend(axes, axes.lines, [str(line.get_label()) for line in axes.lines])
    return figure


def coverage(section: Section) -> Figure:
    """Each group's share accepted against everyone's."""
    rows = section.coverage[section.coverage["system"] == section.coverage["system"].iloc[0]]
    figure, axes = blank()
    order = rows.groupby("group")["coverage"].mean().sort_values().index
    curves = [rows.loc[rows["group"] == group, ["rate", "coverage"]] for group in order]
    names = [*order[: len(COVERAGE_LOOKS)], "other groups"]
    group_lines(axes, curves, names, COVERAGE_LOOKS, "best")
    axes.set(xlabel="share of images accepted", ylabel="share of the group accepted")
    return figure


def reliability(section: Section) -> Figure:
    figure, axes = blank()
    rows = section.reliability
    low = min(rows["confidence"].min(), 0.5)
    axes.plot([low, 1], [low, 1], color="#555", linewidth=0.8, label="perfect")
    for (system, own), style in _by_system(rows):
        axes.plot(own["confidence"], own["accuracy"], label=system, markersize=0, **style)
        sizes = 8 + 90 * own["images"] / rows["images"].max()
        look = {"color": style["color"], "marker": style["marker"], "alpha": 0.7}
        axes.scatter(own["confidence"], own["accuracy"], sizes, **look)
    axes.set(xlabel="confidence (larger marks hold more images)", ylabel="accuracy")
    _legend(axes, axes.lines, [str(line.get_label()) for line in axes.lines])
    return figure


PLOTS: dict[str, Callable[[Section], Figure]] = {
    "groups": groups,
    "accuracy": partial(against_rate, "accuracy", "accuracy of those accepted"),
    "std": partial(against_rate, "std", "STD of the groups' accuracies"),
    "eod": partial(against_rate, "eod", "opportunity gap"),
    "coverage": coverage,
    "reliability": reliability,
}


def available(section: Section) -> list[str]:
    """The plots that the section has data for."""
    grouped, ranked = (
        len(section.rows(section.groups, section.systems[0])) > 1,
        len(section.curves) > 0,
    )
    has = {
        "groups": grouped,
        "accuracy": ranked,
        "std": ranked and grouped,
        "eod": ranked and bool(section.curves["eod"].notna().any()),
        "coverage": ranked and grouped,
        "reliability": not section.reliability.empty,
    }
    return [name for name in PLOTS if has[name]]


def plot(section: Section, name: str, grouping: str | None = None) -> Figure:
    """`grouping` is for the plot of groups."""
    if name not in available(section):
        raise ValueError(
            f"this report has no plot {name!r}: it has {', '.join(available(section))}"
        )
    with matplotlib.rc_context(FONT):
        return groups(section, grouping) if grouping else PLOTS[name](section)
