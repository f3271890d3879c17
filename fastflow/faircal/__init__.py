"""Fair, calibrated face verification from any model's embeddings."""

from fastflow.faircal.evaluation import evaluate
from fastflow.faircal.methods import FSN, GST, METHODS, Baseline, FairCal, Oracle
from fastflow.faircal.pairing import make_pairs
from fastflow.faircal.report import VerificationReport
from fastflow.faircal.storage import load
from fastflow.inputs.embeddings import read_embeddings
from fastflow.inputs.pairs import read_pairs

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
    "read_embeddings",
    "read_pairs",
]
