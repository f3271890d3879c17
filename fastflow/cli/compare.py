"""`fastflow compare`."""

from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path
from typing import Any

import fastflow
from fastflow.cli import common, evaluate

SUMMARY = "set models or tables of predictions side by side, with paired intervals"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    summary = "models' folders or tables, each as PATH or NAME=PATH; the first is the baseline"
    add("systems", nargs="+", metavar="SYSTEM", help=summary)
    summary = "a labelled data set; tables may hold their own labels"
    add("--data", type=Path, action="append", default=[], help=summary)
    evaluate.add_audit_arguments(parser)


def run(args: Namespace) -> int:
    from fastflow.audit.pages import check_destination
    from fastflow.audit.predictions import is_table

    options = evaluate.audit_options(args) | common.sampling_options(args)
    options |= common.given(args, "prediction", "probability", "root")
    if len(args.label or []) > 1 or len(args.positive or []) > 1:
        raise ValueError("compare takes one --label and one --positive at most")
    options |= {name: own[0] for name, own in common.given(args, "label", "positive").items()}
    systems: dict[str, Any] = _named(args.systems)
    inputs: list[Any] = [own for own in systems.values() if is_table(own)]
    if len(inputs) == len(systems):
        common.refuse_unused(args, "on tables of predictions", "device")
    for name, own in systems.items():
        if not is_table(own):
            systems[name] = fastflow.load(own, device=common.pick_device(args))
            inputs += systems[name].files
    if args.out:
        models = not all(map(is_table, systems.values()))
        check_destination(
            args.out,
            args.overwrite,
            lambda: chain(inputs, evaluate.data_files(args) if models else args.data),
        )
    report = fastflow.compare(systems, args.data or None, progress=not args.quiet, **options)
    return evaluate.finish(args, report)


def _named(given: list[str]) -> dict[str, str]:
    """A system is called after its file, or by its whole path where two share that name."""
    short = [Path(text).name for text in given]
    named = {}
    for text, name in zip(given, short, strict=True):
        name, path = name if short.count(name) == 1 else text, text
        if "=" in text and not Path(text).exists():
            name, path = text.split("=", 1)
        if name in named:
            raise ValueError(f"{name!r} is given twice: tell the two apart as NAME=PATH")
        named[name] = path
    return named
