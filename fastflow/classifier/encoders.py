"""Networks that give features and no logits, and the linear probe that supplies those."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from fastflow.classifier.features import pool, stand_in
from fastflow.common.checks import MAX_FEATURE_WIDTH, check_limit
from fastflow.inputs.preprocess import Preprocess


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

    def __init__(self, encoder: nn.Module, outputs: int, preprocess: Preprocess) -> None:
        super().__init__()
        self.encoder, self.training = encoder, encoder.training
        like = next(encoder.parameters(), torch.empty(0))
        blank = torch.zeros(1, preprocess.channels, *preprocess.size).to(like)
        with torch.no_grad():
            width = _features(stand_in(encoder, False), blank).shape[1]
        check_limit("the feature width", width, MAX_FEATURE_WIDTH)
        with torch.inference_mode(False):
            self.probe = nn.utils.skip_init(nn.Linear, width, outputs, device=like.device)
            for parameter in self.probe.train(self.training).parameters():
                nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return self.probe(_features(self.encoder, images).to(self.probe.weight.dtype))


def without_probe(classifier: nn.Module) -> nn.Module:
    return classifier.encoder if isinstance(classifier, Probed) else classifier


def first_tensor(output: Any) -> Tensor:
    """The logits or features in what a module returns."""
    found = output if isinstance(output, Tensor) else output[0]
    if not isinstance(found, Tensor):
        raise TypeError(f"the model must return a tensor, not a {type(output).__name__}")
    return found


def _features(encoder: nn.Module, images: Tensor) -> Tensor:
    output = encoder(images)
    if hasattr(getattr(encoder, "pooler", None), "dense"):
        # Most ViT checkpoints lack this layer, so it is random. The class token is what it reads.
        return first_tensor(output)[:, 0]
    pooled = getattr(output, "pooler_output", None)
    return pool(first_tensor(output) if pooled is None else pooled, channels_last=False)
