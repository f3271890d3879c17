"""What several commands share."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastflow.common.metrics import aurc, distinct_bins
from fastflow.inference.encoded import EncodedSet
from fastflow.inference.sample import sample_features
from fastflow.model import hub
from fastflow.model.format import check_destination
from fastflow.model.model import Model


def pick_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {name}: torch finds no such GPU")
    return device


def destination(args: Namespace, taken: str | None) -> Path:
    """Where a command that adds to a model saves it. `taken` is what it would replace in place."""
    if args.out:
        check_destination(args.out, args.overwrite)
        return args.out
    if hub.repository(args.model):
        raise ValueError(f"{args.model} is on the Hub: name a folder to save it in with --out")
    if taken and not args.overwrite:
        raise FileExistsError(f"{args.model} has {taken}: pass --overwrite to replace it")
    return Path(args.model)


def sampling_options(args: Namespace) -> dict[str, Any]:
    names = ("n", "solver", "steps", "seed", "backend", "precision")
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def print_comparison(model: Model, data: EncodedSet, title: str) -> None:
    """The head's scores beside those of the classifier's own softmax."""
    features, logits = data.features[0], data.logits[0]
    head = sample_features(model, features, logits, keep_draws=False).probs.cpu()
    rows: Mapping[str, Tensor] = {"classifier": model.space.softmax(logits.double()), "head": head}
    for i, attribute in enumerate(model.attributes):
        known = data.labels[:, i] >= 0
        print(f"{f'{attribute}, on {int(known.sum())} {title}':<40}{'accuracy':>9}{'AURC':>8}")
        for name, probs in rows.items():
            confidence, guess = probs.split(model.space.sizes, dim=1)[i][known].max(dim=1)
            correct = guess == data.labels[known, i]
            count, _, right = distinct_bins(confidence.numpy(), correct.numpy())
            print(f"  {name:<38}{correct.float().mean():>9.1%}{float(aurc(count, right)):>8.2%}")
