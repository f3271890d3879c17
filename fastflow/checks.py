"""Checks on arguments that several entry points share."""

from numbers import Integral

from fastflow.limits import check_limit


def positive_integer(name: str, value: object, limit: int = 2**63) -> int:
    if type(value) is int and 0 < value <= limit:  # the usual case, ten times sooner
        return value
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    check_limit(name, int(value), limit)
    return int(value)
