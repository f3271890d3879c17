"""`evaluate_predictions`: audits a table of any system's predictions."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastflow.audit.groups import MIN_IMAGES, Bands
from fastflow.audit.provenance import digest, file_digest
from fastflow.audit.report import Report
from fastflow.audit.section import Auditor, Evidence, named_sets
from fastflow.audit.tally import Predictions
from fastflow.common.labels import class_order, find_classes, listed, match_labels, spelling
from fastflow.common.thresholds import COVERAGE
from fastflow.inputs import splits
from fastflow.inputs.cells import unescape
from fastflow.inputs.locate import Endings, check_distinct, plain_path
from fastflow.inputs.one_hot import from_one_hot
from fastflow.inputs.splits import Split
from fastflow.inputs.tables import (
    FILE_COLUMNS,
    IMAGE_COLUMNS,
    SUFFIXES,
    Table,
    column_key,
    is_text,
    read_table,
)

MAX_CLASSES = 1000
MAX_ROUNDED_AWAY = 0.1  # of a row's probabilities, however many there are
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
    encoding: str | None = None,
    split: Split = None,
    positive: str | None = None,
    coverage: float = COVERAGE,
    resamples: int = 1000,
    bands: Bands | None = None,
    min_images: int = MIN_IMAGES,
    require: str | Sequence[str] = (),
) -> Report:
    """Audit a table with a predicted class, `p_<class>` columns or both.

    Columns called `confidence`, `accepted`, `familiar` and `set` are used if it has them.

    Args:
        predictions: A path or a DataFrame.
        data: One or more tables with the true labels and the groups, joined by their column of
            files. By default `predictions` has those columns itself.
        label: The column of true labels.
        prediction: The column of predicted classes, if it has no usual name.
        probability: For two classes, a column with the probability of `positive`.
        file: The column of files in either table, or in both, if it has no usual name.
        encoding: Of the labels if they are text files, as `predict` always writes UTF-8.
        split: For labels that have a column of splits: by default test, or else val.
        positive: By default the second of two classes, in sorted order.
        bands, min_images, require: As for `evaluate`.
    """
    auditor = Auditor(positive, coverage, resamples, bands, min_images, require)
    where: dict[str, Any] = {"file": file, "encoding": encoding, "split": split}
    where |= {"prediction": prediction, "probability": probability}
    sections = []
    for evidence in read_evidence(predictions, data, auditor, label, groups, **where):
        (system,) = evidence.systems.values()
        if coverage != COVERAGE and (system.accepted is not None or system.score is None):
            why = "says what is accepted" if system.accepted is not None else "has no probabilities"
            raise ValueError(f"coverage has no effect, as the table of predictions {why}")
        sections.append(auditor.section(evidence))
    return Report(sections, {"resamples": resamples})


def is_table(source: Any) -> bool:
    """As against a model, or the folder of one."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, pd.DataFrame)
    path = Path(source)
    return path.is_file() or (path.suffix.lower() in SUFFIXES and not path.is_dir())


