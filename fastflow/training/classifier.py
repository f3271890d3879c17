"""Trains a classifier, for users who come with images and no model."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from fastflow import backbone
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.images import slices
from fastflow.model import Model
from fastflow.space import Space
from fastflow.training.augment import augment
from fastflow.training.head import Encoded

WEIGHT_DECAY = 0.05
SMOOTHING = 0.05
RIDGES = (1e-1, 1e-2, 1e-3, 1e-4)  # the linear probe's penalties, of which val picks one


def cross_entropy(space: Space, logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    truth = space.one_hot(labels.to(logits.device)).float()
    truth = space.map(lambda part: part.lerp(part.mean(dim=1, keepdim=True), smoothing), truth)
    return -(space.log_softmax(logits.float()) * truth).sum() / truth.sum()


def train_classifier(
    model: Model,
    train: LabelledImages,
    val: LabelledImages,
    *,
    epochs: int,
    batch_size: int,
    lr: float,
    flip: bool | None,
    seed: int,
    progress: bool,
) -> bool:
    """Train all of `model.classifier` with AdamW, on a learning rate that rises and then falls."""
    assert model.classifier is not None and train.count is not None
    generator = torch.Generator().manual_seed(seed)
    device = model.device
    # Equal batches, so that BatchNorm never meets a last batch of one image.
    per_epoch = max(1, min(math.ceil(train.count / batch_size), train.count // 2))
    steps = epochs * per_epoch
    model.classifier.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(
        model.classifier.parameters(), lr, weight_decay=WEIGHT_DECAY, fused=True
    )
    rate = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _rate(step / steps, 1 / steps))
    with tqdm(desc="classifier", total=steps, unit="step", disable=not progress) as bar:
        for _ in range(epochs):
            batches = torch.randperm(train.count, generator=generator).tensor_split(per_epoch)
            rows = [batch.tolist() for batch in batches]
            for images, labels in DataLoader(
                train.source, batch_sampler=rows, collate_fn=train.collate
            ):
                views = augment(model.load_batch(images), generator, bool(flip))
                with mixed_precision(device):
                    _, logits = model.encode(views, training=True)
                optimiser.zero_grad()
                cross_entropy(model.space, logits, labels, SMOOTHING).backward()
                optimiser.step()
                rate.step()
                bar.update()
            right, labels = _validate(model, val)
            if flip is None:
                mirrored, _ = _validate(model, val, mirrored=True)
                flip = mirror_keeps_labels(model.space, right, mirrored, labels) or None
            bar.set_postfix(val=f"{right[labels >= 0].float().mean():.1%}", flip=bool(flip))
    optimiser.zero_grad()
    model.classifier.to(memory_format=torch.contiguous_format)
    return bool(flip)


def _rate(done: float, step: float) -> float:
    return min(1, (done + step) / 0.1) * (1 + math.cos(math.pi * done)) / 2


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@torch.no_grad()
def _validate(model: Model, val: LabelledImages, mirrored: bool = False) -> tuple[Tensor, Tensor]:
    """Which of the classifier's answers are right, and the labels: [images, attributes] each."""
    right, truth = [], []
    for images, labels in val.batches(model.batch_size()):
        batch = model.load_batch(images)
        with mixed_precision(model.device):
            _, logits = model.encode(batch.flip(-1) if mirrored else batch)
        right.append(model.space.map(lambda z: z.argmax(1, keepdim=True), logits).cpu() == labels)
        truth.append(labels)
    return torch.cat(right), torch.cat(truth)


def mirror_keeps_labels(space: Space, right: Tensor, mirrored: Tensor, labels: Tensor) -> bool:
    """Whether a classifier that never saw a mirrored image knows every class in a mirror too.

    If mirroring turned one class into another, it could not find most of both, both ways.
    """
    truth = space.one_hot(labels).float()
    plain, turned = ((space.per_column(r) * truth).sum(0) / truth.sum(0) for r in (right, mirrored))
    return bool((torch.minimum(plain, turned) >= 0.7).all() and (turned >= plain - 0.05).all())


def train_probe(model: Model, train: Encoded, val: Encoded) -> tuple[Encoded, Encoded]:
    """Fit only the classifier's last layer, on cached features. Returns them with its logits."""
    assert model.classifier is not None
    layer = model.classifier.get_submodule(backbone.final_layer(model.classifier, model.space)[0])
    features = train.features.flatten(0, 1)
    labels = train.labels.repeat(len(train.features), 1)
    mean = features.mean(dim=0)
    deviation = features.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-12)
    probe = nn.utils.skip_init(nn.Linear, features.shape[1], model.space.width).to(model.device)
    for parameter in probe.parameters():
        nn.init.zeros_(parameter)

    def logits(rows: Tensor) -> Tensor:
        return probe(((rows - mean) / deviation).to(model.device))

    def fit(ridge: float) -> tuple[float, Tensor, Tensor]:
        def closure() -> Tensor:
            probe.zero_grad()
            total = ridge / 2 * probe.get_parameter("weight").square().sum()
            total.backward()
            for part in slices(len(features), 65536):
                share = len(labels[part]) / len(labels)
                loss = share * cross_entropy(model.space, logits(features[part]), labels[part])
                loss.backward()
                total = total.detach() + loss.detach()
            return total

        torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe").step(
            closure
        )
        with torch.no_grad():
            weight = probe.get_parameter("weight").cpu() / deviation
            bias = probe.get_parameter("bias").cpu() - weight @ mean
            return (
                cross_entropy(model.space, logits(val.features[0]), val.labels).item(),
                weight,
                bias,
            )

    _, weight, bias = min(map(fit, RIDGES), key=lambda fitted: fitted[0])
    layer.load_state_dict({"weight": weight.view_as(layer.get_parameter("weight")), "bias": bias})
    train, val = (replace(data, logits=data.features @ weight.T + bias) for data in (train, val))
    return train, val
