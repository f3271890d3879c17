"""Parses the command line, runs the command, and turns its errors into one line.

A command is a module with `SUMMARY`, `add_arguments(parser)` and `run(args)`. It imports torch and
other heavy libraries only inside `run`, so that `--help` does not wait for them.
"""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from fastflow import __version__
from fastflow.cli.common import say

COMMANDS = (
    "demo",
    "train",
    "predict",
    "calibrate",
    "evaluate",
    "compare",
    "balance",
    "trajectories",
    "quantize",
    "export",
    "faircal",
    "info",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(prog="fastflow", description="Label samples for any image classifier.")
    parser.add_argument("--version", action="version", version=f"fastflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"fastflow.cli.{name}")
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if argv is None:  # the process is ours, and need not take torch apart object by object
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("note", message)
            warnings.filterwarnings("always", category=UserWarning, module="fastflow")
            return args.run(args) or 0
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("FASTFLOW_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename:
            say("error", f"{error.filename}: {error.strerror}")
        else:
            say("error", str(error) or repr(error))
        return 1
