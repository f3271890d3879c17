"""The pairs that go with a file of embeddings: listed in other files, or made from identities."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fastflow.faircal.files.embeddings import Embeddings
from fastflow.faircal.files.pairs import Pairs, read_pairs
from fastflow.faircal.pairing import make_pairs
from fastflow.faircal.vectors import BadVector


def pairs_for(
    embeddings: Embeddings, sources: Any = None, *, folds: int = 1, seed: int = 0, **options: Any
) -> Pairs:
    """Pairs of rows of `embeddings`, with its groups unless their own file has some.

    Args:
        sources, options: As for `read_pairs`.
        folds, seed: As for `make_pairs`, which pairs the identities if there are no `sources`.
    """
    if sources is None:
        if options:
            raise TypeError(f"{next(iter(options))} has no effect without a file of pairs")
        if embeddings.identities is None:
            raise ValueError("give files of pairs, or identities (--identities) to make them from")
        if "" in embeddings.identities:
            raise ValueError(
                f"{embeddings.name(embeddings.identities.index(''))!r} has no identity"
            )
        found = Pairs(*make_pairs(embeddings.identities, folds=folds, seed=seed), groups=None)
    else:
        found = read_pairs(sources, embeddings.names, embeddings.groups, **options)
        if found.pairs.max() >= len(embeddings.vectors):
            raise ValueError(
                f"the pairs name row {found.pairs.max()}, and {embeddings.source} has rows 0 to "
                f"{len(embeddings.vectors) - 1}"
            )
    # One list of pairs has its own name for a group, which says less than the embeddings' groups.
    ungrouped = found.groups is None or (found.groups == found.groups[0, 0]).all()
    if embeddings.groups and ungrouped and not options.get("group"):
        return replace(found, groups=np.array(embeddings.groups, object)[found.pairs])
    return found


@contextmanager
def naming_images(embeddings: Embeddings) -> Iterator[None]:
    """An error about a vector names its image and file, in place of its row."""
    try:
        yield
    except BadVector as error:
        raise ValueError(
            f"the embedding of {embeddings.name(error.row)!r} in {embeddings.source} "
            f"{error.problem}"
        ) from None
