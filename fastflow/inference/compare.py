"""`compare`: models and tables of predictions side by side, on the same images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastflow.audit.groups import MIN_IMAGES, Bands
from fastflow.audit.predictions import is_table, read_evidence
from fastflow.audit.report import Report
from fastflow.audit.section import HEAD, Auditor, Evidence, named_sets
from fastflow.common.files import Location
from fastflow.common.labels import class_order, listed, spelling
from fastflow.common.thresholds import COVERAGE
from fastflow.inputs.splits import Split

if TYPE_CHECKING:
    from fastflow.inference.labelled import GroupColumns


def compare(
    systems: Mapping[str, Any] | Sequence[Location],
    data: Any = None,
    *,
    label: str | Sequence[str] | None = None,
    groups: "GroupColumns" = (),
    prediction: str | None = None,
    probability: str | None = None,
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
    progress: bool = True,
    **options: Any,
) -> Report:
    """Audit several systems, and give each one's paired difference from the first.

    The other arguments are those of `evaluate` and `evaluate_predictions`.

    Args:
        systems: By name: models, their folders, or tables of predictions. Or a list of paths.
        data: The labelled images. Tables that hold their labels, in one order, need none.
        require: Applies to each system but the first, which is the baseline.
        options: For `sample`.
    """
    auditor = Auditor(positive, coverage, resamples, bands, min_images, require)
    named = named_sets(list(systems) if isinstance(systems, tuple) else systems) if systems else {}
    if len(named) < 2:
        raise ValueError('compare needs two or more different systems, as {"old": a, "new": b}')
    if clash := named.keys() & {f"{name} - {next(iter(named))}" for name in named}:
        raise ValueError(
            f"{listed(sorted(clash))} would also be the name of a difference: rename it"
        )
    tables = [name for name, own in named.items() if is_table(own)]
    columns = {"prediction": prediction, "probability": probability}
    unused = {"root": root, **options} if len(tables) == len(named) else {} if tables else columns
    if given := [name for name, value in unused.items() if value is not None]:
        raise ValueError(f"{given[0]} has no effect without a {'model' if tables else 'table'}")
    if data is None and len(tables) < len(named):
        raise ValueError("a model needs data to be compared on")
    where: dict[str, Any] = {"file": file, "encoding": encoding, "split": split}
    found: dict[str, list[Evidence]] = {}
    about: dict[str, Any] = {"resamples": resamples}
    for name in sorted(named, key=lambda name: name not in tables):  # their mistakes show sooner
        if name in tables:
            if not isinstance(label, str) or isinstance(groups, Mapping):
                raise ValueError("a table of predictions takes one label=, and groups= by name")
            reading: dict[str, Any] = where | columns | {"with_files": True}
            found[name] = [*read_evidence(named[name], data, auditor, label, groups, **reading)]
        else:
            from fastflow.inference.evaluate import gather  # tables alone need no torch

            model, place = _as_model(name, named[name]), where | {"root": root}
            found[name], made = gather(
                model, data, auditor, label, groups, place, 0, progress, options
            )
            about["versions"] = made.pop("versions")
            about.setdefault("models", {})[name] = made
    if len({len(own) for own in found.values()}) > 1:
        raise ValueError("the systems predict different attributes: choose one with label=")
    sections = []
    for parts in zip(*(_in_order(found[name], found) for name in named), strict=True):
        evidence = _together(dict(zip(named, parts, strict=True)))
        answers = evidence.systems.values()
        decided = any(own.accepted is not None for own in answers)
        if coverage != COVERAGE and (decided or all(own.score is None for own in answers)):
            raise ValueError("coverage has no effect beside a threshold, or without probabilities")
        if data is None:
            evidence = replace(evidence, data="the tables' rows")
        sections.append(auditor.section(evidence, side_by_side=True))
    return Report(sections, about)


def _as_model(name: str, system: Any) -> Any:
    from fastflow.model.model import Model, load

    if isinstance(system, str | os.PathLike):
        return load(system)
    if not isinstance(system, Model):
        raise TypeError(f"{name!r} is a {type(system).__name__}, not a Model, a path or a table")
    return system


def _in_order(parts: list[Evidence], found: Mapping[str, list[Evidence]]) -> list[Evidence]:
    """Two models may list the same attributes in different orders."""
    wanted = [(own.data, own.attribute) for own in next(iter(found.values()))]
    keyed = {(own.data, own.attribute): own for own in parts}
    return [keyed[key] for key in wanted] if keyed.keys() == set(wanted) else parts


def _together(parts: Mapping[str, Evidence]) -> Evidence:
    """Each one's own answers, on classes that are matched by name."""
    (baseline, first), *_ = parts.items()
    if tuple(parts) == HEAD[::-1]:
        raise ValueError("'head - classifier' is the name of evaluate's difference: rename one")
    spelt = {spelling(name): name for own in reversed([*parts.values()]) for name in own.classes}
    classes = sorted(spelt.values(), key=class_order)
    index = {spelling(name): i for i, name in enumerate(classes)}
    systems, notes, digests = {}, [], {}
    for name, own in parts.items():
        indices = np.array([index[spelling(one)] for one in own.classes])
        systems[name] = next(iter(own.systems.values())).among(indices, len(classes))
        if not (
            np.array_equal(systems[name].truth, systems[baseline].truth)
            and np.array_equal(own.groups.stratum, first.groups.stratum)
            and (not own.files or not first.files or own.files == first.files)
        ):
            raise ValueError(
                f"{name!r} and {baseline!r} do not have the same images, labels and groups in the "
                "same order: pass a table of labels as data, to join them by their files"
            )
        for note in own.notes:
            shared = all(note in other.notes for other in parts.values())
            notes.append(note if shared else f"{name}: {note}")
        for what, digest in own.digests.items():
            shared = all(other.digests.get(what) == digest for other in parts.values())
            digests[what if shared else f"{name}: {what}"] = digest
    notes = list(dict.fromkeys(notes))
    return replace(first, classes=classes, systems=systems, notes=notes, digests=digests)
