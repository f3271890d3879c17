"""A ResNet's stem as one Triton launch: normalise, convolution, ReLU, and 3 × 3 pool of stride 2.

A program walks down a strip of one image. A row of the convolution is a sum of products, one for
each row of its kernel, and the input rows that it shares with the last are kept, not read again.
Only pooled rows are written, in channels-last order. Bias and ReLU commute with the maximum, so
they come after it, on a quarter of the values.
"""

import triton
import triton.language as tl


@triton.jit
def _patches(
    source: tl.tuple, y: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """[span, taps]: what each column of the convolution sees of input row `y`."""
    pixels, inside, gain, offset = source
    inside = inside & (y >= 0) & (y < height)
    values = tl.load(pixels + y * width, inside, 0).to(tl.float32)
    # The padding is zero after normalising, which is not black.
    return tl.where(inside, values * gain + offset, 0.0).to(tl.float16)


@triton.jit
def _next_row(
    window: tl.tuple,
    source: tl.tuple,
    kernel: tl.tuple,
    row: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
) -> tl.tuple:
    """The convolution's `row`, and the part of its input that the next row needs."""
    for i in tl.static_range(len(kernel) - stride, len(kernel)):
        window += (_patches(source, row * stride - padding + i, height, width),)
    total = tl.dot(window[0], kernel[0])
    for i in tl.static_range(1, len(kernel)):
        total = tl.dot(window[i], kernel[i], total)
    return tl.where((row >= 0) & (row < rows), total, -float("inf")), window[stride:]


@triton.jit(do_not_specialize=["strip"])
def stem(
    pixels: tl.tensor,  # [images, colours, height, width]
    affine: tl.tensor,  # [2, colours], for pixels that are `raw`
    weights: tl.tensor,  # [size, taps, padded]
    bias: tl.tensor,  # [padded]
    pooled: tl.tensor,  # [images, pooled rows, pooled columns, outputs]
    strip: tl.tensor,  # pooled rows for each program
    height: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,  # of the convolution's output
    columns: tl.constexpr,
    colours: tl.constexpr,
    size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    outputs: tl.constexpr,
    padded: tl.constexpr,
    taps: tl.constexpr,
    span: tl.constexpr,  # columns of the convolution in a tile, which pool to span / 2 − 1
    raw: tl.constexpr,
) -> None:
    pooled_rows: tl.constexpr = (rows + 1) // 2
    pooled_columns: tl.constexpr = (columns + 1) // 2
    half: tl.constexpr = span // 2
    left, top = tl.program_id(0) * (half - 1), tl.program_id(1) * strip
    image = tl.program_id(2).to(tl.int64)
    tap, unit = tl.arange(0, taps)[None, :], tl.arange(0, padded)[None, :]

    column = 2 * left - 1 + tl.arange(0, span)[:, None]
    colour, x = tap // size, column * stride - padding + tap % size
    gain = tl.load(affine + colour, colour < colours, 0.0) if raw else 1.0
    offset = tl.load(affine + colours + colour, colour < colours, 0.0) if raw else 0.0
    pixels += image * (colours * height * width) + (colour * (height * width) + x)
    source = (pixels, (colour < colours) & (x >= 0) & (x < width), gain, offset)

    kernel: tl.tuple = ()
    window: tl.tuple = ()
    for i in tl.static_range(size):
        kernel += (tl.load(weights + (i * taps + tl.arange(0, taps)[:, None]) * padded + unit),)
    for i in tl.static_range(size - stride):
        window += (_patches(source, (2 * top - 1) * stride - padding + i, height, width),)
    above, window = _next_row(
        window, source, kernel, 2 * top - 1, height, width, rows, stride, padding
    )

    place = tl.arange(0, half)[:, None]
    following = tl.broadcast_to(tl.minimum(place + 1, half - 1), (half, padded))
    written = (place < half - 1) & (left + place < pooled_columns) & (unit < outputs)
    pooled += (image * pooled_rows * pooled_columns + left + place) * outputs + unit
    shift = tl.load(bias + unit)
    for row in range(top, tl.minimum(top + strip, pooled_rows)):
        middle, window = _next_row(
            window, source, kernel, 2 * row, height, width, rows, stride, padding
        )
        best = tl.maximum(above, middle)
        above, window = _next_row(
            window, source, kernel, 2 * row + 1, height, width, rows, stride, padding
        )
        best = tl.maximum(tl.maximum(best, above) + shift, 0.0)
        best = tl.where((column >= 0) & (column < columns), best, 0.0).to(tl.float16)
        # A pooled column takes one pair of columns, and the first of the next pair.
        first, second = best.reshape(half, 2, padded).permute(0, 2, 1).split()
        best = tl.maximum(tl.maximum(first, second), tl.gather(first, following, 0))
        tl.store(pooled + row * (pooled_columns * outputs), best, written)
