"""From images in any form to the classifier's features and logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastflow.inputs.images import Images, as_items, read_batch, slices
from fastflow.model import Model


def encode_images(model: Model, images: Images) -> Iterator[tuple[Tensor, Tensor]]:
    """The features and logits of images in any form, a batch at a time."""
    model.require_classifier()
    items = as_items(images)
    for part in slices(len(items), model.batch_size()):
        with torch.no_grad():
            encoded = model.encode(model.prepare(read_batch(items[part], model.preprocess)))
        yield encoded
