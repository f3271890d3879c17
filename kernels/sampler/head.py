"""The head's solver loop as one Triton launch. backends/reference.py defines what it computes.

A program takes a tile of draws from noise to label. The state and all sums are float32, and
activations are rounded to the weights' type where they enter a product. No 512-wide activation
ever exists whole: blocks 0 and 4 run in chunks, each of which is used at once, and h0's share of
the output is added early so that h0 need not be kept for the skip connection.

Without `unet` only the anchor runs, and the conditioning, weights, scales and shifts are None.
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
# The rows of `columns`, which has a value for each column of the state. UNIFORM is 1/K.
SPREAD, UNIFORM, ATTRIBUTE, OUT_SCALE, OUT_BIAS = map(tl.constexpr, range(5))
# The solver's table. Its last column is 0 where the last net is held, and is read only if `holds`.
TABLE_COLUMNS, FRESH = tl.constexpr(7), tl.constexpr(6)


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
    block = tl.arange(0, outputs)[None, :] * stride + tl.arange(0, h.shape[1])[:, None]
    w = tl.load(weights + (row * stride + column) + block)
    # Left to itself, a float32 product would round its inputs to TF32.
    return tl.dot(h.to(w.dtype), w, total, input_precision="tf32x3" if w.dtype.is_fp32() else None)


@triton.jit
def _activate(total: tl.tensor, scale: tl.tensor, shift: tl.tensor, unit: tl.tensor) -> tl.tensor:
    units = tl.arange(0, total.shape[1])[None, :]
    h = total * tl.load(scale + unit + units) + tl.load(shift + unit + units)
    # A NaN must survive, or an overflow could end as an answer.
    return tl.maximum(h, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _per_image(conditioning: tl.tensor, unit: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return tl.load(conditioning + unit + tl.arange(0, width)[None, :])


@triton.jit
def _log_prior(
    log_priors: tl.tensor, image: tl.tensor, column: tl.tensor, state: tl.constexpr
) -> tl.tensor:
    return tl.load(log_priors + image.to(tl.int64) * state + column, column < state, -float("inf"))


@triton.jit
def _store(
    to: tl.tensor, values: tl.tensor, filled: tl.tensor, state: tl.constexpr, where: tl.tensor
) -> None:
    """A tile's first `filled` rows, without their padding."""
    row, column = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    tl.store(to + (row * state + column), values, (row < filled) & (column < state) & where)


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
    # A 256-wide block is held in pieces: whole, its scales and shifts would not fit in the
    # registers beside its sums, nor its weights in shared memory.
    piece: tl.constexpr = chunk if chunk > 32 else 32
    pieces: tl.constexpr = 256 // piece
    y = y.to(narrow)
    net = tl.zeros((rows, state), tl.float32)
    # Tuples are annotated because Triton 3.6's interpreter takes any plain assignment for a tensor.
    sums: tl.tuple = (tl.zeros((rows, piece), tl.float32),) * pieces
    for k in range(0, 512, chunk):
        linear = _product(y, w0, k, state, chunk, 0, None)
        h0 = _activate(linear + _per_image(conditioning, FROM_PRIOR + k, chunk), scale, shift, k)
        h0 = h0.to(narrow)
        net = _product(h0, w_out, 0, 512, state, k, net)
        gated = h0 * _per_image(conditioning, k, chunk)
        added: tl.tuple = ()
        for i in tl.static_range(pieces):
            added += (_product(gated, w1, i * piece, 512, piece, k, sums[i]),)
        sums: tl.tuple = added

    h1: tl.tuple = ()
    for i in tl.static_range(pieces):
        h1 += (_activate(sums[i], scale, shift, BLOCK_1 + i * piece).to(narrow),)
    total = tl.zeros((rows, 128), tl.float32)
    for i in tl.static_range(pieces):
        gated_h1 = h1[i] * _per_image(conditioning, BLOCK_1 + i * piece, piece)
        total = _product(gated_h1, w2, 0, 256, 128, i * piece, total)
    h2 = _activate(total, scale, shift, BLOCK_2).to(narrow) * _per_image(conditioning, BLOCK_2, 128)
    gated_h3: tl.tuple = ()
    for i in tl.static_range(pieces):
        part = _product(h2, w3, i * piece, 128, piece, 0, None)
        h3 = _activate(part, scale, shift, BLOCK_3 + i * piece).to(narrow) + h1[i]
        gated_h3 += (h3 * _per_image(conditioning, BLOCK_3 + i * piece, piece),)

    for k in range(0, 512, chunk):
        linear = tl.zeros((rows, chunk), tl.float32)
        for i in tl.static_range(pieces):
            linear = _product(gated_h3[i], w4, k, 256, chunk, i * piece, linear)
        net = _product(_activate(linear, scale, shift, BLOCK_4 + k), w_out, 0, 512, state, k, net)
    return net


