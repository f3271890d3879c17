"""`fastflow trajectories`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastflow
from fastflow.cli.common import count

SUMMARY = "plot an image's paths from noise to label"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="model", help="saved models, one for each panel")
    add("--image", type=Path, required=True, metavar="FILE")
    add("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    add("--label", metavar="ATTRIBUTE", help="default: the model's first")
    add("-n", "--n", type=count, default=20, help="draws (default: 20)")
    add("--solver", default="heun", choices=["euler", "heun"], help="default: heun")
    add("--steps", type=count, default=18, help="default: 18")
    add("--seed", type=int, default=0, help="for the noise (default: 0)")
    add("--overwrite", action="store_true", help="replace what is at --out")


def run(args: Namespace) -> None:
    from fastflow.common.files import atomic, refuse_existing

    if not args.overwrite:
        refuse_existing(args.out, str(args.out))
    options = {"solver": args.solver, "steps": args.steps, "seed": args.seed}
    models = map(fastflow.load, args.models)
    paths = [fastflow.trajectories(model, [args.image], args.n, **options) for model in models]
    figure = fastflow.plot_trajectories(paths, attribute=args.label)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(args.out) as draft:
        figure.savefig(draft, format=args.out.suffix.lstrip(".") or "png")
