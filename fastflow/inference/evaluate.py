"""`evaluate`: audits a model's head beside its classifier."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from fastflow.audit.groups import MIN_IMAGES, Bands
from fastflow.audit.provenance import digest, stamp
from fastflow.audit.report import Report
from fastflow.audit.section import Auditor, Evidence, named_sets
from fastflow.audit.tally import Predictions
from fastflow.common.files import Location
from fastflow.common.labels import Attributes, label_names, listed, spelling
from fastflow.common.thresholds import COVERAGE
from fastflow.head.network import is_untrained
from fastflow.inference.familiar import unlike_note
from fastflow.inference.job import Job
from fastflow.inference.labelled import GroupColumns, Observed, group_cells, group_columns, observe
from fastflow.inputs.exports import LabelledFiles, Reader
from fastflow.inputs.images import read_batch
from fastflow.inputs.splits import Split
from fastflow.model.model import Model
from fastflow.sampler.result import Result

THUMBNAIL_SIDE = 112


def evaluate(
    model: Model,
    data: Any,
    *,
    label: str | Sequence[str] | None = None,
    groups: GroupColumns = (),
    file: str | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    split: Split = None,
    positive: str | Mapping[str, str] | None = None,
    coverage: float = COVERAGE,
    resamples: int = 1000,
    bands: Bands | None = None,
    min_images: int = MIN_IMAGES,
    require: str | Sequence[str] = (),
    thumbnails: int = 0,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Audit a model by group, beside its classifier's temperature-scaled softmax.

    Args:
        data: Labelled images as for `fit`, or (features, logits, labels). For several data sets,
            a dict of them by name, or a list of paths.
        label: The columns of labels. With several attributes, it may name some of them.
        groups: A table's columns to group by, or a dict with each image's value of each.
        split: For data that has splits: by default test, or else val.
        positive: The class for parity and equal opportunity, or a dict of them by attribute. By
            default the second of two, or the worst of more.
        coverage: The share to accept, for a model that has no threshold.
        bands: Where to cut numeric group columns, such as {"age": [18, 40, 65]}.
        min_images: A smaller group is set apart, and left out of gaps and spreads.
        require: Such as "opportunity gap at most 10 points". `report.verdict` has the result.
        thumbnails: How many of the most doubtful images to put in the report.
        options: For `sample`.
    """
    auditor = Auditor(positive, coverage, resamples, bands, min_images, require)
    where: dict[str, Any] = {"file": file, "root": root, "encoding": encoding, "split": split}
    found, about = gather(model, data, auditor, label, groups, where, thumbnails, progress, options)
    return Report([*map(auditor.section, found)], about | {"resamples": resamples})


def gather(
    model: Model,
    data: Any,
    auditor: Auditor,
    label: str | Sequence[str] | None,
    groups: GroupColumns,
    where: Mapping[str, Any],
    thumbnails: int,
    progress: bool,
    options: Mapping[str, Any],
) -> tuple[list[Evidence], dict[str, Any]]:
    """The answers for each data set and attribute, and how they were made."""
    attributes, positive = audited(model, label), auditor.positive
    reader = Reader(attributes, label, group_columns(groups), **where)
    columns = reader.label
    auditor.check_columns(group_columns(groups) or list(groups))
    if isinstance(positive, Mapping) and (unknown := sorted(positive.keys() - attributes)):
        raise ValueError(
            f"positive= names {listed(unknown)}, and the report is on {listed([*attributes])}"
        )
    if "keep_draws" in options:
        raise ValueError("keep_draws has no effect on a report")
    if thumbnails < 0:
        raise ValueError(f"thumbnails must be zero or more, not {thumbnails}")
    for attribute, classes in attributes.items():
        auditor.positive_class(attribute, classes)
    # Every table is read first, so that a mistake in the last does not wait for the others.
    sources = {name: reader.read(own, ("test", "val")) for name, own in named_sets(data).items()}
    sets = {name: (own, group_cells(own, groups)) for name, own in sources.items()}
    # With no table, it still picks attributes, or says which of the groups is the label.
    if set(map(spelling, columns)) <= set(map(spelling, [*attributes, *map(str, groups)])):
        reader.unused.discard("label")
    reader.refuse_unused()
    found, job = [], Job(model, **options)
    weights = {f"Weights of the {part}": own for part, own in job.digests().items()}
    if auditor.coverage != COVERAGE and not isinstance(job.decision, str):
        raise ValueError(
            "coverage has no effect, as the model's threshold decides what is accepted: the "
            "report's curves have every other coverage"
        )
    for name, (source, cells) in sets.items():
        seen = observe(job, source, progress=progress, attributes=attributes)
        seen.check_groups(cells)
        result, unlike = seen.result(job), []
        if isinstance(result.novelty, Tensor) and (
            note := unlike_note(model, int((~result.familiar).sum()), len(result))
        ):
            warnings.warn(f"{name}: {note}", stacklevel=3)
            unlike.append(note)
        for i, (attribute, column) in enumerate(zip(attributes, columns, strict=True)):
            rows = np.flatnonzero(seen.labels[:, i] >= 0)
            if not len(rows):
                raise ValueError(f"{name} has no label for {attribute!r}")
            systems = _systems(model, seen, result, attribute, rows, seen.labels[rows, i].numpy())
            known = {key: [own[row] for row in rows] for key, own in cells.items()}
            grouped = auditor.groups(known, len(rows), column)
            notes = _notes(model, seen, len(rows)) + unlike
            if attribute in model.head.balanced:
                notes.append("The head was balanced, which trades accuracy for its worst cell's.")
            if isinstance(source, LabelledFiles) and source.splits:
                notes.append(f"These images are the split {listed(source.splits)}.")
            digests = weights | {f"Images of {name}": digest(seen.digests.numpy())}
            classes = attributes[attribute]
            found.append(Evidence(name, attribute, classes, systems, grouped, notes, digests))
            _add_thumbnails(found[-1], model, seen, systems["head"], rows, thumbnails)
    made = seen.runner.sign(result.provenance) if seen.runner else result.provenance
    about = {
        "method": model.method.name,
        "anchored": model.method.anchored,
        "reader": model.head.reading,
        "precision": made.precision,
        **vars(made),
    }
    return found, about | stamp("torch")


