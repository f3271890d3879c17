"""Made-up 12-megapixel JPEGs that cost as much to decode as a phone's."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

SIZE = (4032, 3024)
ORIENTATIONS = (1, 6, 1, 1, 6, 3, 1, 8)


def write_photos(folder: Path) -> None:
    """Shapes and texture at every scale under a sensor's grain, at quality 90."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for i, orientation in enumerate(ORIENTATIONS):
        scene = np.full((1, 1, 3), 128, np.uint8)
        for shrink in (504, 168, 56, 24, 8, 3, 1):
            width, height = (side // shrink for side in SIZE)
            larger = Image.fromarray(scene).resize((width, height), Image.Resampling.BICUBIC)
            detail = rng.standard_normal((height, width, 3 if shrink > 8 else 1), np.float32)
            detail *= (4 + i / 2) * shrink**0.3
            scene = (np.asarray(larger) + detail).clip(0, 255).astype(np.uint8)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(scene).save(folder / f"{i}.jpg", quality=90, exif=exif)
