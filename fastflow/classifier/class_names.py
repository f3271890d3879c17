"""Reads class names out of other libraries' models."""

from collections import Counter

from torch import nn

from fastflow.classifier.encoders import is_transformers


def own_classes(classifier: nn.Module, preprocess: object) -> list[str]:
    """The names that the classifier knows, or that torchvision's weights do."""
    names = _names(classifier, preprocess)
    if not names:
        raise ValueError(
            "the classifier does not know the names of its classes: pass classes=, in the order of "
            "its logits"
        )
    # ImageNet has a bird and a machine called "crane".
    counts = Counter(names)
    return [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names)]


def _names(classifier: nn.Module, preprocess: object) -> list[str] | None:
    if hasattr(preprocess, "meta"):
        return preprocess.meta.get("categories")
    if is_transformers(classifier):
        config = vars(classifier.config)
        names = [name for _, name in sorted((config.get("id2label") or {}).items())]
        if config.get("problem_type") in ("multi_label_classification", "regression"):
            raise ValueError(
                f"the classifier is for {config['problem_type']}, so its labels are not one set of "
                'classes: pass classes= with one attribute for each, as {"hat": ["no", "yes"]}'
            )
        return None if names == [f"LABEL_{i}" for i in range(len(names))] else names
    config = getattr(classifier, "pretrained_cfg", None) or {}
    count = getattr(classifier, "num_classes", None)
    if count != config.get("num_classes"):  # it has a new last layer
        return None
    if config.get("label_names"):
        return list(config["label_names"])
    # Only timm's own weights are known to be ImageNet's, and not just as many.
    if count != 1000 or not (config.get("hf_hub_id") or "timm/").startswith("timm/"):
        return None
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_descriptions())
