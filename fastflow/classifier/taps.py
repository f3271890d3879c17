"""Finds the stages of a CNN or the blocks of a transformer, by running it on probe images."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx.node import map_aggregate

from fastflow.classifier.encoders import without_probe
from fastflow.classifier.exported import OnnxClassifier
from fastflow.classifier.features import as_map, first_tensor
from fastflow.classifier.probing import IMAGES, Follower
from fastflow.classifier.readout import Hook, run_hooked
from fastflow.common.labels import listed
from fastflow.common.weights import plain_name
from fastflow.head.reader import GRIDS, Tap

AUTO_TAPS = 4

Taps = str | Sequence[str] | None


def check_taps(taps: Taps, classifier: nn.Module | None, reads: bool) -> str | list[str] | None:
    """What `taps=` asks for. `reads` is whether the head is of a kind that has a reader."""
    if taps is None or (isinstance(taps, str) and taps == "auto"):
        return taps if reads else None
    if not isinstance(taps, list | tuple) or not all(isinstance(name, str) for name in taps):
        raise TypeError(f'taps must be "auto", None or a list of layer names, not {taps!r:.80}')
    if not reads:
        raise ValueError(
            'taps has no effect, as only an anchored head with conditioning="both" has a reader'
        )
    check_layers(None if classifier is None else without_probe(classifier), taps)
    return list(dict.fromkeys(taps))


def check_layers(classifier: nn.Module | None, layers: Sequence[str]) -> None:
    if not layers:
        return
    if classifier is None or isinstance(classifier, OnnxClassifier):
        kind = "a head alone" if classifier is None else "a classifier that is a graph"
        raise ValueError(f"{kind} has no layers to tap: its reader has only the features")
    names = _layers(classifier, remove_duplicate=False)
    for layer in layers:
        if layer not in names:
            near = get_close_matches(layer, names, 5) or [name for name in names if "." not in name]
            raise ValueError(f"the classifier has no layer {layer!r} to tap: it has {listed(near)}")


def _layers(classifier: nn.Module, remove_duplicate: bool = True) -> list[str]:
    """By the names that they have without torch.compile's wrappers."""
    names = (name for name, _ in classifier.named_modules(remove_duplicate=remove_duplicate))
    return [plain_name(name) for name in names if name and not name.endswith("_orig_mod")]


class _Timeline(Follower):
    """Also knows when each tensor was made and last read, in operations since the start."""

    def __init__(self, images: Tensor) -> None:
        super().__init__(images)
        self.now, self.made, self.read = 0, {id(images): 0}, dict[int, int]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = super().__torch_function__(func, types, args, kwargs)
        results = output if isinstance(output, tuple | list) else [output]
        if made := [id(result) for result in results if id(result) in self.known]:
            self.now += 1
            map_aggregate((args, kwargs), self._note_read)
            for key in made:
                self.made.setdefault(key, self.now)
        return output

    def _note_read(self, value: Any) -> None:
        if id(value) in self.made:
            self.read[id(value)] = self.now

    def bypasses(self, tensor: int, time: int) -> int:
        """How many other tensors are waiting to be read, such as a residual block's input."""
        spans = ((self.made[key], last) for key, last in self.read.items() if key != tensor)
        return sum(first <= time < last for first, last in spans)


class _Output(NamedTuple):
    tap: Tap
    sides: tuple[int, int]
    kind: type
    time: int
    tensor: int  # its id
    source: int | None  # that of the layer's input


