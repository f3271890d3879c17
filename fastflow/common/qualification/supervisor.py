"""Runs a check's trials in a child, one check at a time, and turns any end into a verdict.

It never touches the card, so it can still act when the child is stuck inside the driver.
"""

import fcntl
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastflow.common.qualification import PYTHON, START_SECONDS, Order
from fastflow.common.qualification.verdicts import Verdict, read, write

TICK = 0.1  # seconds
# Sent by a user, a scheduler or the killer of processes when memory runs out, and not by a fault.
OUTSIDE = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


def settle(order: Order) -> Verdict:
    path = Path(order.path)

    def awaited() -> bool:
        return os.getppid() == order.caller

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        claim, card = (
            os.open(path.with_name(f"{name}.lock"), os.O_RDWR | os.O_CREAT, 0o666)
            for name in (path.stem, order.uuid)
        )
    except OSError:
        # Only the caller can learn the verdict. Any file that all checks can read makes a lock.
        hold(os.open(__file__, os.O_RDONLY), awaited)
        return watch(order, awaited)
    # Whoever holds the claim goes on without its caller. The others wait only for their own.
    hold(claim, awaited)
    known = read(path)
    if known and not order.afresh:
        return known
    hold(card, lambda: True)
    verdict = watch(order, lambda: True)
    if verdict.expires is None or known is None or known.expires is not None:
        write(path, verdict)
    return verdict


def hold(file: int, wanted: Callable[[], bool]) -> None:
    """Lock a file until this process ends, if its file system has locks."""
    with suppress(OSError):
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not wanted():
                sys.exit()
            time.sleep(TICK)


def watch(order: Order, wanted: Callable[[], bool]) -> Verdict:
    """The child prints a line of JSON as it begins each step, and at last the verdict."""
    command = [*PYTHON, f"{__package__}.trials", json.dumps(order)]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, process_group=0)
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for line in child.stdout or ():
            lines.put(line)

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    # Ticks are counted, since a clock would run on while a scheduler has suspended the job.
    step, ticks, timeout = None, 0, START_SECONDS
    try:
        while ticks * TICK < timeout and wanted():
            try:
                line = lines.get(timeout=TICK)
            except queue.Empty:
                ticks += 1
                if child.poll() is not None and not listener.is_alive() and lines.empty():
                    break
                continue
            with suppress(TypeError, ValueError):  # whatever else was printed
                if not line.startswith(b'"'):
                    return Verdict.parse(line)
                step, ticks, timeout = json.loads(line), 0, order.timeout
        return _ended(child.poll(), step, timeout)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it started
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)


def _ended(status: int | None, step: str | None, timeout: int) -> Verdict:
    if status is None:
        how = f"hung for {timeout} s"
    else:
        how = f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
    if status and -status in OUTSIDE:
        return Verdict.for_now(f"its check was stopped ({signal.strsignal(-status)})")
    if step is None:
        return Verdict.for_now(f"its check {how} before it reached the kernel")
    return Verdict(False, f"it {how} on {step}")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no status is kept
    print(json.dumps(settle(Order(*json.loads(sys.argv[1])))))
