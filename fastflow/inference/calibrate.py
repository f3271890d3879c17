"""`calibrate`: sets a model's thresholds for rejection."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastflow.common import thresholds
from fastflow.common.files import Location
from fastflow.common.thresholds import COVERAGE, Calibration
from fastflow.inference.digests import MAX_SHARED
from fastflow.inference.job import Job, require_model
from fastflow.inference.labelled import observe
from fastflow.inputs.exports import Reader
from fastflow.inputs.splits import Split
from fastflow.model.model import Model
from fastflow.sampler.options import Options
from fastflow.sampler.scores import FROM_DRAWS, check_score

DELTA = 0.05


def calibrate(
    model: Model,
    data: Any,
    *,
    label: str | Sequence[str] | None = None,
    file: str | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    split: Split = None,
    coverage: float | None = None,
    risk: float | None = None,
    delta: float | None = None,
    score: str = "confidence",
    n: int = 100,
    solver: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    progress: bool = True,
) -> Calibration:
    """Set the threshold behind `result.accepted`, one for each attribute.

    Args:
        data: Labelled images as for `fit`, or (features, logits, labels).
        split: For data that has splits: by default val.
        coverage: The share of images to accept: 0.94 unless `risk` is given.
        risk, delta: With probability 1 − `delta`, at most `risk` of the accepted predictions on
            images like these are wrong. That holds overall, not for each group, and needs data
            that `fit` did not use. `delta` is 0.05 by default.
        score: "confidence", "entropy", "votes", "interval" or "ttest".
        n, solver, steps, seed: How to sample. They become the model's defaults. The solver is the
            model's own, or for a score that needs draws "multirate" ("heun" without an anchor).
        precision: The head's. The classifier runs in float32, so the threshold holds in every one.
    """
    check_score(score)
    if risk is not None and coverage is not None:
        raise ValueError("give coverage or risk, not both")
    if risk is None and delta is not None:
        raise ValueError("delta has no effect without risk")
    delta = DELTA if delta is None else delta
    target = {"risk": risk, "delta": delta} if risk is not None else {}
    target = target or {"coverage": COVERAGE if coverage is None else coverage}
    for name, value in target.items():
        if not (0 < value < 1 or (name, value) == ("coverage", 1)):
            raise ValueError(f"{name} must lie between 0 and 1, not {value!r}")
    method = require_model(model).method
    solver = solver or (method.draws_solver if score in FROM_DRAWS else None)
    # Not the options of an earlier calibration, which `Job` would start from.
    options = Options.resolve(model.default_solver, None, n, solver, steps, seed)
    job = Job(model, *options, precision=precision)
    job.precision = job.precision.exact()

    reader = Reader(model.attributes, label, file=file, root=root, encoding=encoding, split=split)
    data = reader.read(data)
    reader.refuse_unused()
    seen = observe(job, data, progress=progress)
    # val is fair for a coverage, which uses no label. Training images look surer than new ones.
    used = seen.among(model, ["train", "val"] if risk is not None else ["train"])
    if used.any():
        message = f"{used.sum()} of these {len(used)} images were used by fit"
        if used.mean() > MAX_SHARED:
            sets = "train or val" if risk else "train"
            raise ValueError(
                f"{message}: a {next(iter(target))} needs images that were not in {sets}"
            )
        warnings.warn(f"{message}, and are left out", stacklevel=2)

    result = seen.result(job, score)
    scores = result.score(score).reshape(len(used), -1).double().cpu().numpy()
    wrong = (result.labels.reshape(len(used), -1).cpu() != seen.labels).numpy()
    found, counts, rates = [], [], []
    for i, attribute in enumerate(model.attributes):
        rows = ~used & ((seen.labels[:, i] >= 0).numpy() | (risk is None))
        own = scores[rows, i]
        try:
            if np.isnan(own).any():
                raise ValueError("some scores are NaN, as the head overflowed")
            if risk is None:
                found.append(float(thresholds.for_coverage(own, target["coverage"])))
            else:
                found.append(thresholds.for_risk(own, wrong[rows, i], risk, delta))
        except ValueError as error:
            raise ValueError(f"for {attribute!r}, {error}") from None
        counts.append(len(own))
        rates.append(float((own > found[-1]).mean()))
        if risk is None and rates[-1] > target["coverage"] + max(0.02, 1 / len(own)):
            tied = f"many images share one {score} score for {attribute!r}"
            warnings.warn(f"{tied}, so the threshold accepts {rates[-1]:.1%}", stacklevel=2)
    kept = [None if threshold == -math.inf else threshold for threshold in found]
    model.calibration = Calibration(
        score, kept, options._asdict(), target, counts, rates, job.digests()
    )
    return model.calibration
