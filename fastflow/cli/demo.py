"""`fastflow demo`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

SUMMARY = "train on handwritten digits, sample, and write a report"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, help="for the report (default: a new temporary folder)")


def run(args: Namespace) -> None:
    from fastflow.cli import digits

    digits.run(args.out)
