"""Recipes that rebuild a timm or torchvision classifier from its name, so that no code is saved."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastflow.backbone import stand_in

Recipe = dict[str, Any]

# A recipe comes from a file, and other options could make a library open more files.
OPTIONS = {
    "timm": {"num_classes", "in_chans", "img_size", "global_pool"},
    "torchvision": {"num_classes", "aux_logits", "transform_input", "init_weights", "image_size"},
}


def build(recipe: Recipe) -> nn.Module:
    """The recipe's architecture, with random weights."""
    library, name, options = recipe["library"], recipe["name"], recipe["options"]
    if library not in OPTIONS or not OPTIONS[library].issuperset(options):
        raise ValueError(f"the classifier's recipe is not one that fastflow writes: {recipe}")
    with torch.random.fork_rng(devices=[]):
        if library == "torchvision":
            from torchvision.models import get_model

            return get_model(name, **options)
        import timm

        if name not in timm.list_models():
            raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
        return timm.create_model(name, **options)


def find_recipe(classifier: nn.Module, input_shape: tuple[int, ...]) -> Recipe | None:
    """A recipe that is shown to compute what `classifier` does, or None if it is custom."""
    weights = classifier.state_dict()
    shapes = _shapes(classifier)
    like = next(classifier.parameters(), torch.empty(0))
    probe = torch.randn(1, *input_shape, generator=torch.Generator().manual_seed(0), device="cpu")
    for recipe in _candidates(classifier):
        try:
            with _Weightless():
                sketch = build(recipe)
            if type(sketch) is not type(classifier) or _shapes(sketch) != shapes:
                continue
            # Equal shapes say nothing of strides, activations or pooling.
            rebuilt = build(recipe).to(like)
            rebuilt.load_state_dict(weights)
            with torch.no_grad():
                ours, theirs = (stand_in(m, False)(probe.to(like)) for m in (rebuilt, classifier))
            if torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item()):
                return recipe
        except (TypeError, ValueError, RuntimeError, AssertionError):
            continue  # the architecture has no such option, or takes another input
    return None


def _candidates(classifier: nn.Module) -> Iterator[Recipe]:
    module = type(classifier).__module__
    layers = [m for m in classifier.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not layers:
        return
    options: dict[str, Any] = {"num_classes": layers[-1].weight.shape[0]}
    if module.startswith("timm.") and (config := getattr(classifier, "pretrained_cfg", None)):
        if isinstance(layers[0], nn.Conv2d):
            options["in_chans"] = layers[0].in_channels
        size = getattr(getattr(classifier, "patch_embed", None), "img_size", None)
        pool = getattr(classifier, "global_pool", None)
        pool = getattr(pool, "pool_type", pool)
        sized = options | ({"img_size": list(size)} if size else {})
        pooled = sized | ({"global_pool": pool} if isinstance(pool, str) else {})
        for choice in (sized, options, pooled):
            yield {"library": "timm", "name": config["architecture"], "options": choice}
    elif module.startswith("torchvision.models."):
        from torchvision.models import list_models

        kept = OPTIONS["torchvision"].intersection(vars(classifier)) - {"num_classes"}
        options |= {name: getattr(classifier, name) for name in kept}
        if "aux_logits" in options:
            options["init_weights"] = False
        for name in list_models(sys.modules["torchvision.models"]):
            if hasattr(sys.modules[module], name):
                yield {"library": "torchvision", "name": name, "options": options}


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


class _Weightless(TorchFunctionMode):
    """Allocates no weights. Unlike the meta device, it leaves a builder's arithmetic real."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))
