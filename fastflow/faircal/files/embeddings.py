"""Embeddings and what is known of their images, from .npy, .npz and safetensors files."""

import json
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open

from fastflow.common.checks import check_bytes
from fastflow.common.files import Location
from fastflow.common.labels import listed
from fastflow.faircal.files.names import Names
from fastflow.inputs.cells import WORKBOOKS, open_text, text, unpacked_size
from fastflow.inputs.locate import SUFFIX, parts
from fastflow.inputs.tables import FILE_COLUMNS, NoColumn, read_table

MAX_BYTES = 16 << 30
VECTOR_KEYS = ("embeddings", "embedding", "features", "feats", "vectors", "x")
NAME_KEYS = ("files", "names", "paths", "filenames", "images", *FILE_COLUMNS)
IDENTITY_KEYS = ("identities", "identity", "subjects", "subject", "person", "labels", "label")
GROUP_KEYS = ("groups", "group")


@dataclass(frozen=True)
class Embeddings:
    """Each list has an entry for each row of `vectors`."""

    source: str
    vectors: np.ndarray
    names: list[str] | None = None
    identities: list[str] | None = None
    groups: list[str] | None = None

    def name(self, row: int) -> str:
        return str(row) if self.names is None else self.names[row]

    def by_folder(self) -> "Embeddings":
        """Each image's identity is its folder."""
        folders = ["/".join(parts(name)[:-1]) for name in self.names or [""]]
        if "" in folders:
            raise ValueError(
                f"{self.name(folders.index(''))!r} in {self.source} has no folder to take its "
                "identity from: pass a table as --identities"
            )
        return replace(self, identities=folders)

    def by_table(
        self, path: Location, identity: str | None, group: str | None, encoding: str | None = None
    ) -> "Embeddings":
        """The images that a table lists, with its identities, exactly as written, and groups."""
        index = Names(self.names)

        def unnamed(rows: list[list[str]]) -> list[str] | None:
            """CelebA's list has a file and an identity on each line, and VGGFace2's a path."""
            columns = list(zip(*rows, strict=True))
            files = [all(map(SUFFIX.search, own)) for own in columns]
            if not any(files) and (len(columns) > 1 or "/" in rows[0][0]):
                files = [index.fits_any([cell]) for cell in rows[0]]
            if identity or len(columns) > 2 or sum(files) != len(columns) - 1 + (files == [True]):
                return None
            return ["file" if own else "identity" for own in files]

        keys = [identity] if identity else IDENTITY_KEYS
        table = read_table(path, keys, encoding=encoding, unnamed=unnamed)
        listing = bool(table.find(*FILE_COLUMNS))
        vectors, groups, names = self.vectors, self.groups, self.names
        if self.names and listing:
            rows = np.array(index.rows(table.files(None), table.source))
            kept = np.flatnonzero(index.embedded(rows, "rows", table.source))
            table, rows = table.select(kept), rows[kept]
            if (repeated := pd.Index(rows).duplicated()).any():
                raise ValueError(f"{table.where(repeated)}: that image is listed twice")
            vectors, groups = self.vectors[rows], self.groups and [self.groups[i] for i in rows]
        else:
            _check_count(table.source, len(table.lines), self, listing)
        if group := group or next(iter(table.find(*GROUP_KEYS)), None):
            groups = table.column(group)
        found = Embeddings(
            self.source, vectors, table.files(None) if listing else names, None, groups
        )
        if table.header == ["file"]:
            return found.by_folder()
        identity = identity or table.choose(table.find(*IDENTITY_KEYS), "identities", "--identity")
        return replace(found, identities=table.column(identity, filled=True))


