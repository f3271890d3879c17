"""What a check found, and how long that stays true."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from fastflow.common.files import atomic

# Seconds until a check runs again, if it failed for a cause that may go away.
SOON, TOMORROW = 15 * 60, 24 * 3600


class Measurement(NamedTuple):
    job: str
    error: float  # of the worst element, as a share of the largest exact one or of 1
    tolerance: float
    seconds: float | None = None  # the best round, if the job is timed
    replaced_seconds: float | None = None


class Verdict(NamedTuple):
    passed: bool
    reason: str = ""  # why not
    measurements: tuple[Measurement, ...] = ()
    expires: float | None = None  # in Unix time; a pass and a fault of the kernel never do

    @classmethod
    def for_now(cls, reason: str, seconds: float = SOON) -> Self:
        """A failure that need not be the kernel's fault."""
        return cls(False, reason, (), time.time() + seconds)

    @classmethod
    def parse(cls, text: bytes) -> Self:
        passed, reason, rows, expires = json.loads(text)
        return cls(passed is True, str(reason), tuple(Measurement(*row) for row in rows), expires)

    @property
    def current(self) -> bool:
        return self.expires is None or time.time() < self.expires


def read(path: Path) -> Verdict | None:
    """None if it is absent, damaged or expired."""
    with suppress(OSError, TypeError, ValueError):
        if (verdict := Verdict.parse(path.read_bytes())).current:
            return verdict
    return None


def write(path: Path, verdict: Verdict) -> None:
    with suppress(OSError), atomic(path) as draft:
        draft.write_text(json.dumps(verdict))
