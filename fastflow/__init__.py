"""Label samples for any image classifier, from a small generative head on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fastflow.audit.evaluate import evaluate as evaluate
    from fastflow.audit.predictions import evaluate_predictions as evaluate_predictions
    from fastflow.audit.report import Report as Report
    from fastflow.calibration import calibrate as calibrate
    from fastflow.engines.runner import optimize as optimize
    from fastflow.estimator import FlowClassifier as FlowClassifier
    from fastflow.exporting import export as export
    from fastflow.faircal import FairCal as FairCal
    from fastflow.inputs.preprocess import Preprocess as Preprocess
    from fastflow.model import Model as Model
    from fastflow.ode import solve as solve
    from fastflow.paths import Trajectories as Trajectories
    from fastflow.paths import plot_trajectories as plot_trajectories
    from fastflow.paths import trajectories as trajectories
    from fastflow.paths import trajectories_features as trajectories_features
    from fastflow.prediction import predict as predict
    from fastflow.quantisation import quantize as quantize
    from fastflow.result import Result as Result
    from fastflow.sampling import sample as sample
    from fastflow.sampling import sample_features as sample_features
    from fastflow.storage import load as load
    from fastflow.training.fit import fit as fit
    from fastflow.training.fit import fit_features as fit_features
    from fastflow.training.validation import FitReport as FitReport

# Names load on first use, so that `fastflow --help` does not wait for torch.
_HOMES = {
    "FairCal": "faircal",
    "FitReport": "training.validation",
    "FlowClassifier": "estimator",
    "Model": "model",
    "Preprocess": "inputs.preprocess",
    "Report": "audit.report",
    "Result": "result",
    "Trajectories": "paths",
    "calibrate": "calibration",
    "evaluate": "audit.evaluate",
    "evaluate_predictions": "audit.predictions",
    "export": "exporting",
    "fit": "training.fit",
    "fit_features": "training.fit",
    "load": "storage",
    "optimize": "engines.runner",
    "plot_trajectories": "paths",
    "predict": "prediction",
    "quantize": "quantisation",
    "sample": "sampling",
    "sample_features": "sampling",
    "solve": "ode",
    "trajectories": "paths",
    "trajectories_features": "paths",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastflow' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fastflow.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
