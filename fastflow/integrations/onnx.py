"""`export`: a model as one ONNX file."""

import copy
import dataclasses
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastflow import __version__
from fastflow.backends.reference import Field, Reference
from fastflow.common.checks import MAX_EXPORTED_EVALUATIONS, check_limit
from fastflow.common.files import atomic, check_output, check_suffix
from fastflow.common.onnx import open_session
from fastflow.common.tensors import slices
from fastflow.engines import tracing
from fastflow.engines.base import first_line, probes
from fastflow.engines.onnxruntime.graph import export as export_graph
from fastflow.engines.torch import TorchEngine
from fastflow.head.noise import shared_noise
from fastflow.head.program import fold
from fastflow.head.rows import Encoded, as_rows, read_rows
from fastflow.head.solvers import Schedule, schedule
from fastflow.inference.job import Job
from fastflow.inputs.images import Images, as_items, read_batch
from fastflow.model.model import Model
from fastflow.sampler.options import Options
from fastflow.sampler.result import REASONS, Result

TOLERANCE = 1e-4
NOVELTY_TOLERANCE = 1e-3, 1e-2  # relative, and absolute: familiar images span about 3
CLOSE_DRAWS = 0.998  # a draw on the border between two classes may end at either
PROBES = 12


@dataclass(frozen=True)
class Exported:
    """What the file holds, and how it compared with `sample` in float32."""

    inputs: list[str]
    outputs: list[str]
    images: int
    probs_error: float
    close_draws: float  # the share within 1e-4


class _Whole(nn.Module):
    """The reference backend and the result's own logic, as one module to trace."""

    def __init__(self, model: Model, planned: Schedule, noise: Tensor, like: Result) -> None:
        super().__init__()
        self.encoder, self.noise, self.like = tracing.Encoder(model), noise.clone(), like
        self.backend = Reference(fold(model.head, planned), noise.device, "float32")
        test = model.head.familiarity
        self.familiarity = None if test is None else test.fold()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        model = self.encoder.model
        features, logits = self.encoder(model.prepare(*inputs)) if len(inputs) == 1 else inputs
        field = Field(self.backend.program, *read_rows(model.head, features, logits))
        draws, posterior = self.backend.solve(field, self.noise)
        probs = model.space.to_probs(draws.mean(1)) if posterior is None else posterior.mean(1)
        novelty = None if self.familiarity is None else self.familiarity.novelty(features)
        return tuple(_outputs(_like(self.like, probs, draws, novelty)).values())


def _like(result: Result, probs: Tensor, draws: Tensor, novelty: Tensor | None) -> Result:
    made = Result(result.attributes, result.provenance, result.decision, probs, draws, None, {})
    made.novelty = made.novelty if novelty is None else novelty
    return made


def _outputs(result: Result) -> dict[str, Tensor]:
    decision = result.calibration
    names = ["probs", "labels", "confidence", "draws"]
    names += ["votes"] * result.provenance.spread + ["accepted"] * bool(decision)
    names += ["sets"] * bool(decision and decision.set_limits)
    names += ["familiar", "novelty"] * isinstance(result.novelty, Tensor)
    outputs = {name: getattr(result, name) for name in names}
    return outputs | ({"reason": result.reasons} if decision else {})


