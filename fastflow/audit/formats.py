"""The names of metrics, and their numbers as text."""

from typing import Any

import numpy as np

TITLES = {
    "accuracy": "Accuracy",
    "avg_group_accuracy": "Average group",
    "min_group_accuracy": "Worst group",
    "max_group_accuracy": "Best group",
    "std": "STD",
    "ser": "SeR",
    "parity": "Parity gap",
    "eod": "Opportunity gap",
    "true_positive_rate": "True-positive rate",
    "coverage": "Coverage",
    "accepted_accuracy": "Accuracy if accepted",
    "unfamiliar": "Rejected as unfamiliar",
    "doubtful": "Rejected as doubtful",
    "set_coverage": "Set holds the label",
    "set_size": "Mean set size",
    "aurc": "AURC",
    "ece": "ECE",
    "ks": "KS",
    "nll": "NLL",
    "brier": "Brier",
}
SPREADS = ("avg_group_accuracy", "min_group_accuracy", "max_group_accuracy", "std", "ser")
GAPS = {"parity": "selection_rate", "eod": "true_positive_rate"}  # and the rate that each is of
OF_GROUPS = (*SPREADS, *GAPS)
NOT_SHARES = ("nll", "brier", "set_size")

Cell = tuple[str, str]  # an estimate, and its interval


def number(metric: str, value: float, signed: bool = False) -> str:
    """A percentage without its sign, except for what is no share."""
    if np.isnan(value):
        return "undefined"
    places = 3 if metric in NOT_SHARES else 2 if metric in ("aurc", "std") else 1
    shown = round(value if places == 3 else 100 * value, places) + 0.0
    return f"{shown:{'+' if signed and shown else ''}.{places}f}"


def span(metric: str, value: float, low: float, high: float, signed: bool = False) -> Cell:
    shown, *ends = (number(metric, own, signed) for own in (value, low, high))
    return shown, "" if np.isnan(low) else " to ".join(ends)


def cell(row: Any, metric: str, signed: bool = False) -> Cell:
    return span(metric, row[metric], row[f"{metric}_low"], row[f"{metric}_high"], signed)


def missed(row: Any) -> Cell:
    """The share of a class's images that were given another class."""
    value, low, high = (1 - row[f"true_positive_rate{end}"] for end in ("", "_high", "_low"))
    return span("", value, low, high)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
