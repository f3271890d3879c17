"""A linear probe: only the classifier's last layer, fitted on cached features."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fastflow.common.tensors import slices
from fastflow.head.space import Space
from fastflow.inference.encoded import EncodedSet
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.features import check_encoded
from fastflow.training.loss import cross_entropy

RIDGES = (1e-1, 1e-2, 1e-3, 1e-4)  # penalties on standardised features, of which val picks one


def train_probe(model: Model, train: EncodedSet, val: EncodedSet) -> tuple[EncodedSet, EncodedSet]:
    """Returns the two sets with the new layer's logits."""
    if model.last_layer is None:
        raise ValueError("a linear probe reads the last layer's input: leave out feature_layer")
    layer = model.require_classifier().get_submodule(model.last_layer)
    if layer.bias is None or len(layer.get_parameter("weight")) != model.space.width:
        raise ValueError(
            "a linear probe needs a last layer with a bias, and a logit for each class"
        )
    check_encoded(model, "train", train)
    weight, bias = (layer.get_parameter(name).detach().float().cpu() for name in ("weight", "bias"))
    if not torch.allclose(val.features[0] @ weight.flatten(1).T + bias, val.logits[0], 0.02, 0.02):
        raise ValueError(
            "this classifier's logits are not those of one layer, so it cannot be probed"
        )
    weight, bias = fit_linear(model.space, train, val, model.device)
    layer.load_state_dict({"weight": weight.view_as(layer.get_parameter("weight")), "bias": bias})
    parallel.share_weights(layer)
    return with_logits(train, weight, bias), with_logits(val, weight, bias)


def with_logits(data: EncodedSet, weight: Tensor, bias: Tensor) -> EncodedSet:
    return replace(data, logits=data.features @ weight.T + bias)


def fit_linear(
    space: Space, train: EncodedSet, val: EncodedSet, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax regression on the features."""
    features = train.features.flatten(0, 1)
    labels = train.labels.repeat(len(train.features), 1)
    shares = train.shares().repeat(len(train.features)).to(device) / len(labels)
    mean = features.mean(dim=0)
    deviation = features.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-12)
    probe = nn.utils.skip_init(nn.Linear, features.shape[1], space.width).to(device)
    for parameter in probe.parameters():
        nn.init.zeros_(parameter)

    def logits(rows: Tensor) -> Tensor:
        return probe(((rows - mean) / deviation).to(device))

    def fit(ridge: float) -> tuple[float, Tensor, Tensor]:
        def closure() -> Tensor:
            probe.zero_grad()
            total = ridge / 2 * probe.get_parameter("weight").square().sum()
            total.backward()
            for part in slices(len(features), 65536):
                loss = cross_entropy(space, logits(features[part]), labels[part]) @ shares[part]
                loss.backward()
                total = total.detach() + loss.detach()
            return total

        torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe").step(
            closure
        )
        with torch.no_grad():
            weight = probe.get_parameter("weight").cpu() / deviation
            bias = probe.get_parameter("bias").cpu() - weight @ mean
            losses = cross_entropy(space, logits(val.features[0]), val.labels).cpu()
            return (losses * val.shares()).mean().item(), weight, bias

    return min(map(fit, RIDGES), key=lambda fitted: fitted[0])[1:]