@triton.jit
def _denoise(
    z: tl.tensor,
    y: tl.tensor,
    step: tl.tensor,
    fields: tl.tensor,
    attributes: tl.constexpr,
    group: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The posterior once y's evidence is added to z, and its mean label."""
    padded: tl.constexpr = y.shape[1]
    spread = tl.load(fields + SPREAD * padded)
    attribute = tl.load(fields + ATTRIBUTE * padded)
    posterior = _softmax(z + tl.load(step + 1) * spread * y, attribute, attributes, group)
    return posterior, (posterior - tl.load(fields + UNIFORM * padded)) * spread


@triton.jit
def _advance(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slope = tl.load(step + 2) * y + tl.load(step + 3) * out
    return x + tl.load(step + 5) * slope, x + tl.load(step + 4) * slope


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
    scale: tl.tensor,
    shift: tl.tensor,
    columns: tl.tensor,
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
    unet: tl.constexpr,
    holds: tl.constexpr,
    rows: tl.constexpr,
    chunk: tl.constexpr,
    one_image: tl.constexpr,
) -> None:
    tile, place = tl.program_id(0).to(tl.int64), tl.arange(0, rows)[:, None]
    if one_image:
        # The gates are then the same for all rows, and cost almost nothing to read.
        tiles = tl.cdiv(n, rows)
        image, skipped = tile // tiles, tile % tiles * rows
        first, filled, draw = image * n + skipped, n - skipped, skipped + place
    else:
        first = tile * rows
        filled = images.to(tl.int64) * n - first
        image = tl.minimum((first + place) // n, images - 1).to(tl.int32)
        draw = (first + place) % n
    filled = tl.minimum(filled, rows).to(tl.int32)
    draws, posteriors = draws + first * state, posteriors + first * state
    column = tl.arange(0, padded)[None, :]

    log_prior = _log_prior(log_priors, image, column, state)
    noise += image.to(tl.int64) * noise_stride + draw * state + column
    x = noise_weight * tl.load(noise, (place < filled) & (column < state), 0.0)
    uniform = tl.load(columns + UNIFORM * padded + column)
    spread = tl.load(columns + SPREAD * padded + column)
    x += prior_weight * (tl.exp(log_prior) - uniform) * spread
    y = x
    e = 0  # the table's row. With `unet`, `evaluations` counts only those that run the UNet.
    for turn in tl.range(evaluations, disable_licm=unet):
        # The network needs every register, so all but x and y is computed or read again here.
        # The compiler would move that out of the loop, if it could tell that this is 0.
        zero = turn >> 30 << 4 if unet else 0
        row = e if holds else turn
        own, step = image + zero, table + TABLE_COLUMNS * row
        if unet:
            out = _network(
                y * tl.load(step), conditioning + own.to(tl.int64) * CONDITIONING,
                scale + row * UNITS, shift + row * UNITS,
                w0, w1, w2 + zero, w3 + zero, w4, w_out, chunk,
            )  # fmt: skip
        fields = columns + zero + column
        if unet:
            out = out * tl.load(fields + OUT_SCALE * padded) + tl.load(fields + OUT_BIAS * padded)
        if anchored:
            z = _log_prior(log_priors, own, column, state)
            if unet:
                # out * 0 is NaN where out overflowed, which the softmax would take for certainty.
                z = z + out + out * 0.0
            posterior, out = _denoise(z, y, step, fields, attributes, group)
            if turn == 0:
                _store(posteriors + zero, posterior, filled + zero, state, True)
        x, y = _advance(x, y, out, step)
        if holds:
            # A loop of their own: a branch around the network would spill twice as much.
            e += 1
            while tl.load(table + TABLE_COLUMNS * e + FRESH) == 0:
                held = table + TABLE_COLUMNS * e
                x, y = _advance(x, y, _denoise(z, y, held, fields, attributes, group)[1], held)
                e += 1
    _store(draws, y, filled, state, True)
    if anchored:
        # A draw that overflowed at a later evaluation must spoil its image's mean too.
        _store(posteriors, y * 0.0, filled, state, y * 0.0 != 0.0)
