"""FairCal, and the methods that it is compared with."""

import math
import os
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow.audit.groups import code_groups
from fastflow.common.checks import positive_integer
from fastflow.common.labels import listed, spelling
from fastflow.faircal.base import BINS, MAX_CLUSTERS, Calibrator
from fastflow.faircal.centres import People, find_centres
from fastflow.faircal.fitting import Fitted, fit_maps, fit_offsets
from fastflow.faircal.format import read
from fastflow.faircal.groups import side_groups
from fastflow.faircal.maps import Maps
from fastflow.faircal.tally import Sample
from fastflow.faircal.vectors import Vectors

OFFSET_FPR = 0.001  # where FSN and GST set their offsets, unless they are given an fpr


@dataclass(eq=False, repr=False, kw_only=True)
class _Options(Calibrator):
    """scikit-learn reads the parameters from the constructor that these fields make."""

    calibration: str = "beta"
    bins: int = BINS
    fpr: float | None = None
    device: Any = None


@dataclass(eq=False, repr=False, kw_only=True)
class _Clustered(_Options):
    """Clusters by k-means."""

    clusters: int = field(default=100, kw_only=False)
    random_state: Any = 0

    def _check_options(self) -> None:
        super()._check_options()
        positive_integer("clusters", self.clusters, MAX_CLUSTERS)

    def _find_clusters(
        self,
        vectors: Vectors,
        people: People,
        groups: Any,
        pairs: np.ndarray,
        images: int,
        seed: int,
    ) -> int:
        self.cluster_centers_ = find_centres(vectors, people, self.clusters, seed, self._published)
        return len(self.cluster_centers_)

    def _clusters(self, vectors: Vectors, known: np.ndarray | None = None) -> Tensor:
        return vectors.nearest(self.cluster_centers_)


@dataclass(eq=False, repr=False, kw_only=True)
class _Grouped(_Options):
    """Known groups for clusters."""

    random_state: Any = 0

    needs_groups = True

    def _find_clusters(
        self,
        vectors: Vectors,
        people: People,
        groups: Any,
        pairs: np.ndarray,
        images: int,
        seed: int,
    ) -> int:
        self.groups_ = side_groups(self._given(groups), pairs, images)[1]
        return len(self.groups_)

    def _given(self, groups: Any) -> Any:
        if groups is None:
            raise ValueError(f"{type(self).__name__} needs groups, to fit and to score")
        return groups

    def _own(self, codes: np.ndarray, names: list[str]) -> np.ndarray:
        index = {spelling(name): i for i, name in enumerate(self.groups_)}
        if unknown := [name for name in names if spelling(name) not in index]:
            raise ValueError(
                f"the calibrator has no group {listed(unknown)}: it knows {listed(self.groups_)}"
            )
        return np.array([index[spelling(name)] for name in names], np.int32)[codes]

    def _known(self, groups: Any, images: int) -> np.ndarray:
        codes, names = code_groups(self._given(groups))
        if codes.shape != (images,):
            raise ValueError(f"groups has shape {list(codes.shape)}, and there are {images} images")
        return self._own(codes, names)

    def _clusters(self, vectors: Vectors, known: np.ndarray | None = None) -> Tensor:
        return torch.tensor(known, device=vectors.values.device)

    def _sides(
        self, vectors: Vectors, pairs: np.ndarray, groups: Any, given: np.ndarray, images: int
    ) -> Tensor:
        return self._clusters(vectors, self._own(*side_groups(self._given(groups), given, images)))


@dataclass(eq=False, repr=False, kw_only=True)
class _Calibrated(_Options):
    """A map for each cluster."""

    strength: float | str = "auto"

    def _check_options(self) -> None:
        super()._check_options()
        strength = self.strength
        if strength != "auto" and not (
            isinstance(strength, Real) and 0 <= float(strength) < math.inf
        ):
            raise ValueError(f'strength must be "auto" or a number from 0 up, not {strength!r}')
        if getattr(self, "clusters", None) == 1 and strength not in ("auto", 0):
            raise ValueError("strength has no effect with one cluster, whose map is the global one")

    @property
    def _published(self) -> bool:
        return self.strength == 0

    def _fit(self, sample: Sample, seed: int) -> Fitted:
        strength = None if self.strength == "auto" else float(self.strength)
        return fit_maps(sample, self.calibration, self.bins, strength, seed)


class _Shifted(Calibrator):
    """An offset for each cluster, and then one map."""

    def _fit(self, sample: Sample, seed: int) -> Fitted:
        return fit_offsets(sample, self.fpr or OFFSET_FPR, self.calibration, self.bins)


@dataclass(eq=False, repr=False, kw_only=True)
class FairCal(_Clustered, _Calibrated):
    """Match probabilities that mean the same for every group, with no group labels.

    Args:
        clusters: For k-means. Those whose centre would be one person's template are left out.
        calibration: "beta", "isotonic", or "binning" into `bins` bins of equal counts.
        strength: How far a cluster's map is shrunk towards the global one. "auto" picks it by
            cross-validation over identities, and 0 is the method as published.
        fpr: The false-positive rate that `predict` aims at. With None, it cuts at 0.5.
        device: Where to score: by default, where the embeddings are.
    """

    method = "faircal"


@dataclass(eq=False, repr=False, kw_only=True)
class Oracle(_Grouped, _Calibrated):
    """FairCal with known groups for clusters."""

    method = "oracle"


class Baseline(_Options):
    """One map for everyone."""

    method = "baseline"
    random_state = 0

    def _fit(self, sample: Sample, seed: int) -> Fitted:
        return fit_maps(sample, self.calibration, self.bins, 0, seed)


class FSN(_Clustered, _Shifted):
    """Fair score normalisation: moves each cluster's threshold for `fpr` onto the global one."""

    method = "fsn"


class GST(_Grouped, _Shifted):
    """Group-specific thresholds: FSN with known groups for clusters."""

    method = "gst"


METHODS: dict[str, type[Calibrator]] = {
    own.method: own for own in (Baseline, FairCal, FSN, Oracle, GST)
}


def load(path: str | os.PathLike[str], *, device: Any = None) -> Calibrator:
    """Open a saved calibrator of any method."""
    path = Path(path)
    config, arrays = read(path)
    try:
        found = METHODS[config["method"]]().set_params(**config["options"], device=device)
        found.ranks_, found.tail_ = arrays.pop("ranks"), arrays.pop("tail")
        found.n_features_in_, found.classes_ = config["width"], np.array([False, True])
        found.threshold_, found.fpr_ = config["threshold"], config["fpr"]
        found.strength_, clusters = tuple(config["strength"]), len(arrays["sizes"])
        fits = len(arrays["values"]) == (1 if "offsets" in arrays else clusters)
        if found.needs_groups:
            found.groups_ = config["groups"]
            fits &= len(found.groups_) == clusters
        elif "clusters" in config["options"]:
            found.cluster_centers_ = arrays.pop("centres")
            fits &= found.cluster_centers_.shape == (clusters, config["width"])
        if not fits:
            raise ValueError("its parts do not fit one another")
        found.maps_ = Maps(**{name: torch.tensor(own) for name, own in arrays.items()})
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: a field is missing or wrong ({error})") from error
    return found
