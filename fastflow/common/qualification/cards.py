"""Tells which card a device is, and opens it in another process."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

DRIVER_VERSION = Path("/proc/driver/nvidia/version")
COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, whose default is 0
# A check that nobody asked for starts only where it leaves memory for the user's job.
ROOM_BYTES = 3 * 2**30


class Card(NamedTuple):
    kind: str  # what a verdict holds for: the model of card, the driver, torch and cuDNN
    uuid: str
    device: str  # as a process with `environment` knows it
    environment: dict[str, str]


def identify(device: torch.device) -> Card:
    """This makes no CUDA context."""
    if device.type != "cuda":
        return Card(f"{device}, torch {torch.__version__}", device.type, str(device), {})
    gpu: Any = torch.cuda.get_device_properties(device)
    kind = (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
        f"CUDA {_ask_driver('cuDriverGetVersion')}, "
        f"{DRIVER_VERSION.read_text() if DRIVER_VERSION.exists() else ''}, "
        f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    if "MIG" in gpu.name:  # a slice of a card, which only the inherited variable selects
        return Card(kind, str(gpu.uuid), str(device), {})
    # The variable may have changed since CUDA read it, and with it the meaning of an index.
    return Card(kind, str(gpu.uuid), "cuda:0", {"CUDA_VISIBLE_DEVICES": f"GPU-{gpu.uuid}"})


def open_card(name: str, uuid: str, asked: bool) -> torch.device:
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if identify(device).uuid != uuid:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise RuntimeError(f"{name} is another card under CUDA_VISIBLE_DEVICES={visible}")
    # A check outlives its job, and would shut the next one out.
    if not asked and _ask_driver("cuDeviceGetAttribute", COMPUTE_MODE, device.index):
        raise RuntimeError("the card takes one process at a time")
    torch.cuda.set_device(device)
    torch.cuda.synchronize(device)
    if not asked and has_less_than(ROOM_BYTES, device):
        raise RuntimeError(f"the card has less than {ROOM_BYTES >> 30} GiB free")
    return device


def has_less_than(size: int, device: torch.device) -> bool:
    with suppress(RuntimeError):  # after a kernel's fault, every call to CUDA fails
        return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < size
    return False


def _ask_driver(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(answer), *arguments):
        raise RuntimeError(f"{function} failed with error {status}")
    return answer.value
