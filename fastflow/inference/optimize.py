"""`optimize`: prepares a model for serving."""

from contextlib import suppress

from fastflow.common.weight_cache import freeze, weight_cache
from fastflow.engines.base import Shape, Unfit
from fastflow.engines.runner import WIDER, Runner
from fastflow.inference.job import require_model
from fastflow.model.model import Model
from fastflow.sampler.operators import operator_head
from fastflow.sampler.options import Options, Precision
from fastflow.sampler.plans import plan


def optimize(
    model: Model, shape: Shape | None = None, *, backend: str = "auto", precision: str = "auto"
) -> str:
    """Prepare the fastest engine and backend now, and take a snapshot of the weights.

    Later calls then no longer read every weight to see whether it has changed. Training,
    `load_state_dict`, `to` and any other edit that torch records still end the snapshot. After a
    write through `.data` or NumPy, call this again.

    Returns the engine's name, or for a head alone the backend's. If the classifier must stay in
    eager torch, the error says why.

    Args:
        shape: Of one image, such as (3, 224, 224). By default, the one that preprocessing makes.
        backend, precision: As they will be given to `sample`.
    """
    head = require_model(model).head
    precisions = Precision.resolve(precision, backend, head)
    caches = [weight_cache(own, read=True) for own in (head, operator_head(head))]
    _, solver, steps, _ = Options.resolve(
        model.default_solver, model.calibration, None, None, None, None
    )
    name = plan(caches[0], solver, steps, backend, precisions.head, wait=True).backend.name
    if model.classifier is not None:
        caches.append(weight_cache(model.classifier, model, read=True))
        if shape is None:
            if model.preprocess is None:
                raise ValueError("this model does not know its input's size: pass shape=")
            shape = (model.preprocess.channels, *model.preprocess.size)
        runner = Runner(model, 1, precisions.classifier, weights=caches[-1])
        name = runner.prepare(tuple(shape)).name
        while not runner.on_gpu and runner.asked in WIDER:  # for the images that run again
            with suppress(Unfit):
                (runner := runner.wider(1)).prepare(tuple(shape))
    for found in caches:
        freeze(found)
    return name
