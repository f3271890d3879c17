"""Pairs of images, from tables and from the lists that LFW and RFW come with."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastflow.common.labels import listed, spelling
from fastflow.faircal.files.names import Names
from fastflow.inputs import tables
from fastflow.inputs.cells import open_layouts, text, unescape
from fastflow.inputs.locate import SUFFIX
from fastflow.inputs.tables import NoColumn, Table

STEMS = ("file", "p", "path", "image", "img", "filename", "face", "index")
ENDINGS = (("1", "2"), ("_1", "_2"), ("_a", "_b"))
SIDES = (*((stem + a, stem + b) for stem in STEMS for a, b in ENDINGS), ("left", "right"))
SAME_COLUMNS = ("same", "label", "match", "issame", "is_same", "genuine")
SAME = {**tables.BOOLEANS, "same": True, "genuine": True, "match": True}
SAME |= dict.fromkeys(("different", "impostor", "imposter", "mismatch"), False)
SIGNS = {1: True, -1: False}  # beside 0, −1 may mean that nobody knows
ASIDE = re.compile(r"#|name,imagenum")
RFW_FOLD = 600  # rows


@dataclass(frozen=True)
class Pairs:
    """What the files do not say is None."""

    pairs: np.ndarray  # [pairs, 2] rows of the embeddings
    same: np.ndarray | None
    folds: np.ndarray | None
    groups: np.ndarray | None  # [pairs, 2] names

    def embedded(self, index: Names, source: str) -> "Pairs":
        """Without the pairs that have an image with no embedding."""
        kept = index.embedded(self.pairs, "pairs", source)
        if kept.all():
            return self
        return Pairs(*(None if own is None else own[kept] for own in vars(self).values()))  # type: ignore[arg-type]


def read_pairs(
    sources: Any,
    names: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    *,
    columns: Sequence[str] | None = None,
    same: str | None = None,
    group: str | None = None,
    labelled: bool = True,
    encoding: str | None = None,
) -> Pairs:
    """The pairs of a table or a list, or of several.

    Args:
        names: The image of each row of the embeddings. Without them, tables hold row numbers.
        groups: The group of each row, which tells RFW's namesakes apart if no folder does.
        columns, same, group: A table's columns, if they have no usual names. `group` may be
            the start of two, as "att" is of att1 and att2.
        labelled: False reads no labels or folds, for pairs that are only to be scored.
    """
    sources = sources if isinstance(sources, list | tuple) else [sources]
    index = Names(
        None if names is None else list(map(text, names)),
        None if groups is None else list(map(text, groups)),
    )
    paths = [Path(own) for own in sources if isinstance(own, str | os.PathLike)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"a file of pairs is given twice: {listed(paths)}")
    keys = columns or [name for side in SIDES for name in side]
    only = [*keys, *([same] if same else SAME_COLUMNS), "fold"]
    only += [name for couple in _group_columns(group) for name in couple]
    found = []
    for source in sources:
        try:
            table = tables.read_table(source, keys, only, encoding=encoding, unnamed=lambda _: None)
        except NoColumn as error:
            own = None if columns else _without_header(Path(source), index, labelled, encoding)
            if own is None:
                advice = "Name the two columns of images with --columns"
                raise ValueError(f"{error}. {advice}") from None
            if same or group:
                raise ValueError(f"{source} is a list of pairs, with no columns to name") from None
            found.append(own.embedded(index, str(source)))
        else:
            own = _from_table(table, index, columns, same, group, labelled)
            found.append(own.embedded(index, table.source))
    if len(found) == 1:
        return found[0]
    joined: dict[str, Any] = {}
    for name in vars(found[0]):
        values = [value for part in found if (value := vars(part)[name]) is not None]
        if labelled and 0 < len(values) < len(found):
            raise ValueError(f"some of {listed(paths)} have {name}, and some do not")
        joined[name] = np.concatenate(values) if len(values) == len(found) else None
    return Pairs(**joined)


def _without_header(path: Path, index: Names, labelled: bool, encoding: str | None) -> Pairs | None:
    """A list like LFW's, two images and a label on each line, or an image on each line."""
    try:
        table = tables.read_table(
            path, ["file1"], encoding=encoding, unnamed=partial(_name_columns, index)
        )
    except NoColumn:
        rows = _list_rows(path, encoding)
        return None if rows is None else _from_list(path, rows, index)
    if table.find("file"):
        return _from_alternate_rows(table, index)
    if labelled and not table.find("same"):
        raise ValueError(f"{path} does not say which pairs match: add a column of 1 and 0")
    return _from_table(table, index, None, None, None, labelled)


def _name_columns(index: Names, rows: list[list[str]]) -> list[str] | None:
    columns = list(zip(*rows, strict=True))
    flags = [all(spelling(cell) in SAME | SIGNS for cell in own) for own in columns]
    if index.names is None:
        images = [all(map(str.isdecimal, own)) for own in columns]
    else:
        images = [all(map(SUFFIX.search, own)) or index.fits_any(own) for own in columns]
    if len(columns) == 3 and any(flags[::2]):
        label = 2 if flags[2] and (images[0] or not flags[0]) else 0
        if all(own for i, own in enumerate(images) if i != label):
            return ["file1", "file2", "same"] if label else ["same", "file1", "file2"]
    if len(columns) == 2 and all(map(SUFFIX.search, columns[0])) and not images[1]:
        return ["file", "fold"] if all(map(str.isdecimal, columns[1])) else None
    return ["file1", "file2"] if images == [True, True] else None


