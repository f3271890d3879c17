"""Finds a classifier's logits, last layers and channel axis by running it on probe images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fastflow.classifier.features import pool
from fastflow.classifier.readout import Features, Key, Logits, Readout, as_matrix, run_hooked
from fastflow.common.labels import listed, spelling
from fastflow.common.tensors import shares_memory
from fastflow.head.space import Space

Attributes = Mapping[str, Sequence[str]]
Path = tuple[Key, ...]

IMAGES = 2
# Where an operator's output has its channels.
AXES = dict.fromkeys(("linear", "layer_norm", "rms_norm"), -1) | dict.fromkeys(
    ("conv1d", "conv2d", "conv3d", "conv_transpose2d", "batch_norm", "group_norm"), 1
)
PROBABILITIES = (
    "the classifier returns probabilities that are not the softmax or sigmoid of one layer: "
    "return its logits, or the logarithm of each class's probability"
)
SQUASH = ("softmax", "sigmoid", "special_expit")
UNSQUASH = (*AXES, "log", "log2", "log10", "log1p", "logit", "special_logit", "matmul", "__matmul")


def probe_images(shape: Sequence[int], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(IMAGES, *shape, generator=generator, device="cpu").to(device)


class Origin(NamedTuple):
    axis: int | None  # of the channels
    layers: frozenset[int] = frozenset()  # the calls of linear layers that it comes from directly
    squashed: bool = False  # whether it is made of what softmaxes or sigmoids gave, and no more


class Follower(TorchFunctionMode):
    """Knows the origin of each tensor that is made from `images`."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.known = {id(images): (images, Origin(1))}  # each is held, so that its id stays its own

    def origin(self, tensor: Tensor) -> Origin:
        return self.known.get(id(tensor), (None, Origin(None)))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").rstrip("_")
        flat: list[Any] = []
        map_aggregate((args, kwargs), flat.append)
        inputs = [self.known[id(x)] for x in flat if id(x) in self.known]
        made = args[:1] if func is Tensor.__setitem__ else output
        for tensor in made if isinstance(made, tuple | list) else [made]:
            if inputs and isinstance(tensor, Tensor):
                layers = frozenset[int]().union(*(origin.layers for _, origin in inputs))
                axes = (_axis(name, tensor, source, origin.axis) for source, origin in inputs)
                axis = next((axis for axis in axes if axis is not None), None)
                stays = name not in UNSQUASH and all(origin.squashed for _, origin in inputs)
                self.known[id(tensor)] = tensor, Origin(axis, layers, stays or name in SQUASH)
        return output

    def channels_last(self, tensor: Tensor, what: str) -> bool:
        axis = self.origin(tensor).axis
        wide = [i for i, size in enumerate(tensor.shape) if i and size > 1]
        axis = wide[0] if axis is None and len(wide) == 1 else axis
        if tensor.shape[:1] != (IMAGES,) or (tensor.ndim > 2 and axis not in (1, tensor.ndim - 1)):
            raise ValueError(
                f"{what} has shape {list(tensor.shape)} for {IMAGES} images, and its channels are "
                "neither its second axis nor its last"
            )
        return tensor.ndim <= 2 or axis != 1


def _axis(name: str, made: Tensor, source: Tensor, axis: int | None) -> int | None:
    if name in AXES:
        return AXES[name] % made.ndim
    if axis is None or axis >= source.ndim:
        return None
    size, step = source.shape[axis], source.stride(axis)
    fits = [i for i in range(1, made.ndim) if made.shape[i] == size]
    if shares_memory(made, source) and size > 1:  # a view, whose strides show where it went
        spans = ((i, made.stride(i), made.stride(i) * made.shape[i]) for i in range(1, made.ndim))
        moved = [i for i, first, end in spans if first <= step < end]
        return next((i for i in moved if i in fits), next(iter(moved), None))
    if made.ndim == source.ndim and (axis in fits or name in ("cat", "concat")):
        return axis
    if len(fits) > 1:  # pixels were flattened or averaged, before it or after it
        return fits[0] if axis == 1 else fits[-1]
    return next(iter(fits), None)


class _Call(NamedTuple):
    layer: str
    input: Tensor
    output: Tensor
    width: int  # the number of its output's channels
    number: int  # among this layer's calls


