"""Recipes that rebuild a library's classifier from its name, so that no code is saved."""

import copy
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastflow.classifier.encoders import is_encoder
from fastflow.classifier.features import first_tensor, stand_in
from fastflow.common.checks import (
    MAX_RECIPE_BYTES,
    MAX_RECIPE_NUMBER,
    MAX_RECIPE_TENSORS,
    check_limit,
)
from fastflow.common.extras import require

Recipe = dict[str, Any]

# A recipe comes from a file, and other options could make a library open more files.
OPTIONS = {
    "timm": {"num_classes", "in_chans", "img_size", "global_pool"},
    "torchvision": {
        *("num_classes", "aux_logits", "aux_classes"),
        *("transform_input", "init_weights", "image_size"),
    },
}
WORD = re.compile(r"[\w+-]*")  # so neither a path nor a repository
# What builders raise for an option that they lack, and models for an input that they cannot take.
FAILURES = (TypeError, ValueError, RuntimeError, AssertionError, LookupError, ArithmeticError)
_BYTES = "the memory in bytes that the classifier's recipe needs beside its weights"
_DRAWS = {"uniform_", "normal_", "kaiming_uniform_", "erfinv_"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def weight_shapes(recipe: Recipe) -> dict[str, torch.Size]:
    """The shapes of the recipe's weights, found without making them."""
    builder = _builder(recipe)
    with torch.random.fork_rng(devices=[]):
        return shapes(build_weightless(builder))


def build(recipe: Recipe) -> nn.Module:
    """The recipe's architecture, for weights to be loaded into. Check its `weight_shapes` first."""
    builder = _builder(recipe)
    with torch.random.fork_rng(devices=[]), _Undrawn():
        return builder()


def _builder(recipe: Recipe) -> Callable[[], nn.Module]:
    library, name, options = recipe["library"], recipe["name"], recipe["options"]
    refusal = ValueError(
        f"the classifier's recipe is not one that fastflow writes: {recipe!s:.200}"
    )
    if not isinstance(options, dict) or not _is_plain(options):
        raise refusal
    if library == "transformers":
        kind = _transformers_class(name)
        if _settings(options, _defaults(kind)) != options:
            raise refusal
        return lambda: kind(kind.config_class(**copy.deepcopy(options)))
    if library not in OPTIONS or not OPTIONS[library].issuperset(options):
        raise refusal
    if library == "torchvision":
        from torchvision import models

        # Not its detectors, whose builders download weights.
        if name not in models.list_models(models):
            raise ValueError(f"torchvision has no classifier {name!r}")
        return lambda: _torchvision_model(name, options)
    import timm

    if name not in timm.list_models():
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    return lambda: timm.create_model(name, **options)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(WORD.fullmatch(value))
    return value is None or (isinstance(value, int | float) and abs(value) <= MAX_RECIPE_NUMBER)


def _torchvision_model(name: str, options: dict[str, Any]) -> nn.Module:
    """As in timm, no classes means no last layer."""
    from torchvision.models import get_model

    options = dict(options)
    classes, auxiliary = options.get("num_classes"), options.pop("aux_classes", None)
    if classes != 0 and auxiliary is None:
        return get_model(name, **options)
    model = get_model(name, **options | {"num_classes": auxiliary or 1})
    last, layer = [*model.named_modules()][-1]
    model.set_submodule(last, nn.Linear(layer.in_features, classes) if classes else nn.Identity())
    return model


def _transformers_class(name: str) -> Any:
    """One of the library's own image models. Its Auto classes would follow a config to code."""
    transformers = require("transformers", "transformers")
    auto = transformers.models.auto.modeling_auto
    known = {"CLIPVisionModel", "CLIPVisionModelWithProjection", "SiglipVisionModel"}
    for table in (
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
    ):
        for names in table.values():
            known.update([names] if isinstance(names, str) else names)
    kind = getattr(transformers, name) if name in known and "Timm" not in name else None
    # Such a config names a second model, which the library would then fetch.
    if kind is None or "backbone_config" in kind.config_class.sub_configs:
        raise ValueError(f"transformers {transformers.__version__} has no image model {name!r}")
    return kind


def _defaults(kind: Any) -> dict[str, Any]:
    return kind.config_class().to_dict() | {"num_labels": 0}


def _settings(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that describe an architecture. Those that all models have can name code to run."""
    general = require("transformers", "transformers").PretrainedConfig().to_dict()
    return {
        key: _settings(value, defaults[key]) if isinstance(value, dict) else value
        for key, value in config.items()
        if key in defaults
        and key not in general
        and not key.startswith("_")
        and isinstance(value, dict) == isinstance(defaults[key], dict)
    }


def _transformers_recipe(classifier: Any) -> Recipe:
    config = classifier.config.to_dict() | {"num_labels": classifier.config.num_labels}
    options = json.loads(json.dumps(_settings(config, _defaults(type(classifier)))))
    return {"library": "transformers", "name": type(classifier).__name__, "options": options}


def find_recipe(classifier: nn.Module, input_shape: tuple[int, ...]) -> Recipe | None:
    """A recipe that is shown to compute what `classifier` does, or None if it is custom."""
    weights = classifier.state_dict()
    like = next(classifier.parameters(), torch.empty(0))
    probe = torch.randn(1, *input_shape, generator=torch.Generator().manual_seed(0), device="cpu")
    for recipe in _candidates(classifier):
        try:
            if weight_shapes(recipe) != shapes(classifier):
                continue
            # Equal shapes say nothing of strides, activations or pooling.
            rebuilt = build(recipe).to(like)
            rebuilt.load_state_dict(weights)
            with torch.no_grad():
                ours, theirs = (
                    first_tensor(stand_in(m, False)(probe.to(like))) for m in (rebuilt, classifier)
                )
            if ours is None or theirs is None:
                continue
            tolerance = 1e-4 * theirs.abs().max().item()
            if type(rebuilt) is type(classifier) and torch.allclose(ours, theirs, 1e-3, tolerance):
                return recipe
        except FAILURES:
            continue
    return None


def _candidates(classifier: nn.Module) -> Iterator[Recipe]:
    module = type(classifier).__module__
    if module.startswith("transformers."):
        yield _transformers_recipe(classifier)
        return
    layers = [m for m in classifier.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not layers:
        return
    headless = is_encoder(classifier)
    options: dict[str, Any] = {"num_classes": 0 if headless else layers[-1].weight.shape[0]}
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
        # Most users replace the last layer alone, and leave the auxiliary ones as they were.
        others = [
            m.out_features
            for name, m in classifier.named_modules()
            if name.lower().startswith("aux") and isinstance(m, nn.Linear)
        ]
        if others and others[-1] != options["num_classes"]:
            options["aux_classes"] = others[-1]
        for name in list_models(sys.modules["torchvision.models"]):
            if hasattr(sys.modules[module], name):
                yield {"library": "torchvision", "name": name, "options": options}


def shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def build_weightless(build: Callable[[], nn.Module]) -> nn.Module:
    """The module without its weights. A builder that asks for too much else is stopped."""
    with _Weightless() as mode:
        module = build()
    saved = module.state_dict()
    unsaved = sum(t.nbytes for name, t in module.named_buffers() if t.is_meta and name not in saved)
    check_limit(_BYTES, mode.bytes + unsaved, MAX_RECIPE_BYTES)
    return module


class _Undrawn(TorchFunctionMode):
    """Parameters start at zero, as drawing them takes longer than loading them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", None) in _DRAWS:
            target.detach().zero_()
            return target
        return func(*args, **kwargs)


class _Weightless(TorchDispatchMode):
    """Allocates no weights. Unlike the meta device, it leaves a builder's arithmetic real."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        real = not any(isinstance(t, Tensor) and t.is_meta for t in tree_leaves(args))
        if func._schema.is_mutable or func.is_view:
            return func(*args, **kwargs) if real or func.is_view else args[0]
        self.tensors += 1
        check_limit("the number of tensors in the recipe", self.tensors, MAX_RECIPE_TENSORS)
        if _READS_VALUES.isdisjoint(func.tags):
            device = {"device": torch.device("meta")} if "device" in kwargs else {}
            planned = func(*tree_map_only(Tensor, lambda t: t.to("meta"), args), **kwargs | device)
            if not real or func is torch.ops.aten.empty.memory_format:
                return planned
            self.bytes += sum(t.nbytes for t in tree_leaves(planned) if isinstance(t, Tensor))
            check_limit(_BYTES, self.bytes, MAX_RECIPE_BYTES)
        return func(*args, **kwargs)