def read_evidence(
    predictions: Any,
    data: Any,
    auditor: Auditor,
    label: str,
    groups: str | Sequence[str],
    *,
    file: str | None,
    encoding: str | None,
    split: Split,
    prediction: str | None,
    probability: str | None,
    with_files: bool = False,
) -> Iterator[Evidence]:
    """One for each data set."""
    names = [groups] if isinstance(groups, str) else list(groups)
    auditor.check_columns(names)
    if file and data is None:
        raise ValueError("file= (--file) has no effect without a table of labels to join")
    sets = named_sets(predictions if data is None else data)
    for_labels = data is not None and any(map(is_text, sets.values()))
    if encoding and not (for_labels or is_text(predictions)):
        raise ValueError("encoding= (--encoding) has no effect without a table in a text file")
    keys = [label] if data is None else [*filter(None, [file]), *IMAGE_COLUMNS]
    spare = [prediction] if prediction else PREDICTION_COLUMNS
    table = read_table(
        predictions, keys, encoding=None if for_labels else encoding, otherwise=spare
    )
    has_splits, whole = False, file_digest(predictions)
    for name, source in sets.items():
        labels, notes = table, []
        if data is not None:
            labels = read_table(source, [label], encoding=encoding, otherwise=keys)
        # Beside probabilities it is `predict`'s column, even if "train" is one of the classes.
        has_sets = data is None and bool(labels.find("p_train", "p_val", "p_test"))
        if cells := labels.splits([label, *names, *["set"] * has_sets]):
            found, has_splits = list(dict.fromkeys(cells)), True
            chosen = splits.choose(found, split, ("test", "val"), labels.source)
            if split is None:
                splits.announce(found, {"using": chosen}, labels.source)
            if len(chosen) < len(found):
                labels = labels.select([row for row, own in enumerate(cells) if own in chosen])
                notes.append(f"These rows are the split {listed(chosen)}.")
        answers = labels if data is None else table.select(_join(table, labels, file))
        taken = [label, *names] if data is None else []
        if labels.find(label):
            truth = labels.column(label)
        else:
            known = _Reader(answers, label, taken, []).known(prediction)
            truth = from_one_hot(labels, label, known, names)
        rows = [row for row, cell in enumerate(truth) if cell]
        if not rows:
            raise ValueError(f"{labels.source} has no label in {label!r}")
        if len(rows) < len(truth):
            labels, answers = labels.select(rows), answers.select(rows)
        reader = _Reader(answers, label, taken, list(filter(None, truth)))
        classes, system = reader.read(prediction, probability, auditor)
        grouped = auditor.groups({key: labels.column(key) for key in names}, len(rows), label)
        notes += reader.notes
        if unlabelled := len(truth) - len(rows):
            notes.append(f"{unlabelled} rows have no label and are left out.")
        said = [own for own in (system.predicted, system.probs, system.accepted) if own is not None]
        digests = {"File of predictions": whole} if whole else {f"Answers on {name}": digest(*said)}
        if data is not None and (own := file_digest(source)):
            digests[f"File {name}"] = own
        columns = labels.find(*FILE_COLUMNS) if with_files and data is None else []
        files = labels.files(columns[0]) if columns else None
        systems = {"predictions": system}
        yield Evidence(name, label, classes, systems, grouped, notes, digests, files=files)
    if split is not None and not has_splits:
        raise ValueError("split= (--split) has no effect without a column of splits")


