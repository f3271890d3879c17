"""`fastflow trajectories`: a plot of one image's paths from noise to label."""

from argparse import Namespace

from fastflow.common.files import atomic, refuse_existing
from fastflow.inference.trajectories import plot_trajectories, trajectories
from fastflow.model.model import load


def run(args: Namespace) -> None:
    if not args.overwrite:
        refuse_existing(args.out, str(args.out))
    options = {"solver": args.solver, "steps": args.steps, "seed": args.seed}
    paths = [trajectories(load(folder), [args.image], args.n, **options) for folder in args.models]
    figure = plot_trajectories(paths, attribute=args.label)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(args.out) as draft:
        figure.savefig(draft, format=args.out.suffix.lstrip(".") or "png")
