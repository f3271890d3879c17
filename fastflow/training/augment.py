"""Random views of a batch of normalised images."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def augment(images: Tensor, generator: torch.Generator, flip: bool) -> Tensor:
    """Zoom, turn, shift, tint and relight each image, and blank a patch in half of them.

    Mirroring is left to the caller, as it changes the label of a left eye or a letter.
    """
    count, channels, height, width = images.shape

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        draw = torch.rand(count, *shape, generator=generator)
        return (low + (high - low) * draw).to(images.device)

    zoom, angle = uniform(0.75, 1.1), uniform(-15, 15) * math.pi / 180
    mirror = torch.where(uniform(0, 1) < 0.5 * flip, -1.0, 1.0)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    across = [cos * mirror, -sin * height / width, uniform(-0.12, 0.12)]
    down = [sin * mirror * width / height, cos, uniform(-0.12, 0.12)]
    affine = torch.stack(across + down, dim=1).view(count, 2, 3)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    views = functional.grid_sample(images.float(), grid, "bilinear", "border", align_corners=False)

    grey = views.mean(dim=1, keepdim=True)
    views = torch.lerp(grey, views, uniform(0.2, 1.4, 1, 1, 1))
    # Light changes in units of the image's own contrast, so any normalisation suits it.
    deviation, level = torch.std_mean(views, dim=(1, 2, 3), keepdim=True, correction=0)
    light = deviation * (uniform(-0.4, 0.4, 1, 1, 1) + uniform(-0.1, 0.1, channels, 1, 1))
    views = (views - level) * uniform(0.7, 1.3, 1, 1, 1) + (level + light)

    def band(length: int) -> Tensor:
        position = torch.linspace(0, 1, length, device=images.device)
        return (position - uniform(0, 1, 1)).abs() < uniform(0.08, 0.22, 1)

    rows = band(height) & (uniform(0, 1, 1) < 0.5)
    return torch.where(rows[:, None, :, None] & band(width)[:, None, None, :], level, views)