def _join(predictions: Table, labels: Table, file: str | None) -> list[int]:
    """The row of `predictions` for each row of `labels`."""

    def files(table: Table, other: Table) -> list[str]:
        theirs = file and other.find(file) and not table.find(file)
        return table.files(None if theirs else file)

    own, wanted = files(predictions, labels), files(labels, predictions)
    exact = pd.Index(own, dtype=object)
    if exact.is_unique and (found := exact.get_indexer(pd.Index(wanted, dtype=object))).min() >= 0:
        return found.tolist()  # the usual case, where no name needs tidying
    own, wanted = ([plain_path(unescape(cell)) for cell in cells] for cells in (own, wanted))
    if repeated := [name for name, count in Counter(own).items() if count > 1]:
        raise ValueError(f"{predictions.source} has several rows for {listed(repeated, 3)}")
    index = {name: row for row, name in enumerate(own)}
    if not any(name in index for name in wanted):  # one has ids, or paths on another machine
        endings = Endings(own)
        for name in wanted:
            if len(rows := endings.find(name)) > 1:
                raise ValueError(
                    f"{labels.source} names {name!r}, which fits several rows of "
                    f"{predictions.source}: {listed([own[row] for row in rows], 3)}"
                )
            if rows:
                index[name] = rows[0]
        matched = (own[index[name]] if name in index else None for name in wanted)
        check_distinct(wanted, matched, labels.source, "prediction for")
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
        self.free = [name for name in table.header if name not in table.find(*taken)]
        # `fastflow predict` puts an attribute's name before its columns when there are several.
        self.prefix = f"{label}_" if table.find(f"{label}_label") else ""
        start = re.compile(
            re.sub(r"(\\ |_)+", "[ _]+", re.escape(f"{self.prefix}p_")), re.IGNORECASE
        )
        # The class of each column of probabilities.
        columns = {own: own[m.end() :] for own in self.free if (m := start.match(own))}
        # Sorted, so that their order decides neither the positive class nor a tie.
        self.columns = dict(sorted(columns.items(), key=lambda item: class_order(item[1])))

    def find(self, *names: str) -> str | None:
        keys = [column_key(self.prefix + name) for name in names]
        return next((name for key in keys for name in self.free if column_key(name) == key), None)

    def known(self, prediction: str | None) -> list[str]:
        """The classes that the predictions name."""
        prediction = prediction or self.find(*PREDICTION_COLUMNS)
        said = self.table.codes(prediction)[1] if prediction else []
        return list(dict.fromkeys([*self.columns.values(), *said]))

    def read(
        self, prediction: str | None, probability: str | None, auditor: Auditor
    ) -> tuple[list[str], Predictions]:
        table, columns = self.table, list(self.columns)
        chosen, prediction = prediction, prediction or self.find(*PREDICTION_COLUMNS)
        if not (prediction or probability or columns):
            raise ValueError(
                f"cannot find the predictions in {table.source}: name their column with "
                f"prediction= (--prediction). It has {listed(table.header)}"
            )
        cells = table.column(prediction, filled=True) if prediction else []
        cells = list(map(unescape, cells)) if "'" in {cell[0] for cell in set(cells)} else cells
        classes = list(self.columns.values())
        probs = None
        if probability or len(columns) < 2:
            classes = find_classes(self.truth + cells)
            self.check_classes(classes, cells)
            if column := probability or next(iter(columns), None):
                name = auditor.positive if probability else self.columns[column]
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
            slack = min(0.011 + 0.002 * len(columns), MAX_ROUNDED_AWAY)
            if (off := np.abs(probs.sum(axis=1) - 1) > slack).any():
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
        # Whether an image is familiar is not a matter of one attribute, so it has no prefix.
        if column := next((own for own in self.free if column_key(own) == "familiar"), None):
            system = replace(system, familiar=table.flags(column))
        if column := self.find("set"):
            sets = self.sets(column, classes)
            # A set that is not empty holds the prediction, which a column of batches would not.
            if (
                sets is not None
                and (sets[np.arange(len(sets)), predicted] >= sets.any(1)).mean() > 0.9
            ):
                system = replace(system, sets=sets)
        return classes, system

    def sets(self, column: str, classes: list[str]) -> np.ndarray | None:
        """From class names joined by "|". None for a column of something else, such as splits."""
        codes, cells = pd.factorize(np.array(self.table.column(column), object))
        index = {spelling(name): i for i, name in enumerate(classes)}
        longest = 1 + max(name.count("|") for name in classes)
        members, unknown = np.zeros((len(cells), len(classes)), bool), set()
        for row, cell in enumerate(cells):
            parts = unescape(cell).split("|") if cell else []
            while parts:  # a class's own name may have a bar in it
                names = [spelling("|".join(parts[:size])) for size in range(1, longest + 1)]
                size = max((i + 1 for i, name in enumerate(names) if name in index), default=0)
                if size:
                    members[row, index[names[size - 1]]] = True
                else:
                    unknown.add(parts[0])
                parts = parts[size or 1 :]
        if unknown and not members.any():
            return None
        if unknown:
            self.notes.append(f"The sets name {listed(sorted(unknown))}, which no image is.")
        return members[codes]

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
