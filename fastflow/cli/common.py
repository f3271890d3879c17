"""The options that several commands share, and what they mean."""

import gc
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from fastflow.model.model import Model

MODEL = "a saved model's folder, or hf://owner/name on the Hub"
DATA = "a label table, or a folder with one subfolder per class"


class Once(Action):
    """For an option that other commands let one repeat, where a repeat would hide the first."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: Any = None
    ) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{flag} can be given only once here")
        setattr(args, self.dest, value)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def say(kind: str, message: object) -> None:
    """One line on standard error."""
    print(f"fastflow: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


@contextmanager
def loading() -> Iterator[None]:
    """For importing torch and opening a model, which make many objects and little garbage.

    The collector would go through them again and again, for a fifth of that time.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # these two make all objects old, and look at none
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def add_encoding_argument(parser: ArgumentParser) -> None:
    summary = "of a text table, such as cp932 (default: UTF-8, or else Windows-1252)"
    parser.add_argument("--encoding", help=summary)


def add_split_argument(parser: ArgumentParser, default: str) -> None:
    summary = f"the split to use, or all (default: {default})"
    parser.add_argument("--split", action="append", metavar="NAME", help=summary)


def add_input_arguments(parser: ArgumentParser, device: bool = True) -> None:
    add = parser.add_argument
    add("--file", metavar="COLUMN", help="a table's column of image files, if not file or path")
    add("--root", type=Path, metavar="FOLDER", help="where its paths start (default: its folder)")
    add_encoding_argument(parser)
    if device:
        add("--device", help="cpu, cuda or cuda:1 (default: cuda if there is one)")
    add("--overwrite", action="store_true", help="replace what is at --out")
    add("--quiet", action="store_true", help="show no progress bars")


def add_sampling_arguments(parser: ArgumentParser, backends: bool) -> None:
    add = parser.add_argument_group(
        "sampling", "A calibrated model has its own defaults."
    ).add_argument
    add("-n", "--n", type=count, help="draws for each image (default: 100)")
    add("--solver", help="single, euler, heun, multirate or dopri5 (default: the method's own)")
    add("--steps", type=count, help="default: 18, or for multirate 6 evaluations of the UNet")
    add("--seed", type=int, help="for the noise (default: 0)")
    if backends:
        add("--backend", help="auto (the default), torch, cpu, triton or cuda")
        add("--precision", help="auto (the default), float32, half, float64 or int8")


def given(args: Namespace, *names: str, **renamed: str) -> dict[str, Any]:
    """Those of these options that have a value, so that the others keep Python's defaults."""
    flags = {name: name for name in names} | renamed
    values = {name: getattr(args, flag, None) for name, flag in flags.items()}
    return {name: value for name, value in values.items() if value is not None}


def sampling_options(args: Namespace) -> dict[str, Any]:
    return given(args, "n", "solver", "steps", "seed", "backend", "precision")


def default_device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def named_device(args: Namespace) -> str | None:
    """--device, or else the CPU for the options that run nowhere else."""
    options = sampling_options(args)
    needs_cpu = options.get("precision") == "int8" or options.get("backend") == "cpu"
    return args.device or ("cpu" if needs_cpu else None)


def pick_device(args: Namespace) -> "torch.device":
    import torch

    device = torch.device(named_device(args) or default_device())
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {device}: torch finds no such GPU")
    return device


def refuse_unused(args: Namespace, reason: str, *names: str) -> None:
    for name, value in given(args, *names).items():
        if value is not False:
            raise ValueError(f"--{name.replace('_', '-')} has no effect {reason}")


def save_in(args: Namespace, model: "Model", taken: str | None) -> Callable[[], Path]:
    """Check now where a command that adds to a model will save it, and return what saves it.

    `taken` is what it would replace in place.
    """
    from fastflow.common.files import check_output
    from fastflow.model import hub
    from fastflow.model.format import CONFIG, check_destination

    if not args.out and hub.repository(args.model):
        raise ValueError(f"{args.model} is on the Hub: name a folder to save it in with --out")
    if not args.out and taken and not args.overwrite:
        raise FileExistsError(f"{args.model} has {taken}: pass --overwrite to replace it")
    out, overwrite = args.out or Path(args.model), args.overwrite or not args.out
    check_destination(out, overwrite)
    in_place = out.resolve() == Path(args.model).resolve()
    check_output(out / CONFIG, inputs=[args.data, *([] if in_place else model.files)])

    def save() -> Path:
        model.save(out, overwrite=overwrite, unless_changed=True)
        return out

    return save
