"""The way into a fused classifier: from pixels to channels-last activations."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastflow.backends.triton import launch_first_fit
from fastflow.inputs.preprocess import Preprocess

# One row of the kernel, over all colours, is the inner size of a product: 21 of 32 for a ResNet.
TAPS = 32
MAX_OUTPUTS = 128  # beyond it the sums leave the registers
# A tile's first pooled row costs about as much as two more, so a large batch takes long strips.
# A small one takes short ones, to give every multiprocessor of a large GPU some tiles.
STRIP_ROWS = (14, 7, 4, 2, 1)
TILES = 2 * 132


def tiles_for(major: int, outputs: int) -> list[tuple[int, int]]:
    """A tile's columns of the convolution and its warps, best first, by compute capability.

    Only the tensor cores of sm_90 and sm_100 read the weights from shared memory. Elsewhere a warp
    holds its share in registers, which leaves room for few columns.
    """
    narrow = [(32, 8), (16, 4)]
    if major not in (9, 10):
        return narrow
    return [(128, 8), (64, 4), *narrow] if outputs <= 64 else [(64, 8), *narrow]


class Entrance(nn.Module):
    """Normalises uint8 pixels. Floats are normalised already."""

    def __init__(self, preprocess: Preprocess | None, dtype: torch.dtype, device: torch.device):
        super().__init__()
        self.dtype = dtype
        self.affine: Any = preprocess and preprocess.affine().to(device)

    def forward(self, pixels: Tensor) -> Tensor:
        if not pixels.is_floating_point():
            gain, offset = self.affine[..., None, None]
            pixels = torch.addcmul(offset, pixels, gain)
        layout = torch.channels_last if pixels.ndim == 4 else torch.contiguous_format
        return pixels.to(self.dtype, memory_format=layout)


class Stem(nn.Module):
    """Launches kernels/sampler/stem.py: normalise, convolution, ReLU and pool at once."""

    @staticmethod
    def fits(conv: dict[str, Any], pool: dict[str, Any]) -> bool:
        if conv["weight"] is None or conv["weight"].dtype is not torch.float16:
            return False
        outputs, colours, height, width = conv["weight"].shape
        window = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1}
        return (
            all(set(pool[name]) == {value} for name, value in window.items())
            and not pool["ceil_mode"]
            and conv["dilation"] == [1, 1]
            and all(len(set(conv[name])) == 1 for name in ("stride", "padding"))
            and conv["stride"][0] <= height == width <= min(7, TAPS // colours)
            and outputs <= MAX_OUTPUTS
        )

    def __init__(self, entrance: Any, conv: dict[str, Any]) -> None:
        super().__init__()
        weight, bias = conv["weight"], conv["bias"]
        self.outputs, self.colours, self.size, _ = weight.shape
        self.stride, self.padding = conv["stride"][0], conv["padding"][0]
        self.padded = max(16, 1 << (self.outputs - 1).bit_length())
        taps = weight.permute(2, 1, 3, 0).flatten(1, 2)  # [rows, colours × columns, outputs]
        spare = self.padded - self.outputs
        self.weights = pad(taps, (0, spare, 0, TAPS - taps.shape[1])).contiguous()
        self.bias = pad(
            weight.new_zeros(self.outputs) if bias is None else bias, (0, spare)
        ).float()
        self.affine = entrance.affine
        major = torch.cuda.get_device_capability(weight.device)[0] if weight.is_cuda else 9
        self.tiles = tiles_for(major, self.padded)
        self.too_large: set[tuple[int, int]] = set()

    def convolved(self, pixels: Tensor) -> list[int]:
        """The rows and columns of the convolution's output."""
        return [(s + 2 * self.padding - self.size) // self.stride + 1 for s in pixels.shape[2:]]

    def choices(self, pixels: Tensor) -> list[tuple[int, int]]:
        """The tiles, without those that are wider than the image needs."""
        enough = max(16, 1 << (self.convolved(pixels)[1] + 1).bit_length())
        return [(span, warps) for span, warps in self.tiles if span <= enough]

    def options(self, pixels: Tensor, span: int, warps: int) -> dict[str, Any]:
        """The kernel's compile-time arguments. The batch size changes none of them."""
        (height, width), (rows, columns) = pixels.shape[2:], self.convolved(pixels)
        return {
            "height": height,
            "width": width,
            "rows": rows,
            "columns": columns,
            "colours": self.colours,
            "size": self.size,
            "stride": self.stride,
            "padding": self.padding,
            "outputs": self.outputs,
            "padded": self.padded,
            "taps": TAPS,
            "span": span,
            "raw": not pixels.is_floating_point(),
            "num_warps": warps,
            "num_stages": 1,
        }

    def forward(self, pixels: Tensor) -> Tensor:
        from fastflow.kernels.stem import stem

        rows, columns = ((side + 1) // 2 for side in self.convolved(pixels))
        pooled = self.weights.new_empty(len(pixels), rows, columns, self.outputs)
        arrays = pixels.contiguous(), self.affine, self.weights, self.bias, pooled

        def launch(tile: tuple[int, int]) -> None:
            across = -(-columns // (tile[0] // 2 - 1))
            filling = (s for s in STRIP_ROWS if len(pixels) * across * -(-rows // s) >= TILES)
            strip = next(filling, 1)
            grid = across, -(-rows // strip), len(pixels)
            stem[grid](*arrays, strip, **self.options(pixels, *tile))

        with torch.cuda.device(pixels.device) if pixels.is_cuda else nullcontext():
            launch_first_fit(launch, self.choices(pixels), self.too_large)
        return pooled.permute(0, 3, 1, 2)
