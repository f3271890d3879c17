"""Labelled image files, from a table or a folder as it was exported, split by split."""

import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastflow.common.files import Location
from fastflow.common.labels import Attributes, label_columns, listed, match_labels
from fastflow.inputs import splits
from fastflow.inputs.folders import read_folder, sort_images
from fastflow.inputs.images import is_clutter, list_images
from fastflow.inputs.locate import is_file
from fastflow.inputs.one_hot import ROBOFLOW, from_one_hot
from fastflow.inputs.series import aligned, index_of
from fastflow.inputs.sources import describe
from fastflow.inputs.splits import Split
from fastflow.inputs.tables import IMAGE_COLUMNS, NoColumn, Table, is_table, is_text, read_table

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet", ROBOFLOW)
SHARD = re.compile(r"(?!cache-)(.*?)(-\d+-of-\d+.*)?\.(parquet|arrow)")
NEEDS = {
    "label": "a table or a folder: a data set gives its own labels",
    "file": "a table",
    "root": "a table of paths",
    "encoding": "a table in a text file",
    "split": "data that has splits",
}


@dataclass(frozen=True)
class LabelledFiles:
    """Some rows of a table or a folder: their images, and columns of text."""

    paths: list[Any]  # or encoded bytes, where the table holds the images
    names: list[str]  # as the table writes them
    columns: dict[str, list[str]]
    label: list[str]  # the column of each attribute
    rows: list[int]  # among `total`
    total: int
    index: Any = None  # a DataFrame's, for all its rows
    splits: Sequence[str] = ()  # that the rows are from, if the data has others

    def select(self, rows: Sequence[int]) -> "LabelledFiles":
        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[i] for i in rows]

        return replace(
            self,
            paths=pick(self.paths),
            names=pick(self.names),
            rows=pick(self.rows),
            columns={name: pick(cells) for name, cells in self.columns.items()},
        )

    def labels(self, attributes: Attributes) -> Tensor:
        """[images, attributes] indices."""
        pairs = zip(self.label, attributes.values(), strict=True)
        labels = torch.tensor([match_labels(self.columns[name], known) for name, known in pairs]).T
        if unlabelled := (labels < 0).all(dim=1).nonzero().flatten().tolist():
            raise ValueError(f"no label for {listed([self.names[i] for i in unlabelled], 3)}")
        return labels

    def beside(self, values: Any, name: str) -> Any:
        """These rows' values, of those given for each row of the data."""
        own = index_of(values)
        if own is not None and self.index is not None and not own.equals(self.index):
            return aligned(values, self.index[self.rows], name)
        if own is not None and self.index is None and own.dtype.kind not in "iu":
            return aligned(values, pd.Index(self.names), name)
        values = aligned(values, self.index, name, self.rows)
        return np.asarray(values, object)[self.rows] if len(values) == self.total else values


@dataclass(frozen=True)
class Source:
    name: str
    splits: list[str]  # one empty name if there are none
    load: Callable[[Collection[str]], LabelledFiles]  # reads only those that are wanted

    def take(self, chosen: Sequence[str]) -> LabelledFiles:
        return replace(self.load(chosen), splits=chosen if len(self.splits) > 1 else ())


def is_export(data: object) -> bool:
    return isinstance(data, LabelledFiles) or is_table(data)


class Reader:
    """Reads the data sets of one call, and knows which of its options none of them needed.

    An attribute may have no classes yet. `others` are more columns to read.
    """

    def __init__(
        self,
        attributes: Attributes,
        label: str | Sequence[str] | None = None,
        others: Sequence[str] = (),
        *,
        file: str | None = None,
        root: Location | None = None,
        encoding: str | None = None,
        split: Split = None,
    ) -> None:
        self.label = label_columns(label, attributes)
        self.classes = dict(zip(self.label, attributes.values(), strict=True))
        self.columns = list(dict.fromkeys([*self.label, *others]))
        self.file, self.root, self.encoding, self.split = file, root, encoding, split
        given = {"label": label, "file": file, "root": root, "encoding": encoding, "split": split}
        self.unused = {name for name, value in given.items() if value is not None}

    def refuse_unused(self) -> None:
        for name in sorted(self.unused):
            raise ValueError(f"{name}= (--{name}) has no effect without {NEEDS[name]}")

    def read(self, data: Any, roles: Sequence[str] = ("val",)) -> Any:
        """A table's or a folder's split for the first of `roles`. Other data stays as it is."""
        if not is_export(data):
            return data
        source = self.open(data)
        chosen = self.choose(source, roles)
        if self.split is None:
            splits.announce(source.splits, {"using": chosen}, source.name)
        return source.take(chosen)

    def choose(self, source: Source, roles: Sequence[str]) -> list[str]:
        if source.splits == [""]:
            return [""]
        self.unused.discard("split")
        return splits.choose(source.splits, self.split, roles, source.name)

    def open(self, data: Any) -> Source:
        self.unused.discard("label")
        if isinstance(data, LabelledFiles):
            whole = replace(data, rows=[*range(len(data.paths))], total=len(data.paths), index=None)
            return Source("the data", [""], lambda _: whole)
        if isinstance(data, str | os.PathLike) and Path(data).is_dir():
            return self._folder(Path(data))
        return self._table(data)

    def _table(self, data: Any) -> Source:
        asked = [*self.columns, *filter(None, [self.file])]
        table = read_table(data, asked, encoding=self.encoding, otherwise=IMAGE_COLUMNS)
        cells = table.splits(asked)
        if cells is None and Path(table.source).name in METADATA:
            places = [Path(name).parts[:-1] for name in table.files(self.file)]
            if (level := splits.split_level(set(places))) is not None:
                cells = ["".join(own[level : level + 1]) for own in places]
        self.unused -= {"file", "encoding"} if is_text(data) else {"file"}
        of_row = cells or [""] * len(table.lines)

        def load(chosen: Collection[str]) -> LabelledFiles:
            wanted = set(chosen)
            rows = [row for row, own in enumerate(of_row) if own in wanted]
            part = table if len(rows) == len(of_row) else table.select(rows)
            return replace(self._rows(part, rows), total=len(of_row), index=index_of(data))

        return Source(table.source, list(dict.fromkeys(of_row)), load)

    def _rows(self, table: Table, rows: list[int]) -> LabelledFiles:
        spread = [name for name in self.label if not table.find(name)]
        columns = {
            name: from_one_hot(table, name, self.classes[name], self.columns)
            if name in spread
            else table.column(name)
            for name in self.columns
        }
        paths, names = table.paths(self.file, self.root), table.files(self.file)
        on_disk = [path for path in paths if isinstance(path, Path)]
        if missing := [path for path in on_disk if not is_file(path)]:
            raise FileNotFoundError(
                f"{table.source} lists {len(missing)} files that do not exist: "
                f"{listed([*map(describe, missing)], 3)}. Paths start at the table's folder, or at "
                "root= (--root), and nothing is downloaded"
            )
        if on_disk:
            self.unused.discard("root")
        files = LabelledFiles(paths, names, columns, self.label, rows, len(rows))
        if not spread:
            return files
        kept = [i for i in range(len(rows)) if any(columns[name][i] for name in self.label)]
        if 0 < len(kept) < len(rows):
            left = [names[i] for i in sorted(set(range(len(rows))) - set(kept))]
            warnings.warn(
                f"{len(left)} images in {table.source} are in no class, and are left out: "
                f"{listed(left, 3)}",
                stacklevel=1,
            )
            return files.select(kept)
        return files

    def _folder(self, folder: Path) -> Source:
        places = sort_images(folder, list_images(folder), self.classes[self.label[0]])

        def load(chosen: Collection[str]) -> LabelledFiles:
            wanted = {path: own for path, (split, own) in places.items() if split in chosen}
            paths, columns = read_folder(folder, wanted, self.columns)
            names = [path.relative_to(folder).as_posix() for path in paths]
            return LabelledFiles(
                paths, names, columns, self.label, [*range(len(paths))], len(paths)
            )

        found = list(dict.fromkeys(split for split, _ in places.values())) or [""]
        images = Source(str(folder), found, load)
        has_classes = len({own for _, own in places.values()} - {""}) > 1
        near = _near_top(folder)
        tables = [path for path in near if path.name in METADATA]
        if not tables and not has_classes:  # a repository may also hold a picture or two
            shards = (path for path in near if SHARD.fullmatch(path.name))
            tables = [path for path in shards if not places or "-of-" in path.name]
        # Class folders may lie beside a table of something else, such as captions.
        if tables and (not has_classes or self._has_labels(tables)):
            _name_unlisted(places, tables)
            return self._tables(folder, tables, images)
        return images

    def _has_labels(self, tables: Sequence[Path]) -> bool:
        def has(path: Path) -> bool:
            try:
                return bool(read_table(path, self.label, encoding=self.encoding).find(*self.label))
            except NoColumn:
                return False

        return any(path.name == ROBOFLOW or has(path) for path in tables)

    def _tables(self, folder: Path, paths: Sequence[Path], images: Source) -> Source:
        """Tables for each split. A split of the `images` that has none is read as a folder."""
        places = {
            path: (*path.parent.relative_to(folder).parts, SHARD.sub(r"\1", path.name))
            for path in paths
        }
        level = splits.split_level(places.values(), splits.has_split)
        named = {own[level] for own in places.values() if level is not None and len(own) > level}
        named |= set(images.splits)
        of_table = {p: next((n for n in own if n in named), "") for p, own in places.items()}
        if not any(of_table.values()):
            return self._table(paths[0]) if len(paths) == 1 else self._by_column(folder, of_table)
        bare = [name for name in images.splits if name and name not in of_table.values()]

        def load(chosen: Collection[str]) -> LabelledFiles:
            _check_one_set(folder, {p: own for p, own in of_table.items() if own in chosen})
            wanted = (self._table(path) for path in paths if of_table[path] in chosen)
            others = (images.load([name]) for name in bare if name in chosen)
            return _joined([*(own.load(own.splits) for own in wanted), *others])

        return Source(str(folder), [*dict.fromkeys(of_table.values()), *bare], load)

    def _by_column(self, folder: Path, tables: Mapping[Path, str]) -> Source:
        """Tables whose names give no splits, though a column of theirs may."""
        _check_one_set(folder, tables)
        sources = list(map(self._table, tables))

        def load(chosen: Collection[str]) -> LabelledFiles:
            return _joined([own.load(chosen) for own in sources if set(own.splits) & set(chosen)])

        return Source(str(folder), list(dict.fromkeys(chain(*(s.splits for s in sources)))), load)


