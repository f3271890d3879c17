"""What FairCal and its baselines share: fitting, thresholds and scoring."""

import math
import os
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]
from torch import Tensor

from fastflow.common.checks import positive_integer
from fastflow.common.thresholds import allowed, for_false_positives
from fastflow.faircal.centres import People
from fastflow.faircal.fitting import CALIBRATIONS, Fitted
from fastflow.faircal.format import write
from fastflow.faircal.groups import by_index
from fastflow.faircal.maps import CHUNK
from fastflow.faircal.pairing import deal, linked
from fastflow.faircal.tally import FOLDS, Sample
from fastflow.faircal.vectors import BLOCK, Vectors, as_matrix, as_pairs, as_same, in_use
from fastflow.inputs.series import aligned, index_of

BINS = 15
MAX_CLUSTERS = 2000
MAX_SCORES = 1_000_000_000  # in an array that is made here
TAIL_RANKS = 4096  # impostors whose probabilities are kept: the highest, then ever fewer
GALLERY_COLUMNS = 2048


class Calibrator(BaseEstimator):
    """A subclass says how images fall into clusters, and how the clusters' maps are fitted."""

    calibration: str
    bins: int
    fpr: float | None
    random_state: Any
    device: Any
    fpr_: float | None

    method: str  # its name in files and commands
    needs_groups = False

    def fit(self, embeddings: Any, pairs: Any, same: Any, groups: Any = None) -> Self:
        """
        Args:
            embeddings: [images, width], an array or a tensor, of any precision and length.
            pairs: [pairs, 2] rows of `embeddings`.
            same: Whether each pair shows one person.
            groups: For Oracle and GST: one for each image, one for each pair, or [pairs, 2].
        """
        self._check_options()
        same, groups = by_index(embeddings, pairs, same=same, groups=groups)
        matrix = as_matrix(embeddings)
        given = as_pairs(pairs, len(matrix))
        same = as_same(same, len(given))
        if same.all() or not same.any():
            raise ValueError(
                f"{same.sum()} of the {len(same)} pairs are matches: fitting needs both matches "
                "and impostors"
            )
        if self.fpr is not None:
            self._check_rate(self.fpr, int((~same).sum()))
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        rows, pairs = in_use(given, len(matrix))
        vectors = Vectors.take(matrix, rows, self.device)
        identities = linked(pairs, same, len(rows))
        folds = deal(identities, FOLDS, seed).astype(np.int8).take(pairs.T)
        cosines = vectors.cosines(pairs).cpu().numpy()
        # The products here are small, and idle BLAS threads spin on the cores that OpenMP's need.
        with threadpool_limits(1, "blas"):
            people = People(identities, cosines, same)
            clusters = self._find_clusters(vectors, people, groups, given, len(matrix), seed)
            sides = self._sides(vectors, pairs, groups, given, len(matrix)).cpu().numpy().copy()
            del vectors, pairs  # each may be a copy, and fitting the maps is the peak of memory
            fitted = self._fit(Sample(cosines, same, sides, folds, clusters, self._published), seed)

        self.maps_, self.strength_ = fitted.maps, fitted.strengths
        self.n_features_in_, self.classes_ = matrix.shape[1], np.array([False, True])
        count = len(fitted.impostors)
        self.ranks_ = np.unique(np.geomspace(1, count, TAIL_RANKS).round().astype(np.int64)) - 1
        self.tail_ = np.sort(fitted.impostors)[::-1][self.ranks_]
        self.threshold_, self.fpr_ = 0.5, None
        return self if self.fpr is None else self.set_threshold(self.fpr)

    def predict_proba(self, embeddings: Any, pairs: Any, groups: Any = None) -> np.ndarray:
        """[pairs, 2]: the probabilities of two people, and of one."""
        check_is_fitted(self, "maps_")
        (groups,) = by_index(embeddings, pairs, groups=groups)
        matrix = as_matrix(embeddings, self.n_features_in_)
        given = as_pairs(pairs, len(matrix))
        found = np.empty((2, len(given)))
        if len(given):
            rows, pairs = in_use(given, len(matrix))
            vectors = Vectors.take(matrix, rows, self.device)
            sides = self._sides(vectors, pairs, groups, given, len(matrix))
            self.maps_.listed(vectors.cosines(pairs), sides, out=torch.from_numpy(found[1]))
            np.subtract(1, found[1], out=found[0])
        return found.T

    def predict(self, embeddings: Any, pairs: Any, groups: Any = None) -> np.ndarray:
        """Whether each pair's probability is above `threshold_`."""
        return self.predict_proba(embeddings, pairs, groups)[:, 1] > self.threshold_

    def set_threshold(
        self,
        fpr: float,
        embeddings: Any = None,
        pairs: Any = None,
        same: Any = None,
        groups: Any = None,
    ) -> Self:
        """Set `threshold_` so that a share `fpr` of impostors match.

        They are those of `fit`, scored by cross-validation, or else those among the pairs given.
        """
        check_is_fitted(self, "maps_")
        if embeddings is None and pairs is None and same is None:
            if groups is not None:
                raise ValueError("groups has no effect without embeddings, pairs and same")
            count = int(self.ranks_[-1]) + 1
            self._check_rate(fpr, count)
            threshold = self.tail_[np.searchsorted(self.ranks_, allowed(count, fpr), "right") - 1]
        else:
            scores = self.predict_proba(embeddings, pairs, groups)[:, 1]
            (same,) = by_index(embeddings, pairs, same=same)
            scores = scores[~as_same(same, len(scores))]
            self._check_rate(fpr, len(scores))
            threshold = for_false_positives(np.sort(scores), fpr)
        self.threshold_, self.fpr_ = float(threshold), float(fpr)
        return self

    def score_gallery(
        self, probes: Any, gallery: Any, groups: Any = None, *, out: np.ndarray | None = None
    ) -> np.ndarray:
        """[probes, gallery] probabilities of a match, as float32 or in `out`, such as a memmap.

        `groups` is a pair: those of the probes, and those of the gallery.
        """
        shape = len(probes), len(gallery)
        if out is None:
            _check_size(shape, "use best_matches, or pass a memmap as out=")
            out = np.empty(shape, np.float32)
        elif out.shape != shape or out.dtype.kind != "f":
            raise ValueError(f"out must be floats of shape {shape}, not {out.dtype} of {out.shape}")
        for rows, columns, block in self._blocks(probes, gallery, groups):
            out[rows, columns] = block.cpu().numpy()
        return out

    def best_matches(
        self, probes: Any, gallery: Any, groups: Any = None, *, top: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each probe, the `top` likeliest rows of `gallery`, and their probabilities."""
        shape = len(probes), min(positive_integer("top", top), len(gallery))
        _check_size(shape, "ask for fewer")
        indices, values = np.zeros(shape, np.int64), np.full(shape, -1.0)
        for rows, columns, block in self._blocks(probes, gallery, groups):
            best, places = (t.cpu().numpy() for t in block.topk(min(top, block.shape[1])))
            both = np.hstack([values[rows], best])
            order = np.argsort(-both, kind="stable")[:, : shape[1]]
            named = np.hstack([indices[rows], places + columns.start])
            indices[rows], values[rows] = (np.take_along_axis(a, order, 1) for a in (named, both))
        return indices, values

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one safetensors file, which `fastflow.faircal.load` opens."""
        check_is_fitted(self, "maps_")
        arrays = {name: own.numpy() for name, own in vars(self.maps_).items() if own is not None}
        arrays |= {"ranks": self.ranks_, "tail": self.tail_}
        if hasattr(self, "cluster_centers_"):
            arrays["centres"] = self.cluster_centers_
        arrays = {name: np.ascontiguousarray(own) for name, own in arrays.items()}
        options = {
            name: own.item() if isinstance(own, np.generic) else own
            for name, own in self.get_params().items()
            if name != "device" and isinstance(own, str | Real | None)
        }
        config = {
            "method": self.method,
            "options": options,
            "width": self.n_features_in_,
            "groups": getattr(self, "groups_", None),
            "strength": list(map(float, self.strength_)),
            "threshold": self.threshold_,
            "fpr": self.fpr_,
        }
        write(Path(path), config, arrays, overwrite)

    def _blocks(
        self, probes: Any, gallery: Any, groups: Any
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        check_is_fitted(self, "maps_")
        if self.needs_groups and (groups is None or len(groups) != 2):
            raise ValueError("groups must be a pair: those of the probes, and those of the gallery")
        left, right = (as_matrix(side, self.n_features_in_) for side in (probes, gallery))
        near = Vectors.take(left, np.arange(len(left)), self.device)
        device = near.values.device
        own, others = (
            self._known(aligned(known, index_of(side), "groups"), len(side))
            for known, side in zip(
                groups if self.needs_groups else [None] * 2, (probes, gallery), strict=True
            )
        )
        first, maps = self._clusters(near, own), self.maps_.to(device)
        step = (2 * CHUNK if device.type == "cpu" else 16 * BLOCK) // min(
            len(right), GALLERY_COLUMNS
        )
        for start in range(0, len(right), GALLERY_COLUMNS):
            columns = slice(start, min(start + GALLERY_COLUMNS, len(right)))
            far = Vectors.take(right, np.arange(start, columns.stop), device)
            second, unit = (
                self._clusters(far, None if others is None else others[columns]),
                far.unit(),
            )
            for row in range(0, len(left), step):
                rows = slice(row, row + step)
                with torch.autocast(device.type, enabled=False):
                    cosines = near.values[rows] @ unit.T / near.lengths[rows, None]
                yield rows, columns, maps(cosines, first[rows, None], second[None])

    def _check_options(self) -> None:
        if self.calibration not in CALIBRATIONS:
            raise ValueError(
                f"calibration must be one of {', '.join(CALIBRATIONS)}, not {self.calibration!r}"
            )
        if positive_integer("bins", self.bins) != BINS and self.calibration != "binning":
            raise ValueError('bins has no effect without calibration="binning"')

    def _check_rate(self, fpr: float, impostors: int) -> None:
        if not isinstance(fpr, Real) or not 0 < fpr < 1:
            raise ValueError(f"fpr must lie between 0 and 1, such as 0.001, not {fpr!r}")
        if not allowed(impostors, fpr):
            raise ValueError(
                f"a false-positive rate of {fpr:g} needs at least {math.ceil(1 / fpr - 1e-9):,} "
                f"impostor pairs, and there are {impostors:,}"
            )

    @property
    def _published(self) -> bool:
        """Whether k-means runs in full, and a pair inside one cluster counts once there."""
        return False

    def _find_clusters(
        self,
        vectors: Vectors,
        people: People,
        groups: Any,
        pairs: np.ndarray,
        images: int,
        seed: int,
    ) -> int:
        """Learn the clusters, and say how many there are."""
        return 1

    def _known(self, groups: Any, images: int) -> np.ndarray | None:
        """Each image's cluster, where its group says so."""
        return None

    def _clusters(self, vectors: Vectors, known: np.ndarray | None = None) -> Tensor:
        return torch.zeros_like(vectors.lengths, dtype=torch.int32)

    def _sides(
        self, vectors: Vectors, pairs: np.ndarray, groups: Any, given: np.ndarray, images: int
    ) -> Tensor:
        """[2, pairs] clusters. `pairs` are rows of `vectors`, and `given` of all `images`."""
        clusters = self._clusters(vectors).cpu().numpy()
        return torch.from_numpy(clusters.take(pairs).T).to(vectors.values.device)

    def _fit(self, sample: Sample, seed: int) -> Fitted:
        raise NotImplementedError


def _check_size(shape: tuple[int, int], advice: str) -> None:
    if shape[0] * shape[1] > MAX_SCORES:
        raise ValueError(
            f"{shape[0]:,} × {shape[1]:,} scores are more than the {MAX_SCORES:,} that are kept in "
            f"memory: {advice}"
        )
