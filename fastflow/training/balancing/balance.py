"""`balance`."""

import copy
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from fastflow.audit.groups import Bands, Groups, check_bands
from fastflow.audit.intervals import Changes
from fastflow.common.checks import positive_integer
from fastflow.common.files import Location
from fastflow.common.labels import Attributes, listed, spelling
from fastflow.inference.encoded import EncodedSet
from fastflow.inference.evaluate import audited
from fastflow.inference.job import Job, require_model
from fastflow.inference.labelled import GroupColumns, Observed, group_cells, group_columns, observe
from fastflow.inputs.exports import Reader
from fastflow.inputs.splits import Split
from fastflow.model.model import Model
from fastflow.training.balancing.cells import FOLDS, Cells
from fastflow.training.balancing.correction import Attribute, Refit
from fastflow.training.balancing.inferred import INFERRED, infer_groups
from fastflow.training.balancing.report import BalanceReport
from fastflow.training.balancing.rewrite import correct
from fastflow.training.design import standardise

MIN_CELL = 10
RECORDED = ("images", "worst_before", "worst_after", "accuracy_before", "accuracy_after")


@torch.inference_mode(False)
def balance(
    model: Model,
    data: Any,
    *,
    label: str | Sequence[str] | None = None,
    groups: GroupColumns = (),
    max_price: float | None = None,
    bands: Bands | None = None,
    min_images: int = MIN_CELL,
    file: str | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    split: Split = None,
    seed: int = 0,
    progress: bool = True,
) -> BalanceReport:
    """Refit the reader so that each class in each group counts alike. Prediction needs no groups.

    An attribute changes only if its worst cell gains measurably in cross-validation. A change
    clears the model's thresholds.

    Args:
        data: Labelled images as for `fit`, or (features, logits, labels), that the model was not
            trained on.
        label: The columns of labels. With several attributes, it may name some of them.
        groups: A table's columns, whose intersection is taken, or a dict with each image's value
            of each. With none, two groups are inferred from the features.
        max_price: The most overall accuracy that an attribute may lose: 0.03 is three points.
        bands: Where to cut numeric group columns, such as {"age": [18, 40, 65]}.
        min_images: A smaller cell counts for less, and is never taken for the worst.
        split: For data that has splits: by default val.
        seed: Of the folds.
    """
    attributes = audited(require_model(model), label)
    _check_model(model, attributes)
    if max_price is not None and not (isinstance(max_price, Real) and 0 <= max_price < 1):
        raise ValueError(
            f"max_price is a share from 0 to below 1, such as 0.03 for three points, not "
            f"{max_price!r}"
        )
    max_price = None if max_price is None else float(max_price)  # as the record is JSON
    if positive_integer("min_images", min_images) < FOLDS:
        raise ValueError(f"min_images must be at least {FOLDS}, one image for each fold")
    where: dict[str, Any] = {"file": file, "root": root, "encoding": encoding, "split": split}
    reader = Reader(attributes, label, group_columns(groups), **where)
    source = reader.read(data)
    if set(map(spelling, reader.label)) <= set(map(spelling, attributes)):
        reader.unused.discard("label")  # with no table, it still picks attributes
    reader.refuse_unused()
    columns = group_cells(source, groups)
    check_bands(bands or {}, columns)

    job = Job(model, seed=seed)
    job.precision = job.precision.exact()
    seen = observe(job, source, progress=progress, attributes=attributes)
    seen.check_groups(columns)
    usable, result = _usable(model, seen), seen.result(job)
    log_probs = model.head.log_prior(seen.anchor.to(model.head.temperature.device)).float().cpu()
    anchors = dict(zip(model.attributes, log_probs.split(model.space.sizes, dim=1), strict=True))
    encoded = EncodedSet(seen.features[None], seen.logits[None], seen.labels, seen.digests)
    scaling = standardise(encoded, ())

    problems = []  # all are checked before any takes its time
    for attribute, column, labels in zip(attributes, reader.label, seen.labels.T, strict=True):
        rows = np.flatnonzero(usable & (labels >= 0).numpy())
        truth = labels[rows].numpy()
        _check_classes(attribute, attributes[attribute], truth)
        if columns:
            known = {name: [own[row] for row in rows] for name, own in columns.items()}
            codes, names = _code(Groups(known, len(rows), column, bands))
        else:
            inputs = (seen.features[rows] - scaling.mean) / scaling.deviation
            codes, names = infer_groups(inputs, anchors[attribute][rows]), INFERRED
        if (cells := Cells(truth, codes, min_images)).judged.sum() < 2:
            raise ValueError(
                f"fewer than two cells of {attribute!r} have {min_images} images: add images, or "
                "use fewer groups"
            )
        problems.append((attribute, rows, cells, names))

    head, summary, table = copy.deepcopy(model.head), [], []
    for attribute, rows, cells, names in tqdm(problems, "balance", disable=not progress):
        right = result[attribute].labels.cpu().numpy()[rows] == cells.labels
        given = Attribute(seen.features[rows], scaling, anchors[attribute][rows], right, cells)
        refit = Refit(given, max_price, not columns, seed)
        found, rates = _judge(given, refit.held_out(), max_price)
        summary.append({"attribute": attribute} | found)
        about = {
            "attribute": attribute,
            "class": [attributes[attribute][k] for k in cells.keys[:, 0]],
            "group": [names[k] for k in cells.keys[:, 1]],
        }
        table.append(pd.DataFrame(about | {"images": cells.sizes, "small": ~cells.judged} | rates))
        if found["outcome"] == "balanced":
            record = {"groups": [*map(str, columns)] or "inferred", "max_price": max_price}
            record |= {name: round(found[name], 4) for name in RECORDED}
            index = list(model.attributes).index(attribute)
            correct(head, index, refit.correction(), {attribute: record})

    report = BalanceReport(pd.DataFrame(summary), pd.concat(table, ignore_index=True), not columns)
    if report.changed:
        model.head.load_state_dict(head.state_dict())
        model.remember(seen.digests[:0], seen.digests[torch.from_numpy(usable)])
        if model.calibration:
            warnings.warn("balance has cleared the thresholds: calibrate again", stacklevel=3)
        model.calibration = None
    return report


