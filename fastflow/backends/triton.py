"""Backend `triton`: packs the weights, picks a tile and launches kernels/sampler/head.py."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, pad

from fastflow.backends.base import Backend, Output
from fastflow.backends.scaling import rescale
from fastflow.head.network import NORM_EPS, WIDTHS
from fastflow.head.program import Program


@dataclass(frozen=True)
class Tile:
    rows: int
    chunk: int  # units of a 512-wide block at a time
    warps: int
    stages: int


# A warp holds 16 rows in either large tile, which is as many as its registers take.
WIDE = Tile(rows=128, chunk=64, warps=8, stages=2)
TALL = Tile(rows=64, chunk=32, warps=4, stages=2)
# The fewest rows that a tensor core takes. It spreads a small job over more multiprocessors.
SMALL = Tile(rows=16, chunk=64, warps=4, stages=2)
EXACT = Tile(rows=16, chunk=16, warps=4, stages=1)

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
    elif images * n <= TALL.rows * processors or shared_bytes < 160 * 1024:
        tile = TALL
    else:
        tile = WIDE
    return tile, n >= MIN_FILL * tile.rows * -(-n // tile.rows)


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class Triton(Backend):
    name = "triton"
    precisions = ("half", "float32")
    max_state = 128
    verified = False

    @classmethod
    def missing(cls, device: torch.device) -> str | None:
        if find_spec("triton") is None:
            return "the triton package is not installed"
        if _interpreted():
            return None
        if not torch.cuda.is_available() or torch.version.hip:
            return "torch finds no NVIDIA GPU"
        if device.type != "cuda":
            return f'the model is on {device}: move it with model.to("cuda")'
        if torch.cuda.get_device_capability(device) < (8, 0):
            return f"{torch.cuda.get_device_name(device)} is older than Ampere"
        return None

    @classmethod
    def describe(cls, device: torch.device) -> str:
        where = "its interpreter" if _interpreted() else torch.cuda.get_device_name(device)
        return f"Triton {version('triton')} on {where}"

    def __init__(self, program: Program, device: torch.device, precision: str) -> None:
        p, out_scale = rescale(program)
        space = p.space
        self.space, self.anchored, self.start = space, p.anchored, p.start
        self.half = precision == "half"
        self.padded = max(16, 1 << (space.width - 1).bit_length())
        spare = self.padded - space.width

        dtype = torch.float16 if self.half else torch.float32
        matrices = [pad(p.state_weight, (0, spare)), *p.hidden_weights]
        weights = [w.to(dtype) for w in (*matrices, pad(p.out_weight, (0, 0, 0, spare)))]
        sizes = torch.tensor(space.sizes, dtype=torch.float64)
        ones = torch.ones(space.width, dtype=torch.float64)
        columns = [
            pad(out_scale, (0, spare)),
            pad(p.out_bias, (0, spare)),
            pad(space.spread(ones), (0, spare)),
            pad(space.per_column(1 / sizes), (0, spare)),
            pad(space.per_column(torch.arange(len(sizes)).double()), (0, spare), value=-1),
        ]
        tables = [torch.stack(columns), p.scale, p.shift, p.table]
        self.constants = [
            t.contiguous().to(device) for t in (*weights, *(t.float() for t in tables))
        ]

        # One product gives an image's gates and what its prior adds to block 0.
        projection = torch.block_diag(p.gate_weight, p.prior_weight)
        self.projection = projection.to(device, dtype)
        self.projection_bias = pad(p.gate_bias, (0, WIDTHS[0])).to(device, dtype)
        self.inverse_temperature = p.inverse_temperature.float().to(device)
        self.evaluations = len(p.table)
        self.hardware = (1, 2**20)
        if device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)
            self.hardware = (gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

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
            "rows": tile.rows,
            "chunk": tile.chunk,
            "one_image": one_image,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        from fastflow.kernels.head import solve

        (images, state), n, device = logits.shape, noise.shape[-2], features.device
        with torch.autocast(device.type, enabled=False):
            log_prior = self.space.log_softmax(logits * self.inverse_temperature)
            normalised = layer_norm(features, features.shape[1:], eps=NORM_EPS)
            inputs = torch.cat([normalised, log_prior.exp()], dim=1)
            conditioning = linear(
                inputs.to(self.projection.dtype), self.projection, self.projection_bias
            )
        draws = features.new_empty(images, n, state)
        averaged = torch.empty_like(draws) if self.anchored else draws
        tile, one_image = pick_tile(images, n, self.padded, self.half, *self.hardware)
        tiles = images * -(-n // tile.rows) if one_image else -(-images * n // tile.rows)
        with torch.cuda.device(device) if features.is_cuda else nullcontext():
            solve[(tiles,)](
                *(conditioning, log_prior, noise, draws, averaged),
                *self.constants,
                *(images, n, n * state if noise.ndim == 3 else 0, self.evaluations, *self.start),
                **self.options(tile, one_image),
            )
        mean = averaged.mean(dim=1)
        return draws, mean, mean.is_cpu and not mean.isfinite().all()
