"""What a gender model accepts that is no face: `python -m bench.unfamiliar FAIRFACE MODEL...`."""

import argparse
import copy
import io
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.covariance import LedoitWolf
from sklearn.datasets import load_digits, load_sample_images

import fastflow
from bench.tables import markdown
from fastflow.common.thresholds import COVERAGE, for_coverage
from fastflow.engines.runner import encode_images
from fastflow.head.rows import Encoded
from fastflow.inference.familiar import FALSE_ALARMS, MOST_TO_LEARN

SIZE, EACH = (112, 112), 300
BICUBIC = Image.Resampling.BICUBIC


def other_kinds(faces: list[Image.Image]) -> dict[str, list[Image.Image]]:
    """The test's settings were chosen on the first six kinds."""
    rng, photos, faces = np.random.default_rng(1), load_sample_images().images, faces[:EACH]

    def picture(values: np.ndarray) -> Image.Image:
        return Image.fromarray(values.clip(0, 255).astype(np.uint8)).resize(SIZE, BICUBIC)

    def scenery(photo: np.ndarray) -> Image.Image:
        side = rng.integers(100, 400)
        y, x = (rng.integers(length - side) for length in photo.shape[:2])
        return picture(photo[y : y + side, x : x + side])

    def colour() -> tuple[int, ...]:
        return tuple(rng.integers(256, size=3).tolist())

    def text() -> Image.Image:
        page = Image.new("RGB", SIZE, "white")
        lines = ("".join(rng.choice([*"abcdefghijklmnop   "], 24)) for _ in range(8))
        ImageDraw.Draw(page).text((2, 2), "\n".join(lines), "black")
        return page

    def shapes() -> Image.Image:
        page = Image.new("RGB", SIZE, colour())
        for _ in range(8):
            corner = rng.integers(90, size=2)
            ImageDraw.Draw(page).ellipse([*corner, *corner + rng.integers(10, 60, 2)], colour())
        return page

    def shuffled(face: Image.Image) -> Image.Image:
        tiles = np.asarray(face).reshape(4, 28, 4, 28, 3).swapaxes(1, 2).reshape(16, 28, 28, 3)
        return picture(
            rng.permutation(tiles).reshape(4, 4, 28, 28, 3).swapaxes(1, 2).reshape(*SIZE, 3)
        )

    def compressed(face: Image.Image) -> Image.Image:
        face.save(file := io.BytesIO(), "jpeg", quality=3)
        return Image.open(file).convert("RGB")

    each = range(EACH)
    return {
        "Scenery": [scenery(photos[i % 2]) for i in each],
        "Digits": [picture(digit * 16) for digit in load_digits().images[-EACH:]],
        "Noise": [picture(rng.normal(128, rng.uniform(20, 100), (*SIZE, 3))) for _ in each],
        "Blanks": [Image.new("RGB", SIZE, colour() if i > 255 else (i,) * 3) for i in each],
        "Blurred to 8 px": [face.resize((8, 8), BICUBIC).resize(SIZE, BICUBIC) for face in faces],
        "Upside down": [face.rotate(180) for face in faces],
        "Text": [text() for _ in each],
        "Drawn shapes": [shapes() for _ in each],
        "Clouds of colour": [picture(rng.uniform(0, 255, (7, 7, 3))) for _ in each],
        "Negatives": [ImageOps.invert(face) for face in faces],
        "Faces in 16 shuffled tiles": [shuffled(face) for face in faces],
        "Faces under noise (σ = 30)": [picture(rng.normal(face, 30)) for face in faces],
        "Faces at JPEG quality 3": [compressed(face) for face in faces],
        "Faces at 5% brightness": [ImageEnhance.Brightness(face).enhance(0.05) for face in faces],
        "Red and blue swapped": [picture(np.asarray(face)[..., ::-1]) for face in faces],
    }


def peers(model, train: list, val: list):
    """The classifier's softmax alone, and behind a Mahalanobis distance in its last layer."""

    def encoded(images: list) -> tuple[np.ndarray, np.ndarray]:
        features, logits = Encoded.join(encode_images(model, images))
        features = torch.nn.functional.normalize(features[:, : model.head.feature_width])
        return features.numpy(), logits.double().softmax(dim=1).amax(dim=1).numpy()

    spread, (features, sure) = LedoitWolf().fit(encoded(train)[0]), encoded(val)
    distances = spread.mahalanobis(features)
    limit = np.quantile(distances, 1 - FALSE_ALARMS)
    alone, both = (for_coverage(s, COVERAGE) for s in (sure, np.where(distances <= limit, sure, 0)))

    def accepted(images: list) -> list[float]:
        features, sure = encoded(images)
        return [
            (sure > alone).mean(),
            ((spread.mahalanobis(features) <= limit) & (sure > both)).mean(),
        ]

    return accepted


def added_time(model, plain, pixels: np.ndarray, size: int) -> float:
    """As a share of `plain`'s processor time. The two take turns, so both meet the same load."""
    batches, seconds = pixels[: len(pixels) // size * size].reshape(-1, size, *SIZE, 3), [[], []]
    for batch in batches:
        for own, one in zip(seconds, (model, plain), strict=True):
            fastflow.sample(one, batch[:1])  # brings its weights back into the caches
            start = time.process_time()
            fastflow.sample(one, batch)
            own.append(time.process_time() - start)
    return float(np.median(np.divide(*seconds)) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.unfamiliar", description=__doc__)
    parser.add_argument("fairface", type=Path, help="with train.csv, val.csv and test.csv")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    tables = {name: pd.read_csv(args.fairface / f"{name}.csv") for name in ("train", "val", "test")}
    train, val, test = ([args.fairface / name for name in own.file] for own in tables.values())
    faces = [Image.open(path).convert("RGB") for path in test]
    kinds, pixels = {"Faces": faces} | other_kinds(faces), np.stack(faces[:640])
    for name in args.models:
        plain = copy.deepcopy(model := fastflow.load(name))
        plain.head.familiarity = None
        for own, false_alarms in ((model, None), (plain, 0)):
            fastflow.calibrate(
                own, args.fairface / "val.csv", false_alarms=false_alarms, progress=False
            )
            fastflow.optimize(own)
        others, rows = peers(plain, train[:MOST_TO_LEARN], val), []
        results = {kind: fastflow.sample(model, images) for kind, images in kinds.items()}
        for kind, images in kinds.items():
            shares = [*others(images), results[kind].accepted.float().mean()]
            rows.append([kind, *(f"{100 * share:.1f}" for share in shares)])
        print(
            f"\n{name}\n\n{markdown(['Accepted, %', 'Softmax', '+ Mahalanobis', 'fastflow'], rows)}"
        )
        flagged = tables["test"].assign(flagged=~results["Faces"].familiar.numpy())
        worst = flagged.groupby(["race", "gender"]).flagged.mean().sort_values()
        print(f"Flagged: {flagged.flagged.mean():.2%}; {worst.index[-1]} {worst.iloc[-1]:.2%}")
        for size in (1, 32):
            print(f"Time, {size} at once: {added_time(model, plain, pixels, size):+.1%}")


if __name__ == "__main__":
    main()
