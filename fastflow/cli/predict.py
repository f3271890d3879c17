"""`fastflow predict`: from image files to a table of labels and probabilities."""

import sys
from argparse import Namespace

from tqdm.auto import tqdm

from fastflow.bulk.predict import predict
from fastflow.cli.common import pick_device, sampling_options
from fastflow.cli.main import say
from fastflow.model.model import load


def run(args: Namespace) -> int:
    ray = {"address": args.ray or None, "device": args.device} if args.ray is not None else False
    model = load(args.model, device="cpu" if ray else pick_device(args.device))

    def report(error: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            say("error", error)

    shared = {name: getattr(args, name) for name in ("file", "root", "overwrite", "workers")}
    shared |= {"progress": not args.quiet, "ray": ray, "on_error": report}
    failures = predict(
        model, args.inputs, args.out or sys.stdout, **shared, **sampling_options(args)
    )
    if failures:
        say("error", f"{len(failures)} of the images failed, and their rows are empty")
    return 3 if failures else 0
