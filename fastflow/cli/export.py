"""`fastflow export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli import common

SUMMARY = "write one ONNX file, checked under ONNX Runtime"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=common.MODEL)
    add("--out", type=Path, required=True, metavar="FILE", help="the .onnx file to write")
    add("--head-only", action="store_true", help="take features and logits, not images")
    add("--images", type=Path, metavar="FOLDER", help="also check the file on these")
    add("--overwrite", action="store_true", help="replace what is at --out")
    common.add_sampling_arguments(parser, backends=False)


def run(args: Namespace) -> None:
    options = common.given(args, "head_only", "images", "overwrite") | common.sampling_options(args)
    done = fastflow.export(fastflow.load(args.model), args.out, **options)
    print(f"wrote {args.out}: {', '.join(done.inputs)} → {', '.join(done.outputs)}")
    print(
        f"Under ONNX Runtime, on {done.images} inputs, probs are within {done.probs_error:.0e} of "
        f"sample's, and {done.close_draws:.1%} of draws within 1e-4."
    )
