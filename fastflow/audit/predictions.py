"""`evaluate_predictions`: audits a table of any system's predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastflow.audit.groups import Groups
from fastflow.audit.report import Report
from fastflow.audit.section import Auditor, named_sets
from fastflow.audit.tally import Predictions
from fastflow.common.labels import find_classes, listed, match_labels, spelling
from fastflow.common.thresholds import COVERAGE
from fastflow.inputs.tables import FILE_COLUMNS, Table, plain_path, read_table, unescape

MAX_CLASSES = 1000
PREDICTION_COLUMNS = ("prediction", "predicted", "pred", "y_pred", "label")


def evaluate_predictions(
    predictions: Any,
    data: Any = None,
    *,
    label: str,
    groups: str | Sequence[str] = (),
    prediction: str | None = None,
    probability: str | None = None,
    file: str | None = None,
    positive: str | None = None,
    coverage: float = COVERAGE,
    resamples: int = 1000,
) -> Report:
    """Audit a table with a predicted class, `p_<class>` columns or both.

    Columns called `confidence` and `accepted` are used if it has them.

    Args:
        predictions: A path or a DataFrame.
        data: One or more tables with the true labels and the groups, joined by their column of
            files. By default `predictions` has those columns itself.
        label: The column of true labels.
        prediction: The column of predicted classes, if it has no usual name.
        probability: For two classes, a column with the probability of `positive`.
    """
    auditor = Auditor(positive, coverage, resamples)
    names = [groups] if isinstance(groups, str) else list(groups)
    table = read_table(predictions, [label] if data is None else [file] if file else FILE_COLUMNS)
    sections = []
    for name, source in named_sets(predictions if data is None else data).items():
        labels = table if data is None else read_table(source, [label])
        answers = table if data is None else table.select(_join(table, labels, file))
        truth = labels.column(label)
        rows = [row for row, cell in enumerate(truth) if cell]
        if not rows:
            raise ValueError(f"{labels.source} has no label in {label!r}")
        if len(rows) < len(truth):
            labels, answers = labels.select(rows), answers.select(rows)
        taken = [label, *names] if data is None else []
        reader = _Reader(answers, label, taken, labels.column(label))
        classes, system = reader.read(prediction, probability, auditor)
        predicted = next((key for key in names if spelling(key) == spelling(label)), label)
        grouped = Groups({key: labels.column(key) for key in names}, len(rows), predicted)
        sections.append(auditor.section(name, label, classes, {"predictions": system}, grouped))
        sections[-1].notes.extend(reader.notes)
        if unlabelled := len(truth) - len(rows):
            sections[-1].notes.append(f"{unlabelled} rows have no label and are left out.")
    return Report(sections, {"resamples": resamples})


def _join(predictions: Table, labels: Table, file: str | None) -> list[int]:
    """The row of `predictions` for each row of `labels`."""
    own, wanted = (
        [plain_path(unescape(cell)) for cell in table.files(file)]
        for table in (predictions, labels)
    )
    if repeated := [name for name, count in Counter(own).items() if count > 1]:
        raise ValueError(f"{predictions.source} has several rows for {listed(repeated, 3)}")
    index = {name: row for row, name in enumerate(own)}
    if missing := [name for name in wanted if name not in index]:
        raise ValueError(
            f"{predictions.source} has no row for {len(missing)} files of {labels.source}, such as "
            f"{listed(missing, 3)}: its own look like {own[0]!r}"
        )
    return [index[name] for name in wanted]


class _Reader:
    """Finds the columns of one attribute's predictions. Those `taken` hold something else."""

    def __init__(self, table: Table, label: str, taken: Sequence[str], truth: list[str]) -> None:
        self.table, self.truth = table, truth
        self.notes: list[str] = []
        self.free = [name for name in table.header if spelling(name) not in map(spelling, taken)]
        # `fastflow predict` puts an attribute's name before its columns when there are several.
        self.prefix = f"{label}_" if f"{label}_label" in self.free else ""

    def find(self, *names: str) -> str | None:
        keys = [spelling(self.prefix + name) for name in names]
        return next((name for key in keys for name in self.free if spelling(name) == key), None)

    def read(
        self, prediction: str | None, probability: str | None, auditor: Auditor
    ) -> tuple[list[str], Predictions]:
        table, start = self.table, f"{self.prefix}p_"
        chosen, prediction = prediction, prediction or self.find(*PREDICTION_COLUMNS)
        columns = [name for name in self.free if name.lower().startswith(start.lower())]
        if not (prediction or probability or columns):
            raise ValueError(
                f"cannot find the predictions in {table.source}: name their column with "
                f"prediction= (--prediction). It has {listed(table.header)}"
            )
        cells = table.column(prediction, filled=True) if prediction else []
        cells = list(map(unescape, cells)) if "'" in {cell[0] for cell in set(cells)} else cells
        classes = [name[len(start) :] for name in columns]
        probs = None
        if probability or len(columns) < 2:
            classes = find_classes(self.truth + cells)
            self.check_classes(classes, cells)
            if column := probability or next(iter(columns), None):
                name = auditor.positive if probability else column[len(start) :]
                if len(classes) != 2 or name is None:
                    raise ValueError(
                        f"one probability, {column!r}, needs two classes and positive="
                    )
                p = self.probabilities(column)
                probs = np.stack([p, 1 - p], axis=1)
                probs = probs[:, ::-1] if match_labels([str(name)], classes)[0] else probs
        else:
            probs = np.stack([self.probabilities(column) for column in columns], axis=1)
            # Each may have been rounded to two places.
            if (off := np.abs(probs.sum(axis=1) - 1) > 0.011 + 0.002 * len(columns)).any():
                raise ValueError(f"{table.where(off)}: the probabilities do not add up to 1")

        truth = np.array(match_labels(self.truth, classes))
        predicted = np.array(match_labels(cells, classes)) if cells else None
        if probs is not None:
            likeliest = probs.argmax(axis=1)
            predicted = likeliest if predicted is None else predicted
            own = probs[np.arange(len(truth)), predicted]
            unnamed = not chosen and spelling(prediction or "") == "label"
            if unnamed and (predicted == truth).all() and (own < probs.max(axis=1)).any():
                raise ValueError(
                    f"{prediction!r} in {table.source} repeats the true labels, and the "
                    "probabilities disagree: remove it, or name the predictions with prediction="
                )
            confidence: np.ndarray | None = own
        else:
            confidence = self.probabilities(column) if (column := self.find("confidence")) else None
        assert predicted is not None
        system = Predictions(truth, predicted, len(classes), confidence, probs, confidence)
        if column := self.find("accepted"):
            system = replace(system, accepted=table.flags(column))
        return classes, system

    def check_classes(self, classes: list[str], predicted: list[str]) -> None:
        """Labels and predictions that are written differently would pass for mistakes."""
        if len(classes) > MAX_CLASSES:
            raise ValueError(
                f"the labels and predictions have {len(classes):,} classes, such as "
                f"{listed(classes, 3)}, and a report takes {MAX_CLASSES:,}"
            )
        answers, labels = ({spelling(c): c for c in set(own)} for own in (predicted, self.truth))
        new, both = answers.keys() - labels, answers.keys() & labels
        if new and (not both or len(answers) == len(labels) == 2):
            shared = "only one class" if both else "no class"
            raise ValueError(
                f"the predictions {listed(sorted(answers.values()))} share {shared} with the "
                f"labels {listed(sorted(labels.values()))}: write both the same way"
            )
        if new:
            extra = listed(sorted(answers[key] for key in new))
            self.notes.append(f"No image is labelled {extra}, so those predictions count as wrong.")

    def probabilities(self, column: str) -> np.ndarray:
        values = self.table.numbers(column)
        if (outside := ~((values >= 0) & (values <= 1))).any():
            value = values[outside.argmax()]
            raise ValueError(f"{self.table.where(outside)}: {column} is {value}, not from 0 to 1")
        return values
