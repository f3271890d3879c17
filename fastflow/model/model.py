"""A classifier with a head on it."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastflow.backends.cpu import survive_forks
from fastflow.classifier import attach, exported, recipes
from fastflow.classifier.class_names import own_classes
from fastflow.classifier.encoders import is_encoder, without_probe
from fastflow.classifier.features import batch_size_for
from fastflow.classifier.preprocessing import from_fields, resolve_preprocess
from fastflow.classifier.readout import Readout
from fastflow.classifier.taps import Taps, check_layers, check_taps
from fastflow.common.checks import (
    MAX_FEATURE_WIDTH,
    MAX_INPUT_SIDE,
    MAX_STATE,
    check_limit,
    positive_integer,
)
from fastflow.common.files import Location
from fastflow.common.labels import Classes, name_attributes
from fastflow.common.thresholds import Calibration
from fastflow.common.weight_cache import WeightCache, weight_cache
from fastflow.common.weights import load_weights, plain_name
from fastflow.head.methods import METHODS
from fastflow.head.network import CONDITIONINGS, Head
from fastflow.head.rows import Encoded, read_rows
from fastflow.head.solvers import schedule
from fastflow.head.space import Space
from fastflow.inputs.images import Images, as_items, read_batch
from fastflow.inputs.preprocess import Preprocess
from fastflow.model import seen
from fastflow.model.format import (
    MISFIT,
    Source,
    describe_classifier,
    read,
    restore_classifier,
    write,
)
from fastflow.model.int8 import Identity, Quantised
from fastflow.sampler.log_probs import is_transformed, log_probs
from fastflow.sampler.options import Options

# A card with less memory than this takes half a batch, or a quarter, and so on.
FULL_BATCH_MEMORY = 20 * 2**30


class Model(nn.Module):
    """An image classifier and the head that draws labels from its features and logits.

    Args:
        classifier: A timm, torchvision, transformers or plain module that returns logits, or an
            encoder that returns features. It is not changed. Or an ONNX graph, a `torch.export`
            program, or the .onnx or .pt2 file of one.
        classes: The class names, in the order of the logits, or a dict of them by attribute. One
            logit for two classes is read as a sigmoid, for the second class. By default they are
            the names that the classifier knows.
        method: The path from noise to label: "ccfm", or the diffusions "vp", "ve" and "edm".
        anchored: Whether the head corrects the classifier's posterior, or replaces it.
        conditioning: What the head sees of the classifier: "both", "prediction" or "features".
        taps: The layers that the head may read beside the features: "auto" for the stages of a
            CNN or the blocks of a transformer, or a list of names. None is no reader.
        preprocess: A `Preprocess`, a dict of its fields, a torchvision transform or weights, or a
            transformers image processor. By default it is a timm or transformers model's own.
            With none, images must be preprocessed floats.
        feature_layer: The name of the layer whose output is the features. By default they are
            the input of the layer that makes the logits. For a graph, it names a tensor.
        probe: Whether the classifier is an encoder, whose logits `fit` supplies with a linear
            probe. By default, whether it is a library's model with no classification layer.
        input_shape: Of one input, such as (3, 96, 64). The logits and features are found by running
            probe images, so it is needed if there is no `preprocess` and no usual size fits.
        readout: Where they are, if that is known already, as it is for a saved model.
    """

    def __init__(
        self,
        classifier: Any,
        classes: Classes | None = None,
        *,
        method: str = "ccfm",
        anchored: bool = True,
        conditioning: str = "both",
        taps: Taps = "auto",
        preprocess: object = None,
        feature_layer: str | None = None,
        probe: bool | None = None,
        input_shape: Sequence[int] | None = None,
        readout: Readout | None = None,
    ) -> None:
        super().__init__()
        survive_forks()
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")
        if conditioning not in CONDITIONINGS:
            raise ValueError(f"conditioning must be one of {', '.join(CONDITIONINGS)}")
        graph = exported.read_graph(classifier) if exported.is_exported(classifier) else None
        if graph is not None:
            classifier = None  # until the graph is wrapped, which takes the classes
        elif classifier is not None:
            classifier = attach.as_module(classifier)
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
        self.default_solver = self.method.default_solver
        self.feature_layer = feature_layer
        self.calibration: Calibration | None = None
        self.quantised: Quantised | None = None
        # Digests of what `fit` was given, so that a guarantee is never set on the same images.
        self.seen = seen.none()
        self.source: Source | None = None  # the saved model that this one was last the same as
        self.preprocess: Preprocess | None = None
        if graph is not None or classifier is not None:
            self.preprocess = resolve_preprocess(
                preprocess, nn.Identity() if classifier is None else classifier
            )
            shape = attach.input_shape(self.preprocess, input_shape)
            if graph is not None:
                shape = shape or exported.input_shape(graph)
                with attach.running_on(shape):
                    classifier = exported.wrap(
                        graph, shape, self.attributes, feature_layer, bool(probe)
                    )
            classifier, readout = attach.attach(
                classifier, self.attributes, shape, feature_layer, bool(probe), readout
            )
        if readout is None:
            raise ValueError("for a head with no classifier, use Model.from_features")
        # It takes the classifier's place, and so its mode.
        self.training = classifier is not None and classifier.training
        self.classifier: nn.Module | None = classifier
        self.readout = readout
        self.taps = taps
        width = positive_integer("the feature width", readout.width, MAX_FEATURE_WIDTH)
        # A model that is made inside inference_mode must still have weights that can be trained.
        with torch.inference_mode(False):
            self.head = Head(width, self.space, self.method, conditioning).to(self.device).eval()

    @classmethod
    def from_features(
        cls,
        width: int,
        classes: Classes,
        *,
        method: str = "ccfm",
        anchored: bool = True,
        conditioning: str = "both",
        taps: Taps = "auto",
    ) -> "Model":
        """The head alone, for features and logits that come from anywhere."""
        options: dict[str, Any] = {"anchored": anchored, "conditioning": conditioning, "taps": taps}
        return cls(None, classes, method=method, readout=Readout(width), **options)

    @property
    def classes(self) -> list[str] | dict[str, list[str]]:
        """The class names, by attribute if there are several."""
        return self.attributes if len(self.attributes) > 1 else next(iter(self.attributes.values()))

    @property
    def taps(self) -> Taps:
        """What the next `fit` may tap. `head.taps` is what the head reads now."""
        return self._taps

    @taps.setter
    def taps(self, taps: Taps) -> None:
        reads = self.method.anchored and self.conditioning == "both"
        self._taps = check_taps(taps, self.classifier, reads)

    @property
    def default_solver(self) -> str:
        """The one of a call that names none, unless the model is calibrated for another."""
        return self._default_solver

    @default_solver.setter
    def default_solver(self, solver: str) -> None:
        if solver != "dopri5":
            schedule(self.method, solver, None, self.space.sizes)  # which refuses what cannot run
        self._default_solver = solver

    @property
    def last_layer(self) -> str | None:
        """The name of the one layer that makes the logits, if its input is the features."""
        layers = [one.layer for one in self.readout.features if one.at_input]
        return layers[0] if len(layers) == len(self.readout.logits) == 1 else None

    @property
    def files(self) -> list[Path]:
        """Those that it was loaded from or saved to, which no command may write over."""
        return [self.source.path, self.source.weights] if self.source else []

    @property
    def trainable(self) -> bool:
        """Whether there is a classifier, and it is a module and not a graph."""
        own = self.classifier
        return own is not None and not isinstance(without_probe(own), exported.OnnxClassifier)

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
        options = Options.resolve(self.default_solver, self.calibration, None, None, None, None)
        return log_probs(self.head, *read_rows(self.head, inputs, logits), options, self.training)

    def _as_batch(self, images: Images) -> Tensor:
        self.require_classifier()
        if isinstance(images, Tensor) and images.is_floating_point() and images.ndim != 3:
            # The check on pixels reads their values, which a graph cannot and training need not.
            unread = self.training or torch.compiler.is_compiling() or is_transformed()
            return images if unread or not images.numel() else read_batch(images, self.preprocess)
        return self.prepare(read_batch(as_items(images), self.preprocess))

    def save(
        self, folder: Location, *, overwrite: bool = False, unless_changed: bool = False
    ) -> None:
        """Write the model and its card. If that fails, a model already there stays whole.

        With `unless_changed`, the model that this one was loaded from is replaced only if nobody
        has replaced it since.
        """
        tensors = self.state_dict()
        int8, classifier = self.quantised, self.classifier
        if int8 and int8.stands_for(self._identity(int8.shape)):
            tensors["int8.graph"] = torch.frombuffer(bytearray(int8.graph), dtype=torch.uint8)
            tensors["int8.shape"] = torch.tensor(int8.shape, device="cpu")
        recipe = None if classifier is None else describe_classifier(classifier, self.preprocess)
        fields = describe(self) | {
            "default_solver": self.default_solver,
            "taps": self.taps,
            "reader": self.head.reading,
            "balanced": self.head.balanced or None,
            "familiarity": self.head.familiarity and self.head.familiarity.extra_repr(),
            "feature_width": self.head.feature_width,
            "classifier": recipe,
            "readout": {
                "features": self.readout.features,
                "logits": self.readout.logits,
                "encoder_channels_last": self.readout.encoder_channels_last,
            },
            "calibration": self.calibration and dataclasses.asdict(self.calibration),
        }
        expected = self.source if unless_changed else None
        self.source = write(Path(folder), fields, tensors, self.seen, overwrite, expected)

    def remember(self, train: Tensor, val: Tensor) -> None:
        self.seen = seen.merge(self.seen, {"train": train, "val": val})

    def require_classifier(self) -> nn.Module:
        if self.classifier is None:
            raise ValueError("this model has no classifier: use fit_features and sample_features")
        return self.classifier

    def classifier_cache(self, read: bool | None = None) -> WeightCache:
        return weight_cache(self.require_classifier(), self, read=read)

    def keep_int8(self, graph: bytes, shape: tuple[int, ...]) -> None:
        """Take `graph` as the 8-bit form of the classifier as it is now."""
        self.quantised = Quantised(graph, shape, self._identity(shape))

    def int8_graph(self, shape: tuple[int, ...]) -> bytes:
        if self.quantised is None:
            raise ValueError(
                'precision="int8" needs calibrating on your images first: run fastflow.quantize '
                "(fastflow quantize)"
            )
        return self.quantised.graph_for(self._identity(self.quantised.shape), shape)

    def _identity(self, shape: tuple[int, ...]) -> Identity:
        image = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            outputs = torch.cat(self.encode(image.to(self.device)), dim=1).float().cpu()
        return Identity(self.classifier_cache().digest(), outputs, self.device.type == "cpu")

    def encode(self, batch: Tensor, *, training: bool | None = False) -> Encoded:
        """The features and logits of a preprocessed batch, as `sample_features` takes them.

        The head's taps follow the features. `training=None` leaves the mode as it is. With that or
        True, they are the reader's alone.
        """
        classifier, reader = self.require_classifier(), self.head.reader
        # In training, a classifier may drop whole layers at random.
        skipped = reader.usual if reader is not None and training is not False else None
        taps = self.head.taps if training is False else self.head.reader_taps
        features, logits = self.readout.read(classifier, batch, training, taps, skipped)
        return Encoded(features, self.space.widen(logits))

    def prepare(self, batch: Tensor) -> Tensor:
        """What `read_batch` gives, as the classifier's input."""
        batch = batch.to(self.device)
        if batch.is_floating_point() or self.preprocess is None:
            return batch
        return self.preprocess.normalise(batch)

    def batch_size(self, shape: Sequence[int] | None = None) -> int:
        """For images of this shape: by default, the one that preprocessing makes."""
        usual = (3, *(self.preprocess.size if self.preprocess else (112, 112)))
        size = batch_size_for(max(1, math.prod(shape or usual)), device := self.device)
        if device.type != "cuda":
            return size
        memory = torch.cuda.get_device_properties(device).total_memory
        return max(1, size >> max(0, math.ceil(math.log2(FULL_BATCH_MEMORY / memory))))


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
    folder: Location,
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
    source, config, weights = read(folder, revision)
    try:
        model = _assemble(config, weights, classifier)
        model.source, model.seen = source, seen.recall(config["weights"])
        if config["format_version"] == 1:
            model.remember(weights.pop("seen.train"), weights.pop("seen.val"))
        graph, shape = weights.pop("int8.graph", None), weights.pop("int8.shape", None)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.to(weights.get(plain_name(name), tensor).dtype)
        load_weights(model, weights, MISFIT)
        check_layers(model.classifier, [tap.layer for tap in model.head.taps])
        if graph is not None and shape is not None:
            check_limit(
                "the size of int8's input", math.prod(shape.tolist()), 3 * MAX_INPUT_SIDE**2
            )
            model.keep_int8(graph.numpy().tobytes(), tuple(shape.tolist()))
    except recipes.FAILURES as error:
        cause = f"a field is missing: {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {source.path}: {cause}") from error
    # Version 1 has no such field, and its diffusion models keep the draws that Heun gave them.
    earlier = "single" if model.method.straight else "heun"
    model.default_solver = config.get("default_solver", earlier)
    model.calibration = config["calibration"] and Calibration(**config["calibration"])
    if model.calibration:  # version 1 tied a threshold to the 8-bit graph that it was set under
        model.calibration.weights.pop("int8", None)
    return model.to(device).eval()


