"""Labels that are spread over a column for each class, as Roboflow and `get_dummies` write them."""

from collections.abc import Sequence

import numpy as np

from fastflow.common.labels import listed, spelling
from fastflow.inputs.tables import BOOLEANS, NoColumn, Table, column_key

ROBOFLOW = "_classes.csv"
UNLABELLED = ("unlabeled", "unlabelled")


def from_one_hot(
    table: Table, name: str, classes: Sequence[str], taken: Sequence[str]
) -> list[str]:
    """Each row's class for the label `name`, which has no column. It is empty for no class."""
    free = [own for own in table.header if own and own not in table.find(*taken)]
    start = f"{name}_".casefold()
    columns = {own: own[len(start) :] for own in free if own.casefold().startswith(start)}
    columns = {own: label for own, label in columns.items() if _is_binary(table, own)}
    if len(columns) < 2:
        known = {column_key(own): own for own in classes}
        binary = [own for own in free if _is_binary(table, own)]
        columns = {own: known[column_key(own)] for own in binary if column_key(own) in known}
        # With no classes to go by, a mistyped name must not find the columns of another label.
        if not classes and (name == "label" or table.source.endswith(ROBOFLOW)):
            columns = {own: own for own in binary if spelling(own) not in UNLABELLED}
    lacks = f"{table.source} has no column {name!r}"
    if len(columns) < 2:
        spread = not classes and sum(_is_binary(table, own) for own in free) > 1
        advice = spread * ". If each class has a column, name them with --classes"
        raise NoColumn(f"{lacks}: it has {listed(table.header)}{advice}")
    marks = np.stack([table.flags(own) for own in columns], axis=1)
    if (several := marks.sum(axis=1) > 1).any():
        both = np.array(list(columns))[marks[several.argmax()]].tolist()
        raise NoColumn(
            f"{lacks}, and its columns of 0 and 1 are not one class each: {table.where(several)} "
            f"has {listed(both)}. Name each column that is a label with label= (--label)"
        )
    unmarked = ~marks.any(axis=1)
    for own in free if unmarked.any() else ():
        other = own not in columns and spelling(own) not in UNLABELLED and _is_binary(table, own)
        if other and np.array_equal(flags := table.flags(own), flags & unmarked) and flags.any():
            raise ValueError(
                f"{table.where(flags)}: the model has no class {own!r}: it knows {listed(classes)}"
            )
    labels = np.array([*columns.values(), ""], object)
    return labels[np.where(unmarked, -1, marks.argmax(axis=1))].tolist()


def _is_binary(table: Table, name: str) -> bool:
    try:
        return all(spelling(cell) in BOOLEANS for cell in table.codes(name)[1])
    except ValueError:  # images, lists, or a name that two columns have
        return False
