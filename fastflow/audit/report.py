"""What `evaluate` returns, and the files that it becomes."""

import base64
import io
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fastflow import __version__
from fastflow.audit import findings
from fastflow.audit.section import Section
from fastflow.files import atomic, refuse_existing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLES = ("summary", "groups", "curves", "coverage", "reliability")
FILES = ("report.json", "report.html")


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, and a report is a folder")
    for name in () if overwrite else FILES:
        refuse_existing(folder / name, str(folder / name))


class Report:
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
            | {
                name: json.loads(getattr(section, name).to_json(orient="records"))
                for name in TABLES
            }
            for section in self.sections
        ]
        return {"fastflow": __version__, "about": self.about, "sections": sections}

    def to_html(self) -> str:
        import jinja2

        from fastflow.audit import plots

        def svg(section: Section, name: str) -> str:
            import matplotlib

            # Text stays text, so the browser's fonts draw any script that matplotlib's lack.
            style: Any = {"svg.fonttype": "none", "svg.hashsalt": "fastflow"}
            with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
                plots.plot(section, name).savefig(
                    file := io.BytesIO(), format="svg", metadata={"Date": None}
                )
            return base64.b64encode(file.getvalue()).decode()

        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
        return pages.get_template("report.html").render(
            report=self, text=findings, available=plots.available, svg=svg, version=__version__
        )

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.json and a self-contained report.html."""
        check_destination(Path(folder), overwrite)
        texts = json.dumps(self.to_dict(), indent=1, ensure_ascii=False), self.to_html()
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in zip(FILES, texts, strict=True):
            with atomic(Path(folder, name)) as draft:
                draft.write_text(text, "utf-8")

    def __str__(self) -> str:
        return "\n\n".join(map(findings.as_text, self.sections))