def _judge(
    given: Attribute, after: np.ndarray, max_price: float | None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """One attribute's summary, and its cells' accuracies."""
    cells, before, log_probs = given.cells, given.right, given.log_probs
    control = (log_probs.numpy() - np.log(np.bincount(cells.labels))).argmax(axis=1) == cells.labels
    systems = {"before": before, "control": control, "after": after}
    counts = (before & ~after).sum(), (after & ~before).sum(), len(before)
    gain, price = cells.gain(before, after), Changes(*map(np.asarray, counts)).interval()
    outcome = "balanced" if gain.low > 0 else "no gain"
    if outcome == "balanced" and max_price is not None and price.value > max_price:
        outcome = "too dear"
    found: dict[str, Any] = {"outcome": outcome, "images": len(before)}
    found |= {f"worst_{name}": cells.worst(right) for name, right in systems.items()}
    found |= {f"accuracy_{name}": float(right.mean()) for name, right in systems.items()}
    found |= {k: float(v) for k, v in (gain.columns("gain") | price.columns("price")).items()}
    rates = {name: cells.rates(right).value for name, right in systems.items()}
    return found, rates


def _check_model(model: Model, attributes: Attributes) -> None:
    if not (model.method.anchored and model.conditioning == "both"):
        raise ValueError(
            'balance refits the reader, and only an anchored head with conditioning="both" has one'
        )
    if done := [name for name in attributes if name in model.head.balanced]:
        raise ValueError(
            f"the model is already balanced for {listed(done)}: start from the model as it was "
            "before, or fit it again"
        )


def _check_classes(attribute: str, classes: Sequence[str], labels: np.ndarray) -> None:
    counts = np.bincount(labels, minlength=len(classes))
    if absent := [name for name, count in zip(classes, counts, strict=True) if not count]:
        raise ValueError(
            f"no image's {attribute!r} is {listed(absent)}, so a balanced model would never answer "
            "that: balance needs images of every class"
        )


def _usable(model: Model, seen: Observed) -> np.ndarray:
    """Not training images, whose errors are not the real ones, nor copies, which cross folds."""
    used = seen.used(model, ["train"], "balance needs", stacklevel=4)
    first = ~pd.Series(seen.digests.numpy()).duplicated().to_numpy()
    if not first.all():
        warnings.warn(f"{(~first).sum()} images repeat others, and are left out", stacklevel=4)
    return first & ~used


def _code(groups: Groups) -> tuple[np.ndarray, Sequence[str]]:
    """Each image's group in the intersection of all columns but the label's, and their names."""
    grouping = groups.without_label(groups.finest)
    codes = np.zeros(len(groups.strata), int)
    for code, (_, strata) in enumerate(groups.members(grouping)):
        codes[strata] = code
    return codes[groups.stratum], groups.describe(grouping)["name"]
