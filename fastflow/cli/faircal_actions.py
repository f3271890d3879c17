"""`fastflow faircal`: fits, applies and compares calibrators for face verification."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastflow.audit import pages
from fastflow.cli.common import pick_device
from fastflow.common.files import atomic, refuse_existing, refuse_input
from fastflow.common.tensors import slices
from fastflow.faircal import METHODS, evaluate, load, make_pairs
from fastflow.faircal.base import Calibrator
from fastflow.faircal.evaluation import FOLDS
from fastflow.faircal.files.embeddings import Embeddings, read_embeddings
from fastflow.faircal.files.pairs import Pairs, read_pairs
from fastflow.faircal.format import check_destination
from fastflow.faircal.vectors import BadVector
from fastflow.inputs import writers

METHOD_OPTIONS = ("clusters", "calibration", "bins", "strength")
WRITTEN_ROWS = 1 << 18  # at once

Scored = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows on each side, and probabilities


def run(args: Namespace) -> None:
    if args.out:
        inputs = [own for name, own in vars(args).items() if name != "out"] + args.pairs
        paths = [Path(own) for own in inputs if isinstance(own, Path)]
        paths += map(Path, filter(None, [getattr(args, "identities", None)]))
        refuse_input(args.out, paths)
    {"fit": _fit, "score": _score, "evaluate": _evaluate}[args.action](args)


def _fit(args: Namespace) -> None:
    check_destination(args.out, args.overwrite)
    calibrator = _methods(args, [args.method])[args.method].set_params(fpr=args.fpr)
    found, listed = _labelled(args, folds=1)
    with _naming(found):
        calibrator.fit(found.vectors, listed.pairs, listed.same, listed.groups)
    calibrator.save(args.out, overwrite=args.overwrite)
    matches = int(np.asarray(listed.same).sum())
    print(f"fitted to {matches:,} matches and {len(listed.pairs) - matches:,} impostor pairs")
    if args.fpr is not None:
        print(f"above {calibrator.threshold_:.6g}, about {args.fpr:g} of new impostors will match")
    print(f"saved to {args.out}")


def _evaluate(args: Namespace) -> None:
    if args.out:
        pages.check_destination(args.out, args.overwrite)
    if args.calibrator:
        _methods(args, [])
        methods = {args.calibrator.name: load(args.calibrator, device=pick_device(args))}
    else:
        methods = _methods(args, args.method or list(METHODS))
    found, listed = _labelled(args, folds=1 if args.calibrator else FOLDS)
    with _naming(found):
        report = evaluate(
            found.vectors,
            listed.pairs,
            listed.same,
            groups=listed.groups,
            folds=listed.folds,
            methods=methods,
            refit=not args.calibrator,
            seed=args.seed,
        )
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")


def _score(args: Namespace) -> None:
    if bool(args.pairs) == bool(args.gallery):
        raise ValueError("give either files of pairs or --gallery")
    if args.pairs and (args.top or args.gallery_names):
        raise ValueError("--top and --gallery-names have no effect without --gallery")
    if args.out and not args.overwrite:
        refuse_existing(args.out, str(args.out))
    write = args.out and writers.writer_for(args.out)
    calibrator = load(args.calibrator, device=pick_device(args))
    if args.fpr is not None:
        calibrator.set_threshold(args.fpr)
    found = other = read_embeddings(args.embeddings, args.names)
    if args.gallery:
        other = read_embeddings(args.gallery, args.gallery_names)
        for side in (found, other):  # one at a time, so that a bad vector's file is known
            with _naming(side):
                groups = side.groups and side.groups[:1], side.groups
                calibrator.best_matches(side.vectors[:1], side.vectors, groups)
        parts = _search(calibrator, found, other, args.top)
    else:
        listed = _pairs(args, found, labelled=False)
        with _naming(found):
            scores = calibrator.predict_proba(found.vectors, listed.pairs, listed.groups)[:, 1]
        pieces = slices(len(scores), WRITTEN_ROWS)
        parts = ((listed.pairs[own, 0], listed.pairs[own, 1], scores[own]) for own in pieces)
    names = [
        np.array([*map(side.name, range(len(side.vectors)))], object) for side in (found, other)
    ]
    types = {"file1": str, "file2": str, "probability": float}
    types |= {"accepted": bool} if calibrator.fpr_ is not None else {}

    def rows() -> Iterator[Sequence[Any]]:
        for left, right, scores in parts:
            columns = [names[0][left], names[1][right], scores, scores > calibrator.threshold_]
            yield from zip(*(own.tolist() for own in columns[: len(types)]), strict=True)

    if args.out is None:
        writers.print_csv(sys.stdout, types, rows())
        return
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(args.out) as draft:
        write(draft, types, rows())


def _search(
    calibrator: Calibrator, probes: Embeddings, gallery: Embeddings, top: int | None
) -> Iterator[Scored]:
    """Each probe against the whole gallery in its order, or against its best `top`."""
    size = len(gallery.vectors)
    step = max(1, WRITTEN_ROWS // min(top or size, size))
    for start in range(0, len(probes.vectors), step):
        own = probes.vectors[start : start + step]
        groups = probes.groups and probes.groups[start : start + step], gallery.groups
        if top:
            rows, scores = calibrator.best_matches(own, gallery.vectors, groups, top=top)
        else:
            rows, scores = np.tile(np.arange(size), len(own)), np.empty((len(own), size))
            calibrator.score_gallery(own, gallery.vectors, groups, out=scores)
        yield start + np.arange(len(own)).repeat(scores.shape[1]), rows.ravel(), scores.ravel()


def _methods(args: Namespace, names: Sequence[str]) -> dict[str, Calibrator]:
    methods = {name: METHODS[name]() for name in names}
    given = {name: own for name in METHOD_OPTIONS if (own := getattr(args, name)) is not None}
    for name in given:
        if not any(name in method.get_params() for method in methods.values()):
            raise ValueError(f"--{name} has no effect on {' or '.join(names) or '--calibrator'}")
    if args.bins and args.calibration != "binning":
        raise ValueError("--bins has no effect without --calibration binning")
    given |= {"random_state": args.seed, "device": pick_device(args)}
    for method in methods.values():
        method.set_params(**{name: given[name] for name in given.keys() & method.get_params()})
    return methods


def _pairs(args: Namespace, found: Embeddings, labelled: bool) -> Pairs:
    options = {"columns": args.columns, "group": args.group, "same": getattr(args, "same", None)}
    listed = read_pairs(args.pairs, found.names, found.groups, labelled=labelled, **options)
    if listed.pairs.max() >= len(found.vectors):
        raise ValueError(
            f"the pairs name row {listed.pairs.max()}, and {found.source} has rows 0 to "
            f"{len(found.vectors) - 1}"
        )
    # One list of pairs has its own name for a group, which says less than the embeddings' groups.
    plain = listed.groups is None or (listed.groups == listed.groups[0, 0]).all()
    if found.groups and plain and not args.group:
        return replace(listed, groups=np.array(found.groups, object)[listed.pairs])
    return listed


def _labelled(args: Namespace, folds: int) -> tuple[Embeddings, Pairs]:
    found = read_embeddings(args.embeddings, args.names)
    if args.pairs:
        if args.identities or args.identity:
            raise ValueError("give either files of pairs or --identities")
        return found, _pairs(args, found, labelled=True)
    if args.identities and args.identities != "folders":
        found = found.by_table(args.identities, args.identity, args.group)
    elif args.group or args.identity:
        raise ValueError("--group and --identity name columns, and there is no table")
    elif args.identities:
        found = found.by_folder()
    elif found.identities is None:
        raise ValueError("give files of pairs, or --identities to make them from")
    assert found.identities is not None
    if "" in found.identities:
        raise ValueError(f"{found.name(found.identities.index(''))!r} has no identity")
    pairs, same, fold = make_pairs(found.identities, folds=folds, seed=args.seed)
    groups = np.array(found.groups, object)[pairs] if found.groups else None
    return found, Pairs(pairs, same, fold, groups)


@contextmanager
def _naming(found: Embeddings) -> Iterator[None]:
    try:
        yield
    except BadVector as error:
        raise ValueError(
            f"the embedding of {found.name(error.row)!r} in {found.source} {error.problem}"
        ) from None
