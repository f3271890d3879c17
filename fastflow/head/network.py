"""The head: a small gated UNet over the label state, and the reader that it is anchored on."""

from typing import Any

import torch
from torch import Tensor, nn

from fastflow.head.familiarity import Familiarity
from fastflow.head.methods import Method
from fastflow.head.reader import Reader, Tap
from fastflow.head.space import Space

WIDTHS = (512, 256, 128, 256, 512)
GATE_WIDTHS = WIDTHS[:-1]
TIME_WIDTH = 128
NORM_EPS = 1e-5
CONDITIONINGS = ("both", "prediction", "features")
# A classifier that rules the true class out would make a loss infinite.
LOWEST_LOG_PRIOR = -1e4


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        # At inference BatchNorm is a scale and a shift, so a kernel needs no row reduction.
        self.norm = nn.BatchNorm1d(outputs, NORM_EPS)

    def forward(self, h: Tensor, time_gate: Tensor) -> Tensor:
        return torch.relu(self.norm(self.linear(h) * time_gate))


class Head(nn.Module):
    """Maps a noisy label, a time and the classifier's view of an image to `net`."""

    temperature: Tensor  # the classifier's own
    reader: Reader | None
    familiarity: Familiarity | None

    def __init__(self, feature_width: int, space: Space, method: Method, conditioning: str) -> None:
        super().__init__()
        self.feature_width = feature_width
        self.space = space
        self.method = method
        self.start = method.start()  # read out here, since a compiled graph cannot
        self.conditioning = conditioning
        self.sees_features = conditioning != "prediction"
        self.sees_logits = conditioning != "features"
        self.register_buffer("temperature", torch.ones(len(space.sizes)))
        # A new head is always the same, and making one leaves the caller's random state alone.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            self.feature_norm = nn.LayerNorm(feature_width, NORM_EPS)
            self.feature_gates = nn.Linear(feature_width, sum(GATE_WIDTHS))
            self.time_hidden = nn.Linear(TIME_WIDTH, TIME_WIDTH)
            self.time_gates = nn.Linear(TIME_WIDTH, sum(WIDTHS))
            self.blocks = nn.ModuleList(map(Block, (2 * space.width, *GATE_WIDTHS), WIDTHS))
            self.out = nn.Linear(WIDTHS[-1], space.width)
        for layer in (self.feature_gates, self.time_gates, self.out):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.weight_paths = tuple(tuple(name.split(".")) for name in self.state_dict())
        self.register_module("reader", None)
        self.register_module("familiarity", None)
        self.register_load_state_dict_pre_hook(_shape_reader)
        self.register_load_state_dict_pre_hook(_shape_familiarity)

    @property
    def reader_taps(self) -> tuple[Tap, ...]:
        return () if self.reader is None else self.reader.taps

    @property
    def taps(self) -> tuple[Tap, ...]:
        """All that follow the features: the reader's, and then those that tell what is familiar."""
        test = self.familiarity
        return self.reader_taps if test is None else self.reader_taps + test.taps

    @property
    def reader_width(self) -> int:
        """Of the features and the reader's taps, which is all that the probabilities need."""
        return self.feature_width if self.reader is None else self.reader.width

    @property
    def input_width(self) -> int:
        """Of the features and all taps."""
        test = self.familiarity
        return self.reader_width + (0 if test is None else test.width)

    @property
    def reading(self) -> str | None:
        """What the reader is and reads, in words."""
        return None if self.reader is None else self.reader.extra_repr()

    @property
    def balanced(self) -> dict[str, Any]:
        """What `balance` did to the reader, by attribute."""
        return {} if self.reader is None else self.reader.balanced

    def blank(self) -> "Head":
        """An untrained head with this one's temperature."""
        head = Head(self.feature_width, self.space, self.method, self.conditioning)
        head.to(self.temperature).temperature.copy_(self.temperature)
        return head.eval()

    def forget_reader(self) -> None:
        """With the UNet that is anchored on it, as the classifier that it read is changing."""
        if self.reader is not None:
            self.load_state_dict(self.blank().state_dict())

    def visible(self, logits: Tensor) -> Tensor:
        """The logits, or for a head that must do without them, those of a uniform guess."""
        return logits if self.sees_logits else torch.zeros_like(logits)

    def log_prior(self, logits: Tensor) -> Tensor:
        """The classifier's log-probabilities after temperature scaling."""
        logits = self.visible(logits)
        return self.space.log_softmax(logits / self.space.per_column(self.temperature))

    def gate_time(self, level: Tensor) -> Tensor:
        """The time gates of all five blocks, side by side."""
        # From 100 radians per unit of time down to 0.1: finer than any solver's step.
        rates = torch.logspace(2, -1, TIME_WIDTH // 2, dtype=level.dtype, device=level.device)
        angles = self.method.time(level) * rates
        waves = torch.cat([angles.sin(), angles.cos()], dim=1)
        hidden = self.time_hidden(waves.to(self.time_hidden.weight.dtype))
        return 1 + self.time_gates(nn.functional.silu(hidden))

    def forward(self, x: Tensor, level: Tensor, features: Tensor, prior: Tensor) -> Tensor:
        """All four arguments have one row per draw; `level` is [rows, 1]."""
        g = (1 + self.feature_gates(self.feature_norm(features * self.sees_features))).split(
            GATE_WIDTHS, dim=1
        )
        s = self.gate_time(level).split(WIDTHS, dim=1)
        block = self.blocks
        h0 = block[0](torch.cat([x * self.method.input_scale(level), prior], dim=1), s[0])
        h1 = block[1](h0 * g[0], s[1])
        h2 = block[2](h1 * g[1], s[2])
        h3 = block[3](h2 * g[2], s[3]) + h1
        return self.out(block[4](h3 * g[3], s[4]) + h0)


def needs_unet(head: Head) -> bool:
    """False for an anchored head whose output layer is all zeros: its `net` is exactly 0."""
    return not head.method.anchored or bool(head.out.weight.any() or head.out.bias.any())


def is_untrained(head: Head) -> bool:
    return head.reader is None and not head.out.weight.any()


def _shape_reader(head: Head, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`fit` chooses a reader's shape, so a head takes that from the weights that it loads."""
    if "_extra_state" in (own := _under(f"{prefix}reader.", state)):
        old, new = head.reader, Reader.shaped_for(own, head.feature_width, head.space.width)
        # An optimiser may hold the present one's weights.
        if old is None or (old.taps, old.hidden) != (new.taps, new.hidden):
            new.requires_grad_(head.out.weight.requires_grad)
            head.reader = new.to(head.temperature).train(head.training)
    elif not own and f"{prefix}out.weight" in state:
        head.reader = None


def _shape_familiarity(head: Head, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if "_extra_state" in (own := _under(f"{prefix}familiarity.", state)):
        new = Familiarity.shaped_for(own, head.feature_width)
        head.familiarity = new.to(head.temperature.device, own["basis"].dtype).train(head.training)
    elif not own and f"{prefix}out.weight" in state:
        head.familiarity = None


def _under(start: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(start): t for name, t in state.items() if name.startswith(start)}
