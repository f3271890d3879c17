"""`fastflow info`: what can run here."""

import platform
from argparse import Namespace

import torch

from fastflow import __version__
from fastflow.backends import BACKENDS, choose
from fastflow.cli.common import pick_device


def run(args: Namespace) -> None:
    print(f"fastflow {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    devices = list(dict.fromkeys([pick_device(None), torch.device("cpu")]))
    for name, backend in BACKENDS.items():
        usable = [device for device in devices if backend.missing(device) is None]
        if usable:
            status = f"{backend.describe(usable[0])}; {', '.join(backend.precisions)}"
            if not backend.verified:
                status += "; only by name, as it is not yet tested on a GPU"
        else:
            status = f"missing: {backend.missing(devices[0])}"
        print(f"{name:<8}{status}")
    for device in devices:
        backend, precision = choose("auto", "auto", device, 2)
        print(f"{'auto':<8}{backend.name} in {precision}, for a model on {device}")
