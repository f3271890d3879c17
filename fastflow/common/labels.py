"""Class names: checking them, and matching the labels in users' data to them."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation

from fastflow.common.checks import MAX_STATE

Classes = Sequence[object] | Mapping[str, Sequence[object]]
Attributes = Mapping[str, Sequence[str]]


def name_attributes(classes: Classes) -> dict[str, list[str]]:
    """Each attribute's class names. A plain list is one attribute, called "label"."""
    given = classes if isinstance(classes, Mapping) else {"label": classes}
    attributes = {}
    for attribute, values in given.items():
        if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
            raise TypeError(f"classes must list names in the order of the logits, not {values!r}")
        names = [str(value) for value in values]
        if not 2 <= len(names) <= MAX_STATE:
            raise ValueError(f"{attribute!r} needs 2 to {MAX_STATE} classes, not {len(names)}")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"the classes of {attribute!r} repeat {listed(repeated)}")
        attributes[str(attribute)] = names
    if not attributes:
        raise ValueError("classes is empty")
    return attributes


def spelling(text: str) -> Decimal | str:
    """What stays the same when a label is retyped or passes through a spreadsheet."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text.removesuffix(".") or text
    return number if number.is_finite() and "_" not in text else text  # Decimal reads 3_9 as 39


def class_order(label: str) -> tuple[bool, Decimal | str]:
    """A key that sorts numbers by value, and before words."""
    return isinstance(key := spelling(label), str), key


def find_classes(labels: Iterable[str]) -> list[str]:
    """The distinct labels in order, each under its most common spelling."""
    groups: dict[Decimal | str, list[str]] = {}
    for label, _ in Counter(labels).most_common():
        if label:
            groups.setdefault(spelling(label), []).append(label)
    for group in groups.values():
        if len(group) > 1:
            warnings.warn(f"the labels {listed(group)} count as one class", stacklevel=2)
    return sorted((group[0] for group in groups.values()), key=class_order)


def match_labels(labels: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Each label's index in `classes`, or −1 where it is empty."""
    spellings = Counter(map(spelling, classes))
    loose = {spelling(name): i for i, name in enumerate(classes) if spellings[spelling(name)] == 1}
    exact = {"": -1} | {name: i for i, name in enumerate(classes)}
    index = {label: exact.get(label, loose.get(spelling(label))) for label in set(labels)}
    known = {label: i for label, i in index.items() if i is not None}
    if unknown := sorted(index.keys() - known.keys()):
        raise ValueError(
            f"the model has no class for the labels {listed(unknown)}: it knows {listed(classes)}"
        )
    return [known[label] for label in labels]


def label_names(label: str | Sequence[str] | None, attributes: Attributes) -> list[str]:
    if hasattr(label, "iloc"):
        raise TypeError("label= names columns: add the values to the table, with table.assign")
    return [label] if isinstance(label, str) else list(attributes if label is None else label)


def label_columns(label: str | Sequence[str] | None, attributes: Attributes) -> list[str]:
    """The column of each attribute, in the model's order."""
    names = label_names(label, attributes)
    if len(names) != len(attributes):
        raise ValueError(f"label= needs one column for each of {listed(list(attributes))}")
    if set(names) == set(attributes):
        return list(attributes)
    # A column that is named after an attribute is that attribute's, wherever it stands.
    own = [next((n for n in names if spelling(n) == spelling(key)), None) for key in attributes]
    others = iter(name for name in names if name not in own)
    return [name or next(others, names[i]) for i, name in enumerate(own)]


def listed(items: Sequence[object], most: int = 10) -> str:
    """A short list for an error message."""
    texts = map(str, items[:most])  # a long one may be an image, written out
    shown = ", ".join(
        repr(t) if len(t) <= 255 else f"a text of {len(t):,} characters" for t in texts
    )
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
