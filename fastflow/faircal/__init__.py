"""Fair, calibrated face verification from any model's embeddings."""

from fastflow.faircal.evaluation import evaluate
from fastflow.faircal.files.embeddings import read_embeddings
from fastflow.faircal.files.pairs import read_pairs
from fastflow.faircal.files.protocol import pairs_for
from fastflow.faircal.methods import FSN, GST, METHODS, Baseline, FairCal, Oracle, load
from fastflow.faircal.pairing import make_pairs
from fastflow.faircal.report import VerificationReport
from fastflow.faircal.search import score_pairs, search_gallery

__all__ = [
    "FSN",
    "GST",
    "METHODS",
    "Baseline",
    "FairCal",
    "Oracle",
    "VerificationReport",
    "evaluate",
    "load",
    "make_pairs",
    "pairs_for",
    "read_embeddings",
    "read_pairs",
    "score_pairs",
    "search_gallery",
]
