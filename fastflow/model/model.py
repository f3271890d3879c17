"""A classifier with a head on it."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastflow.backends.cpu import survive_forks
from fastflow.classifier import recipes
from fastflow.classifier.class_names import own_classes
from fastflow.classifier.encoders import Probed, is_encoder
from fastflow.classifier.features import (
    batch_size_for,
    check_layer,
    final_layer,
    run_tapped,
    unwrap,
)
from fastflow.classifier.preprocessing import from_fields, resolve_preprocess
from fastflow.common import weight_cache
from fastflow.common.checks import (
    MAX_FEATURE_WIDTH,
    MAX_INPUT_SIDE,
    MAX_RESIZE_SIDE,
    MAX_STATE,
    check_limit,
    positive_integer,
)
from fastflow.common.labels import Classes, name_attributes
from fastflow.common.thresholds import Calibration
from fastflow.common.weights import load_weights, plain_name
from fastflow.head.methods import METHODS
from fastflow.head.network import CONDITIONINGS, Head
from fastflow.head.rows import as_rows
from fastflow.head.space import Space
from fastflow.inputs.images import Images, as_items, read_batch
from fastflow.inputs.preprocess import Preprocess
from fastflow.model.format import MISFIT, describe_classifier, read, restore_classifier, write
from fastflow.model.int8 import Quantised
from fastflow.sampler.log_probs import is_transformed, log_probs
from fastflow.sampler.options import Options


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
            classifier = unwrap(classifier)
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
            self._layer, width = final_layer(classifier, self.space)
            self.add_head(width)
        else:
            check_layer(classifier, self.feature_layer)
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
        tensors = self.state_dict() | {f"seen.{name}": rows for name, rows in self.seen.items()}
        int8, classifier = self.quantised, self.classifier
        if int8 and int8.stands_for(self):
            tensors["int8.graph"] = torch.frombuffer(bytearray(int8.graph), dtype=torch.uint8)
            tensors["int8.shape"] = torch.tensor(int8.shape, device="cpu")
        recipe = None if classifier is None else describe_classifier(classifier, self.preprocess)
        fields = describe(self) | {
            "feature_width": self.measured_head().feature_width,
            "classifier": recipe,
            "calibration": self.calibration and dataclasses.asdict(self.calibration),
        }
        write(Path(folder), fields, tensors, overwrite)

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
        features, logits = run_tapped(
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
        return batch_size_for(max(1, math.prod(shape or usual)), self.device)

    def _apply(self, *arguments: Any, **options: Any) -> "Model":
        # Copies of the weights must not stay on the device that the model leaves.
        addresses = [weight.data_ptr() for weight in self.parameters()]
        super()._apply(*arguments, **options)
        if addresses != [weight.data_ptr() for weight in self.parameters()]:
            for module in (self, *self.children()):
                weight_cache.latest.pop(module, None)
        return self


def describe(model: Model) -> dict[str, Any]:
    """The arguments that the model was made with."""
    return {
        # A list, because the order of attributes is the order of the logits.
        "attributes": [{"name": k, "classes": v} for k, v in model.attributes.items()],
        "method": model.method.name,
        "anchored": model.method.anchored,
        "conditioning": model.conditioning,
        "feature_layer": model.feature_layer,
        "preprocess": model.preprocess and dataclasses.asdict(model.preprocess),
    }


def load(
    folder: str | os.PathLike[str],
    classifier: nn.Module | None = None,
    *,
    device: str | torch.device = "cpu",
    revision: str | None = None,
) -> Model:
    """Open a saved model. No code in its files is run.

    Args:
        folder: A folder, or a Hugging Face Hub id as "owner/name" or "hf://owner/name".
        classifier: Needed for a custom architecture. The saved weights go into a copy of it.
        device: Where to put the model.
        revision: A branch, tag or commit on the Hub.
    """
    path, config, weights = read(folder, revision)
    try:
        model = _assemble(config, weights, classifier)
        model.seen = {name: weights.pop(f"seen.{name}").clone() for name in model.seen}
        graph, shape = weights.pop("int8.graph", None), weights.pop("int8.shape", None)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.to(weights.get(plain_name(name), tensor).dtype)
        load_weights(model, weights, MISFIT)
        if graph is not None and shape is not None:
            check_limit(
                "the size of int8's input", math.prod(shape.tolist()), 3 * MAX_INPUT_SIDE**2
            )
            model.quantised = Quantised(model, graph.numpy().tobytes(), tuple(shape.tolist()))
    except recipes.FAILURES as error:
        cause = f"a field is missing: {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {path}: {cause}") from error
    model.calibration = config["calibration"] and Calibration(**config["calibration"])
    return model.to(device).eval()


def _assemble(
    config: dict[str, Any], weights: dict[str, Tensor], classifier: nn.Module | None
) -> Model:
    """The model with random weights, none of them larger than those that the file holds."""
    classes = {attribute["name"]: attribute["classes"] for attribute in config["attributes"]}
    recipe, width = config["classifier"], config["feature_width"]
    probe = bool(recipe and recipe.get("probe"))
    check_limit("the feature width", width, MAX_FEATURE_WIDTH)
    if weights["head.feature_norm.weight"].shape != (width,):
        raise ValueError(f"{MISFIT}: they are not for {width} features")
    model = Model(
        restore_classifier(recipe, weights, classifier),
        classes,
        method=config["method"],
        anchored=config["anchored"],
        conditioning=config["conditioning"],
        preprocess=config["preprocess"] and from_fields(**config["preprocess"]),
        feature_layer=config["feature_layer"],
        probe=probe,
    )
    if "head" not in model._modules:
        model.add_head(width)
    return model


@contextmanager
def _on_blank_image(preprocess: Preprocess) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"the classifier fails on the {[preprocess.channels, *preprocess.size]} input that its "
            f"preprocessing makes; pass the right preprocess=. It said: {error}"
        ) from error
