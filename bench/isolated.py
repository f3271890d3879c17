"""Runs work in child processes, so that a step of it that hangs or crashes costs only that step.

The child says which step it is in, as lines of JSON in a file. The parent starts another child
without the step that failed.
"""

import json
import math
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = "FASTFLOW_BENCH_FOLDER"
POLL_SECONDS = 0.05
OUTPUT_CHARACTERS = 4000


def tell(**event) -> None:
    """From a child to its parent, if it has one."""
    if FOLDER in os.environ:
        with Path(os.environ[FOLDER], "events").open("a") as events:
            events.write(json.dumps(event) + "\n")


@cache
def _skipped() -> list[str]:
    return json.loads(Path(os.environ[FOLDER], "skip").read_text()) if FOLDER in os.environ else []


def wanted(name: str) -> bool:
    return name not in _skipped()


@contextmanager
def step(name: str) -> Iterator[None]:
    """A failure in here is put down to `name`."""
    tell(step=name)
    yield
    tell(step=None)


class OutOfTime(Exception):
    """The deadline came, and is no step's fault."""


@dataclass
class Attempt:
    events: list[dict]
    ending: str  # "passed", "failed", "crashed" (by a signal), "hung" or "out of time"
    output: str

    def last(self, key: str):
        return next((event[key] for event in reversed(self.events) if key in event), None)


def attempt(arguments: list[str], skip: Iterable[str], timeout: float, deadline: float) -> Attempt:
    """Python with these arguments, until it has told nothing for `timeout` seconds."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        Path(folder, "skip").write_text(json.dumps(list(skip)))
        events = Path(folder, "events")
        events.touch()
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        child = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *arguments],
            env=os.environ | {FOLDER: folder, "PYTHONPATH": paths},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            ending = _watch(child, events, timeout, deadline)
        finally:
            with suppress(ProcessLookupError):  # its own children may hold the GPU too
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # one stuck in the driver cannot be ended
                child.wait(10)
        told = [json.loads(line) for line in events.read_text().split("\n")[:-1]]
        printed = Path(output.name).read_text(errors="replace")
    return Attempt(told, ending, printed[-OUTPUT_CHARACTERS:])


def _watch(child: subprocess.Popen, events: Path, timeout: float, deadline: float) -> str:
    while child.poll() is None:
        if time.time() > events.stat().st_mtime + timeout:
            return "hung"
        if time.time() > deadline:
            return "out of time"
        time.sleep(POLL_SECONDS)
    return "passed" if child.returncode == 0 else "failed" if child.returncode > 0 else "crashed"


def call(
    function: str, *arguments, without: Iterable[str] = (), timeout=1800.0, deadline=math.inf
) -> tuple[dict, dict]:
    """What "module:function" returns without the steps that fail, and how each of those did."""
    failures: dict[str, dict] = {}
    while True:
        command = ["-m", "bench.isolated", function, json.dumps(arguments)]
        run = attempt(command, [*without, *failures], timeout, deadline)
        if (result := run.last("result")) is not None:
            return result, failures
        if run.ending == "out of time":
            raise OutOfTime
        name = run.last("step")
        hopeless = name is None or name in failures
        failures[name or function] = {"outcome": run.ending, "output": run.output}
        if hopeless:
            return {}, failures


if __name__ == "__main__":
    tell(result=pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2])))
