"""Building a classifier for saved weights."""

import pytest
import torch

from fastflow.classifier import recipes


@pytest.mark.parametrize(
    ("library", "name"),
    [("timm", "test_resnet"), ("timm", "test_vit"), ("torchvision", "squeezenet1_1")],
)
def test_no_weight_is_drawn_only_to_be_replaced(library, name):
    model = recipes.build({"library": library, "name": name, "options": {}})
    matrices = [p for p in model.parameters() if p.ndim > 1]
    assert matrices
    assert all(p.requires_grad and not p.any() for p in matrices)
    assert torch.nn.Linear(2, 2).weight.all()
