# The public names. `__init__.py` reads this file, as type checkers and editors do.

from .audit.predictions import evaluate_predictions as evaluate_predictions
from .audit.report import Report as Report
from .bulk.predict import predict as predict
from .faircal import FairCal as FairCal
from .inference.calibrate import calibrate as calibrate
from .inference.compare import compare as compare
from .inference.evaluate import evaluate as evaluate
from .inference.optimize import optimize as optimize
from .inference.quantize import quantize as quantize
from .inference.sample import sample as sample
from .inference.sample import sample_features as sample_features
from .inference.trajectories import Trajectories as Trajectories
from .inference.trajectories import plot_trajectories as plot_trajectories
from .inference.trajectories import trajectories as trajectories
from .inference.trajectories import trajectories_features as trajectories_features
from .inputs.bgr import from_bgr as from_bgr
from .inputs.preprocess import Preprocess as Preprocess
from .integrations.ode import solve as solve
from .integrations.onnx import export as export
from .integrations.sklearn import FlowClassifier as FlowClassifier
from .model.backbones import create_model as create_model
from .model.model import Model as Model
from .model.model import load as load
from .sampler.result import Result as Result
from .training.balancing.balance import balance as balance
from .training.balancing.report import BalanceReport as BalanceReport
from .training.fit import fit as fit
from .training.fit import fit_features as fit_features
from .training.validation import FitReport as FitReport

__version__: str
