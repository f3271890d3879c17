"""`fastflow quantize`: adds an int8 classifier to a saved model."""

from argparse import Namespace

from fastflow.cli.common import destination
from fastflow.inference.quantize import quantize
from fastflow.model.model import load


def run(args: Namespace) -> None:
    model = load(args.model)
    out = destination(args, "an int8 form" if model.quantised else None)
    where = {name: getattr(args, name) for name in ("label", "file", "root")}
    moved = quantize(model, args.data, groups=args.group or (), progress=not args.quiet, **where)
    model.save(out, overwrite=True)
    shown = dict.fromkeys(("float32", "int8", "unchanged"), "{:.1%}".format)
    shown["change"] = "{:+.1%}".format
    print("Accuracy, and the share of labels that int8 leaves unchanged:")
    print(moved.to_string(index=False, formatters=shown, na_rep="undefined"))
    print(f"saved to {out}; use it with --precision int8")
