"""What every report shares: its page, its figures as SVG, and its two files."""

import base64
import io
import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fastflow import __version__
from fastflow.common.files import FILE_SUFFIXES, Location, check_output, write_files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILES = ("report.json", "report.html")


class Document(ABC):
    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def to_html(self) -> str: ...

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.json and a self-contained report.html."""
        check_destination(Path(folder), overwrite)
        texts = json.dumps(self.to_dict(), indent=1, ensure_ascii=False), self.to_html()
        write_files(Path(folder), dict(zip(FILES, map(str.encode, texts), strict=True)), overwrite)


def check_destination(
    folder: Path, overwrite: bool, inputs: Callable[[], Iterable[Location]] = tuple
) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a report is a folder")
    if folder.suffix.lower() in FILE_SUFFIXES and not folder.is_dir():
        raise ValueError(
            f"{folder} names a file, and a report is a folder of {' and '.join(FILES)}"
        )
    for name in FILES:
        check_output(folder / name, overwrite, inputs())


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """For JSON, which has null for NaN."""
    return json.loads(frame.to_json(orient="records"))


def render(package: str, template: str, **names: Any) -> str:
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(p, "") for p in (package, __package__)])
    pages = jinja2.Environment(loader=loader, autoescape=True)
    with warnings.catch_warnings(action="ignore"):  # of glyphs that only matplotlib's fonts lack
        return pages.get_template(template).render(svg=_svg, version=__version__, **names)


def _svg(figure: "Figure") -> str:
    import matplotlib

    # Text stays text, so the browser's fonts draw any script.
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "fastflow", "font.size": 9}
    with matplotlib.rc_context(style):
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
