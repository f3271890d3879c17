"""Locks that a forked child never inherits held."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FORK_PATIENCE = 30  # seconds

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_forking = threading.local()


class Lock:
    """A thread that holds it may take it again.

    With `delays_fork`, a fork waits for its holder. That is for work that would leave other
    libraries' locks held in the child too, such as those of an import.
    """

    def __init__(self, delays_fork: bool = False) -> None:
        self.inner, self.delays_fork = threading.RLock(), delays_fork
        _locks.add(self)

    def acquire(self, blocking: bool = True) -> bool:
        return self.inner.acquire(blocking)

    def release(self) -> None:
        self.inner.release()

    def __enter__(self) -> None:
        self.inner.acquire()

    def __exit__(self, *_: object) -> None:
        self.inner.release()


def _before_fork() -> None:
    awaited = [lock for lock in list(_locks) if lock.delays_fork]
    _forking.held = [lock for lock in awaited if lock.inner.acquire(timeout=FORK_PATIENCE)]


def _after_fork() -> None:
    while _forking.held:
        _forking.held.pop().release()


def _in_child() -> None:
    _after_fork()
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock.inner = threading.RLock()


if os.name == "posix":
    # Its own hook must run after this one, as a lock's holder may be using a pool of threads.
    import concurrent.futures.thread  # noqa: F401
    import fcntl

    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


@contextmanager
def locked_folder(folder: Path, shared: bool = False) -> Iterator[None]:
    """Against other threads and processes. It leaves no file, and ends with its process."""
    if os.name != "posix":
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # closing is not enough if a child has a copy
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
