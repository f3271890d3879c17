"""Qualifies a kernel on the user's own card, in other processes, and remembers the verdict.

The caller starts `supervisor`, which may outlive it, and which starts and watches `trials`.
The supervisor imports this module, so torch is imported only where it is needed.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fastflow.common.files import cache_folder
from fastflow.common.locks import Lock
from fastflow.common.qualification.verdicts import Verdict, read

if TYPE_CHECKING:
    import torch

# Without -P, the current folder would come first in a child's path.
PYTHON = (sys.executable, "-P", "-W", "ignore", "-m")
# They change a kernel's times and errors, and the verdict must hold for runs without them.
UNSET = ("CUDA_LAUNCH_BLOCKING", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
START_SECONDS = 300  # for a child to import torch and open the card


@dataclass(frozen=True, eq=False)
class Check:
    name: str
    function: str  # "module:function", which takes a device and `arguments`, and yields `Trial`s
    sources: tuple[str, ...] = ()  # the modules and packages whose files key the verdict
    arguments: tuple[str, ...] = ()
    timeout: int = 300  # seconds for each job, with its compilation


class Order(NamedTuple):
    """What the child processes are told."""

    function: str
    arguments: tuple[str, ...]
    timeout: int
    path: str  # of the verdict
    device: str
    uuid: str
    caller: int  # its process id
    afresh: bool


_verdicts: dict[tuple[Check, torch.device], Verdict] = {}
_running: dict[tuple[Check, torch.device], threading.Thread] = {}
_warned: set[tuple[Check, torch.device]] = set()
_lock = Lock()


def passed(check: Check, device: torch.device, *, wait: bool = False) -> bool:
    """Whether the kernel may be used. If that is unknown, the check starts in the background."""
    found = verdict(check, device, wait)
    if found is None:
        return False
    if not found.passed and (check, device) not in _warned:
        _warned.add((check, device))
        warnings.warn(
            f"{check.name} is not used on {device}, where a slower path runs: {found.reason}. "
            "`fastflow info --check` checks it again.",
            stacklevel=1,
        )
    return found.passed


def verdict(check: Check, device: torch.device, wait: bool = False) -> Verdict | None:
    """The verdict, or None while the check runs. It starts the check if need be."""
    key = check, _indexed(device)
    found = _verdicts.get(key)
    if found is not None and found.current:
        return found
    with _lock:
        found, thread = _verdicts.get(key), _running.get(key)
        if not (found and found.current) and not (thread and thread.is_alive()):
            _verdicts.pop(key, None)
            thread = _start(*key, afresh=False)
    if wait and thread:
        thread.join()
    return _verdicts.get(key)


def cached(check: Check, device: torch.device) -> Verdict | None:
    """The verdict on disk. This starts nothing."""
    try:
        return read(Path(_order(check, _indexed(device), False)[0].path))
    except (OSError, RuntimeError) as error:
        return _not_started(error)


def run(check: Check, device: torch.device) -> Verdict:
    """Check afresh, and wait for the verdict."""
    key = check, _indexed(device)
    if thread := _start(*key, afresh=True):
        thread.join()
    return _verdicts[key]


def _indexed(device: torch.device) -> torch.device:
    if device.index is not None or device.type != "cuda":
        return device
    import torch

    return torch.device("cuda", torch.cuda.current_device())


def _start(check: Check, device: torch.device, afresh: bool) -> threading.Thread | None:
    """The thread that will fill in `_verdicts`, unless that is done."""
    key = check, device
    try:
        order, environment = _order(check, device, afresh)
        if not afresh and (found := read(Path(order.path))):
            _verdicts[key] = found
            return None
        if getattr(sys, "frozen", False):
            raise RuntimeError("a frozen program has no Python to start")
        # It shares no stream with the caller, which a shell would wait for, and no Ctrl-C.
        supervisor = subprocess.Popen(
            [*PYTHON, f"{__name__}.supervisor", json.dumps(order)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd=os.sep,
            env=_environment() | environment,
            start_new_session=True,
        )
    except (OSError, RuntimeError) as error:
        _verdicts[key] = _not_started(error)
        return None

    def collect() -> None:
        try:
            _verdicts[key] = Verdict.parse(supervisor.communicate()[0].splitlines()[-1])
        except (IndexError, TypeError, ValueError):
            _verdicts[key] = Verdict.for_now("its check was stopped")

    _running[key] = thread = threading.Thread(target=collect, name=check.name, daemon=True)
    thread.start()
    return thread


def _not_started(error: Exception) -> Verdict:
    return Verdict.for_now(f"its check could not start ({error})")


def _order(check: Check, device: torch.device, afresh: bool) -> tuple[Order, dict[str, str]]:
    """With the variables that select the card."""
    from fastflow.common.qualification.cards import identify

    card, job = identify(device), (check.function, check.arguments)
    digest = hashlib.sha256(repr((job, card.kind, os.environ.get("TRITON_INTERPRET"))).encode())
    for name in (__name__, check.function.partition(":")[0], *check.sources):
        for file in _files(name):
            digest.update(file.read_bytes())
    path = cache_folder("checks").absolute() / f"{digest.hexdigest()[:32]}.json"
    order = Order(*job, check.timeout, str(path), card.device, card.uuid, os.getpid(), afresh)
    return order, card.environment | {"FASTFLOW_CACHE": str(path.parents[1])}


def _files(name: str) -> list[Path]:
    """A module's file, or those at the top of a package. Triton's hold its version."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        return []
    origin = Path(spec.origin)
    if spec.submodule_search_locations is None:
        return [origin]
    return sorted(p for p in origin.parent.iterdir() if p.suffix in (".py", ".cu", ".cuh"))


def _environment() -> dict[str, str]:
    """The caller's, with its path. The current folder stays only if fastflow is from there."""
    here, home = Path.cwd(), Path(__file__).resolve().parents[3]
    folders = [Path(entry).resolve() for entry in sys.path]
    path = os.pathsep.join(str(folder) for folder in folders if folder != here or folder == home)
    inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
    return inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
