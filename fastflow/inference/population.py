"""Which rows of labelled data are independent, and who is in which group."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastflow.audit.groups import Groups
from fastflow.common.thresholds import Sample


class Population:
    """Copies of an image are one piece of evidence, and so are the images of one subject."""

    def __init__(
        self, digests: np.ndarray, subjects: Sequence[str], cells: Mapping[str, Sequence[str]]
    ) -> None:
        self.digests, self.unit = digests, "subjects" if subjects else "distinct images"
        self.subjects = np.unique(subjects, return_inverse=True)[1] if subjects else digests
        self.groups = Groups(cells, len(digests), "") if cells else None

    def independent(self, rows: np.ndarray) -> np.ndarray:
        """One of these rows for each subject. Digests choose it: at random, and in any order."""
        distinct = rows[np.unique(self.digests[rows], return_index=True)[1]]
        return distinct[np.unique(self.subjects[distinct], return_index=True)[1]]

    def spare(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Some of these at random. A placeholder is the last to go, as its copies would go too."""
        _, image, copies = np.unique(self.digests, return_inverse=True, return_counts=True)
        rows = np.random.default_rng(0).permutation(rows)
        own = copies[image[rows]]
        return rows[np.argsort(own > np.median(own), kind="stable")[:count]]

    def related(self, rows: np.ndarray) -> np.ndarray:
        """A mask of these rows, their copies and their subjects' other images."""
        copies = np.isin(self.digests, self.digests[rows])
        return np.isin(self.subjects, self.subjects[copies])

    def samples(self, mask: np.ndarray) -> tuple[list[Sample], np.ndarray]:
        """Where a promise must hold, and the independent rows of all, as places within `mask`.

        Each group is there with its independent rows, and again with all. A placeholder that fills
        a quarter of the rows is one piece of evidence, but also a quarter of what is to come.
        """
        places, samples = mask.cumsum() - 1, []
        members = [("", np.arange(len(mask)))]
        if groups := self.groups:
            members = [(name, groups.strata[i]) for name, (i,) in groups.members(groups.finest)]
        for name, every in members:
            rows = every[mask[every]]
            if len(own := self.independent(rows)) < len(rows):
                samples.append(Sample(places[own], name, self.unit))
            samples.append(Sample(places[rows], name))
        return samples, places[self.independent(np.flatnonzero(mask))]
