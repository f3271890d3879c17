"""`sample` and `sample_features`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from fastflow.backends.adaptive import Adaptive
from fastflow.common.thresholds import Calibration
from fastflow.common.weight_cache import snapshot, weight_digest
from fastflow.engines.base import Encoded
from fastflow.engines.cudnn import Tail
from fastflow.engines.runner import Runner
from fastflow.head.network import Head
from fastflow.head.noise import CACHED_VALUES, Noise, noise_source, shared_noise
from fastflow.head.rows import as_rows
from fastflow.inputs.images import Images, as_items, float_shape, read_batches
from fastflow.model.model import Model
from fastflow.sampler.draw import CALL_VALUES, draw
from fastflow.sampler.options import Options
from fastflow.sampler.plans import Plan, plan
from fastflow.sampler.result import Decision, Result
from fastflow.sampler.scores import FROM_DRAWS


def sample(
    model: Model,
    images: Images,
    n: int | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    noise: Noise = "shared",
    backend: str = "auto",
    precision: str = "auto",
    keep_draws: bool = True,
) -> Result:
    """Draw `n` labels for each image.

    `n`, `solver`, `steps` and `seed` default to those that the model was calibrated for, if any.

    Args:
        images: A file or folder, paths, PIL images, uint8 arrays or tensors, or a float tensor
            that is already preprocessed.
        n: 100 by default.
        solver: "single", "euler", "heun" or the adaptive "dopri5". By default, the method's own.
        steps: For "euler" and "heun"; 18 by default.
        seed: For the noise; 0 by default.
        noise: "shared" starts every image from one table, so that its answer does not depend on
            its batch. "independent" is for statistics across images. Or a tensor, [n, state] or
            [images, n, state].
        backend: "auto", "torch", "cpu", "triton" or "cuda". One asked for by name runs or raises.
        precision: "auto", "float32", "half" or "float64", where the backend has it, or "int8" for
            a classifier that `quantize` has calibrated.
        keep_draws: False keeps only the summaries, so memory does not grow with images × n.
    """
    _check_model(model)
    items = as_items(images)
    runner = Runner(model, len(items), precision, backend, float_shape(items))
    pixels = read_batches(items, model.preprocess, runner.size, runner.on_gpu)
    # The first batch may be what gives the head its width.
    first = [] if "head" in model._modules else list(map(runner, islice(pixels, 1)))
    head = model.measured_head()
    options = Options.resolve(model.method, model.calibration, n, solver, steps, seed)
    if runner.on_gpu:
        snapshot(head)  # this call waits for the device anyway, so it can read the weights there
    planned = plan(head, options.solver, options.steps, backend, precision)
    tail = _tail(head, planned, options, noise, runner) if runner.on_gpu else None
    encoded = chain(first, (runner(batch, tail) for batch in pixels))
    rows = ((*as_rows(head, *batch[:2]), *batch[2:]) for batch in encoded)
    result = _draw(model, planned, rows, len(items), options, noise, keep_draws, precision)
    result.settings = replace(result.settings, **runner.made)
    return result


def _tail(head: Head, planned: Plan, options: Options, noise: Noise, runner: Runner) -> Tail | None:
    """The head's call, if it can go into the classifier's CUDA graph."""
    n, width = options.n, head.space.width
    shared = isinstance(noise, str) and noise == "shared"
    small = n * width * min(runner.size, runner.left) <= CALL_VALUES and n * width <= CACHED_VALUES
    fixed = type(planned.backend) is not Adaptive and planned.dtype is torch.float32
    if not (shared and small and fixed and runner.variant):
        return None

    def run(features: Tensor, logits: Tensor, table: Tensor) -> Encoded:
        features, logits = (t.contiguous() for t in as_rows(head, features, logits))
        return planned.backend.run(features, logits, table)[:2]

    return Tail((planned.backend, n), shared_noise(n, width, options.seed, planned.device), run)


def sample_features(
    model: Model,
    features: Any,
    logits: Any,
    n: int | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    noise: Noise = "shared",
    backend: str = "auto",
    precision: str = "auto",
    keep_draws: bool = True,
) -> Result:
    """`sample` for [images, width] features and [images, classes] logits from any classifier."""
    _check_model(model)
    if precision == "int8":
        raise ValueError('"int8" is a precision of the classifier, which sample_features skips')
    options = Options.resolve(model.method, model.calibration, n, solver, steps, seed)
    return draw_features(model, features, logits, options, noise, backend, precision, keep_draws)


def summariser(
    model: Model,
    n: int | None = None,
    solver: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    **how: Any,
) -> Callable[[Tensor, Tensor], Result]:
    """From features and logits to a result with no draws, under `sample`'s options."""
    options = Options.resolve(model.method, model.calibration, n, solver, steps, seed)
    return partial(draw_features, model, options=options, keep_draws=False, **how)


