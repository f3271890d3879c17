"""Networks that give features and no logits, and the linear probe that supplies those."""

import sys

import torch
from torch import Tensor, nn

from fastflow.classifier.features import first_tensor, pool, stand_in
from fastflow.classifier.probing import Follower
from fastflow.classifier.readout import as_matrix
from fastflow.common.checks import MAX_FEATURE_WIDTH, check_limit


def is_transformers(module: nn.Module) -> bool:
    # Whoever has such a model has imported this already.
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def is_encoder(module: nn.Module) -> bool:
    """Whether a library's model is known to have no classification layer."""
    home = type(module).__module__
    if home.startswith("transformers."):
        return "ForImageClassification" not in type(module).__name__ or not module.num_labels
    if home.startswith("timm.") and getattr(module, "num_classes", None) == 0:
        return True
    # The usual way to take the last layer off is to put an Identity in its place.
    return home.startswith("torchvision.") and type([*module.modules()][-1]) is nn.Identity


class Probed(nn.Module):
    """An encoder and a linear layer on its features. The layer is zero until it is trained."""

    def __init__(
        self, encoder: nn.Module, outputs: int, image: Tensor, channels_last: bool | None
    ) -> None:
        super().__init__()
        self.encoder, self.training, self.channels_last = encoder, encoder.training, channels_last
        like = next(encoder.parameters(), image)
        width = pool(_unpooled(stand_in(encoder, False), image.to(like)), channels_last).numel()
        check_limit("the feature width", width, MAX_FEATURE_WIDTH)
        with torch.inference_mode(False):
            self.probe = nn.utils.skip_init(nn.Linear, width, outputs, device=like.device)
            for parameter in self.probe.train(self.training).parameters():
                nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        features = pool(_unpooled(self.encoder, images), self.channels_last)
        return self.probe(as_matrix(features, images.shape[0]).to(self.probe.weight.dtype))


def find_layout(encoder: nn.Module, images: Tensor) -> bool:
    """Whether the channels come last in what the encoder gives for the probe images."""
    images = images.to(next(encoder.parameters(), images).dtype)
    with Follower(images) as follower:
        output = _unpooled(stand_in(encoder, False), images)
    return follower.channels_last(output, "the encoder's output")


def without_probe(classifier: nn.Module) -> nn.Module:
    return classifier.encoder if isinstance(classifier, Probed) else classifier


def _unpooled(encoder: nn.Module, images: Tensor) -> Tensor:
    output = encoder(images)
    if (first := first_tensor(output)) is None:
        raise TypeError(f"the model must return a tensor, not a {type(output).__name__}")
    if hasattr(getattr(encoder, "pooler", None), "dense"):
        # Most ViT checkpoints lack this layer, so it is random. The class token is what it reads.
        return first[:, 0]
    pooled = getattr(output, "pooler_output", None)
    return first if pooled is None else pooled