def _from_alternate_rows(table: Table, index: Names) -> Pairs:
    """CALFW and CPLFW give a pair two lines, each with 0 for two people and else more."""
    marks = table.array("fold", filled=True)
    if len(marks) % 2 or (marks[::2] != marks[1::2]).any() or "0" not in marks:
        raise ValueError(
            f"{table.source} has one image on each line, and they are not pairs as in CALFW's "
            "list: pass a list of identities as --identities"
        )
    rows = np.array(index.rows(table.files("file"), table.source)).reshape(-1, 2)
    return Pairs(rows, marks[::2] != "0", None, None)


def _group_columns(group: str | None) -> list[tuple[str, str]]:
    """Where the two images' groups may be, in order of preference."""
    stems = [group] if group else ["att", "group"]
    return [*((s + a, s + b) for s in stems for a, b in ENDINGS), (stems[-1], stems[-1])]


def _from_table(
    table: Table,
    index: Names,
    columns: Sequence[str] | None,
    same: str | None,
    group: str | None,
    labelled: bool,
) -> Pairs:
    def having(couples: Sequence[Sequence[str]]) -> list[Sequence[str]]:
        return [couple for couple in couples if all(map(table.find, couple))]

    sides = columns or table.choose(having(SIDES), "each image of a pair", "--columns")
    (left, first), (right, second) = (table.codes(name, filled=True) for name in sides)
    rows = np.array(index.rows([*map(unescape, first + second)], table.source))
    pairs = np.stack([rows[left], rows[len(first) + right]], axis=1)

    couples = having(_group_columns(group))
    couple = couples[0] if couples else (group, group) if group else None
    groups = np.stack([table.array(name) for name in couple], axis=1) if couple else None
    if not labelled:
        return Pairs(pairs, None, None, groups)
    same = same or table.choose(table.find(*SAME_COLUMNS), "whether a pair matches", "--same")
    folds = table.array("fold", filled=True) if table.find("fold") else None
    if folds is not None:
        words = [name for name in set(folds) if isinstance(spelling(name), str)]
        if 0 < len(words) < len(set(folds)):
            raise ValueError(
                f"{table.where(folds == words[0])}: the fold {words[0]!r} is not a number"
            )
    signed = set(map(spelling, table.codes(same)[1])) == SIGNS.keys()
    return Pairs(pairs, table.flags(same, SIGNS if signed else SAME), folds, groups)


def _is_pair(row: list[str]) -> bool:
    """`person 1 2` is a match, and `person 1 other 2` is not."""
    return len(row) in (3, 4) and row[1].isdecimal() and row[-1].isdecimal()


def _list_rows(path: Path, encoding: str | None) -> list[tuple[int, list[str]]] | None:
    """The numbered rows of a list like LFW's, if the file is one."""
    with open_layouts(path, encoding) as layouts:
        for start in layouts.values():
            if any(_is_pair(row[: tables.width_of(row)]) for _, row in tables.top_rows(start())):
                rows = enumerate(([cell for cell in map(text, row) if cell] for row in start()), 1)
                # LFW's list is also passed around as CSV, under name,imagenum1,imagenum2.
                found = [(n, row) for n, row in rows if row and not ASIDE.match(",".join(row))]
                if found and (_is_pair(found[0][1]) or "".join(found[0][1]).isdecimal()):
                    return found
    return None


def _group_of(path: Path) -> str:
    """African_pairs.txt and African/pairs.txt are both African. LFW's two parts are no groups."""
    group = re.sub(r"(?i)[_ -]?pairs(DevTrain|DevTest)?[_ -]?", "", path.stem)
    return group or path.resolve().parent.name


def _from_list(path: Path, rows: list[tuple[int, list[str]]], index: Names) -> Pairs:
    counts, size = rows[0][1], RFW_FOLD
    if len(counts) < 3 and all(map(str.isdecimal, counts)):
        # The number of folds, if there are any, and the matches in each.
        rows, size = rows[1:], 2 * int(counts[-1])
        if len(rows) != (promised := size * int(["1", *counts][-2])):
            raise ValueError(
                f"{path} has {len(rows):,} pairs, and its first line says {promised:,}"
            )
    images: dict[tuple[str, int], int] = {}
    sides = []
    for line, row in rows:
        if not _is_pair(row):
            raise ValueError(
                f"{path}, row {line}: {listed(row)} is neither `person 1 2` nor `person 1 other 2`"
            )
        both = (row[0], int(row[1])), (row[2 * (len(row) - 3)], int(row[-1]))
        sides.append([images.setdefault(image, len(images)) for image in both])
    group = _group_of(path)
    found = index.numbered(list(images), group, str(path))
    same = np.array([len(row) == 3 or row[0] == row[2] for _, row in rows])
    whole = len(rows) > size and len(rows) % size == 0
    folds = np.arange(len(rows)) // size + 1 if whole else None
    # A list with all its matches first has no folds, whatever its length.
    if folds is not None and not np.isin(np.bincount(folds, same)[1:], range(1, size)).all():
        folds = None
    return Pairs(np.array(found)[sides], same, folds, np.full((len(rows), 2), group, object))