def draw_features(
    model: Model,
    features: Any,
    logits: Any,
    options: Options,
    noise: Noise = "shared",
    backend: str = "auto",
    precision: str = "auto",
    keep_draws: bool = True,
    score: str | None = None,
) -> Result:
    """`sample_features` under settled options. `score` is one to keep even without the draws."""
    head = model.measured_head()
    planned = plan(head, options.solver, options.steps, backend, precision)
    batch = as_rows(head, features, logits)
    count = batch[0].shape[0]
    return _draw(model, planned, (batch,), count, options, noise, keep_draws, precision, score)


def _draw(
    model: Model,
    planned: Plan,
    batches: Iterable[Encoded],
    count: int,
    options: Options,
    noise: Noise,
    keep_draws: bool,
    precision: str,
    wanted: str | None = None,
) -> Result:
    decision = _decide(model, options, noise, precision)
    wanted = wanted or (decision.score if isinstance(decision, Calibration) else "")
    source = noise_source(noise, count, options.n, model.space.width, options.seed, planned.device)
    needed = wanted if wanted in FROM_DRAWS else None
    found = draw(
        model.measured_head(), planned, batches, count, options.n, source, keep_draws, needed
    )
    settings = planned.settings
    if type(planned.backend) is Adaptive:
        settings = replace(settings, nfe=planned.backend.nfe)
    scores = {wanted: found["score"]} if "score" in found else {}
    parts = found["probs"], found.get("draws"), found.get("votes")
    return Result(model.attributes, settings, decision, *parts, scores)


def _decide(model: Model, options: Options, noise: object, precision: str) -> Decision:
    calibration = model.calibration
    if calibration is None:
        return "the model has no threshold: set one with fastflow.calibrate"
    if options._asdict() != calibration.options or not (
        isinstance(noise, str) and noise == "shared"
    ):
        usual = ", ".join(f"{name}={value!r}" for name, value in calibration.options.items())
        return (
            f"the threshold holds only for {usual} and shared noise: use those, or calibrate again"
        )
    if ("int8" in calibration.weights) != (precision == "int8"):
        kind = "was" if "int8" in calibration.weights else "was not"
        return f'the threshold {kind} set under precision="int8": sample alike, or calibrate again'
    if weight_digests(model, precision) != calibration.weights:
        return "the model's weights have changed since its threshold was set: calibrate again"
    return calibration


def weight_digests(model: Model, precision: str) -> dict[str, str]:
    """Of all the weights that a result in this precision comes from."""
    digests = {"head": weight_digest(model.head)}
    if model.classifier is not None:
        digests["classifier"] = weight_digest(model.classifier, model)
    if precision == "int8" and model.quantised:
        digests["int8"] = model.quantised.digest
    return digests


def _check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"the model must be a fastflow.Model, not {type(model).__name__}: wrap a classifier "
            "with fastflow.Model(classifier, classes=[...])"
        )