def audited(model: Model, label: str | Sequence[str] | None) -> Attributes:
    names = label_names(label, model.attributes)
    spelt = set(map(spelling, names))
    some = {name: classes for name, classes in model.attributes.items() if spelling(name) in spelt}
    return some if len(some) == len(names) else model.attributes


def _systems(
    model: Model,
    seen: Observed,
    result: Result,
    attribute: str,
    rows: np.ndarray,
    truth: np.ndarray,
) -> dict[str, Predictions]:
    own = result[attribute]
    probs = own.probs.double().cpu().numpy()[rows]
    if np.isnan(probs).any():
        raise OverflowError('the head overflowed on some images: use precision="float32"')
    head = Predictions.from_probs(truth, probs)
    if own.calibration is not None:
        score = own.score(own.calibration.score).double().cpu().numpy()[rows]
        head = replace(head, score=score, accepted=own.accepted.cpu().numpy()[rows])
        if own.calibration.unfamiliar is not None:
            head = replace(head, familiar=own.familiar.cpu().numpy()[rows])
        if own.calibration.set_limits:
            head = replace(head, sets=own.sets.cpu().numpy()[rows])
    index = list(model.attributes).index(attribute)
    logits = seen.logits.split(model.space.sizes, dim=1)[index].double()
    scaled = (logits / model.head.temperature[index].item()).softmax(dim=1).numpy()[rows]
    return {"head": head, "classifier": Predictions.from_probs(truth, scaled)}


def _notes(model: Model, seen: Observed, labelled: int) -> list[str]:
    notes = []
    if model.method.anchored and is_untrained(model.head):
        notes.append("The head is untrained, so it gives the classifier's own probabilities.")
    if labelled < len(seen.labels):
        notes.append(f"{len(seen.labels) - labelled} images have no label and are left out.")
    for name, use in (("train", "to train the model"), ("val", "to choose the model's weights")):
        if count := seen.among(model, [name]).sum():
            notes.append(f"{count} of these images were used {use}, which flatters it.")
    return notes


def _add_thumbnails(
    evidence: Evidence,
    model: Model,
    seen: Observed,
    head: Predictions,
    rows: np.ndarray,
    count: int,
) -> None:
    if count < 1:
        return
    if seen.images is None or seen.images.rows is None:
        raise ValueError("thumbnails need images that can be read again by their index")
    assert head.score is not None and head.confidence is not None
    for i in np.argsort(head.score, kind="stable")[:count]:
        pixels = read_batch(seen.images.take([seen.images.rows[rows[i]]])[0], model.preprocess)[
            0
        ].cpu()
        if pixels.is_floating_point():
            pixels = ((pixels - pixels.min()) * 255 / (pixels.max() - pixels.min() + 1e-9)).byte()
        image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(png := io.BytesIO(), "png")
        evidence.thumbnails.append(
            {
                "png": base64.b64encode(png.getvalue()).decode(),
                "truth": evidence.classes[head.truth[i]],
                "predicted": evidence.classes[head.predicted[i]],
                "confidence": head.confidence[i],
            }
        )
