"""`fastflow trajectories`."""

from argparse import ArgumentParser, Namespace
from io import BytesIO
from pathlib import Path

import fastflow
from fastflow.cli.common import Once, count

SUMMARY = "plot an image's paths from noise to label"
SUFFIXES = (
    ".png",
    ".svg",
    ".svgz",
    ".pdf",
    ".jpg",
    ".jpeg",
    ".webp",
    ".tif",
    ".tiff",
    ".eps",
    ".ps",
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="model", help="saved models, one for each panel")
    add("--image", type=Path, required=True, metavar="FILE")
    add("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    add("--label", action=Once, metavar="ATTRIBUTE", help="default: the model's first")
    add("-n", "--n", type=count, default=20, help="draws (default: 20)")
    add("--solver", default="heun", choices=["euler", "heun", "multirate"], help="default: heun")
    add("--steps", type=count, help="default: 18, or for multirate 6 evaluations of the UNet")
    add("--seed", type=int, default=0, help="for the noise (default: 0)")
    add("--overwrite", action="store_true", help="replace what is at --out")


def run(args: Namespace) -> None:
    from fastflow.common.files import atomic, check_output, check_suffix

    models = list(map(fastflow.load, args.models))
    read = [args.image, *(path for model in models for path in model.files)]
    check_output(args.out, args.overwrite, read)
    suffix = check_suffix(args.out, SUFFIXES)
    options = {"solver": args.solver, "steps": args.steps, "seed": args.seed}
    paths = [fastflow.trajectories(model, [args.image], args.n, **options) for model in models]
    figure = fastflow.plot_trajectories(paths, attribute=args.label)
    # In memory first, as Pillow's JPEG writer does not notice that a full disk cut it short.
    figure.savefig(plot := BytesIO(), format=suffix[1:])
    with atomic(args.out, args.overwrite) as draft:
        draft.write_bytes(plot.getvalue())
