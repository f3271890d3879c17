"""Random views of images, from torch's global generator."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def augment(images: Tensor, kind: str, flip: bool) -> Tensor:
    """The part of an augmentation that works on normalised images, a whole batch at once."""
    if images.ndim != 4 or kind == "none":
        return images
    if flip:
        mirrored = (torch.rand(len(images), 1, 1, 1) < 0.5).to(images.device)
        images = torch.where(mirrored, images.flip(3), images)
    return _vary(images) if kind == "standard" else images


def rand_augment(pixels: Tensor) -> Tensor:
    """torchvision's RandAugment, drawn anew for each uint8 image."""
    from torchvision.transforms import RandAugment
    from torchvision.transforms.functional import pil_to_tensor, to_pil_image

    if pixels.dtype != torch.uint8:
        raise ValueError("RandAugment needs pixels, and this data gives preprocessed floats")
    transform = RandAugment()
    return torch.stack([pil_to_tensor(transform(to_pil_image(image))) for image in pixels])


def _vary(images: Tensor) -> Tensor:
    """Zoom, turn, shift, tint and relight each image, and blank a patch in half of them."""
    count, channels, height, width = images.shape

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(count, *shape)).to(images.device)

    zoom, angle = uniform(0.75, 1.1), uniform(-15, 15) * math.pi / 180
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    across = [cos, -sin * height / width, uniform(-0.12, 0.12)]
    down = [sin * width / height, cos, uniform(-0.12, 0.12)]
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
