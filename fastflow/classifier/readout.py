"""Where a classifier's features and logits are, and a pass that reads them there."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastflow.classifier.features import first_tensor, pool, pool_tap, stand_in
from fastflow.common.weights import OWN_FIELDS, plain_name
from fastflow.head.reader import Tap
from fastflow.head.rows import Encoded

Key = int | str
Hook = Callable[[nn.Module, tuple[Any, ...], Any], None]

_HOOK = -1  # torch numbers hooks from 0


class Features(NamedTuple):
    """The input or the output of a layer, averaged over pixels or tokens."""

    layer: str
    at_input: bool
    channels_last: bool | None  # None goes by the shape, as in a model of format version 1
    call: int = -1  # of a layer that runs several times


class Logits(NamedTuple):
    path: tuple[Key, ...]  # to a tensor in what the classifier returns
    layer: str | None = None  # whose output stands for that tensor, which is its softmax or sigmoid
    call: int = -1


class Readout(NamedTuple):
    """Several features, or several logits, stand side by side."""

    width: int  # of the features
    features: tuple[Features, ...] = ()
    logits: tuple[Logits, ...] = ()
    encoder_channels_last: bool | None = None  # of the output that a linear probe pools

    @classmethod
    def from_json(cls, width: int, features: Any, logits: Any, **others: Any) -> "Readout":
        paths = tuple(Logits(tuple(path), *rest) for path, *rest in logits)
        return cls(width, tuple(Features(*one) for one in features), paths, **others)

    def read(
        self,
        classifier: nn.Module,
        batch: Tensor,
        training: bool | None = False,
        taps: Sequence[Tap] = (),
        skipped: Callable[[Tap], Tensor] | None = None,
    ) -> Encoded:
        """The taps follow the features, and `skipped` stands in for one whose layer did not run.

        With `training=None`, each of the classifier's modules stays in its own mode.
        """
        # What each call of a layer gave: for each of the features, the taps and the logits.
        places: list[Features | Tap | Logits] = [*self.features, *taps, *self.logits]
        found: list[list[Any]] = [[] for _ in places]

        def hook_for(layer: str) -> Hook:
            def hook(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
                for one, calls in zip(places, found, strict=True):
                    if one.layer != layer:
                        continue
                    if isinstance(one, Features):
                        calls.append(pool(inputs[0] if one.at_input else output, one.channels_last))
                    elif isinstance(one, Tap):
                        calls.append(_keep(output, one, batch) if len(calls) == one.call else None)
                    else:
                        calls.append(output.clone())  # a sigmoid may follow in place

            return hook

        hooks = {one.layer: hook_for(one.layer) for one in places if one.layer is not None}
        returned = run_hooked(classifier, batch, hooks, training)
        parts = []
        for one, calls in zip(places, found, strict=True):
            if isinstance(one, Logits) and one.layer is None:
                parts.append(_follow(returned, one.path))
            elif len(calls) > max(one.call, 0):
                kept = calls[one.call]
                if isinstance(one, Tap) and kept.requires_grad:
                    kept = pool_tap(kept, one, batch.shape)
                parts.append(kept)
            elif isinstance(one, Tap) and skipped is not None:
                parts.append(skipped(one).expand(batch.shape[0], -1))
            else:
                remedy = (
                    "fit with other taps="
                    if isinstance(one, Tap)
                    else "name another as feature_layer="
                )
                raise ValueError(f"the layer {one.layer!r} did not run: {remedy}")
        first = len(places) - len(self.logits)
        return Encoded(_side_by_side(parts[:first], batch), _side_by_side(parts[first:], batch))


def _keep(output: Any, tap: Tap, batch: Tensor) -> Tensor:
    """What has a gradient is pooled later: a checkpointed block must save the same on each pass."""
    tensor = first_tensor(output)
    if tensor is None or tensor.ndim != len(tap.axes):
        raise ValueError(f"the layer {tap.layer!r} no longer gives what the reader was fitted on")
    # A ReLU may follow in place.
    return tensor.clone() if tensor.requires_grad else pool_tap(tensor, tap, batch.shape)


def _side_by_side(parts: list[Tensor], batch: Tensor) -> Tensor:
    rows = [as_matrix(part, batch.shape[0]) for part in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)


def as_matrix(tensor: Tensor, count: int) -> Tensor:
    """A row for each image, also after a `squeeze` or without a `flatten`."""
    if tensor.ndim > 1:
        return tensor.flatten(1)
    return tensor.reshape(count, -1) if count == 1 else tensor[:, None]


def _follow(output: Any, path: tuple[Key, ...]) -> Tensor:
    """In training a classifier may return more than it did when it was probed, or less."""
    for key in path:
        if not isinstance(output, Tensor):
            indexed = isinstance(key, int) or isinstance(output, Mapping)
            output = output[key] if indexed else getattr(output, str(key))
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    found = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    if not isinstance(found, Tensor):
        raise TypeError(f"the classifier must return logits, not a {type(output).__name__}")
    return found


def run_hooked(
    classifier: nn.Module, batch: Tensor, hooks: Mapping[str, Hook], training: bool | None = False
) -> Any:
    """The classifier's output, with forward hooks by layer that no other caller sees."""
    # Dynamo cannot copy the module tree and has no need to: its hooks are only ever in the trace.
    traced = torch.compiler.is_dynamo_compiling() and (
        training is None or all(module.training == training for module in classifier.modules())
    )
    twin = classifier if traced else stand_in(classifier, training)
    weight = next(classifier.parameters(), batch)
    if batch.ndim == 4:
        # One layout for every route, as it decides which convolution runs and so the rounding.
        # Not channels-last: a module that calls `view` would fail on it.
        batch = batch.contiguous()
    layers = [(twin.get_submodule(plain_name(name)), hook) for name, hook in hooks.items()]
    if not traced:
        for layer, hook in layers:
            # The tables that hold its hooks are the original's so far.
            state = vars(layer)
            state |= {
                k: OrderedDict(state[k]) for k in OWN_FIELDS if isinstance(state.get(k), dict)
            }
            nn.Module.register_forward_hook(layer, hook)  # a scripted layer's own refuses
        return twin(batch.to(weight.dtype))
    # Dynamo can follow neither `register_forward_hook` nor, in torch 2.11, a wrapped `forward`.
    own = [layer._forward_hooks for layer, _ in layers]
    for layer, hook in layers:
        layer._forward_hooks = {**layer._forward_hooks, _HOOK: hook}
    try:
        return twin(batch.to(weight.dtype))
    finally:
        for (layer, _), table in zip(layers, own, strict=True):
            layer._forward_hooks = table
