"""A gender model moved to CelebA with few labels: `python -m bench.shift MODEL CELEBA`."""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import fastflow
from bench.study.tasks import GENDER, celeba
from bench.tables import markdown
from fastflow.inference.encoded import taps_of
from fastflow.inputs.datasets import LabelledImages
from fastflow.training.budget import affordable
from fastflow.training.design import all_rows, inputs
from fastflow.training.features import encode
from fastflow.training.head_trainer import train_head
from fastflow.training.settings import Settings

SIZES = ((60, 30), (300, 100), (1000, 300))  # of train and val
IMAGES = 2000  # to draw those from, and to test on


def part(data, rows):
    by_view = {name: getattr(data, name)[:, rows] for name in ("features", "logits", "pooled")}
    return replace(data, labels=data.labels[rows], **by_view)


def aurc(probs: torch.Tensor, labels: torch.Tensor) -> float:
    confidence, answers = probs.max(dim=1)
    wrong = (answers != labels[:, 0])[confidence.argsort(descending=True)]
    return (wrong.cumsum(0) / torch.arange(1, len(wrong) + 1)).mean().item()


@torch.no_grad()
def change(model, test) -> float:
    """In AURC, from the classifier's."""
    features = inputs(test, model.head.reader_taps, all_rows(test))
    ours = fastflow.sample_features(model, features, test.logits[0], keep_draws=False).probs
    return aurc(ours, test.labels) / aurc(model.head.log_prior(test.logits[0]), test.labels) - 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.shift", description=__doc__)
    parser.add_argument("model", help="whose classifier tells Female from Male")
    parser.add_argument("celeba", type=Path, help="as for the study")
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    saved, settings = fastflow.load(args.model), Settings(progress=False)
    blank = fastflow.Model(saved.classifier, GENDER, preprocess=saved.preprocess)
    taps, _ = affordable(blank, taps_of(blank, None), IMAGES, IMAGES, settings)

    def encoded(table: pd.DataFrame, views: int):
        table = table.head(IMAGES).assign(gender=table.Male.map({"no": "Female", "yes": "Male"}))
        return encode(blank, LabelledImages(table, GENDER), settings, taps=taps, views=views)

    tables, rows = celeba(args.celeba).tables, []
    pool, test = encoded(tables["train"], 2), encoded(tables["test"], 1)
    for sizes in SIZES:
        changes = []
        for seed in range(args.seeds):
            order = torch.randperm(IMAGES, generator=torch.Generator().manual_seed(seed))
            train, val = (part(pool, own) for own in order[: sum(sizes)].split(sizes))
            val = replace(val, features=val.features[:1], logits=val.logits[:1])
            model = copy.deepcopy(blank)
            report = train_head(model, train, val, replace(settings, seed=seed), warn=False)
            changes.append((change(model, test), report.improved))
        found, kept = np.array(changes).T
        cells = (f"{value:+.0%}" for value in (found.mean(), found.min(), found.max()))
        rows.append([*map(str, sizes), f"{kept.sum():.0f} of {args.seeds}", *cells])
    print(markdown(["Train", "Val", "Head kept", "Mean change in AURC", "Best", "Worst"], rows))


if __name__ == "__main__":
    main()
