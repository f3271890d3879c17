"""What `evaluate` returns, and the files that it becomes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from fastflow import __version__
from fastflow.audit import findings
from fastflow.audit.pages import Document, records, render
from fastflow.audit.section import Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLES = ("summary", "groups", "curves", "coverage", "reliability")


class Report(Document):
    """Metrics as DataFrames, whose first columns are `data` and `attribute`.

    A metric has its 95% interval beside it, in `<metric>_low` and `<metric>_high`, and is NaN where
    it is undefined. The system "head - classifier" holds paired differences.

    Attributes:
        summary: A row for each grouping and system.
        groups: A row for each group and system.
        curves, coverage: Accuracy, STD and EOD, and each group's coverage, by acceptance rate.
        reliability: Accuracy by confidence.
    """

    def __init__(self, sections: Sequence[Section], about: Mapping[str, Any]) -> None:
        self.sections, self.about = list(sections), dict(about)
        self.summary, self.groups, self.curves, self.coverage, self.reliability = (
            pd.concat(
                {(s.data, s.attribute): getattr(s, name) for s in sections},
                names=["data", "attribute"],
            )
            .reset_index(level=[0, 1])
            .reset_index(drop=True)
            for name in TABLES
        )

    def plot(self, name: str, data: str | None = None, attribute: str | None = None) -> "Figure":
        """One of "groups", "accuracy", "std", "eod", "coverage" and "reliability"."""
        from fastflow.audit import plots

        for section in self.sections:
            if data in (None, section.data) and attribute in (None, section.attribute):
                return plots.plot(section, name)
        raise ValueError(f"the report has no section for data={data!r}, attribute={attribute!r}")

    def to_dict(self) -> dict[str, Any]:
        """What report.json holds. It never has thumbnails."""
        sections = [
            {
                key: getattr(section, key)
                for key in ("data", "attribute", "classes", "positive", "notes")
            }
            | {"outcome": findings.outcome(section), "findings": findings.findings(section)}
            | {name: records(getattr(section, name)) for name in TABLES}
            for section in self.sections
        ]
        return {"fastflow": __version__, "about": self.about, "sections": sections}

    def to_html(self) -> str:
        from fastflow.audit import plots

        names = {"text": findings, "available": plots.available, "plot": plots.plot}
        return render(__package__, "report.html", report=self, **names)

    def __str__(self) -> str:
        return "\n\n".join(map(findings.as_text, self.sections))
