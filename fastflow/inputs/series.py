"""Pandas objects beside other data, matched by their index."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def index_of(*given: Any) -> Any:
    """The index of the first of these that is a Series or a DataFrame."""
    return next((own.index for own in given if hasattr(own, "iloc")), None)


def aligned(values: Any, index: Any, name: str, rows: Sequence[int] = ()) -> Any:
    """A Series or DataFrame in the order of the data's `index`. Anything else stays as it is.

    `rows` are the numbers of the rows in use, if the data has others.
    """
    own = index_of(values)
    if own is None or (index is not None and own.equals(index)):
        return values
    if index is None:
        numbers = rows if len(rows) == len(own) else np.arange(len(own))
        numbered = own.dtype.kind in "iu" and np.array_equal(np.sort(own), numbers)
        if numbered and not own.is_monotonic_increasing:
            raise ValueError(
                f"the index of {name} is the row numbers in another order, and the data has no "
                "index to match: pass .to_numpy() to go by position, or else .sort_index()"
            )
        return values
    if not own.is_unique:
        problem = "repeats values"
    elif len(missing := index[~index.isin(own)]):
        problem = f"lacks {len(missing):,} of the data's rows, such as {missing[0]}"
    else:
        return values.reindex(index)
    raise ValueError(
        f"{name} is matched to the data by its index, which {problem}: give both one index, or "
        "pass .to_numpy() to go by position"
    )