def read_embeddings(
    path: Location, names: Location | None = None, *, encoding: str | None = None
) -> Embeddings:
    """`names` is a list or a table of the images, in the order of the rows."""
    path = Path(path)
    arrays = _arrays(path)
    if len(arrays) > 1 and all(map(_is_vector, arrays.values())):
        if names:
            raise ValueError(f"{path} has an array for each image, under its name: omit --names")
        if len(widths := {own.size for own in arrays.values()}) > 1:
            raise ValueError(f"{path} holds vectors of several widths: {listed(sorted(widths))}")
        return Embeddings(str(path), np.vstack(list(arrays.values())), list(arrays))

    matrices = [key for key, own in arrays.items() if own.ndim == 2 and own.dtype.kind in "fiu"]
    keys = matrices if len(matrices) == 1 else [k for k in matrices if k.lower() in VECTOR_KEYS]
    if len(keys) != 1:
        shapes = [f"{key} {list(own.shape)}" for key, own in arrays.items()]
        raise ValueError(
            f"{path} needs one array of shape [images, width], or one called 'embeddings': it has "
            f"{listed(shapes)}"
        )
    found = Embeddings(str(path), arrays[keys[0]])

    given = {key.lower(): own for key, own in arrays.items() if own.ndim == 1}
    for key in given.keys() & {"labels", "label"}:
        if len(given[key]) != len(found.vectors):  # then they are the labels of pairs
            del given[key]

    def beside(usual: tuple[str, ...]) -> list[str] | None:
        if (key := next((key for key in usual if key in given), None)) is None:
            return None
        _check_count(f"its array {key!r}", len(given[key]), found)
        return ["" if cell != cell else text(cell) for cell in given[key].tolist()]

    own = _read_names(Path(names), found, encoding) if names else beside(NAME_KEYS)
    return replace(found, names=own, identities=beside(IDENTITY_KEYS), groups=beside(GROUP_KEYS))


def _is_vector(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.shape[:-1] in ((), (1,))


def _check_count(what: str, count: int, embeddings: Embeddings, named: bool = False) -> None:
    if count != len(embeddings.vectors):
        raise ValueError(
            f"{embeddings.source} has {len(embeddings.vectors):,} embeddings, and {what} has "
            f"{count:,} rows{named * ': say which images the embeddings are with --names'}"
        )


def _names_first(rows: list[list[str]]) -> list[str] | None:
    """A list of identities also names the images."""
    labelled = all(len(row) == 2 and SUFFIX.search(row[0]) and row[1].isdecimal() for row in rows)
    return ["file", "identity"] if labelled else None


def _read_names(path: Path, embeddings: Embeddings, encoding: str | None) -> list[str]:
    if path.suffix.lower() == ".npy":
        names = list(map(text, _arrays(path)["embeddings"].ravel().tolist()))
    else:
        try:
            table = read_table(path, NAME_KEYS, encoding=encoding, unnamed=_names_first)
            others = [] if table.find(*FILE_COLUMNS) else table.find(*NAME_KEYS)
            names = table.files(others[0] if len(others) == 1 else None)
        except NoColumn:
            if path.suffix.lower() in WORKBOOKS:
                raise
            with open_text(path, encoding) as file:  # RFW's lists have a number after a tab
                names = [name for line in file if (name := text(line.partition("\t")[0]))]
    _check_count(str(path), len(names), embeddings)
    return names


def _arrays(path: Path) -> dict[str, np.ndarray]:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"{path} must be a .npy, .npz or .safetensors file of embeddings")
    try:
        if suffix == ".npy":
            return {"embeddings": np.lib.format.open_memmap(path, "c")}
        check_bytes(path, unpacked_size(path) if suffix == ".npz" else size, MAX_BYTES)
        if suffix == ".safetensors":
            return _tensors(path)
        with np.load(path) as archive:
            return {key: np.asarray(own) for key, own in archive.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        if "object" in str(error).lower():
            raise ValueError(
                f"{path} holds Python objects, which are unsafe to load: save the embeddings as "
                "floats, and names with astype(str)"
            ) from None
        raise ValueError(f"{path} cannot be read: {error}") from error


def _tensors(path: Path) -> dict[str, np.ndarray]:
    """safetensors holds no text, so a JSON list in its metadata counts as an array."""
    found: dict[str, Any] = {}
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(key)
            found[key] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        for key, value in (file.metadata() or {}).items():
            if key.lower() in (*NAME_KEYS, *IDENTITY_KEYS, *GROUP_KEYS):
                found[key] = np.array(json.loads(value))
    return found
