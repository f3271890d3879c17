"""A classifier with a head on it."""

import math
import os

import torch
from torch import Tensor, nn

from fastflow import backbone
from fastflow.backends.cpu import survive_forks
from fastflow.checks import positive_integer
from fastflow.classes import Classes, name_attributes
from fastflow.head import CONDITIONINGS, Head
from fastflow.inputs.configs import resolve_preprocess
from fastflow.inputs.preprocess import Preprocess
from fastflow.methods import METHODS
from fastflow.space import Space
from fastflow.thresholds import Calibration


class Model(nn.Module):
    """An image classifier and the head that draws labels from its features and logits.

    Args:
        classifier: A timm, torchvision or plain module that returns logits. It is not changed.
        classes: The class names, in the order of the logits, or a dict of them by attribute. One
            logit for two classes is read as a sigmoid, for the second class.
        method: The path from noise to label: "ccfm", or the diffusions "vp", "ve" and "edm".
        anchored: Whether the head corrects the classifier's posterior, or replaces it.
        conditioning: What the head sees of the classifier: "both", "prediction" or "features".
        preprocess: A `Preprocess`, a dict of its fields, or a torchvision transform. By default
            it is the one in a timm model's config. With none, images must be preprocessed floats.
        feature_layer: The name of the layer whose output is the features. By default they are
            the input of the layer that makes the logits.
    """

    head: Head

    def __init__(
        self,
        classifier: nn.Module | None,
        classes: Classes,
        *,
        method: str = "ccfm",
        anchored: bool = True,
        conditioning: str = "both",
        preprocess: object = None,
        feature_layer: str | None = None,
    ) -> None:
        super().__init__()
        survive_forks()
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")
        if conditioning not in CONDITIONINGS:
            raise ValueError(f"conditioning must be one of {', '.join(CONDITIONINGS)}")
        self.conditioning = conditioning
        self.attributes = name_attributes(classes)
        self.space = Space(tuple(map(len, self.attributes.values())))
        self.method = METHODS[method](bool(anchored))
        self.feature_layer = feature_layer
        self.calibration: Calibration | None = None
        # Digests of what `fit` was given, so that a guarantee is never set on the same images.
        self.seen = {
            name: torch.empty(0, dtype=torch.int64, device="cpu") for name in ("train", "val")
        }
        self.preprocess: Preprocess | None = None
        if classifier is None:
            self.classifier = None
            return
        if not isinstance(classifier, nn.Module) or isinstance(classifier, torch.jit.ScriptModule):
            raise TypeError(f"the classifier must be an eager nn.Module, not {type(classifier)}")
        self.classifier = backbone.unwrap(classifier)
        self.preprocess = resolve_preprocess(preprocess, self.classifier)
        if feature_layer is None:
            self._layer, width = backbone.final_layer(self.classifier, self.space)
            self.add_head(width)
        else:
            backbone.check_layer(self.classifier, feature_layer)
            self._layer = feature_layer
        if self.preprocess:
            self._try_blank_image(self.preprocess)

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

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to `folder`. If that fails, a model already there stays whole."""
        from fastflow.storage import save

        save(self, folder, overwrite)

    def remember(self, train: Tensor, val: Tensor) -> None:
        for name, digests in (("train", train), ("val", val)):
            self.seen[name] = torch.cat([self.seen[name], digests]).unique()

    def add_head(self, width: int) -> None:
        width = positive_integer("the feature width", width)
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

    def encode(self, batch: Tensor, *, training: bool = False) -> tuple[Tensor, Tensor]:
        """The features and logits of a preprocessed batch."""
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

    def batch_size(self) -> int:
        size = self.preprocess.size if self.preprocess else (112, 112)
        return backbone.batch_size(3 * math.prod(size), self.device)

    def _try_blank_image(self, preprocess: Preprocess) -> None:
        blank = torch.zeros(1, preprocess.channels, *preprocess.size, device=self.device)
        try:
            with torch.no_grad():
                self.encode(blank)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"the classifier fails on the {list(blank.shape[1:])} input that its preprocessing "
                f"makes; pass the right preprocess=. It said: {error}"
            ) from error
