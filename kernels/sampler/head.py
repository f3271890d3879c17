"""The head's solver loop as one Triton launch. backends/reference.py defines what it computes.

A program takes a tile of draws from noise to label. The state and all sums are float32, and
activations are rounded to the weights' type where they enter a product. No 512-wide activation
ever exists whole: blocks 0 and 4 run in chunks, each of which is used at once, and h0's share of
the output is added early so that h0 need not be kept for the skip connection.
"""

import triton
import triton.language as tl

# Where each block starts among the scales and shifts of an evaluation, and among an image's gates.
BLOCK_1 = tl.constexpr(512)
BLOCK_2 = tl.constexpr(768)
BLOCK_3 = tl.constexpr(896)
BLOCK_4 = tl.constexpr(1152)
UNITS = tl.constexpr(1664)
# An image's row of conditioning: its gates, then what its prior adds to block 0.
FROM_PRIOR = tl.constexpr(1152)
CONDITIONING = tl.constexpr(1664)
# A 256-wide block is held in pieces: whole, its scales and shifts would not fit in the registers
# beside its sums, nor its weights in shared memory.
PIECE = tl.constexpr(64)
PIECES = tl.constexpr(4)


@triton.jit
def _product(
    h: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    stride: tl.constexpr,
    outputs: tl.constexpr,
    column: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """total + h·Wᵀ, for `outputs` rows of W from `row` and as many columns as h has."""
    inputs = tl.arange(0, h.shape[1]) + column
    w = tl.load(weights + (tl.arange(0, outputs) + row)[None, :] * stride + inputs[:, None])
    # Left to itself, a float32 product would round its inputs to TF32.
    return tl.dot(h.to(w.dtype), w, total, input_precision="tf32x3" if w.dtype.is_fp32() else None)


@triton.jit
def _activate(total: tl.tensor, scale: tl.tensor, shift: tl.tensor, unit: tl.tensor) -> tl.tensor:
    units = (tl.arange(0, total.shape[1]) + unit)[None, :]
    h = total * tl.load(scale + units) + tl.load(shift + units)
    # A NaN must survive, or an overflow could end as an answer.
    return tl.maximum(h, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _per_image(conditioning: tl.tensor, unit: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return tl.load(conditioning + (tl.arange(0, width) + unit)[None, :])


@triton.jit
def _softmax(
    z: tl.tensor, attribute: tl.tensor, attributes: tl.constexpr, group: tl.constexpr
) -> tl.tensor:
    """Over each attribute's columns. `group` is their number if that is one power of two."""
    if group:
        grouped = tl.reshape(z, (z.shape[0], z.shape[1] // group, group))
        # The floor keeps groups of padding, which are all −inf, from turning into NaN.
        top = tl.maximum(tl.max(grouped, axis=2, keep_dims=True), -3e38)
        weight = tl.exp(grouped - top)
        total = tl.maximum(tl.sum(weight, axis=2, keep_dims=True), 1.0, tl.PropagateNan.ALL)
        posterior = tl.reshape(weight / total, z.shape)
    else:
        posterior = tl.zeros_like(z)
        for a in range(attributes):
            own = tl.where(attribute == a, z, -float("inf"))
            weight = tl.exp(own - tl.max(own, axis=1, keep_dims=True))
            posterior += weight / tl.sum(weight, axis=1, keep_dims=True)
    return posterior


@triton.jit
def _network(
    y: tl.tensor,
    conditioning: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    w3: tl.tensor,
    w4: tl.tensor,
    w_out: tl.tensor,
    chunk: tl.constexpr,
) -> tl.tensor:
    rows: tl.constexpr = y.shape[0]
    state: tl.constexpr = y.shape[1]
    narrow: tl.constexpr = w1.dtype.element_ty
    y = y.to(narrow)
    net = tl.zeros((rows, state), tl.float32)
    # Tuples are annotated because Triton 3.6's interpreter takes any plain assignment for a tensor.
    sums: tl.tuple = (tl.zeros((rows, PIECE), tl.float32),) * PIECES
    for k in range(0, 512, chunk):
        linear = _product(y, w0, k, state, chunk, 0, None)
        h0 = _activate(linear + _per_image(conditioning, FROM_PRIOR + k, chunk), scale, shift, k)
        h0 = h0.to(narrow)
        net = _product(h0, w_out, 0, 512, state, k, net)
        gated = h0 * _per_image(conditioning, k, chunk)
        added: tl.tuple = ()
        for i in tl.static_range(PIECES):
            added += (_product(gated, w1, i * PIECE, 512, PIECE, k, sums[i]),)
        sums: tl.tuple = added

    h1: tl.tuple = ()
    for i in tl.static_range(PIECES):
        h1 += (_activate(sums[i], scale, shift, BLOCK_1 + i * PIECE).to(narrow),)
    total = tl.zeros((rows, 128), tl.float32)
    for i in tl.static_range(PIECES):
        gated_h1 = h1[i] * _per_image(conditioning, BLOCK_1 + i * PIECE, PIECE)
        total = _product(gated_h1, w2, 0, 256, 128, i * PIECE, total)
    h2 = _activate(total, scale, shift, BLOCK_2).to(narrow) * _per_image(conditioning, BLOCK_2, 128)
    gated_h3: tl.tuple = ()
    for i in tl.static_range(PIECES):
        piece = _product(h2, w3, i * PIECE, 128, PIECE, 0, None)
        h3 = _activate(piece, scale, shift, BLOCK_3 + i * PIECE).to(narrow) + h1[i]
        gated_h3 += (h3 * _per_image(conditioning, BLOCK_3 + i * PIECE, PIECE),)

    for k in range(0, 512, chunk):
        linear = tl.zeros((rows, chunk), tl.float32)
        for i in tl.static_range(PIECES):
            linear = _product(gated_h3[i], w4, k, 256, chunk, i * PIECE, linear)
        net = _product(_activate(linear, scale, shift, BLOCK_4 + k), w_out, 0, 512, state, k, net)
    return net


# Sizes vary from call to call, and must not each get a compiled kernel of their own.
@triton.jit(do_not_specialize=["images", "n", "noise_stride", "evaluations"])
def solve(
    conditioning: tl.tensor,
    log_priors: tl.tensor,
    noise: tl.tensor,
    draws: tl.tensor,
    posteriors: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    w3: tl.tensor,
    w4: tl.tensor,
    w_out: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    images: tl.tensor,
    n: tl.tensor,
    noise_stride: tl.tensor,
    evaluations: tl.tensor,
    noise_weight: tl.tensor,
    prior_weight: tl.tensor,
    state: tl.constexpr,
    padded: tl.constexpr,
    attributes: tl.constexpr,
    group: tl.constexpr,
    anchored: tl.constexpr,
    rows: tl.constexpr,
    chunk: tl.constexpr,
    one_image: tl.constexpr,
) -> None:
    """`columns` is [5, padded]: output scale, output bias, spread, 1/K and attribute."""
    tile = tl.program_id(0).to(tl.int64)
    if one_image:
        # The gates are then the same for all rows, and cost almost nothing to read.
        tiles = tl.cdiv(n, rows)
        image = tile // tiles
        draw = ((tile % tiles) * rows + tl.arange(0, rows))[:, None]
        real = draw < n
    else:
        row = (tile * rows + tl.arange(0, rows))[:, None]
        real = row // n < images
        image = tl.where(real, row // n, 0)
        draw = row % n
    column = tl.arange(0, padded)[None, :]
    inside = real & (column < state)
    at = (image * n + draw) * state + column
    conditioning += image * CONDITIONING

    out_scale = tl.load(columns + column)
    out_bias = tl.load(columns + padded + column)
    spread = tl.load(columns + 2 * padded + column)
    uniform = tl.load(columns + 3 * padded + column)
    attribute = tl.load(columns + 4 * padded + column)
    log_prior = tl.load(log_priors + image * state + column, column < state, -float("inf"))
    start = tl.load(noise + image * noise_stride + draw * state + column, inside, 0.0)
    x = noise_weight * start + prior_weight * (tl.exp(log_prior) - uniform) * spread
    y = x
    for e in tl.range(evaluations, disable_licm=True):
        step = table + 6 * e
        out = _network(
            y * tl.load(step), conditioning, scale + e * UNITS, shift + e * UNITS,
            w0, w1, w2, w3, w4, w_out, chunk,
        )  # fmt: skip
        out = out * out_scale + out_bias
        if anchored:
            # out * 0 is NaN where out overflowed, which the softmax would take for certainty.
            z = log_prior + tl.load(step + 1) * spread * y + out + out * 0.0
            posterior = _softmax(z, attribute, attributes, group)
            tl.store(posteriors + at, posterior, inside & (e == 0))
            out = (posterior - uniform) * spread
        slope = tl.load(step + 2) * y + tl.load(step + 3) * out
        y = x + tl.load(step + 4) * slope
        x += tl.load(step + 5) * slope
    tl.store(draws + at, y, inside)
    if anchored:
        # A draw that overflowed at a later evaluation must spoil its image's mean too.
        tl.store(posteriors + at, y * 0.0, inside & (y * 0.0 != 0.0))
