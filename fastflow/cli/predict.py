"""`fastflow predict`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli import common
from fastflow.cli.common import count, say

SUMMARY = "write a table of labels and probabilities"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=common.MODEL)
    add("inputs", type=Path, nargs="+", metavar="input", help="image files, folders or tables")
    add("--out", type=Path, metavar="FILE", help=".csv, .tsv or .parquet (default: CSV on stdout)")
    add(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="join a running Ray (default: this machine's)",
    )
    add("--workers", type=count, help="processes that read images, or on Ray the workers")
    common.add_sampling_arguments(parser, backends=True)
    common.add_input_arguments(parser)


def run(args: Namespace) -> int:
    from tqdm.auto import tqdm

    if not args.out:
        common.refuse_unused(args, "without --out", "overwrite")
    placement = {"address": args.ray or None, "device": common.named_device(args)}
    ray = args.ray is not None and placement
    with common.loading():
        model = fastflow.load(args.model, device="cpu" if ray else common.pick_device(args))
        predict = fastflow.predict

    def report(error: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            say("error", error)

    shared = common.given(args, "file", "root", "encoding", "overwrite", "workers")
    shared |= {"progress": not args.quiet, "ray": ray, "on_error": report}
    failures = predict(
        model, args.inputs, args.out or sys.stdout, **shared, **common.sampling_options(args)
    )
    if failures:
        say("error", f"{len(failures)} of the images failed, and their rows are empty")
    return 3 if failures else 0