def export(
    model: Model,
    path: str | os.PathLike[str],
    n: int | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    head_only: bool = False,
    images: Images | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write normalisation, classifier, head, solver and rejection as one ONNX file.

    The file is kept only if ONNX Runtime gives float32 `sample`'s answers with it.

    Args:
        n, solver, steps, seed: As for `sample`. They are fixed in the file.
        head_only: Take features and logits, as a model with no classifier does anyway.
        images: Your own, to check the file on. Without preprocessing, they also give its shape.
    """
    path, head_only = Path(path), head_only or model.classifier is None
    items = None if images is None else as_items(images)
    named = (
        [i for i in items if isinstance(i, str | os.PathLike)] if isinstance(items, list) else []
    )
    check_output(path, overwrite, [*model.files, *named])
    check_suffix(path, [".onnx"])
    options = Options.resolve(model.default_solver, model.calibration, n, solver, steps, seed)
    if options.solver == "dopri5":
        raise ValueError(
            f"dopri5 picks its own steps, so it cannot be exported: use {model.method.draws_solver}"
        )
    planned = schedule(model.method, options.solver, options.steps, model.space.sizes)
    check_limit("the number of evaluations", len(planned.level), MAX_EXPORTED_EVALUATIONS)
    plain = model
    if any(not w.is_cpu or w.dtype is not torch.float32 for w in model.parameters()):
        plain = copy.deepcopy(model).to("cpu", torch.float32)
    inputs = _examples(plain, items, head_only)
    features, logits = inputs.values() if head_only else _encode(plain, inputs["images"])
    exact = Job(plain, *options, backend="torch", precision="float32", keep_draws=True)
    expected = exact(features, logits)
    expected.decision = Job(model, *options).decision
    if model.calibration and not expected.calibration:
        warnings.warn(f"the file has no output `accepted`, as {expected.decision}", stacklevel=2)

    outputs = _outputs(expected)
    noise = shared_noise(options.n, model.space.width, options.seed, torch.device("cpu"))
    whole, pair = _Whole(plain, planned, noise, expected), {k: t[:2] for k, t in inputs.items()}
    try:
        graph = export_graph(whole, pair, list(outputs))
    except ValueError as error:
        raise _unexportable(error) from error
    graph = _describe(graph, model, options, expected, head_only)
    report = _compare(graph, inputs, outputs, expected)
    with atomic(path, overwrite) as draft:
        draft.write_bytes(graph)
    return report


def _unexportable(error: Exception) -> ValueError:
    cause = first_line(error)
    return ValueError(f"the classifier cannot be exported: {cause}. The head alone can (head_only)")


def _encode(model: Model, pixels: Tensor) -> Encoded:
    try:
        tracing.refuse_untraceable(model, pixels[:3])
    except ValueError as error:
        raise _unexportable(error) from error
    return TorchEngine(model)(pixels)


def _examples(model: Model, images: Images | None, head_only: bool) -> dict[str, Tensor]:
    """Inputs of the file: made-up ones, and then the user's."""
    preprocess = model.preprocess
    own = None if images is None else read_batch(as_items(images), preprocess).cpu()
    if head_only:
        generator, head = torch.Generator().manual_seed(0), model.head
        widths = (head.input_width, model.space.width)
        rows = [torch.randn(PROBES, width, generator=generator, device="cpu") for width in widths]
        if head.reader is not None:  # on which features of another scale would all look alike
            read = rows[0][:, : head.reader_width]
            read[:] = head.reader.mean + read * head.reader.deviation / head.reader_width**0.5
        if own is not None:
            encoded = as_rows(head, *TorchEngine(model)(own))
            rows = list(map(torch.cat, zip(rows, encoded, strict=True)))
        return dict(zip(("features", "logits"), rows, strict=True))
    if preprocess is None:
        if own is None:
            raise ValueError("this model has no preprocessing: pass images=, for their shape")
        return {"images": torch.cat([probes(model, own.shape[1:], PROBES), own.float()])}
    if own is not None and own.is_floating_point():
        raise ValueError("the file takes uint8 pixels: give images= as files or as uint8")
    made = probes(model, (preprocess.channels, *preprocess.size), PROBES)
    return {"images": made if own is None else torch.cat([made, own])}


def _describe(graph: bytes, model: Model, options: Options, like: Result, head_only: bool) -> bytes:
    import onnx

    proto = onnx.load_from_string(graph)
    proto.producer_name, proto.producer_version = "fastflow", __version__
    facts: dict[str, Any] = {"classes": model.classes, "attributes": list(model.attributes)}
    facts |= {"method": model.method.name, "anchored": model.method.anchored, **options._asdict()}
    if model.preprocess and not head_only:
        facts["preprocess"] = dataclasses.asdict(model.preprocess)
    if head_only and model.head.taps:
        facts["taps"] = [tap._asdict() for tap in model.head.taps]
    if like.calibration:
        facts |= {"score": like.calibration.score, "thresholds": like.calibration.thresholds}
        facts |= {"target": like.calibration.target, "reasons": REASONS}
    onnx.helper.set_model_props(proto, {k: json.dumps(v) for k, v in facts.items()})
    return proto.SerializeToString()


def _compare(
    graph: bytes, inputs: dict[str, Tensor], outputs: dict[str, Tensor], expected: Result
) -> Exported:
    session, count = open_session(graph, torch.get_num_threads()), len(expected)
    parts = [slice(0, 1), *(slice(p.start + 1, p.stop + 1) for p in slices(count - 1, 5))]
    try:
        found = [session.run(None, {k: t[p].numpy() for k, t in inputs.items()}) for p in parts]
        joined = (torch.cat(list(map(torch.as_tensor, own))) for own in zip(*found, strict=True))
        ours = dict(zip(outputs, joined, strict=True))
        gaps = {name: (ours[name] - outputs[name]).abs() for name in ("probs", "draws")}
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise _unexportable(error) from error
    # A plain head that is not trained leaves draws in the hundreds, where float32 is coarser.
    sizes = outputs["draws"].abs().amax(dim=2).clamp(min=1)
    worst = gaps["probs"].max().item()
    close = (gaps["draws"].amax(dim=2) <= TOLERANCE * sizes).float().mean()
    if not (worst <= TOLERANCE and close >= min(CLOSE_DRAWS, 1 - 1.5 / sizes.numel())):
        raise ValueError(
            f"the export was not kept: under ONNX Runtime its probs are {worst:.1e} from "
            f"sample's, and {close:.2%} of its draws are within {TOLERANCE}"
        )
    if "novelty" in ours and not ours["novelty"].allclose(outputs["novelty"], *NOVELTY_TOLERANCE):
        raise ValueError("the export was not kept: its output 'novelty' differs from sample's")
    # Labels and decisions are held to the file's own numbers, as a tie may fall either way.
    own = _like(expected, ours["probs"], ours["draws"], ours.get("novelty"))
    for name, tensor in _outputs(own).items():
        if not torch.allclose(tensor.float(), ours[name].float(), atol=TOLERANCE):
            raise ValueError(f"the export was not kept: its output {name!r} differs from sample's")
    return Exported(list(inputs), list(outputs), count, worst, close.item())
