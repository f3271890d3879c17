"""What `evaluate` returns, and the files that it becomes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from fastflow import __version__
from fastflow.audit import findings, layout, requirements
from fastflow.audit.pages import Document, records, render
from fastflow.audit.provenance import stamp
from fastflow.audit.section import Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLES = (
    *("summary", "groups", "by_class", "shortfalls", "requirements"),
    *("curves", "coverage", "reliability"),
)
FACTS = ("data", "attribute", "classes", "positive", "min_images", "digests")


class Report(Document):
    """Metrics as DataFrames, whose first columns are `data` and `attribute`.

    A metric has its 95% interval beside it, in `<metric>_low` and `<metric>_high`, and is NaN where
    it is undefined. The system "head - classifier" holds paired differences.

    Attributes:
        summary: A row for each grouping and system.
        groups: A row for each group and system.
        by_class: Base rates and error rates, for each group, system and class.
        shortfalls: Each test of a group against everyone else. `worse` marks the findings.
        requirements: A row for each requirement and grouping, with its `verdict`.
        verdict: The worst of those: "fail", "too little data" or "pass". None without any.
        curves, coverage: Accuracy, STD and EOD, and each group's coverage, by acceptance rate.
        reliability: Accuracy by confidence.
    """

    def __init__(self, sections: Sequence[Section], about: Mapping[str, Any]) -> None:
        self.sections, self.about = list(sections), stamp() | dict(about)
        self.summary, self.groups, self.by_class = map(self._table, TABLES[:3])
        self.shortfalls, self.requirements = map(self._table, TABLES[3:5])
        self.curves, self.coverage, self.reliability = map(self._table, TABLES[5:])
        self.verdict = requirements.overall(self.requirements["verdict"])

    def _table(self, name: str) -> pd.DataFrame:
        parts = {(own.data, own.attribute): getattr(own, name) for own in self.sections}
        table = pd.concat(parts, names=["data", "attribute"])
        return table.reset_index(level=[0, 1]).reset_index(drop=True)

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
            {key: getattr(section, key) for key in FACTS}
            | {"notes": layout.notes(section)}
            | {"outcome": findings.outcome(section), "findings": findings.findings(section)}
            | {name: records(getattr(section, name)) for name in TABLES}
            for section in self.sections
        ]
        return {
            "fastflow": __version__,
            "about": self.about,
            "verdict": self.verdict,
            "sections": sections,
        }

    def to_html(self) -> str:
        from fastflow.audit import plots

        names = {"text": findings, "available": plots.available, "plot": plots.plot}
        digests = {what: own for s in self.sections for what, own in s.digests.items()}
        return render(
            __package__, "report.html", report=self, layout=layout, digests=digests, **names
        )

    def __str__(self) -> str:
        return "\n\n".join(map(layout.as_text, self.sections))
