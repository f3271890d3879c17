"""One training step's loss on images, for the classifier alone or together with the head."""

import os

import torch
from torch import Tensor, nn

from fastflow.model.model import Model
from fastflow.training.loss import Corruption, cross_entropy, focused_mean, head_loss
from fastflow.training.settings import Settings

MEMORY_SHARE = 0.35  # of the device, for activations. Gradients and workspace take as much again.
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def mixed_precision(device: torch.device, settings: Settings) -> torch.autocast:
    enabled = settings.mixed_precision and has_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


class Objective(nn.Module):
    def __init__(self, model: Model, settings: Settings, with_head: bool, adapters: bool) -> None:
        super().__init__()
        self.model, self.settings, self.with_head = model, settings, with_head
        # Under adapters, BatchNorm's statistics are among the weights that stay as they are.
        self.classifier_mode = not adapters

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        model, settings = self.model, self.settings
        with mixed_precision(images.device, settings):
            features, logits = model.encode(images, training=self.classifier_mode)
        losses = cross_entropy(model.space, logits.float(), labels, settings.smoothing)
        if self.with_head:
            corruption = Corruption.draw(len(images), model.space)
            losses = losses + head_loss(model.head, features, logits, labels, corruption)
        return focused_mean(losses, settings.focus)

    def micro_batch(self, images: Tensor) -> int:
        """How many images fit in memory at once, from what two of them save for the backward."""
        saved: dict[int, int] = {}
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.parameters()}

        def measure(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor

        sizes = []
        # The difference of two batch sizes leaves out what does not grow, such as cast weights.
        for count in (1, 2):
            saved.clear()
            hooks = torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor)
            with hooks, mixed_precision(images.device, self.settings):
                self.model.encode(images[:1].repeat_interleave(count, dim=0))
            sizes.append(sum(saved.values()))
        if images.is_cuda:
            memory = torch.cuda.get_device_properties(images.device).total_memory
        else:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            memory //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(2, int(MEMORY_SHARE * memory / max(1, sizes[1] - sizes[0])))


def default_rate(classifier: nn.Module) -> float:
    """A learning rate for the classifier, in proportion to its weights.

    Adam's steps have the size of the rate, and pretrained weights differ tenfold in size from one
    recipe to another. A network without BatchNorm, such as a transformer, needs gentler steps.
    """
    sizes = [
        p.detach().float().square().mean().sqrt() for p in classifier.parameters() if p.ndim > 1
    ]
    has_norms = any(isinstance(m, BATCH_NORMS) for m in classifier.modules())
    return torch.stack(sizes).median().item() * (0.012 if has_norms else 0.002)
