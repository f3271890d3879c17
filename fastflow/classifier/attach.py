"""Makes what a user passes as the classifier ready for a head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import nn

from fastflow.classifier import exported
from fastflow.classifier.encoders import Probed, find_layout
from fastflow.classifier.features import final_layer, unwrap
from fastflow.classifier.probing import Attributes, find_readout, keeps_images_apart, probe_images
from fastflow.classifier.readout import Features, Logits, Readout, run_hooked
from fastflow.classifier.recipes import FAILURES
from fastflow.common.checks import MAX_INPUT_SIDE, MAX_RESIZE_SIDE, check_limit
from fastflow.common.labels import listed
from fastflow.head.space import Space
from fastflow.inputs.preprocess import Preprocess

Shape = tuple[int, ...]

# To probe a classifier on when nothing gives its input's size, with the likeliest first.
SIDES = (224, 256, 384, 299, *range(4, 129), 160, 192, 227, 240, 288, 320, 448, 512)


def as_module(given: object) -> nn.Module:
    if isinstance(given, torch.jit.ScriptModule):
        raise TypeError(f"the classifier must be an eager nn.Module. {exported.TORCHSCRIPT}")
    if not isinstance(given, nn.Module):
        raise TypeError(
            "the classifier must be an eager nn.Module, a torch.export program, an ONNX graph or "
            f"the file of either, not {type(given).__name__}"
        )
    if hasattr(given, "range_constraints"):
        raise TypeError("pass the torch.export program itself, and not its module()")
    return unwrap(given)


def input_shape(preprocess: Preprocess | None, given: Sequence[int] | None) -> Shape | None:
    if preprocess is None:
        return None if given is None else tuple(given)
    if given is not None:
        raise ValueError("the preprocessing sets the input's shape: leave out input_shape=")
    check_limit("the input's side", max(preprocess.size), MAX_INPUT_SIDE)
    check_limit("the side to resize to", np.max(preprocess.resize or 0), MAX_RESIZE_SIDE)
    return preprocess.channels, *preprocess.size


def attach(
    classifier: nn.Module,
    attributes: Attributes,
    shape: Shape | None,
    feature_layer: str | None,
    probe: bool,
    readout: Readout | None,
) -> tuple[nn.Module, Readout]:
    """The classifier, with its linear probe if it needs one, and where it is read."""
    if isinstance(classifier, exported.OnnxClassifier):
        feature_layer = None if probe else "features"
    if feature_layer is not None and feature_layer not in dict(classifier.named_modules()):
        children = listed([child for child, _ in classifier.named_children()], 20)
        raise ValueError(f"the classifier has no layer {feature_layer!r}: it has {children}")
    if probe and (shape is None or feature_layer is not None):
        raise ValueError(
            "an encoder's features are its output, which is measured on a probe image: "
            "pass preprocess=, and no feature_layer="
        )
    if shape is None and readout is not None:
        return classifier, readout
    device = next(classifier.parameters(), torch.empty(0)).device
    images = probe_images(shape or _usual_shape(classifier, device), device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), running_on(images.shape[1:]):
        last = None if readout is None else readout.encoder_channels_last
        if probe:
            last = find_layout(classifier, images) if readout is None else last
            classifier = Probed(classifier, sum(map(len, attributes.values())), images[:1], last)
        if readout is None:
            found = find_readout(classifier, images, attributes, feature_layer)
            return classifier, found._replace(encoder_channels_last=last)
        if (width := readout.read(classifier, images[:1]).features.shape[1]) != readout.width:
            raise ValueError(f"the classifier gives {width} features, and not {readout.width}")
    return classifier, readout


def _usual_shape(classifier: nn.Module, device: torch.device) -> Shape:
    layers = [m for m in classifier.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    channels = [layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)][:1] or [1]
    shapes: list[Shape] = [(c, side, side) for side in SIDES for c in dict.fromkeys([3, *channels])]
    shapes[2:2] = [(layer.in_features,) for layer in layers[:1] if isinstance(layer, nn.Linear)]
    for shape in shapes:
        with suppress(*FAILURES), torch.no_grad():
            if keeps_images_apart(run_hooked(classifier, probe_images(shape, device), {})):
                return shape
    raise ValueError(
        "the classifier runs on no square image of a usual size, so its logits and features cannot "
        "be found: pass preprocess=, or the shape of one input as input_shape="
    )


@contextmanager
def running_on(shape: Sequence[int] | None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"the classifier fails on the {list(shape or ())} input that its preprocessing makes; "
            f"pass the right preprocess=. It said: {error}"
        ) from error


def version_1_readout(
    classifier: nn.Module, space: Space, width: int, feature_layer: str | None, probe: bool
) -> Readout:
    """That format left it to the order of declaration, and the head was trained on that."""
    if probe:
        features = Features("probe", True, True)
    elif feature_layer is None:
        layer, _ = final_layer(classifier, space)
        is_linear = isinstance(classifier.get_submodule(layer), nn.Linear)
        features = Features(layer, True, is_linear or None)
    else:
        features = Features(feature_layer, False, None)
    return Readout(width, (features,), (Logits(()),))
