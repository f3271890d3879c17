"""A linear probe: only the classifier's last layer, fitted on cached features."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastflow.head.space import Space
from fastflow.inference.encoded import EncodedSet
from fastflow.model.model import Model
from fastflow.training import parallel
from fastflow.training.design import Design, Scaling, all_rows
from fastflow.training.features import check_encoded
from fastflow.training.loss import cross_entropy
from fastflow.training.ridge import Ridge

RIDGES = (1e-1, 1e-2, 1e-3, 1e-4)  # penalties on standardised features, of which val picks one
TOLERANCE = 1e-6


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
    model.head.forget_reader()
    return with_logits(train, weight, bias), with_logits(val, weight, bias)


def with_logits(data: EncodedSet, weight: Tensor, bias: Tensor) -> EncodedSet:
    return replace(data, logits=linear(data.features, weight, bias))


def fit_linear(
    space: Space, train: EncodedSet, val: EncodedSet, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax regression on the features."""
    rows, width = all_rows(train), train.features.shape[2]
    variance, mean = torch.var_mean(train.features.flatten(0, 1), dim=0, correction=0)
    scaling = Scaling(mean, variance.sum().sqrt().clamp(min=1e-12))
    ridge = Ridge(space, Design(train, (), scaling, rows, device), tolerance=TOLERANCE)
    found = []
    for penalty in RIDGES:
        (weight,), (bias,) = ridge.fit(penalty * len(space.sizes) / width)
        weight = weight.cpu() / scaling.deviation
        bias = bias.cpu() - weight @ mean
        losses = cross_entropy(space, val.features[0] @ weight.T + bias, val.labels)
        found.append(((losses * val.shares()).mean().item(), weight, bias))
        if found[-1][0] > found[0][0]:
            break
        found = found[-1:]
    return found[0][1:]
