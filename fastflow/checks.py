"""Checks on arguments that several entry points share."""

from numbers import Integral


def positive_integer(name: str, value: object) -> int:
    if type(value) is int and value > 0:  # the usual case, ten times sooner
        return value
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
