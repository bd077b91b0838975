"""The Triton kernels. `triton_passes` launches them.

Activations are read as M rows of C channels, in tiles of ROWS by CHANNELS. Channels-last memory is just that. With
PLANAR, as in (N, C, H, W), a channel's rows come in runs of S. A program has one block of channels and every K-th tile
of it, on a grid of (blocks, K). A sum is left as K parts, which a later kernel adds in a fixed order, so none needs an
atomic and every run gives the same bits.

Sizes along the dense axis are passed in units of VECTOR, which is how the compiler learns that it may use wide loads.
"""

import triton
import triton.language as tl


@triton.jit
def _program(
    M: tl.tensor,
    C: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """M and C in single values, this program's channels, its first row, and the rows from one tile to its next."""
    block, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if WIDE:
        block, part, parts = block.to(tl.int64), part.to(tl.int64), parts.to(tl.int64)
    zero = part * 0  # gives the sizes the width of the offsets
    rows = (zero + M) * (VECTOR if PLANAR else 1)
    width = (zero + C) * (1 if PLANAR else VECTOR)
    return rows, width, block * CHANNELS + tl.arange(0, CHANNELS), part * ROWS, parts * ROWS


@triton.jit
def _tile(
    start: tl.tensor,
    channels: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    S: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The offsets of the tile that begins at row `start`, and which of them exist."""
    rows = start + tl.arange(0, ROWS)
    if PLANAR:
        run = (M * 0 + S) * VECTOR
        offsets = ((rows // run) * C * run + rows % run)[:, None] + (channels * run)[None, :]
    else:
        offsets = (rows * C)[:, None] + channels[None, :]
    return offsets, (rows < M)[:, None] & (channels < C)[None, :]


@triton.jit
def _total(tile: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """The sum over rows, in two stages, so that it is accurate in whatever order each is added."""
    return tl.sum(tl.sum(tl.reshape(tile, (ROWS // 64, 64, CHANNELS)), 0), 0)


@triton.jit
def _read_moments(moments: tl.tensor, channels: tl.tensor, C: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """1/count, the mean as the sum of two float32s, and 1/sqrt(biased variance + eps)."""
    inside = channels < C
    count = tl.load(moments + channels, inside, 1.0).to(tl.float32)
    mean = tl.load(moments + C + channels, inside, 0.0)
    variance = tl.load(moments + 2 * C + channels, inside, 1.0).to(tl.float32)
    each, high = 1.0 / tl.maximum(count, 1.0), mean.to(tl.float32)
    return each, high, (mean - high.to(mean.dtype)).to(tl.float32), tl.rsqrt(variance * (1.0 - each) + eps)


@triton.jit
def _write_moments(
    at: tl.tensor, stride: tl.tensor, count: tl.tensor, mean: tl.tensor, squares: tl.tensor, inside: tl.tensor
) -> None:
    tl.store(at, count, inside)
    tl.store(at + stride, mean, inside)
    tl.store(at + 2 * stride, squares / tl.maximum(count - 1.0, 1.0), inside)


@triton.jit
def moments(
    x: tl.tensor,
    pieces: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    S: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Fills the (3, K, C) `pieces`. Each place in the tile runs Welford's update, on values less one of their own."""
    total, width, channels, first, step = _program(M, C, PLANAR, VECTOR, ROWS, CHANNELS, WIDE)
    inside = channels < width
    shift = tl.load(x + (channels * S * VECTOR if PLANAR else channels), inside, 0.0).to(tl.float32)
    means, squares = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    tiles = tl.full((), 0.0, tl.float32)
    for start in range(first, total, step):
        offsets, exists = _tile(start, channels, total, width, S, PLANAR, VECTOR, ROWS)
        values = tl.load(x + offsets, exists, 0.0).to(tl.float32) - shift[None, :]
        tiles += 1.0
        apart = tl.where(exists, values - means, 0.0)
        means += apart * (1.0 / tiles)
        squares += apart * (values - means)
    # Only the last tile can be short.
    last = first + (total - 1 - first) // step * step
    counts = tl.where(last + tl.arange(0, ROWS) < total, tiles, tiles - 1.0)[:, None]
    count = _total(counts + tl.zeros((ROWS, CHANNELS), tl.float32), ROWS, CHANNELS)
    guess = _total(counts * means, ROWS, CHANNELS) / count
    apart = means - guess[None, :]
    drift = _total(counts * apart, ROWS, CHANNELS) / count  # the rounding error of `guess`
    deviations = tl.maximum(
        _total(squares + counts * apart * apart, ROWS, CHANNELS) - count * drift * drift, 0.0, tl.PropagateNan.ALL
    )
    mean = shift.to(tl.float64) + guess.to(tl.float64) + drift.to(tl.float64)
    at, stride = pieces + tl.program_id(1) * width + channels, tl.num_programs(1) * width
    _write_moments(at, stride, count.to(tl.float64), mean, deviations.to(tl.float64), inside)


@triton.jit
def merge(
    pieces: tl.tensor,
    merged: tl.tensor,
    K: tl.tensor,
    C: tl.tensor,
    row_stride: tl.tensor,
    piece_stride: tl.tensor,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The rule of `moments.merge`, from (3, K, C) to (3, C)."""
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    count, weighted = tl.zeros((CHANNELS,), tl.float64), tl.zeros((CHANNELS,), tl.float64)
    for start in range(0, K, PIECES):
        which = (start + tl.arange(0, PIECES))[:, None]
        at, exists = pieces + which * piece_stride + channels[None, :], (which < K) & (channels < C)[None, :]
        counts = tl.load(at, exists, 0.0).to(tl.float64)
        count += tl.sum(counts, 0)
        weighted += tl.sum(counts * tl.load(at + row_stride, exists, 0.0).to(tl.float64), 0)
    mean, squares = weighted / tl.maximum(count, 1.0), tl.zeros((CHANNELS,), tl.float64)
    for start in range(0, K, PIECES):
        which = (start + tl.arange(0, PIECES))[:, None]
        at, exists = pieces + which * piece_stride + channels[None, :], (which < K) & (channels < C)[None, :]
        counts = tl.load(at, exists, 0.0).to(tl.float64)
        apart = tl.load(at + row_stride, exists, 0.0).to(tl.float64) - mean[None, :]
        within = (counts - 1.0) * tl.load(at + 2 * row_stride, exists, 0.0).to(tl.float64)
        squares += tl.sum(within + counts * apart * apart, 0)
    _write_moments(merged + channels, C, count, mean, squares, channels < C)


@triton.jit
def normalise(
    x: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    eps: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    S: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """It rounds before the addition, so that fusing changes no bit."""
    total, width, channels, first, step = _program(M, C, PLANAR, VECTOR, ROWS, CHANNELS, WIDE)
    _, mean, rest, scale = _read_moments(moments, channels, width, eps)
    if weight is not None:
        scale *= tl.load(weight + channels, channels < width, 0.0)
    offset = -rest * scale
    if bias is not None:
        offset += tl.load(bias + channels, channels < width, 0.0)
    for start in range(first, total, step):
        offsets, exists = _tile(start, channels, total, width, S, PLANAR, VECTOR, ROWS)
        out = (tl.load(x + offsets, exists).to(tl.float32) - mean[None, :]) * scale[None, :] + offset[None, :]
        if residual is not None:
            out = out.to(y.dtype.element_ty).to(tl.float32) + tl.load(residual + offsets, exists).to(tl.float32)
        if low is not None:  # by comparisons, which keep a NaN
            out = tl.where(out < low, low, tl.where(out > high, high, out))
        tl.store(y + offsets, out.to(y.dtype.element_ty), exists)


@triton.jit
def gradient_sums(
    dy: tl.tensor,
    x: tl.tensor,
    moments: tl.tensor,
    parts_dy: tl.tensor,
    parts_dy_xhat: tl.tensor,
    eps: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    S: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Fills the (K, C) parts."""
    total, width, channels, first, step = _program(M, C, PLANAR, VECTOR, ROWS, CHANNELS, WIDE)
    _, mean, rest, invstd = _read_moments(moments, channels, width, eps)
    plain, products = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(first, total, step):
        offsets, exists = _tile(start, channels, total, width, S, PLANAR, VECTOR, ROWS)
        gradient = tl.load(dy + offsets, exists, 0.0).to(tl.float32)
        plain += gradient
        products += gradient * (tl.load(x + offsets, exists, 0.0).to(tl.float32) - mean[None, :])
    sum_dy, at = _total(plain, ROWS, CHANNELS), tl.program_id(1) * width + channels
    tl.store(parts_dy + at, sum_dy, channels < width)
    tl.store(parts_dy_xhat + at, (_total(products, ROWS, CHANNELS) - rest * sum_dy) * invstd, channels < width)


@triton.jit
def _added(parts: tl.tensor, K: tl.tensor, channels: tl.tensor, C: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """The sum of (K, C) parts, where K is at most PIECES."""
    which = tl.arange(0, PIECES)[:, None]
    return tl.sum(tl.load(parts + which * C + channels[None, :], (which < K) & (channels < C)[None, :], 0.0), 0)


@triton.jit
def add_parts(
    parts_dy: tl.tensor,
    parts_dy_xhat: tl.tensor,
    sum_dy: tl.tensor,
    sum_dy_xhat: tl.tensor,
    K: tl.tensor,
    C: tl.tensor,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    tl.store(sum_dy + channels, _added(parts_dy, K, channels, C, PIECES), channels < C)
    tl.store(sum_dy_xhat + channels, _added(parts_dy_xhat, K, channels, C, PIECES), channels < C)


@triton.jit
def input_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    parts_dy: tl.tensor,
    parts_dy_xhat: tl.tensor,
    sum_dy: tl.tensor,
    sum_dy_xhat: tl.tensor,
    K: tl.tensor,
    eps: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    S: tl.tensor,
    PIECES: tl.constexpr,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Every program adds up the parts for itself, which saves a launch. The first writes the sums, if wanted."""
    total, width, channels, first, step = _program(M, C, PLANAR, VECTOR, ROWS, CHANNELS, WIDE)
    each, mean, rest, invstd = _read_moments(moments, channels, width, eps)
    plain, products = _added(parts_dy, K, channels, width, PIECES), _added(parts_dy_xhat, K, channels, width, PIECES)
    if sum_dy is not None:
        tl.store(sum_dy + channels, plain, (channels < width) & (first == 0))
        tl.store(sum_dy_xhat + channels, products, (channels < width) & (first == 0))
    gain = invstd
    if weight is not None:
        gain *= tl.load(weight + channels, channels < width, 0.0)
    slope = products * each * invstd
    offset = plain * each - rest * slope
    for start in range(first, total, step):
        offsets, exists = _tile(start, channels, total, width, S, PLANAR, VECTOR, ROWS)
        through_moments = (tl.load(x + offsets, exists).to(tl.float32) - mean[None, :]) * slope[None, :] + offset[
            None, :
        ]
        out = (tl.load(dy + offsets, exists).to(tl.float32) - through_moments) * gain[None, :]
        tl.store(dx + offsets, out.to(dx.dtype.element_ty), exists)


@triton.jit
def _moved(buffer: tl.tensor, target: tl.tensor, rate: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`torch.lerp`, which works from the nearer end, rounded to the buffer's dtype."""
    old, new = tl.load(buffer, inside, 0.0).to(tl.float32), tl.load(target, inside, 0.0).to(tl.float32)
    moved = tl.where(rate < 0.5, old + rate * (new - old), new - (1.0 - rate) * (new - old))
    return moved.to(buffer.dtype.element_ty)


@triton.jit
def update(
    mean: tl.tensor,
    variance: tl.tensor,
    updates: tl.tensor,
    moments: tl.tensor,
    momentum: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """One program looks at every channel, and writes only if all would be finite and the count is above 1."""
    rate = momentum
    if momentum is None:
        rate = 1.0 / (tl.load(updates) + 1).to(tl.float32)
    unsound = tl.zeros((CHANNELS,), tl.float32)
    for start in range(0, C, CHANNELS):
        channels = start + tl.arange(0, CHANNELS)
        new_mean = _moved(mean + channels, moments + stride + channels, rate, channels < C).to(tl.float32)
        new_variance = _moved(variance + channels, moments + 2 * stride + channels, rate, channels < C).to(tl.float32)
        unsound += tl.where((tl.abs(new_mean) < float("inf")) & (tl.abs(new_variance) < float("inf")), 0.0, 1.0)
    accepted = tl.where(tl.sum(unsound, 0) == 0.0, tl.where(tl.load(moments) > 1.0, 1, 0), 0)
    tl.debug_barrier()  # every thread has read the counter
    for start in range(0, C, CHANNELS):
        channels = start + tl.arange(0, CHANNELS)
        writes = channels < C * accepted
        tl.store(mean + channels, _moved(mean + channels, moments + stride + channels, rate, writes), writes)
        tl.store(
            variance + channels, _moved(variance + channels, moments + 2 * stride + channels, rate, writes), writes
        )
    if updates is not None:
        tl.store(updates, tl.load(updates) + accepted)
