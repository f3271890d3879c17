"""Embeddings and pairs: checking them, and their cosines and clusters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow.common.arrays import as_array
from fastflow.common.checks import check_limit
from fastflow.faircal import native

MAX_PAIRS = 100_000_000
MAX_VALUES = 2_000_000_000  # of the embeddings in use: 8 GB
BLOCK = 1 << 20  # values that are worked on at once


class BadVector(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"row {self.row} of the embeddings {self.problem}"


def as_matrix(embeddings: Any, width: int | None = None) -> Tensor | np.ndarray:
    matrix = embeddings.detach() if isinstance(embeddings, Tensor) else np.asarray(embeddings)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"the embeddings have shape {list(matrix.shape)}, not [images, width]")
    if matrix.is_complex() if isinstance(matrix, Tensor) else matrix.dtype.kind not in "fiu":
        raise ValueError(f"the embeddings must be real numbers, not {matrix.dtype}")
    if width not in (None, matrix.shape[1]):
        raise ValueError(
            f"the embeddings have width {matrix.shape[1]}, and the calibrator was fitted to "
            f"width {width}: they come from another face model"
        )
    return matrix


def as_pairs(pairs: Any, images: int) -> np.ndarray:
    rows = as_array(pairs)
    if rows.ndim != 2 or rows.shape[1] != 2 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(
            f"pairs must be integers of shape [pairs, 2], not {rows.dtype} of {list(rows.shape)}"
        )
    check_limit("the number of pairs", len(rows), MAX_PAIRS)
    found = np.require(rows, np.int64, ["C", "A"])
    if found.view(np.uint64).max(initial=0) >= images:  # which catches negative ones too
        pair = int(((rows < 0) | (rows >= images)).any(axis=1).argmax())
        raise ValueError(
            f"pair {pair} is {rows[pair].tolist()}, and the embeddings have rows 0 to {images - 1}"
        )
    return found


def as_same(same: Any, pairs: int) -> np.ndarray:
    flags = as_array(same)
    if flags.shape != (pairs,):
        raise ValueError(f"same has shape {list(flags.shape)}, and there are {pairs} pairs")
    true = flags == 1
    if not (true | (flags == 0)).all():
        wrong = flags[~true & (flags != 0)].tolist()[0]
        raise ValueError(f"same must hold 1 or True for a match and 0 or False, not {wrong!r}")
    return true


@dataclass(frozen=True)
class Vectors:
    """Rows of embeddings with their lengths, which saves a normalised copy."""

    values: Tensor  # float32
    lengths: Tensor

    @classmethod
    def take(cls, matrix: Tensor | np.ndarray, rows: np.ndarray, device: Any) -> "Vectors":
        """`rows` rise. The others may hold anything, such as NaN where no face was found."""
        check_limit("the embeddings in use × their width", len(rows) * matrix.shape[1], MAX_VALUES)
        part = matrix if len(rows) == len(matrix) else matrix[rows]
        if isinstance(part, np.ndarray):
            with np.errstate(over="ignore"):
                part = torch.from_numpy(np.require(part, np.float32, ["C", "W", "A"]))
        values = part.to(device or part.device, torch.float32).contiguous()
        lengths = torch.linalg.vector_norm(values, dim=1)
        # Past these, products of two lengths leave float32.
        if (bad := ~((lengths > 1e-15) & (lengths < 1e15))).any():
            first = int(bad.nonzero()[0])
            problem = "is too long or too short for float32" if values[first].any() else "is zero"
            finite = values[first].isfinite().all()
            raise BadVector(int(rows[first]), problem if finite else "holds NaN or infinity")
        return cls(values, lengths)

    def unit(self) -> Tensor:
        return self.values / self.lengths[:, None]

    def nearest(self, centres: np.ndarray) -> Tensor:
        points = torch.tensor(centres, dtype=torch.float32, device=self.values.device).contiguous()
        found = torch.empty_like(self.lengths, dtype=torch.int32)
        kernels = native.scorer(points)
        step = (64 * BLOCK if kernels else BLOCK) // len(points)
        parts = (own.split(step) for own in (self.values, self.lengths, found))
        for values, lengths, out in zip(*parts, strict=True):
            if kernels:
                kernels.nearest(values.numpy(), lengths.numpy(), points.numpy(), out.numpy())
                continue
            with torch.autocast(points.device.type, enabled=False):
                halves = points.square().sum(dim=1) / 2
                out.copy_((values @ points.T).addr_(lengths, halves, alpha=-1).argmax(1))
        return found

    def cosines(self, pairs: np.ndarray) -> Tensor:
        values, lengths = self.values, self.lengths
        found, kernels = lengths.new_empty(len(pairs)), native.scorer(values)
        gathered = BLOCK // 4 if values.is_cpu else 16 * BLOCK  # on a CPU, to stay in the cache
        step = native.PAIRS if kernels else max(1, gathered // values.shape[1])
        for start in range(0, len(pairs), step):
            own, out = pairs[start : start + step], found[start : start + step]
            if kernels:
                kernels.cosines(values.numpy(), lengths.numpy(), own, out.numpy())
                continue
            left, right = torch.tensor(own, device=found.device).T
            dots = values.index_select(0, left).mul_(values.index_select(0, right)).sum(dim=1)
            torch.div(dots, lengths[left] * lengths[right], out=out)
        return found


def in_use(pairs: np.ndarray, images: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that the pairs name, and the pairs as positions among those."""
    used = np.zeros(images, bool)
    if kernels := native.scorer():
        kernels.mark(pairs, used)
    else:
        used[pairs.ravel()] = True
    return np.flatnonzero(used), pairs if used.all() else (used.cumsum() - 1).take(pairs)