def find_readout(
    classifier: nn.Module, images: Tensor, attributes: Attributes, feature_layer: str | None
) -> Readout:
    images = images.to(next(classifier.parameters(), images).dtype)
    follower, calls, named = Follower(images), list[_Call](), list[Any]()
    is_linear = {
        name: isinstance(layer, nn.Linear)
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }

    def hook_for(layer: str) -> Any:
        def hook(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if layer == feature_layer:
                named.append(output)
            if layer in is_linear and inputs:
                width = output.shape[-1 if is_linear[layer] else 1]
                number = sum(call.layer == layer for call in calls)
                calls.append(_Call(layer, inputs[0], output.clone(), width, number))
                origin = Origin(follower.origin(output).axis, frozenset([len(calls) - 1]))
                follower.known[id(output)] = output, origin

        return hook

    hooks = {name: hook_for(name) for name in (*is_linear, feature_layer) if name is not None}
    with follower:
        returned = run_hooked(classifier, images, hooks)
    chosen = pick_logits(returned, attributes)
    sources = {
        path: [calls[i] for i in sorted(follower.origin(t).layers)] for path, t in chosen.items()
    }

    def place(call: _Call) -> int:
        """The last call is the last one in training too, where auxiliary heads may add some."""
        return -1 if call is [c for c in calls if c.layer == call.layer][-1] else call.number

    logits = []
    for path, tensor in chosen.items():
        call = _before_softmax(tensor, sources[path], follower.origin(tensor).squashed, attributes)
        logits.append(Logits(path) if call is None else Logits(path, call.layer, place(call)))
    if feature_layer is None:
        last = [call for path, t in chosen.items() for call in _last_layers(t, sources[path])]
        # Heads that read one tensor have one set of features.
        distinct = {id(call.input): call for call in last}.values()
        tapped = {Features(c.layer, True, is_linear[c.layer], place(c)): c.input for c in distinct}
    elif not named:
        raise ValueError(
            f"the layer {feature_layer!r} did not run: name another with feature_layer="
        )
    elif not isinstance(named[-1], Tensor):
        raise ValueError(
            f"the layer {feature_layer!r} gives a {type(named[-1]).__name__}, not a tensor"
        )
    else:
        last_axis = follower.channels_last(named[-1], f"the output of {feature_layer!r}")
        tapped = {Features(feature_layer, False, last_axis): named[-1]}
    width = sum(as_matrix(pool(t, one.channels_last), IMAGES).shape[1] for one, t in tapped.items())
    return Readout(width, tuple(tapped), tuple(logits))


def _leaves(output: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(output, Tensor):
        yield from [(path, output)] if output.is_floating_point() else []
        return
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        names = [one.name for one in fields(output)] if is_dataclass(output) else ["logits"]
        parts = {name: getattr(output, name, None) for name in names}
    for key, part in parts.items():
        if part is not None and isinstance(key, int | str):
            yield from _leaves(part, (*path, key))


def keeps_images_apart(returned: Any) -> bool:
    """On an input of the wrong size, `view(-1, n)` runs, but mixes the probe images up."""
    rows = [tensor.shape[:1] for _, tensor in _leaves(returned)]
    return not rows or (IMAGES,) in rows


def pick_logits(returned: Any, attributes: Attributes) -> dict[Path, Tensor]:
    """Those of the classifier's outputs for the probe images that are its logits, in order."""
    leaves = dict(_leaves(returned))
    if not leaves:
        raise TypeError(f"the classifier must return logits, not a {type(returned).__name__}")
    widths = {
        path: t[0].numel()
        for path, t in leaves.items()
        if t.shape[:1] == (IMAGES,) and t[0].numel() == max(t.shape[1:], default=1)
    }
    space = Space(tuple(map(len, attributes.values())))
    fitting = [path for path, width in widths.items() if width in (space.width, space.short_width)]
    if len(attributes) > 1:
        by_name = {spelling(str(path[-1])): path for path in widths if path}
        heads = [by_name.get(spelling(name)) for name in attributes]
        if None in heads and all(isinstance(key, int) for path in widths for key in path):
            heads = list(widths)
        found = [widths.get(path) for path in heads]  # type: ignore[arg-type]
        if found in (list(space.sizes), [1 if size == 2 else size for size in space.sizes]):
            return {path: leaves[path] for path in heads if path is not None}
    # By custom the logits have one of these names, or come first in a tuple.
    for usual in (("logits",), ("out",), (0,)):
        if usual in fitting:
            return {usual: leaves[usual]}
    if len(fitting) == 1:
        return {fitting[0]: leaves[fitting[0]]}
    if fitting:
        raise ValueError(
            f"the classifier has several outputs that could be its logits: it returns "
            f"{_described(leaves)}. Name them after the attributes, or return the logits alone"
        )
    raise ValueError(
        f"the classifier has no output with a logit for each of the {space.width} classes: for "
        f"{IMAGES} images it returns {_described(leaves)}. Check classes=, or pass probe=True if "
        "it returns features"
    )


def _described(leaves: Mapping[Path, Tensor]) -> str:
    parts = [
        f"{'.'.join(map(str, path))}: " * bool(path) + str(list(t.shape))
        for path, t in leaves.items()
    ]
    return f"the tensors {listed(parts, 8)}" if len(parts) > 1 else parts[0]


def _before_softmax(
    tensor: Tensor, sources: Sequence[_Call], squashed: bool, attributes: Attributes
) -> _Call | None:
    """The call whose softmax or sigmoid `tensor` is, if it holds probabilities."""
    rows = as_matrix(tensor, IMAGES).double()
    own = [c for c in sources if c.output.numel() == rows.numel()]
    near = 8 * max(torch.finfo(t.dtype).eps for t in (tensor, *(c.output for c in own)))
    if not squashed and any((c.output.reshape_as(rows) == rows).all() for c in own):
        return None
    space = Space(tuple(map(len, attributes.values())))
    for call in own:
        z = call.output.reshape_as(rows).double()
        forms = [z.sigmoid(), *([z.softmax(1)] if z.shape[1] > 1 else [])]
        forms += [space.softmax(z)] if z.shape[1] == space.width else []
        if any(torch.allclose(form, rows, 0, near) for form in forms):
            return call
    totals = rows.sum(dim=1)
    whole = any(((totals - total).abs() <= near).all() for total in {1, len(attributes)})
    if (squashed or whole) and rows.min() >= 0:
        raise ValueError(PROBABILITIES)
    return None


def _last_layers(tensor: Tensor, sources: Sequence[_Call]) -> list[_Call]:
    """The layer that makes these logits, or those that each make some."""
    width = tensor[0].numel()
    whole = [call for call in sources if call.output[0].numel() == width]
    # Or it makes them for each pixel or token, and they are pooled afterwards.
    whole = whole or [call for call in sources if call.width == width]
    if whole:
        return whole[-1:]
    if sum(call.output[0].numel() for call in sources) == width:
        return list(sources)
    # As in a pair of logits, -z and z, that is made of one.
    if width == 2 and (single := [call for call in sources if call.output[0].numel() == 1]):
        return single[-1:]
    raise ValueError(
        f"no linear layer makes the classifier's {width} logits: name the layer that gives the "
        "features with feature_layer="
    )
