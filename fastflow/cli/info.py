"""`fastflow info`."""

import platform
from argparse import ArgumentParser, Namespace

from fastflow import __version__
from fastflow.cli import common

SUMMARY = "list the backends, and say why one is missing"


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> None:
    import torch

    from fastflow.backends import BACKENDS, choose

    print(f"fastflow {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    devices = list(dict.fromkeys([common.default_device(), torch.device("cpu")]))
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
