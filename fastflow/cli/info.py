"""`fastflow info`."""

from __future__ import annotations

import platform
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from fastflow import __version__
from fastflow.cli import common

if TYPE_CHECKING:
    import torch

    from fastflow.common.qualification import Check
    from fastflow.common.qualification.verdicts import Verdict

SUMMARY = "list the backends, say why one is missing, and check the GPU's kernels"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="run every kernel's check on the GPU afresh, and exit with 1 unless all pass",
    )


def run(args: Namespace) -> int:
    import torch

    from fastflow.backends import AUTO, BACKENDS, CHECKS
    from fastflow.common import qualification

    print(f"fastflow {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    devices = list(dict.fromkeys([common.default_device(), torch.device("cpu")]))
    for name, backend in BACKENDS.items():
        usable = [device for device in devices if backend.missing(device) is None]
        if usable:
            status = f"{backend.describe(usable[0])}; {', '.join(backend.precisions)}"
            status += "" if backend in AUTO else "; only by name"
        else:
            status = f"missing: {backend.missing(devices[0])}"
        print(f"{name:<8}{status}", flush=True)

    checks, passed = _checks(devices[0]), set()
    if args.check and not checks:
        raise ValueError("there is nothing to check: torch finds no GPU")
    for check in checks:
        print(f"{'check':<8}{check.name}: ", end="", flush=True)
        verdict = (qualification.run if args.check else qualification.cached)(check, devices[0])
        _print_verdict(verdict, args.check)
        if verdict and verdict.passed:
            passed.add((check, devices[0]))

    # `choose` would start the checks that have no verdict.
    for device in devices:
        for backend in (b for b in AUTO if b.missing(device) is None):
            precision = backend.precisions[0]
            if backend not in CHECKS or (CHECKS[backend][precision], device) in passed:
                print(f"{'auto':<8}{backend.name} in {precision}, for a model on {device}")
                break
    return int(args.check and len(passed) < len(checks))


def _checks(device: torch.device) -> list[Check]:
    """Those that can run on the device."""
    from fastflow.backends import CHECKS, Triton

    if device.type != "cuda":
        return []
    from fastflow.engines.cudnn.qualify import ENGINE, STEM

    heads = [c for b, own in CHECKS.items() if not b.missing(device) for c in own.values()]
    return [*heads, ENGINE] if Triton.missing(device) else [*heads, ENGINE, STEM]


def _print_verdict(verdict: Verdict | None, measurements: bool) -> None:
    if verdict is None:
        print("not checked yet (it is on first use, or with --check)")
        return
    failed = "failed" if verdict.expires is None else "failed for now"
    print("passed" if verdict.passed else f"{failed}: {verdict.reason}")
    for row in verdict.measurements if measurements else ():
        line = f"{'':<10}{row.job:<50} error {row.error:.1e} (limit {row.tolerance:.0e})"
        if row.seconds and row.replaced_seconds:
            line += f", {1e3 * row.seconds:.3g} ms against {1e3 * row.replaced_seconds:.3g}"
        print(line)