def find_taps(classifier: nn.Module, images: Tensor, layers: Sequence[str] | None) -> list[Tap]:
    """Of the named layers, or else of up to four along the classifier, each on its finest grid."""
    network = without_probe(classifier)
    if isinstance(network, OnnxClassifier):
        return []
    if network is not classifier:  # whose names for the layers are not the user's
        return [t._replace(layer=f"encoder.{t.layer}") for t in find_taps(network, images, layers)]
    images = images.to(next(classifier.parameters(), images).dtype)
    timeline, calls, outputs = _Timeline(images), Counter[str](), list[_Output]()

    def hook_for(layer: str) -> Hook:
        def hook(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            calls[layer] += 1
            if (tensor := first_tensor(output)) is not None and id(tensor) in timeline.made:
                found.append((layer, calls[layer] - 1, type(module), timeline.now, tensor, inputs))

        return hook

    found: list[tuple[str, int, type, int, Tensor, tuple[Any, ...]]] = []
    names = _layers(classifier) if layers is None else layers
    with timeline:
        run_hooked(classifier, images, {name: hook_for(name) for name in names})
    for layer, call, kind, time, tensor, inputs in found:
        if axes := _axes(tensor, timeline.origin(tensor).axis):
            _, channels, height, width = as_map(tensor, axes, images.shape).shape
            grid = max(grid for grid in GRIDS if grid <= min(height, width))
            tap = Tap(layer, call, axes, channels, grid, grid)
            source = id(inputs[0]) if inputs else None
            outputs.append(_Output(tap, (height, width), kind, time, id(tensor), source))
    if layers is None:
        maps = [
            o for o in outputs if o.tap.grid > 1 and (o.tap.channels, *o.sides) != images.shape[1:]
        ]
        return [output.tap for output in _along(maps, timeline)]
    last = {output.tap.layer: output.tap for output in outputs}
    for layer in layers:
        if layer not in last:
            why = "gives no vector, map or tokens for each image" if calls[layer] else "did not run"
            raise ValueError(f"the layer {layer!r} {why}: name another in taps=")
    return [last[layer] for layer in layers]


def _axes(tensor: Tensor, channels: int | None) -> str | None:
    if not (tensor.is_floating_point() and tensor.numel() and 2 <= tensor.ndim <= 4):
        return None
    if len(tensor) != IMAGES:
        return "TNC" if tensor.ndim == 3 and tensor.shape[1] == IMAGES and channels == 2 else None
    known = {(3, 1): "NCT", (3, 2): "NTC", (4, 1): "NCHW", (4, 3): "NHWC"}
    return "NC" if tensor.ndim == 2 else known.get((tensor.ndim, channels or 0))


def _along(outputs: list[_Output], timeline: _Timeline) -> list[_Output]:
    """A stage is all that has one resolution. A plain transformer has a single one."""
    # All that the classifier knows passes through the output of a block or a stage. One that has
    # two branches from end to end may have no such place.
    bypasses = [timeline.bypasses(output.tensor, output.time) for output in outputs]
    fewest = max(sorted(bypasses)[:AUTO_TAPS], default=0)
    by_sides = defaultdict(list)
    for output, count in zip(outputs, bypasses, strict=True):
        if count <= fewest:
            by_sides[output.sides].append(output)
    stages = list(by_sides.values())[-AUTO_TAPS:]
    chosen: list[_Output] = []
    for stage, following in zip(stages, [*stages[1:], []], strict=False):
        count = AUTO_TAPS - len(stages) + 1 if stage is max(stages, key=len) else 1
        chosen += _blocks(stage, count) if count > 1 else [_end(stage, following)]
    return sorted(chosen, key=lambda output: output.time)


def _end(trunk: list[_Output], following: list[_Output]) -> _Output:
    """What the outermost layer of the next stage reads. Inner ones may still have these sides."""
    sources = {output.source for output in following}
    tensor = next((output.tensor for output in trunk if output.tensor in sources), trunk[-1].tensor)
    return [output for output in trunk if output.tensor == tensor][-1]


def _blocks(trunk: list[_Output], count: int) -> list[_Output]:
    """Evenly spaced among the layers of the commonest kind. Of two kinds, the later wins."""
    # A layer that only hands a tensor on, as dropout does, ends when the one before it does.
    computing = list({output.time: output for output in reversed(trunk)}.values())[::-1]
    kinds = Counter(output.kind for output in reversed(computing))
    blocks = [output for output in computing if output.kind is kinds.most_common(1)[0][0]]
    places = {-(-len(blocks) * (i + 1) // count) - 1 for i in range(count)}
    return [blocks[place] for place in sorted(places)]