def _assemble(
    config: dict[str, Any], weights: dict[str, Tensor], classifier: nn.Module | None
) -> Model:
    """The model with blank weights, none of them larger than those that the file holds."""
    classes = {attribute["name"]: attribute["classes"] for attribute in config["attributes"]}
    recipe, width = config["classifier"], config["feature_width"]
    probe = bool(recipe and recipe.get("probe"))
    check_limit("the feature width", width, MAX_FEATURE_WIDTH)
    if weights["head.feature_norm.weight"].shape != (width,):
        raise ValueError(f"{MISFIT}: they are not for {width} features")
    classifier = restore_classifier(recipe, weights, classifier)
    if config["format_version"] > 1:
        readout = Readout.from_json(width, **config["readout"])
    elif classifier is None:
        readout = Readout(width)
    else:
        space = Space(tuple(map(len, classes.values())))
        readout = attach.version_1_readout(classifier, space, width, config["feature_layer"], probe)
    return Model(
        classifier,
        classes,
        method=config["method"],
        anchored=config["anchored"],
        conditioning=config["conditioning"],
        taps=config["taps"] if config["format_version"] > 1 else "auto",
        preprocess=config["preprocess"] and from_fields(**config["preprocess"]),
        feature_layer=config["feature_layer"],
        probe=probe,
        readout=readout,
    )
