"""`calibrate`: sets a model's thresholds for rejection and for prediction sets."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastflow.common import thresholds
from fastflow.common.files import Location
from fastflow.common.labels import listed
from fastflow.common.thresholds import COVERAGE, Calibration
from fastflow.common.weight_cache import weight_cache
from fastflow.inference import familiar
from fastflow.inference.job import Job, require_model
from fastflow.inference.labelled import (
    GroupColumns,
    Observed,
    group_cells,
    group_columns,
    observe,
    subject_cells,
)
from fastflow.inference.optimize import optimize
from fastflow.inference.population import Population
from fastflow.inputs.exports import Reader
from fastflow.inputs.splits import Split
from fastflow.model.model import Model
from fastflow.sampler.options import Options
from fastflow.sampler.result import SEPARATOR
from fastflow.sampler.scores import FROM_DRAWS, check_score

DELTA = 0.05
# A warning names a class with this many images, of which less than this share is accepted.
LEAST_OF_A_CLASS, NEARLY_NONE = 20, 0.1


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
    sets: float | None = None,
    groups: GroupColumns = (),
    subject: Any = None,
    false_alarms: float | None = None,
    score: str = "confidence",
    n: int = 100,
    solver: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    progress: bool = True,
) -> Calibration:
    """Set the threshold behind `result.accepted`, one for each attribute.

    An unfamiliar image is never accepted, and the target holds for both tests together.

    Args:
        data: Labelled images as for `fit`, or (features, logits, labels).
        split: For data that has splits: by default val.
        coverage: The share of images to accept: 0.94 unless `risk` is given.
        risk, delta: With probability 1 − `delta`, at most `risk` of the accepted predictions on
            images like these are wrong. `delta` is 0.05 by default.
        sets: The share of images like these whose `result.sets` hold the true class. Like a risk,
            it needs data that `fit` did not use.
        groups: A table's columns, or a dict with each image's value of each. `risk` and `sets`
            then hold in every group of their intersection, with one threshold for all.
        subject: A table's column of subjects, or each image's subject. Each then counts once.
        false_alarms: The share of images like these to call unfamiliar: 0.005, or half of what
            `coverage` rejects if that is less. 0 turns the test off.
        score: "confidence", "entropy", "votes", "interval" or "ttest".
        n, solver, steps, seed: How to sample. They become the model's defaults. The solver is the
            model's own, or for a score that needs draws "multirate" ("heun" without an anchor).
        precision: The head's. The classifier runs in float32, so the threshold holds in every one.
    """
    check_score(score)
    target = _target(coverage, risk, delta, sets)
    promise = next((name for name in ("risk", "sets") if name in target), None)
    columns = [*group_columns(groups), *[subject] * isinstance(subject, str)]
    for name, given in (("groups", len(groups)), ("subject", subject is not None)):
        if given and not promise:
            raise ValueError(f"{name} has no effect without risk or sets")
    asked, false_alarms = bool(false_alarms), _false_alarms(false_alarms, target.get("coverage"))
    method = require_model(model).method
    for classes in model.attributes.values() if sets is not None else ():
        joined = [name for name in classes if {*name.split(SEPARATOR)} <= {*classes} - {name}]
        if joined:
            raise ValueError(f"in a table, the class {joined[0]!r} would read as a set: rename it")
    solver = solver or (method.draws_solver if score in FROM_DRAWS else None)
    # Not the options of an earlier calibration, which `Job` would start from.
    options = Options.resolve(model.default_solver, None, n, solver, steps, seed)

    def job_for(own: Model) -> Job:
        job = Job(own, *options, precision=precision)
        job.precision = job.precision.exact()
        return job

    job_for(model)  # which refuses bad options before the data is read
    where: dict[str, Any] = {"file": file, "root": root, "encoding": encoding, "split": split}
    reader = Reader(model.attributes, label, columns, **where)
    data = reader.read(data)
    reader.refuse_unused()
    cells, subjects = group_cells(data, groups), subject_cells(data, subject)
    job = job_for(familiar.with_taps(model, data) if false_alarms else model)
    seen = observe(job, data, progress=progress)
    seen.check_groups(cells)
    seen.check_groups({"subject": subjects} if subject is not None else {})
    population = Population(seen.digests.numpy(), subjects, cells)
    new = ~_used(model, seen, promise)
    test = familiar.calibrated(job.head, seen, population, new, false_alarms, asked)

    result = seen.result(job, score)
    found, counts, rates, limits = [], [], [], []
    for i, (attribute, classes) in enumerate(model.attributes.items()):
        own, truth = result[attribute], seen.labels[:, i].numpy()
        scores, labelled = own.score(score).double().cpu().numpy(), new & (truth >= 0)
        right = own.labels.cpu().numpy() == truth
        rows = new if risk is None else labelled & ~test.learnt_from
        try:
            if np.isnan(scores[new]).any():
                raise ValueError("some scores are NaN, as the head overflowed")
            if promise and not labelled.any():
                raise ValueError("no image has a label")
            scores = np.where(test.familiar, scores, -np.inf)
            if risk is None:
                found.append(float(thresholds.for_coverage(scores[rows], target["coverage"])))
            else:
                samples, ranked = population.samples(rows)
                goal = risk, target["delta"]
                found.append(
                    thresholds.for_risk(scores[rows], ~right[rows], *goal, samples, ranked)
                )
            if sets is not None:
                probs = own.probs.double().cpu().numpy()[np.arange(len(truth)), truth]
                # A label is in its set at any limit.
                held = np.where(right, 1, probs)[labelled]
                limits.append(thresholds.for_sets(held, sets, population.samples(labelled)[0]))
        except ValueError as error:
            raise ValueError(f"for {attribute!r}, {error}") from None
        accepted = scores > found[-1]
        counts.append(int(rows.sum()))
        rates.append(float(accepted[rows].mean()))
        for doubt in (
            _missed_coverage(rates[-1], counts[-1], target.get("coverage"), score),
            _starved_classes(accepted[labelled], truth[labelled], classes),
        ):
            if doubt:
                warnings.warn(f"{doubt} ({attribute!r})", stacklevel=2)

    optimised = weight_cache(model.head, read=False).frozen
    model.head.familiarity = test.module
    kept = [None if threshold == -math.inf else threshold for threshold in found]
    model.calibration = Calibration(
        *(score, kept, options._asdict(), target, counts, rates, job_for(model).digests()),
        set_limits=limits or None,
        groups=list(cells),
        subjects=subject is not None,
        unfamiliar=float(1 - test.familiar[new].mean()) if test.module and false_alarms else None,
    )
    if optimised and test.module is not None:  # whose taps need another engine
        with suppress(ValueError):  # with no preprocessing, only its caller knows the shape
            optimize(model)
    return model.calibration


def _target(
    coverage: float | None, risk: float | None, delta: float | None, sets: float | None
) -> dict[str, float]:
    if risk is not None and coverage is not None:
        raise ValueError("give coverage or risk, not both")
    if risk is None and delta is not None:
        raise ValueError("delta has no effect without risk")
    target = {"risk": risk, "delta": DELTA if delta is None else delta} if risk is not None else {}
    target = target or {"coverage": COVERAGE if coverage is None else coverage}
    target |= {} if sets is None else {"sets": sets}
    for name, value in target.items():
        if not (0 < value < 1 or (name, value) == ("coverage", 1)):
            raise ValueError(f"{name} must lie between 0 and 1, not {value!r}")
    return {name: float(value) for name, value in target.items()}


def _false_alarms(given: float | None, coverage: float | None) -> float:
    rejected = 1 - (coverage or 0)
    if given is None:
        return min(familiar.FALSE_ALARMS, rejected / 2)
    if not (given == 0 or 0 < given < rejected):
        raise ValueError(
            f"false_alarms must be 0, or lie between 0 and {rejected:g}, not {given!r}"
        )
    return given


def _used(model: Model, seen: Observed, promise: str | None) -> np.ndarray:
    # val is fair for a coverage, which uses no label. Training images look surer than new ones.
    sets = ["train", "val"] if promise else ["train"]
    needs = "sets need" if promise == "sets" else f"a {promise or 'coverage'} needs"
    return seen.used(model, sets, needs, stacklevel=3)


def _missed_coverage(rate: float, count: int, coverage: float | None, score: str) -> str | None:
    if coverage is None or abs(rate - coverage) <= max(0.02, 1 / count):
        return None
    why = f"many images share one {score} score" if rate > coverage else "many are unfamiliar"
    return f"{why}, so the threshold accepts {rate:.1%}"


def _starved_classes(accepted: np.ndarray, truth: np.ndarray, classes: list[str]) -> str | None:
    counts = np.bincount(truth, minlength=len(classes))
    shares = np.bincount(truth, accepted, len(classes)) / counts.clip(min=1)
    overall = accepted.sum() / max(1, len(accepted))
    starved = np.flatnonzero(
        (counts >= LEAST_OF_A_CLASS) & (shares < min(NEARLY_NONE, overall / 2))
    )
    if not len(starved):
        return None
    share = accepted[np.isin(truth, starved)].mean()
    return (
        f"the threshold rejects nearly all images of {listed([classes[i] for i in starved])}: it "
        f"accepts {share:.1%} of them, and {overall:.1%} of all"
    )
