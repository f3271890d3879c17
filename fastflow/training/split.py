"""Sets validation images aside."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence


def split_rows(
    labels: Sequence[int], subjects: Sequence[Hashable], share: float, seed: int
) -> tuple[list[int], list[int]]:
    """Rows for training and for validation, with about `share` of each class in the second.

    All rows of one subject go to one side, and every class keeps some rows for training.
    """
    groups = defaultdict(list)
    for row, subject in enumerate(subjects):
        groups[subject].append(row)
    shuffled = list(groups.values())
    random.Random(seed).shuffle(shuffled)
    totals = Counter(labels)
    taken: Counter[int] = Counter()
    held_out = set()
    for rows in shuffled:
        counts = Counter(labels[row] for row in rows)
        ((main, _),) = counts.most_common(1)
        leaves_some = all(taken[label] + count < totals[label] for label, count in counts.items())
        if leaves_some and taken[main] < share * totals[main]:
            taken += counts
            held_out.update(rows)
    if not held_out:
        raise ValueError("there are too few images or subjects to set some aside: pass --val")
    return [row for row in range(len(labels)) if row not in held_out], sorted(held_out)
