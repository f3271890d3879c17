"""Which groups are served worse than everyone else, by tests that allow for their number."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaln

from fastflow.audit.counts import Counts
from fastflow.audit.groups import Groups
from fastflow.audit.intervals import TAIL, Rates, difference

LEVEL = 0.05  # the chance that a section on a fair system has any finding
# How the metrics share it. Accuracy, which is asked about first, gets most of the power.
SHARES = {"accuracy": 0.7, "true_positive_rate": 0.15, "coverage": 0.15}
KEYS = ["grouping", "group", "name", "small", "system", "metric", "class"]


def shortfalls(
    systems: Mapping[str, Counts], groups: Groups, classes: Sequence[str]
) -> pd.DataFrame:
    """A row for each test of a group against all other images."""
    cells = []
    for system, counts in systems.items():
        for grouping in dict.fromkeys([*groups.groupings, *groups.across_classes]):
            key, rates = pd.DataFrame(groups.describe(grouping)), counts.rates(grouping)
            for metric in filter(rates.__contains__, SHARES):
                of_class = metric == "true_positive_rate"
                if grouping not in (groups.across_classes if of_class else groups.groupings):
                    continue
                own = rates[metric] if of_class else rates[metric][:, None]
                rest = Rates(own.hits.sum(axis=0) - own.hits, own.count.sum(axis=0) - own.count)
                at = np.nonzero((own.count > 0) & (rest.count > 0))
                named = np.array(classes if of_class else [None], object)[at[1]]
                found: dict[str, Any] = {"system": system, "metric": metric, "class": named}
                found |= {"hits": own.hits[at], "count": own.count[at]}
                found |= {"rest_hits": rest.hits[at], "rest_count": rest.count[at]}
                cells.append(key.iloc[at[0]].assign(**found))
    table = pd.concat(cells, ignore_index=True)
    families = [table[table["metric"] == metric] for metric in SHARES]
    return pd.concat(map(_test, families, SHARES.values()), ignore_index=True)


def _test(cells: pd.DataFrame, share: float) -> pd.DataFrame:
    own, rest = (
        Rates(cells[f"{side}hits"].to_numpy(), cells[f"{side}count"].to_numpy())
        for side in ("", "rest_")
    )
    p_value = np.minimum(holm(fisher(own, rest)) / share, 1)
    worse, tail = p_value <= LEVEL, TAIL / max(len(cells), 1)
    found = difference(rest.interval(tail), own.interval(tail))
    # The test is the sharper of the two, and says on which side of zero the interval starts.
    found = found._replace(low=np.where(worse, np.maximum(found.low, 0), np.minimum(found.low, 0)))
    values = {"images": own.count.astype(int), "value": own.value, "others": rest.value}
    return cells[KEYS].assign(**values, **found.columns("shortfall"), p_value=p_value, worse=worse)


def fisher(own: Rates, rest: Rates) -> np.ndarray:
    """The exact chance of so few hits if both have one rate. 1 where `own` is not the lower."""
    lower = own.value < rest.value
    k, n = own.hits[lower], own.count[lower]
    hits, total = k + rest.hits[lower], n + rest.count[lower]

    def log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
        return -np.log1p(n) - betaln(n - k + 1, k + 1)

    # SciPy's hypergeometric tail takes its cases one at a time, and there may be 500,000.
    term = np.exp(log_choose(hits, k) + log_choose(total - hits, n - k) - log_choose(total, n))
    tail = term.copy()
    while (term > 1e-12 * tail).any():
        term = term * k * (total - hits - n + k) / ((hits - k + 1) * (n - k + 1))
        k, tail = k - 1, tail + term
    found = np.ones(len(lower))
    found[lower] = tail
    return found


def holm(p_values: np.ndarray) -> np.ndarray:
    order, adjusted = p_values.argsort(), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted
