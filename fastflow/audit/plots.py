"""The report's figures. Each is narrow enough to read on a phone."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastflow.audit.findings import DIFFERENCE, main_rows
from fastflow.audit.section import Section

# Told apart by dash as well as by colour, for print, and by width where they coincide.
STYLES: list[dict[str, Any]] = [
    {"color": "#0b5fa5", "marker": "o", "linestyle": "-", "linewidth": 3},
    {"color": "#c4610a", "marker": "s", "linestyle": "--", "linewidth": 1.3},
]
FONT: Any = {"font.size": 9}
NAMED_LINES = 3  # groups that the coverage plot names, from the lowest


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


def legend(axes: Axes, lines: Sequence[Any], names: Sequence[str], **look: Any) -> None:
    """Names for the first of `lines`, shown as they are written."""
    box = axes.legend(lines[: len(names)], [*map(short, names)], frameon=False, fontsize=8, **look)
    for text in box.get_texts():
        text.set_parse_math(False)


def groups(section: Section) -> Figure:
    """Accuracy in each group, with its interval, from the worst down."""
    main = main_rows(section.groups).sort_values("accuracy", kind="stable")
    rows = section.groups[section.groups["grouping"] == main["grouping"].iloc[0]]
    figure, axes = blank(1.2 + 0.27 * len(main))
    systems = [system for system in rows["system"].unique() if system != DIFFERENCE]
    for i, (system, style) in enumerate(zip(systems, STYLES, strict=False)):
        own = rows.loc[main.index + i]
        errors = (own["accuracy"] - own["accuracy_low"], own["accuracy_high"] - own["accuracy"])
        heights = np.arange(len(own)) + 0.3 * (i - (len(systems) - 1) / 2)
        look: Any = style | {"linestyle": "", "markersize": 4, "elinewidth": 1.2}
        axes.errorbar(own["accuracy"], heights, xerr=np.abs(errors), label=system, **look)
    axes.axvline(section.summary["accuracy"].iloc[0], color="#555", linewidth=0.8, label="overall")
    axes.set_yticks(range(len(main)), list(map(short, main["group"])), parse_math=False)
    axes.set(xlabel="accuracy", ylim=(len(main) - 0.4, -0.6))
    axes.locator_params(axis="x", nbins=4)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def _against_rate(metric: str, name: str) -> Callable[[Section], Figure]:
    def plot(section: Section) -> Figure:
        figure, axes = blank()
        for (system, own), style in zip(
            section.curves.groupby("system", sort=False), STYLES, strict=False
        ):
            axes.plot(own["rate"], own[metric], label=system, markersize=2.5, **style)
        axes.set(xlabel="share of images accepted", ylabel=name)
        axes.legend(frameon=False)
        return figure

    return plot


def coverage(section: Section) -> Figure:
    """Each group's share accepted against everyone's."""
    rows = section.coverage[section.coverage["system"] == section.coverage["system"].iloc[0]]
    figure, axes = blank()
    order = rows.groupby("group")["coverage"].mean().sort_values().index
    lines = []
    for i, group in enumerate(order):
        own = rows[rows["group"] == group]
        named = {"color": f"C{i + 2}", "linestyle": ["-", "--", "-."][i % 3], "zorder": 3}
        look: Any = named if i < NAMED_LINES else {"color": "#b5b5b5", "linewidth": 0.8}
        lines += axes.plot(own["rate"], own["coverage"], **look)
    legend(axes, lines, [*order[:NAMED_LINES], "other groups"][: len(lines)])
    axes.set(xlabel="share of images accepted", ylabel="share of the group accepted")
    return figure


def reliability(section: Section) -> Figure:
    figure, axes = blank()
    rows = section.reliability
    low = min(rows["confidence"].min(), 0.5)
    axes.plot([low, 1], [low, 1], color="#555", linewidth=0.8, label="perfect")
    for (system, own), style in zip(rows.groupby("system", sort=False), STYLES, strict=False):
        axes.plot(own["confidence"], own["accuracy"], label=system, markersize=0, **style)
        sizes = 8 + 90 * own["images"] / rows["images"].max()
        axes.scatter(
            own["confidence"],
            own["accuracy"],
            sizes,
            style["color"],
            marker=style["marker"],
            alpha=0.7,
        )
    axes.set(xlabel="confidence (larger marks hold more images)", ylabel="accuracy")
    axes.legend(frameon=False)
    return figure


PLOTS = {
    "groups": groups,
    "accuracy": _against_rate("accuracy", "accuracy of those accepted"),
    "std": _against_rate("std", "STD of the groups' accuracies"),
    "eod": _against_rate("eod", "opportunity gap"),
    "coverage": coverage,
    "reliability": reliability,
}


def available(section: Section) -> list[str]:
    """The plots that the section has data for."""
    grouped, ranked = len(main_rows(section.groups)) > 1, not section.curves.empty
    has = {
        "groups": grouped,
        "accuracy": ranked,
        "std": ranked and grouped,
        "eod": ranked and bool(section.curves["eod"].notna().any()),
        "coverage": ranked and grouped,
        "reliability": not section.reliability.empty,
    }
    return [name for name in PLOTS if has[name]]


def plot(section: Section, name: str) -> Figure:
    if name not in available(section):
        raise ValueError(
            f"this report has no plot {name!r}: it has {', '.join(available(section))}"
        )
    with matplotlib.rc_context(FONT):
        return PLOTS[name](section)
