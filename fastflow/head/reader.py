"""The reader: turns an image's features, taps and logits into the logits of the UNet's anchor."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# Of a layer's output: N is the batch, C the channels, H and W a map's sides, and T the tokens.
AXES = ("NC", "NCHW", "NHWC", "NTC", "NCT", "TNC")
GRIDS = (1, 2, 4)


class Tap(NamedTuple):
    """The output of one of the classifier's layers, averaged over the cells of a square grid.

    It is pooled to the `fine` grid, on which `fit` cached it, and from there to its own.
    """

    layer: str
    call: int  # of a layer that runs several times
    axes: str
    channels: int
    fine: int
    grid: int

    @property
    def width(self) -> int:
        return self.channels * self.grid**2

    def __str__(self) -> str:
        return f"{self.layer} ({self.grid}×{self.grid})"


def write_taps(taps: Sequence[Tap], record: dict[str, Any] | None = None) -> Tensor:
    """A module's extra state: the taps, then any record. In a buffer, an average would blur it."""
    text = json.dumps([*taps, *[record] * bool(record)])
    return torch.tensor([*text.encode()], dtype=torch.uint8, device="cpu")


def read_taps(state: Tensor, owner: str) -> tuple[list[Tap], dict[str, Any]]:
    try:
        items = list(json.loads(bytes(state.float().round().long().tolist())))
        record = items.pop() if items and isinstance(items[-1], dict) else {}
        taps = [Tap(*fields) for fields in items]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{owner}'s list of taps is damaged: {error}") from error
    for tap in taps:
        typed = list(map(type, tap)) == [str, int, str, int, int, int]
        if not (typed and tap.axes in AXES and tap.channels > 0 and {*tap[4:]} <= {*GRIDS}):
            raise ValueError(f"{owner} has a tap that cannot be read: {list(tap)!r:.120}")
    return taps, record


class FoldedReader(NamedTuple):
    """A reader in three operations, since on one image each of them shows in `sample`."""

    mean: Tensor
    weights: list[Tensor]
    biases: list[Tensor]
    gain: Tensor

    def __call__(self, inputs: Tensor, logits: Tensor) -> Tensor:
        mean = self.mean
        if torch.is_autocast_enabled(mean.device.type):
            with torch.autocast(mean.device.type, enabled=False):
                return self(inputs, logits)
        # In float64 a row's logits round to the same float32 numbers in any batch.
        dtype = torch.float64 if inputs.dtype is torch.float64 and mean.is_cpu else mean.dtype
        found = run_layers(inputs.to(mean.device, dtype) - mean, self.weights, self.biases)
        return torch.addcmul(found, logits.to(found), self.gain)


class Reader(nn.Module):
    """gain·logits + temperature·scale·layers(standardised inputs).

    The inputs are the features and then each tap. The layers are one linear layer, or two around
    a SiLU if there are `hidden` units. A new reader leaves the logits as they are.
    """

    mean: Tensor
    deviation: Tensor
    gain: Tensor
    scale: Tensor
    temperature: Tensor  # the classifier's. Its product with the scale may not fit a float16.

    def __init__(self, features: int, taps: Sequence[Tap], outputs: int, hidden: int = 0) -> None:
        super().__init__()
        self.taps, self.hidden = tuple(taps), hidden
        self.balanced: dict[str, Any] = {}  # what `balance` did, by attribute
        self.width = features + sum(tap.width for tap in taps)
        sizes = [self.width, *[hidden] * bool(hidden), outputs]
        with torch.inference_mode(False), torch.device("cpu"):
            self.register_buffer("mean", torch.zeros(self.width))
            self.register_buffer("deviation", torch.ones(self.width))
            self.register_buffer("gain", torch.ones(outputs))
            self.register_buffer("scale", torch.zeros(outputs))
            self.register_buffer("temperature", torch.ones(outputs))
            self.weights = nn.ParameterList(map(torch.zeros, sizes[1:], sizes))
            self.biases = nn.ParameterList(map(torch.zeros, sizes[1:]))

    @classmethod
    def shaped_for(cls, state: Mapping[str, Tensor], features: int, outputs: int) -> "Reader":
        """One that can load `state`, and is no larger."""
        taps, _ = read_taps(state["_extra_state"], "the reader")
        hidden = len(state["weights.0"]) if "weights.1" in state else 0
        width = features + sum(tap.width for tap in taps)
        if state["weights.0"].shape != (hidden or outputs, width):
            raise ValueError("the reader's weights do not fit its taps, features and classes")
        if hidden and state["weights.1"].shape != (outputs, hidden):
            raise ValueError("the reader's weights do not fit its classes")
        return cls(features, taps, outputs, hidden)

    def forward(self, inputs: Tensor, logits: Tensor) -> Tensor:
        return self.fold()(inputs, logits)

    def fold(self) -> "FoldedReader":
        """In at least float32. Gradients reach the weights through it."""
        dtype = torch.promote_types(self.mean.dtype, torch.float32)
        weights, biases = ([t.to(dtype) for t in own] for own in (self.weights, self.biases))
        factor = self.scale.to(dtype) * self.temperature
        weights[0] = weights[0] / self.deviation
        weights[-1], biases[-1] = weights[-1] * factor[:, None], biases[-1] * factor
        return FoldedReader(self.mean.to(dtype), weights, biases, self.gain.to(dtype))

    def usual(self, tap: Tap) -> Tensor:
        """A tap's mean, which adds nothing."""
        start = self.width - sum(later.width for later in self.taps[self.taps.index(tap) :])
        return self.mean[start : start + tap.width]

    def get_extra_state(self) -> Tensor:
        return write_taps(self.taps, self.balanced)

    def set_extra_state(self, state: Tensor) -> None:
        """The head has read the taps by now, to give this reader its shape."""
        _, self.balanced = read_taps(state, "the reader")

    def extra_repr(self) -> str:
        kind = f"an MLP with {self.hidden} hidden units" if self.hidden else "linear"
        return f"{kind}, on {', '.join(['the features', *map(str, self.taps)])}"


def run_layers(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        x = functional.linear(functional.silu(x) if i else x, weight.to(x.dtype), bias.to(x.dtype))
    return x
