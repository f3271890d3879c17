"""Backend `triton`: packs the weights, picks a tile and launches kernels/sampler/head.py."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, pad

from fastflow.backends.base import Backend, Output
from fastflow.backends.reference import spoilt
from fastflow.backends.scaling import rescale
from fastflow.head.network import NORM_EPS, WIDTHS
from fastflow.head.program import Program, UnetProgram

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Tile:
    rows: int
    chunk: int  # units of a 512-wide block at a time
    warps: int
    stages: int


# A warp holds 16 rows in each large tile, which is as many as its registers take. Chunks of 64
# fit only if neither the weights nor each row's own gates pass through the registers.
WIDE = Tile(rows=128, chunk=64, warps=8, stages=2)
DEEP = Tile(rows=128, chunk=32, warps=8, stages=2)
TALL = Tile(rows=64, chunk=32, warps=4, stages=2)
# The most rows whose sums Triton keeps out of sm_100's 512 columns of tensor memory.
SHORT = Tile(rows=32, chunk=64, warps=8, stages=2)
# The fewest rows that a tensor core takes. It spreads a small job over more multiprocessors.
SMALL = Tile(rows=16, chunk=64, warps=4, stages=2)
EXACT = Tile(rows=16, chunk=16, warps=4, stages=1)
# Of the state, in a tile without the UNet: eight for each thread, which stay in its registers.
ANCHOR_VALUES = 1024
# What replaces a tile that the GPU has no room for.
SMALLER = {WIDE: [TALL, SHORT, SMALL], DEEP: [TALL, SHORT, SMALL], TALL: [SHORT, SMALL]}
# Only the GPUs whose tensor cores read shared memory, sm_90 and sm_100, have more of it than this.
LARGE_SHARED_BYTES = 200 * 1024

# A tile of one image reads its gates once, and one that spans images reads them for each row,
# which is about as many bytes again as the weights. So some empty rows are the cheaper choice.
MIN_FILL = 0.7


def pick_tile(
    images: int, n: int, padded: int, half: bool, processors: int, shared_bytes: int
) -> tuple[Tile, bool]:
    """The tile for a job, and whether it holds a single image."""
    if not half:
        tile = EXACT
    elif images * n <= 2 * SMALL.rows * processors or padded > 32:
        tile = SMALL
    elif images * n <= TALL.rows * processors:
        tile = TALL
    else:
        tile = WIDE if shared_bytes > LARGE_SHARED_BYTES and fills(n, WIDE) else DEEP
    return tile, fills(n, tile)


def fills(n: int, tile: Tile) -> bool:
    return n >= MIN_FILL * tile.rows * -(-n // tile.rows)


def launch_first_fit(launch: Callable[[T], None], choices: Sequence[T], too_large: set[T]) -> None:
    """Launches the first choice that the GPU has room for, and notes those that it has not.

    Triton finds that out when it loads a kernel, so never within a CUDA graph's capture, which
    follows a first run.
    """
    from triton.runtime.errors import OutOfResources

    for choice in choices[:-1]:
        if choice not in too_large:
            try:
                return launch(choice)
            except OutOfResources:
                too_large.add(choice)
    return launch(choices[-1])


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _missing_tools() -> str | None:
    """Triton builds its launcher, a Python extension, at the first launch."""
    if find_spec("triton") is None:
        return "the triton package is not installed"
    if _interpreted():
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} is not on the PATH"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's C headers: install python3-dev or python3-devel"
    return None


class Triton(Backend):
    name = "triton"
    precisions = ("half", "float32")
    max_state = 128

    @classmethod
    def missing(cls, device: torch.device) -> str | None:
        if _interpreted():
            return _missing_tools()
        if not torch.cuda.is_available() or torch.version.hip:
            return "torch finds no NVIDIA GPU"
        if device.type != "cuda":
            return f'the model is on {device}: move it with model.to("cuda")'
        if torch.cuda.get_device_capability(device) < (8, 0):
            return f"{torch.cuda.get_device_name(device)} is older than Ampere"
        return _missing_tools()

    @classmethod
    def describe(cls, device: torch.device) -> str:
        where = "its interpreter" if _interpreted() else torch.cuda.get_device_name(device)
        return f"Triton {version('triton')} on {where}"

    def __init__(self, program: Program, device: torch.device, precision: str) -> None:
        self.space = space = program.space
        self.anchored, self.start, self.unet = program.anchored, program.start, program.unet
        self.half = precision == "half"
        # A tensor core takes at least 16 columns.
        self.padded = max(16 if self.unet else 2, 1 << (space.width - 1).bit_length())
        spare = self.padded - space.width

        sizes = torch.tensor(space.sizes, dtype=torch.float64)
        columns = [
            pad(space.spread(torch.ones(space.width, dtype=torch.float64)), (0, spare)),
            pad(space.per_column(1 / sizes), (0, spare)),
            pad(space.per_column(torch.arange(len(sizes)).double()), (0, spare), value=-1),
        ]
        unet: list[Tensor | None] = [None] * 8
        if isinstance(program, UnetProgram):
            p, out_scale = rescale(program)
            columns += [pad(out_scale, (0, spare)), pad(p.out_bias, (0, spare))]
            dtype = torch.float16 if self.half else torch.float32
            first, last = pad(p.state_weight, (0, spare)), pad(p.out_weight, (0, 0, 0, spare))
            weights = [w.to(dtype) for w in (first, *p.hidden_weights, last)]
            unet = [t.contiguous().to(device) for t in (*weights, p.scale.float(), p.shift.float())]
            # One product gives an image's gates and what its prior adds to block 0.
            self.projection = torch.block_diag(p.gate_weight, p.prior_weight).to(device, dtype)
            self.projection_bias = pad(p.gate_bias, (0, WIDTHS[0])).to(device, dtype)
        table = pad(program.table, (0, 0, 0, 1), value=1)  # a last fresh row ends any hold
        tables = (t.float().contiguous().to(device) for t in (torch.stack(columns), table))
        self.constants = [*unet, *tables]
        self.inverse_temperature = program.inverse_temperature.float().to(device)
        self.evaluations = program.loops
        self.holds = program.loops < len(program.table)
        self.too_large: set[tuple[Tile, bool]] = set()
        self.hardware = (1, 2**20)
        if device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)
            self.hardware = (gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

    def choices(self, images: int, n: int) -> list[tuple[Tile, bool]]:
        """The tiles for a job, best first, and whether each holds a single image."""
        if not self.unet:
            return [(Tile(rows=ANCHOR_VALUES // self.padded, chunk=0, warps=4, stages=1), False)]
        best = pick_tile(images, n, self.padded, self.half, *self.hardware)
        return [best, *((tile, fills(n, tile)) for tile in SMALLER.get(best[0], ()))]

    def options(self, tile: Tile, one_image: bool) -> dict[str, Any]:
        """The kernel's compile-time arguments."""
        sizes = self.space.sizes
        even = len(set(sizes)) == 1 and sizes[0].bit_count() == 1
        return {
            "state": self.space.width,
            "padded": self.padded,
            "attributes": len(sizes),
            "group": self.padded if len(sizes) == 1 else sizes[0] if even else 0,
            "anchored": self.anchored,
            "unet": self.unet,
            "holds": self.holds,
            "rows": tile.rows,
            "chunk": tile.chunk,
            "one_image": one_image,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def condition(self, features: Tensor, logits: Tensor) -> tuple[Tensor | None, Tensor]:
        """What the UNet needs of each image, and its log prior."""
        log_prior = self.space.log_softmax(logits * self.inverse_temperature)
        if not self.unet:
            return None, log_prior + spoilt(features)
        normalised = layer_norm(features, features.shape[1:], eps=NORM_EPS)
        inputs = torch.cat([normalised, log_prior.exp()], dim=1).to(self.projection.dtype)
        return linear(inputs, self.projection, self.projection_bias), log_prior

    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        from fastflow.kernels.head import solve

        (images, state), n, device = logits.shape, noise.shape[-2], features.device
        with torch.autocast(device.type, enabled=False):
            conditioning, log_prior = self.condition(features, logits)
        draws = features.new_empty(images, n, state)
        averaged = torch.empty_like(draws) if self.anchored else draws

        def launch(choice: tuple[Tile, bool]) -> None:
            tile, one_image = choice
            tiles = images * -(-n // tile.rows) if one_image else -(-images * n // tile.rows)
            solve[(tiles,)](
                *(conditioning, log_prior, noise, draws, averaged),
                *self.constants,
                *(images, n, n * state if noise.ndim == 3 else 0, self.evaluations, *self.start),
                **self.options(tile, one_image),
            )

        with torch.cuda.device(device) if features.is_cuda else nullcontext():
            launch_first_fit(launch, self.choices(images, n), self.too_large)
        mean = averaged.mean(dim=1)
        return draws, mean, mean.is_cpu and not mean.isfinite().all()
