"""`fastflow export`: a saved model as one ONNX file."""

from argparse import Namespace

from fastflow.cli.common import sampling_options
from fastflow.integrations.onnx import export
from fastflow.model.model import load


def run(args: Namespace) -> None:
    options = {"head_only": args.head_only, "images": args.images, "overwrite": args.overwrite}
    done = export(load(args.model), args.out, **options, **sampling_options(args))
    print(f"wrote {args.out}: {', '.join(done.inputs)} → {', '.join(done.outputs)}")
    print(
        f"Under ONNX Runtime, on {done.images} inputs, probs are within {done.probs_error:.0e} of "
        f"sample's, and {done.close_draws:.1%} of draws within 1e-4."
    )
