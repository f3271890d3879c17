"""Low-rank adapters on the classifier's linear and convolution layers, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fastflow.common.extras import require
from fastflow.common.seeds import seeded
from fastflow.model.model import Model
from fastflow.training.settings import Settings

LEARNING_RATE = 1e-3  # adapters start from nothing, whatever the size of the weights under them


def _adaptable(layer: nn.Module) -> bool:
    """Only where the adapter is sure to merge into the same function, so no subclasses."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


@contextmanager
def adapters(model: Model, settings: Settings) -> Iterator[None]:
    """Inside, only adapters and the last layer can be trained. On the way out they are merged."""
    peft, classifier = require("peft", "lora"), model.require_classifier()
    last = model.last_layer
    names = [name for name, m in classifier.named_modules() if _adaptable(m) and name != last]
    if not names:
        raise ValueError('the classifier has no layer that LoRA can adapt: use finetune="full"')
    trainable = {parameter: parameter.requires_grad for parameter in classifier.parameters()}
    # As a pattern, since peft would take a list's names for suffixes.
    pattern = "|".join(name.replace(".", r"\.") for name in names)
    rank = settings.lora_rank
    with seeded(settings.seed, device=model.device):
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=pattern)
        tuner = peft.LoraModel(classifier, config, "default")
    if last is not None:
        classifier.get_submodule(last).requires_grad_(True)
    yield
    tuner.merge_and_unload()
    for parameter, flag in trainable.items():
        parameter.requires_grad_(flag)
