"""The counts behind every rate, for any grouping."""

import numpy as np

from fastflow.audit.formats import GAPS
from fastflow.audit.groups import Grouping, Groups
from fastflow.audit.intervals import Changes, Rates
from fastflow.audit.tally import Predictions

BY_CLASS = tuple(GAPS.values())


class Counts:
    """One system's rates. Each is [groups], or for those of a class [groups, classes]."""

    def __init__(self, system: Predictions, groups: Groups) -> None:
        self.system, self.groups = system, groups
        self._hits = {name: self._count(own) for name, own in system.flags.items()}
        self._hits["selection_rate"] = self._by_class(system.predicted)
        self._hits["true_positive_rate"] = self._by_class(system.truth, system.right)
        self._true = self._by_class(system.truth)

    def rates(self, grouping: Grouping) -> dict[str, Rates]:
        hits = {name: self.groups.total(grouping, own) for name, own in self._hits.items()}
        true = self.groups.total(grouping, self._true)
        images = true.sum(axis=1)
        everyone = np.broadcast_to(images[:, None], true.shape)
        found = {name: Rates(hits[name], images) for name in self.system.flags}
        if "coverage" in hits:
            found["accepted_accuracy"] = Rates(hits["accepted_accuracy"], hits["coverage"])
        said, right = hits["selection_rate"], hits["true_positive_rate"]
        return found | {
            "base_rate": Rates(true, everyone),
            "selection_rate": Rates(said, everyone),
            "true_positive_rate": Rates(right, true),
            "false_positive_rate": Rates(said - right, everyone - true),
            "precision": Rates(right, said),
        }

    def changes(self, other: "Counts", grouping: Grouping) -> dict[str, Changes]:
        """This system less `other`, for the rates that both have over the same rows."""
        a, b = self.system, other.system
        shared = (a.flags.keys() & b.flags.keys()) - {"accepted_accuracy"}
        wins = {name: self._count(a.flags[name] & ~b.flags[name]) for name in shared}
        wins["selection_rate"] = self._by_class(a.predicted, a.predicted != b.predicted)
        wins["true_positive_rate"] = self._by_class(a.truth, a.right & ~b.right)
        ours, theirs, found = self.rates(grouping), other.rates(grouping), {}
        for name, own in wins.items():
            won = self.groups.total(grouping, own)
            found[name] = Changes(won, won - ours[name].hits + theirs[name].hits, ours[name].count)
        return found

    def _count(self, marked: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups.stratum, marked)

    def _by_class(self, classes: np.ndarray, marked: np.ndarray | None = None) -> np.ndarray:
        shape = len(self.groups.strata), self.system.classes
        cells = self.groups.stratum * shape[1] + classes
        return np.bincount(cells, marked, shape[0] * shape[1]).reshape(shape).astype(float)
