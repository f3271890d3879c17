"""A classifier with a head on it."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastflow import backbone, snapshots
from fastflow.backends.cpu import survive_forks
from fastflow.checks import positive_integer
from fastflow.classes import Classes, name_attributes
from fastflow.encoders import Probed, is_encoder
from fastflow.engines.int8 import Quantised
from fastflow.forward import is_transformed, log_probs
from fastflow.head import CONDITIONINGS, Head
from fastflow.inputs.arrays import as_rows
from fastflow.inputs.configs import resolve_preprocess
from fastflow.inputs.images import Images, as_items, read_batch
from fastflow.inputs.known_classes import own_classes
from fastflow.inputs.preprocess import Preprocess
from fastflow.limits import (
    MAX_FEATURE_WIDTH,
    MAX_INPUT_SIDE,
    MAX_RESIZE_SIDE,
    MAX_STATE,
    check_limit,
)
from fastflow.methods import METHODS
from fastflow.space import Space
from fastflow.thresholds import Calibration


class Model(nn.Module):
    """An image classifier and the head that draws labels from its features and logits.

    Args:
        classifier: A timm, torchvision, transformers or plain module that returns logits, or an
            encoder that returns features. It is not changed.
        classes: The class names, in the order of the logits, or a dict of them by attribute. One
            logit for two classes is read as a sigmoid, for the second class. By default they are
            the names that the classifier knows.
        method: The path from noise to label: "ccfm", or the diffusions "vp", "ve" and "edm".
        anchored: Whether the head corrects the classifier's posterior, or replaces it.
        conditioning: What the head sees of the classifier: "both", "prediction" or "features".
        preprocess: A `Preprocess`, a dict of its fields, a torchvision transform or weights, or a
            transformers image processor. By default it is a timm or transformers model's own.
            With none, images must be preprocessed floats.
        feature_layer: The name of the layer whose output is the features. By default they are
            the input of the layer that makes the logits.
        probe: Whether the classifier is an encoder, whose logits `fit` supplies with a linear
            probe. By default, whether it is a library's model with no classification layer.
    """

    head: Head

    def __init__(
        self,
        classifier: nn.Module | None,
        classes: Classes | None = None,
        *,
        method: str = "ccfm",
        anchored: bool = True,
        conditioning: str = "both",
        preprocess: object = None,
        feature_layer: str | None = None,
        probe: bool | None = None,
    ) -> None:
        super().__init__()
        survive_forks()
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")
        if conditioning not in CONDITIONINGS:
            raise ValueError(f"conditioning must be one of {', '.join(CONDITIONINGS)}")
        if isinstance(classifier, torch.jit.ScriptModule) or not isinstance(
            classifier, nn.Module | None
        ):
            raise TypeError(f"the classifier must be an eager nn.Module, not {type(classifier)}")
        if classifier is not None:
            classifier = backbone.unwrap(classifier)
            probe = is_encoder(classifier) if probe is None else probe
        if classes is None:
            if classifier is None or probe:
                raise ValueError("there are no logits whose names are known: pass classes=")
            classes = own_classes(classifier, preprocess)
        self.conditioning = conditioning
        self.attributes = name_attributes(classes)
        self.space = Space(tuple(map(len, self.attributes.values())))
        check_limit("the number of classes over all attributes", self.space.width, MAX_STATE)
        self.method = METHODS[method](bool(anchored))
        self.feature_layer = feature_layer
        self.calibration: Calibration | None = None
        self.quantised: Quantised | None = None
        # Digests of what `fit` was given, so that a guarantee is never set on the same images.
        self.seen = {
            name: torch.empty(0, dtype=torch.int64, device="cpu") for name in ("train", "val")
        }
        self.preprocess: Preprocess | None = None
        # It takes the classifier's place, and so its mode.
        self.training = classifier is not None and classifier.training
        self.classifier = classifier
        if classifier is not None:
            self._attach(classifier, resolve_preprocess(preprocess, classifier), bool(probe))

    def _attach(self, classifier: nn.Module, preprocess: Preprocess | None, probe: bool) -> None:
        self.preprocess = preprocess
        if preprocess:
            check_limit("the input's side", max(preprocess.size), MAX_INPUT_SIDE)
            check_limit("the side to resize to", np.max(preprocess.resize or 0), MAX_RESIZE_SIDE)
        if probe:
            if preprocess is None or self.feature_layer is not None:
                raise ValueError(
                    "an encoder's features are its output, which is measured on a blank image: "
                    "pass preprocess=, and no feature_layer="
                )
            with _on_blank_image(preprocess):
                self.classifier = classifier = Probed(classifier, self.space.width, preprocess)
        if self.feature_layer is None:
            self._layer, width = backbone.final_layer(classifier, self.space)
            self.add_head(width)
        else:
            backbone.check_layer(classifier, self.feature_layer)
            self._layer = self.feature_layer
        if preprocess:
            with torch.no_grad(), _on_blank_image(preprocess):
                self.encode(torch.zeros(1, preprocess.channels, *preprocess.size).to(self.device))

    @classmethod
    def from_features(
        cls,
        width: int,
        classes: Classes,
        *,
        method: str = "ccfm",
        anchored: bool = True,
        conditioning: str = "both",
    ) -> "Model":
        """The head alone, for features and logits that come from anywhere."""
        model = cls(None, classes, method=method, anchored=anchored, conditioning=conditioning)
        model.add_head(width)
        return model

    @property
    def classes(self) -> list[str] | dict[str, list[str]]:
        """The class names, by attribute if there are several."""
        return self.attributes if len(self.attributes) > 1 else next(iter(self.attributes.values()))

    @property
    def last_layer(self) -> str | None:
        """The name of the layer that makes the logits, unless the features come from another."""
        return self._layer if self.feature_layer is None else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    def forward(self, inputs: Images, logits: Tensor | None = None) -> Tensor:
        """[images, classes] log-probabilities, with several attributes side by side.

        In eval mode they are the log of `sample(model, inputs).probs`. They have gradients in
        either mode. With `logits`, the inputs are features, and the classifier does not run.
        """
        from fastflow.sampling import Options

        if logits is None:
            inputs, logits = self.encode(self._as_batch(inputs), training=None)
        head = self.measured_head()
        options = Options.resolve(self.method, self.calibration, None, None, None, None)
        return log_probs(head, *as_rows(head, inputs, logits), options, self.training)

    def _as_batch(self, images: Images) -> Tensor:
        self.require_classifier()
        if isinstance(images, Tensor) and images.is_floating_point() and images.ndim != 3:
            # The check on pixels reads their values, which a graph cannot and training need not.
            unread = self.training or torch.compiler.is_compiling() or is_transformed()
            return images if unread or not images.numel() else read_batch(images, self.preprocess)
        return self.prepare(read_batch(as_items(images), self.preprocess))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model and its card. If that fails, a model already there stays whole."""
        from fastflow.storage import save

        save(self, folder, overwrite)

    def remember(self, train: Tensor, val: Tensor) -> None:
        for name, digests in (("train", train), ("val", val)):
            self.seen[name] = torch.cat([self.seen[name], digests]).unique()

    def add_head(self, width: int) -> None:
        width = positive_integer("the feature width", width)
        check_limit("the feature width", width, MAX_FEATURE_WIDTH)
        # A first call inside inference_mode must still make weights that can be trained.
        with torch.inference_mode(False):
            self.head = (
                Head(width, self.space, self.method, self.conditioning).to(self.device).eval()
            )

    def measured_head(self) -> Head:
        head = self._modules.get("head")
        if not isinstance(head, Head):
            raise ValueError(
                f"the width of the layer {self.feature_layer!r} is not known until the model has "
                "seen an image: pass preprocess= to Model, or call fit or sample first"
            )
        return head

    def require_classifier(self) -> nn.Module:
        if self.classifier is None:
            raise ValueError("this model has no classifier: use fit_features and sample_features")
        return self.classifier

    def encode(self, batch: Tensor, *, training: bool | None = False) -> tuple[Tensor, Tensor]:
        """The features and logits of a preprocessed batch. None leaves the mode as it is."""
        at_input = self.feature_layer is None
        features, logits = backbone.run(
            self.require_classifier(), batch, self._layer, at_input=at_input, training=training
        )
        if "head" not in self._modules:
            self.add_head(features.shape[1])
        return features, self.space.widen(logits)

    def prepare(self, batch: Tensor) -> Tensor:
        """What `read_batch` gives, as the classifier's input."""
        batch = batch.to(self.device)
        if batch.is_floating_point() or self.preprocess is None:
            return batch
        return self.preprocess.normalise(batch)

    def batch_size(self, shape: Sequence[int] | None = None) -> int:
        """For images of this shape: by default, the one that preprocessing makes."""
        usual = (3, *(self.preprocess.size if self.preprocess else (112, 112)))
        return backbone.batch_size(max(1, math.prod(shape or usual)), self.device)

    def _apply(self, *arguments: Any, **options: Any) -> "Model":
        # Copies of the weights must not stay on the device that the model leaves.
        addresses = [weight.data_ptr() for weight in self.parameters()]
        super()._apply(*arguments, **options)
        if addresses != [weight.data_ptr() for weight in self.parameters()]:
            for module in (self, *self.children()):
                snapshots.latest.pop(module, None)
        return self


@contextmanager
def _on_blank_image(preprocess: Preprocess) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"the classifier fails on the {[preprocess.channels, *preprocess.size]} input that its "
            f"preprocessing makes; pass the right preprocess=. It said: {error}"
        ) from error