def _near_top(folder: Path, pattern: str = "*.*") -> list[Path]:
    near = sorted(path for depth in range(3) for path in folder.glob("*/" * depth + pattern))
    return [path for path in near if not any(map(is_clutter, path.relative_to(folder).parts))]


def numbered_shards(folder: Path) -> list[Path]:
    """The tables that hold the images of a data set that Hugging Face's library saved."""
    return [path for path in _near_top(folder, "*-of-*") if SHARD.fullmatch(path.name)]


def _name_unlisted(places: Mapping[Path, tuple[str, str]], tables: Sequence[Path]) -> None:
    """A table in one subfolder says nothing of the others in its split."""
    homes = {path.parent for path in tables}
    folders = {path.parent: split for path, (split, own) in places.items() if own}
    inside = {path for path in folders if homes & {path, *path.parents}}
    tabled = {folders[path] for path in inside}
    if left := [path for path in folders if path not in inside and folders[path] in tabled]:
        warnings.warn(
            f"{tables[0]} gives the labels, so the images in {listed(left, 3)}, which have no "
            "table, are left out",
            stacklevel=1,
        )


def _check_one_set(folder: Path, tables: Mapping[Path, str]) -> None:
    """Each configuration of a data set holds the same splits again."""
    homes: dict[tuple[str, object], Path] = {}
    for path, split in tables.items():
        named = path.name in METADATA  # these may be several, but not in one folder
        first = homes.setdefault((split, path.parent if named else None), path)
        if first != path and (named or first.parent != path.parent):
            raise ValueError(f"{folder} holds both {first} and {path}: pass the one that you mean")


def _joined(parts: Sequence[LabelledFiles]) -> LabelledFiles:
    paths, names = [*chain(*(p.paths for p in parts))], [*chain(*(p.names for p in parts))]
    columns = {name: [*chain(*(p.columns[name] for p in parts))] for name in parts[0].columns}
    return LabelledFiles(paths, names, columns, parts[0].label, [*range(len(paths))], len(paths))
