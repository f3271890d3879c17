"""`fastflow faircal`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fastflow.cli.common import (
    Once,
    add_encoding_argument,
    count,
    given,
    pick_device,
    refuse_unused,
)

if TYPE_CHECKING:
    from fastflow.faircal.base import Calibrator
    from fastflow.faircal.files.embeddings import Embeddings
    from fastflow.faircal.files.pairs import Pairs

SUMMARY = "fair, calibrated face verification"
METHODS = ("baseline", "faircal", "fsn", "oracle", "gst")
PAIRS = "tables, or lists like LFW's and RFW's"


def strength(text: str) -> float | str:
    return text if text == "auto" else float(text)


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary)

    fit = action("fit", "fit a calibrator to pairs or identities, and save it")
    _inputs(fit, labelled=True)
    fit.add_argument("--out", type=Path, required=True, metavar="FILE", help="the calibrator")
    fit.add_argument("--method", action=Once, choices=METHODS, help="default: faircal")
    fit.add_argument("--fpr", type=float, help="set a threshold for this false-positive rate")
    _method_options(fit)

    score = action("score", "write the probability that pairs of images match")
    add = score.add_argument
    add("calibrator", type=Path, help="what fit saved")
    _inputs(score, labelled=False)
    add("--gallery", type=Path, metavar="FILE", help="embeddings to search, in place of pairs")
    add("--gallery-names", type=Path, metavar="FILE", help="like --names, for the gallery")
    add("--top", type=count, help="the best matches to keep for each image (default: all)")
    add("--fpr", type=float, help="decide at this false-positive rate (default: as in fit)")
    add("--out", type=Path, metavar="FILE", help=".csv, .tsv or .parquet (default: CSV on stdout)")

    evaluate = action("evaluate", "compare methods by cross-validation, overall and by group")
    add = evaluate.add_argument
    _inputs(evaluate, labelled=True)
    which = evaluate.add_mutually_exclusive_group().add_argument
    which("--method", action="append", choices=METHODS, help="repeat for each (default: all)")
    which("--calibrator", type=Path, metavar="FILE", help="measure this saved one, as it is")
    add("--out", type=Path, metavar="FOLDER", help="where to write report.html and report.json")
    _method_options(evaluate)


def _inputs(parser: ArgumentParser, labelled: bool) -> None:
    add = parser.add_argument
    add("embeddings", type=Path, help="a .npy, .npz or .safetensors file")
    add("pairs", type=Path, nargs="*", help=PAIRS)
    add("--device", help="cpu, cuda or cuda:1 (default: cuda if there is one)")
    add("--overwrite", action="store_true", help="replace what is at --out")
    add_encoding_argument(parser)
    add = parser.add_argument_group("what is where").add_argument
    add("--names", type=Path, metavar="FILE", help="the images, in the order of the embeddings")
    add("--columns", nargs=2, metavar="COLUMN", help="a pair's images, if not file1 file2 or p1 p2")
    add(
        "--group",
        action=Once,
        metavar="COLUMN",
        help="or the start of two, as att is of att1 and att2",
    )
    if labelled:
        add("--same", metavar="COLUMN", help="whether a pair matches, if not same or label")
        add("--identities", metavar="TABLE", help='make pairs from a table, or from "folders"')
        add("--identity", metavar="COLUMN", help="that table's column, if not identity")


def _method_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the method").add_argument
    add("--clusters", type=count, help="default: 100")
    add("--calibration", choices=["beta", "isotonic", "binning"], help="default: beta")
    add("--bins", type=count, help="for binning (default: 15)")
    add("--strength", type=strength, help="shrinkage to the global map: auto, or 0 as published")
    add("--seed", type=int, help="for everything random (default: 0)")


def run(args: Namespace) -> None:
    from fastflow.inputs.tables import is_text

    if not args.out:
        refuse_unused(args, "without --out", "overwrite")
    if not args.pairs:
        refuse_unused(args, "without files of pairs", "columns", "same")
    tables = [*args.pairs, *given(args, "names", "gallery_names", "identities").values()]
    if not any(is_text(table) for table in tables if table != "folders"):
        refuse_unused(args, "without a table or a list in a text file", "encoding")
    {"fit": _fit, "score": _score, "evaluate": _evaluate}[args.action](args)


def _files_read(args: Namespace) -> list[Path]:
    named = given(
        args, "embeddings", "names", "calibrator", "gallery", "gallery_names", "identities"
    )
    return [*map(Path, named.values()), *args.pairs]


def _fit(args: Namespace) -> None:
    import numpy as np

    from fastflow.faircal.files.protocol import naming_images
    from fastflow.faircal.format import check_destination

    check_destination(args.out, args.overwrite, _files_read(args))
    name = args.method or "faircal"
    calibrator = _methods(args, [name])[name].set_params(fpr=args.fpr)
    if args.pairs and name == "baseline":
        refuse_unused(args, "on baseline with listed pairs", "seed")
    found, listed = _labelled(args, folds=1)
    if not calibrator.needs_groups:
        refuse_unused(args, f"on {name}, which uses no groups", "group")
    with naming_images(found):
        calibrator.fit(found.vectors, listed.pairs, listed.same, listed.groups)
    calibrator.save(args.out, overwrite=args.overwrite)
    matches = int(np.asarray(listed.same).sum())
    print(f"fitted to {matches:,} matches and {len(listed.pairs) - matches:,} impostor pairs")
    if args.fpr is not None:
        print(f"above {calibrator.threshold_:.6g}, about {args.fpr:g} of new impostors will match")
    print(f"saved to {args.out}")


def _evaluate(args: Namespace) -> None:
    from fastflow import faircal
    from fastflow.audit import pages
    from fastflow.faircal.evaluation import FOLDS
    from fastflow.faircal.files.protocol import naming_images

    if args.out:
        pages.check_destination(args.out, args.overwrite, lambda: _files_read(args))
    if args.calibrator:
        _methods(args, [])
        methods = {args.calibrator.name: faircal.load(args.calibrator, device=pick_device(args))}
    else:
        methods = _methods(args, args.method or list(METHODS))
    found, listed = _labelled(args, folds=1 if args.calibrator else FOLDS)
    if args.pairs and args.calibrator:
        refuse_unused(args, "on --calibrator with listed pairs", "seed")
    elif args.pairs and listed.folds is not None and not any(map(_is_random, methods.values())):
        refuse_unused(args, f"on {' or '.join(methods)} with listed folds", "seed")
    for name in args.method or ():
        if methods[name].needs_groups and listed.groups is None:
            raise ValueError(f"--method {name} needs groups, and these pairs have none")
    with naming_images(found):
        report = faircal.evaluate(
            found.vectors,
            listed.pairs,
            listed.same,
            groups=listed.groups,
            folds=None if args.calibrator else listed.folds,
            methods=methods,
            refit=not args.calibrator,
            **given(args, "seed"),
        )
    if args.out:
        report.save(args.out, overwrite=args.overwrite)
    print(report)
    if args.out:
        print(f"\nwrote {args.out / 'report.html'} and report.json")


def _score(args: Namespace) -> None:
    from fastflow import faircal
    from fastflow.common.files import atomic, check_output
    from fastflow.faircal.files.protocol import pairs_for
    from fastflow.faircal.search import column_types, score_pairs, search_gallery
    from fastflow.inputs import writers

    if bool(args.pairs) == bool(args.gallery):
        raise ValueError("give either files of pairs or --gallery")
    if args.pairs:
        refuse_unused(args, "without --gallery", "top", "gallery_names")
    else:
        refuse_unused(args, "without files of pairs", "group")
    if args.out:
        check_output(args.out, args.overwrite, _files_read(args))
    write = args.out and writers.writer_for(args.out)
    calibrator = faircal.load(args.calibrator, device=pick_device(args))
    if not calibrator.needs_groups:
        refuse_unused(args, f"on {calibrator.method}, which uses no groups", "group")
    if args.fpr is not None:
        calibrator.set_threshold(args.fpr)
    found = faircal.read_embeddings(args.embeddings, args.names, encoding=args.encoding)
    if args.gallery:
        gallery = faircal.read_embeddings(args.gallery, args.gallery_names, encoding=args.encoding)
        tables = search_gallery(calibrator, found, gallery, top=args.top)
    else:
        pairs = pairs_for(
            found, args.pairs, labelled=False, **given(args, "columns", "group", "encoding")
        )
        tables = score_pairs(calibrator, found, pairs)
    types = column_types(calibrator)
    rows = (row for t in tables for row in zip(*(t[name].tolist() for name in types), strict=True))
    if args.out is None:
        writers.print_csv(sys.stdout, types, rows)
        return
    with atomic(args.out, args.overwrite) as draft:
        write(draft, types, rows)


def _methods(args: Namespace, names: Sequence[str]) -> dict[str, "Calibrator"]:
    from fastflow import faircal

    methods = {name: faircal.METHODS[name]() for name in names}
    options = given(args, "clusters", "calibration", "bins", "strength")
    for name in options:
        if not any(name in method.get_params() for method in methods.values()):
            raise ValueError(f"--{name} has no effect on {' or '.join(names) or '--calibrator'}")
    if args.bins and args.calibration != "binning":
        raise ValueError("--bins has no effect without --calibration binning")
    options |= {"random_state": args.seed or 0, "device": pick_device(args)}
    for method in methods.values():
        method.set_params(**{name: options[name] for name in options.keys() & method.get_params()})
    return methods


def _is_random(method: "Calibrator") -> bool:
    """Whether its probabilities depend on its seed, through k-means or the choice of a strength."""
    options = method.get_params()
    return "clusters" in options or options.get("strength") == "auto"


def _labelled(args: Namespace, folds: int) -> tuple["Embeddings", "Pairs"]:
    from fastflow import faircal
    from fastflow.faircal.files.protocol import pairs_for

    found = faircal.read_embeddings(args.embeddings, args.names, encoding=args.encoding)
    if args.pairs:
        if args.identities or args.identity:
            raise ValueError("give either files of pairs or --identities")
        return found, pairs_for(
            found, args.pairs, **given(args, "columns", "group", "encoding", "same")
        )
    if args.identities and args.identities != "folders":
        found = found.by_table(args.identities, args.identity, args.group, args.encoding)
    elif args.group or args.identity:
        raise ValueError("--group and --identity name columns, and there is no table")
    elif args.identities:
        found = found.by_folder()
    return found, pairs_for(found, folds=folds, **given(args, "seed"))
