"""Label samples for any image classifier, from a small generative head on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fastflow.audit.predictions import evaluate_predictions as evaluate_predictions
    from fastflow.audit.report import Report as Report
    from fastflow.bulk.predict import predict as predict
    from fastflow.engines.runner import optimize as optimize
    from fastflow.faircal import FairCal as FairCal
    from fastflow.inference.calibrate import calibrate as calibrate
    from fastflow.inference.evaluate import evaluate as evaluate
    from fastflow.inference.quantize import quantize as quantize
    from fastflow.inference.sample import sample as sample
    from fastflow.inference.sample import sample_features as sample_features
    from fastflow.inference.trajectories import Trajectories as Trajectories
    from fastflow.inference.trajectories import plot_trajectories as plot_trajectories
    from fastflow.inference.trajectories import trajectories as trajectories
    from fastflow.inference.trajectories import trajectories_features as trajectories_features
    from fastflow.inputs.preprocess import Preprocess as Preprocess
    from fastflow.integrations.ode import solve as solve
    from fastflow.integrations.onnx import export as export
    from fastflow.integrations.sklearn import FlowClassifier as FlowClassifier
    from fastflow.model.model import Model as Model
    from fastflow.model.model import load as load
    from fastflow.sampler.result import Result as Result
    from fastflow.training.fit import fit as fit
    from fastflow.training.fit import fit_features as fit_features
    from fastflow.training.validation import FitReport as FitReport

# Names load on first use, so that `fastflow --help` does not wait for torch.
_HOMES = {
    "FairCal": "faircal",
    "FitReport": "training.validation",
    "FlowClassifier": "integrations.sklearn",
    "Model": "model.model",
    "Preprocess": "inputs.preprocess",
    "Report": "audit.report",
    "Result": "sampler.result",
    "Trajectories": "inference.trajectories",
    "calibrate": "inference.calibrate",
    "evaluate": "inference.evaluate",
    "evaluate_predictions": "audit.predictions",
    "export": "integrations.onnx",
    "fit": "training.fit",
    "fit_features": "training.fit",
    "load": "model.model",
    "optimize": "engines.runner",
    "plot_trajectories": "inference.trajectories",
    "predict": "bulk.predict",
    "quantize": "inference.quantize",
    "sample": "inference.sample",
    "sample_features": "inference.sample",
    "solve": "integrations.ode",
    "trajectories": "inference.trajectories",
    "trajectories_features": "inference.trajectories",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastflow' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fastflow.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
