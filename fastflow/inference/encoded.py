"""Labelled images as the classifier sees them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastflow.classifier.probing import probe_images
from fastflow.classifier.taps import find_taps
from fastflow.head.reader import Tap
from fastflow.inference.batches import in_order
from fastflow.inference.digests import image_digests
from fastflow.inputs.datasets import LabelledImages
from fastflow.model.model import Model


@dataclass(frozen=True)
class EncodedSet:
    """Float32 on the CPU. View 0 is the image as it is."""

    features: Tensor  # [views, images, width]
    logits: Tensor  # [views, images, state]
    labels: Tensor  # [images, attributes]
    digests: Tensor  # [images]
    weights: Tensor | None = None  # [images], above zero, if some count for more than others
    pooled: Tensor | None = None  # [views, images, the taps' widths], which may be bfloat16
    taps: tuple[Tap, ...] = ()

    def shares(self) -> Tensor:
        """Each image's weight, with a mean of 1."""
        return (
            torch.ones(len(self.labels), dtype=torch.float32, device="cpu")
            if self.weights is None
            else self.weights / self.weights.mean()
        )


def taps_of(model: Model, data: LabelledImages) -> list[Tap]:
    """What `taps=` asks for, on images like these."""
    if not model.taps:
        return []
    if model.preprocess is None:
        shape = next(iter(in_order(model, data)))[0].shape[1:]
    else:
        shape = torch.Size([model.preprocess.channels, *model.preprocess.size])
    layers = None if isinstance(model.taps, str) else model.taps
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        return find_taps(model.require_classifier(), probe_images(shape, model.device), layers)


@torch.no_grad()
def encode_set(
    model: Model,
    data: LabelledImages,
    runner: Callable[[Tensor], tuple[Tensor, ...]],
    *,
    views: Callable[[int, Tensor], list[Tensor]] = lambda _, pixels: [pixels],
    workers: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Run the classifier over the `views` that are made of each batch and its number.

    Returns each of the runner's outputs as [views, images, width], the labels and the digests.
    """
    stores: list[Tensor] = []
    done = 0
    with tqdm(desc="features", total=data.count, unit="img", disable=not progress) as bar:
        for index, (pixels, labels) in enumerate(in_order(model, data, workers, seed)):
            outputs = zip(*map(runner, views(index, pixels)), strict=True)
            parts, end = [torch.stack(output).cpu() for output in outputs], done + len(pixels)
            parts += [labels[None], image_digests(model, pixels)[None, :, None]]
            # Joining the batches at the end would take twice the memory, and fragment the heap.
            stores = stores or [_with_room(part[:, :0], data.count or 0) for part in parts]
            for i, part in enumerate(parts):
                if end > stores[i].shape[1]:
                    stores[i] = _with_room(stores[i][:, :done], 2 * end)
                stores[i][:, done:end] = part
            done = end
            bar.update(len(pixels))
    if not done:
        raise ValueError(
            "the data gave no images: it must not be empty, and must allow many passes"
        )
    *found, all_labels, digests = (store[:, :done] for store in stores)
    return found, all_labels[0], digests[0, :, 0]


def _with_room(store: Tensor, images: int) -> Tensor:
    larger = store.new_empty(len(store), images, store.shape[2])
    larger[:, : store.shape[1]] = store
    return larger
