"""The paths that draws take from noise to label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from fastflow.backends.reference import Field, Reference, evaluations
from fastflow.common.checks import MAX_KEPT_VALUES, check_limit
from fastflow.engines.runner import encode_images
from fastflow.head.network import WIDTHS
from fastflow.head.noise import shared_noise
from fastflow.head.program import fold
from fastflow.head.rows import check_values, read_rows
from fastflow.head.solvers import schedule, step_levels
from fastflow.inference.job import require_model
from fastflow.inputs.images import Images
from fastflow.model.model import Model
from fastflow.sampler.options import Options


@dataclass(frozen=True)
class Trajectories:
    """Where each draw stood after each step. Under multirate, those are the anchor's steps."""

    method: str
    attributes: dict[str, list[str]]
    levels: Tensor  # [steps + 1]: t for ccfm, and σ for a diffusion method
    states: Tensor  # [images, n, steps + 1, state]


def trajectories(
    model: Model,
    images: Images,
    n: int = 20,
    *,
    solver: str = "heun",
    steps: int | None = None,
    seed: int = 0,
) -> Trajectories:
    """The paths of `n` draws for each image."""
    _options(model, n, solver, steps, seed)  # before the images are read
    batches = list(encode_images(model, images))
    if not batches:
        raise ValueError("there are no images")
    features, logits = map(torch.cat, zip(*batches, strict=True))
    return trajectories_features(model, features, logits, n, solver=solver, steps=steps, seed=seed)


def trajectories_features(
    model: Model,
    features: Any,
    logits: Any,
    n: int = 20,
    *,
    solver: str = "heun",
    steps: int | None = None,
    seed: int = 0,
) -> Trajectories:
    """The paths that end in `sample_features`'s draws under the same options."""
    n, steps, seed = _options(model, n, solver, steps, seed)
    head, device, classes = model.head, model.device, max(model.space.sizes)
    features, logits = (t.detach().to(device).float() for t in read_rows(head, features, logits))
    check_values(head, features, logits)
    # Paths are not cut into parts, so the head's widest layer is in memory for every draw.
    levels = step_levels(head.method, solver, steps, classes)
    size = len(features) * n * ((len(levels) - 1) * model.space.width + max(WIDTHS))
    check_limit("the size of these paths in numbers", size, MAX_KEPT_VALUES // 8)
    planned = schedule(head.method, solver, steps, head.space.sizes)
    backend = Reference(fold(head, planned), device, "float32")
    noise = shared_noise(n, model.space.width, seed, device)
    with torch.autocast(device.type, enabled=False):
        field = Field(backend.program, features, logits)
        states = [y for y, _ in evaluations(field, noise, backend.table)]
    # Heun's first guess at each step is not on the path.
    ends = [y for y, row in zip(states, backend.table, strict=True) if row[4] == row[5]]
    path = torch.stack([field.start(noise), *ends], dim=2)
    return Trajectories(head.method.name, model.attributes, levels, path)


def _options(
    model: Model, n: int, solver: str, steps: int | None, seed: int
) -> tuple[int, int, int]:
    if solver not in ("euler", "heun", "multirate"):
        raise ValueError(f'a path needs solver="euler", "heun" or "multirate", not {solver!r}')
    options = Options.resolve(require_model(model).default_solver, None, n, solver, steps, seed)
    assert options.steps is not None
    return options.n, options.steps, options.seed


def plot_trajectories(
    paths: Trajectories | Sequence[Trajectories], image: int = 0, attribute: str | None = None
) -> "Figure":
    """One panel for each set of paths, along the coordinate of the class where most draws end."""
    panels = [paths] if isinstance(paths, Trajectories) else list(paths)
    figure = Figure((4 * len(panels), 3.4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        names = list(panel.attributes)
        if attribute is not None and attribute not in names:
            raise ValueError(f"no attribute {attribute!r}: the model has {', '.join(names)}")
        index = names.index(attribute) if attribute else 0
        classes = panel.attributes[names[index]]
        states = (
            panel.states[image].cpu().split(list(map(len, panel.attributes.values())), 2)[index]
        )
        ends = states[:, -1].argmax(dim=1)
        shown = int(ends.mode().values)
        lines, labels = [], []
        for colour, end in enumerate(ends.unique().tolist()):
            own = states[ends == end, :, shown].T
            lines.append(axes.plot(panel.levels, own, color=f"C{colour}", linewidth=0.9)[0])
            labels.append(f"{classes[end]}: {own.shape[1]} of {len(ends)}")
        if panel.method != "ccfm":
            axes.set_xscale("symlog", linthresh=1)
            axes.set_yscale("symlog", linthresh=2)
        axes.set_xlim(*panel.levels[[0, -1]].tolist())
        axes.set(title=panel.method.upper(), xlabel="t" if panel.method == "ccfm" else "σ")
        axes.set_ylabel(f"coordinate of {classes[shown]}", parse_math=False)
        for text in axes.legend(lines, labels, loc="lower right").get_texts():
            text.set_parse_math(False)
    return figure
