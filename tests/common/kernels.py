"""A made-up kernel with a choice of faults, for a check's child to run."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch

from fastflow.common.qualification import Check
from fastflow.common.qualification.trials import Trial


def check(fault, folder, **options):
    return Check(f"kernel {fault}", f"{__name__}:trials", arguments=(fault, str(folder)), **options)


def starts(folder):
    """The process id of each child so far, and of its supervisor."""
    log = Path(folder, "starts")
    lines = log.read_text().splitlines() if log.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def trials(device, fault, folder):
    with Path(folder, "starts").open("a") as log:
        print(os.getpid(), os.getppid(), file=log)
    print("[true, 0, [], null]", flush=True)  # what a library prints is no verdict
    while Path(folder, "gate").exists():
        time.sleep(0.02)
    exact = torch.linspace(0, 1, 1000, dtype=torch.float64)

    def run():
        answer = exact.float()
        match fault:
            case "hangs":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                ctypes.PyDLL(None).sleep(60)  # holding Python's lock, as deaf as a driver
            case "crashes":
                ctypes.string_at(0)
            case "exits":
                os._exit(3)
            case "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "raises":
                raise RuntimeError("an illegal memory access\nwas encountered")
            case "lacks memory":
                raise torch.OutOfMemoryError("tried to allocate 2 GiB")
            case "is wrong":
                answer[-1] += 0.01
            case "gives NaN":
                answer[-1] = torch.nan
            case "is short":
                answer = answer[:1]
            case "varies":
                answer += 1e-5 * torch.rand(())
            case "is slower":
                time.sleep(0.01)
            case "follows a file" if Path(folder, "full").exists():
                raise MemoryError
            case "follows a file" if Path(folder, "broken").exists():
                answer += 1
            case "looks around":
                assert folder not in sys.path and not {"", "."} & {*sys.path}
        return [exact.float(), answer]

    yield Trial("a small job", run, [exact, exact], 1e-4, lambda: time.sleep(0.002))
