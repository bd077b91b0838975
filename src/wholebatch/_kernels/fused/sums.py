"""The Triton code for what is per channel: reading moments, ending a program's part of a sum, and adding up the parts.

Parts are (K, rows, C) in float32, since consumer GPUs are 64 times slower in float64 and every program writes one. Each
program merges with its own part from earlier micro-batches, and the parts are added in a fixed order. So nothing is
atomic, nothing starts at zero, and every run gives the same bits.

A part of the moments has four rows: the count, as an int32; a value near the mean; the mean less that; and the centred
sum of squares. A part of the gradient sums has two: Σdy and Σdy·x̂. A tile's rows lie along AXIS.
"""

import triton
import triton.language as tl


@triton.jit
def _pinned(values: tl.tensor) -> tl.tensor:
    """The same values, behind an operation that the compiler will not move work across.

    A thread meets eight channels of a tile. Left alone, Triton has it load and compute the per-channel values of all
    eight, rather than of one and then pass them round the warp.
    """
    return tl.gather(values, tl.arange(0, values.shape[0]), 0)


@triton.jit
def spread(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Per-channel values, shaped to meet a tile."""
    return tl.expand_dims(_pinned(values), AXIS)


@triton.jit
def read_moments(moments: tl.tensor, channels: tl.tensor, C: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """1/count, the mean as the sum of two float32s, and 1/sqrt(biased variance + eps)."""
    inside = channels < C
    count = tl.load(moments + channels, inside).to(tl.float32)
    mean = tl.load(moments + C + channels, inside)
    variance = tl.load(moments + 2 * C + channels, inside).to(tl.float32)
    each, high = 1.0 / tl.maximum(count, 1.0), mean.to(tl.float32)
    return each, high, (mean - high.to(mean.dtype)).to(tl.float32), tl.rsqrt(variance * (1.0 - each) + eps)


@triton.jit
def end_moments(
    at: tl.tensor,
    C: tl.tensor,
    inside: tl.tensor,
    goes_on: tl.tensor,
    count: tl.tensor,
    counts: tl.tensor,
    shifts: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    AXIS: tl.constexpr,
) -> None:
    """Each place in the tile has seen `counts` values, with the mean `shifts + means`. They come to `count`."""
    new = count.to(tl.float32)
    each = tl.div_rn(1.0, new)
    guess = tl.sum(counts * each * (shifts + means), AXIS)
    apart = shifts - tl.expand_dims(guess, AXIS) + means
    drift = tl.sum(counts * apart, AXIS) * each  # the rounding error of `guess`
    apart -= tl.expand_dims(drift, AXIS)
    deviations = _pinned(tl.sum(squares + counts * apart * apart, AXIS))
    guess, drift = _pinned(guess), _pinned(drift)

    had = inside & goes_on
    old = tl.load(at, had, 0.0).to(tl.int32, bitcast=True)
    anchor = tl.where(goes_on, tl.load(at + C, had, 0.0), guess)
    offset, before = tl.load(at + 2 * C, had, 0.0), tl.load(at + 3 * C, had, 0.0)
    step, share = guess - anchor + drift - offset, new / (old + count).to(tl.float32)
    tl.debug_barrier()  # every thread has read the part
    tl.store(at, (old + count).to(tl.float32, bitcast=True), inside)
    tl.store(at + C, anchor, inside)
    tl.store(at + 2 * C, offset + step * share, inside)
    tl.store(at + 3 * C, before + (deviations + old.to(tl.float32) * share * step * step), inside)


@triton.jit
def end_gradient_sums(
    at: tl.tensor,
    C: tl.tensor,
    inside: tl.tensor,
    goes_on: tl.tensor,
    plain: tl.tensor,
    products: tl.tensor,
    rest: tl.tensor,
    invstd: tl.tensor,
    AXIS: tl.constexpr,
) -> None:
    """`products` were taken about the larger of the mean's two float32s, and `rest` is the other."""
    sum_dy = _pinned(tl.sum(plain, AXIS))
    sum_dy_xhat = (_pinned(tl.sum(products, AXIS)) - rest * sum_dy) * invstd
    sum_dy += tl.load(at, inside & goes_on, 0.0)
    sum_dy_xhat += tl.load(at + C, inside & goes_on, 0.0)
    tl.debug_barrier()  # every thread has read the part
    tl.store(at, sum_dy, inside)
    tl.store(at + C, sum_dy_xhat, inside)


@triton.jit
def add_gradient_parts(
    parts: tl.tensor, K: tl.tensor, channels: tl.tensor, C: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Σdy and Σdy·x̂, from LANES parts at a time."""
    lanes, columns = tl.arange(0, LANES)[:, None], channels[None, :]
    plain = tl.zeros((LANES, channels.shape[0]), tl.float32)
    products = plain
    for start in range(0, K, LANES):
        at, exists = parts + (start + lanes) * 2 * C + columns, (start + lanes < K) & (columns < C)
        plain += tl.load(at, exists, 0.0)
        products += tl.load(at + C, exists, 0.0)
    return tl.sum(plain, 0), tl.sum(products, 0)


@triton.jit
def total_gradient_sums(
    parts: tl.tensor,
    sum_dy: tl.tensor,
    sum_dy_xhat: tl.tensor,
    K: tl.tensor,
    C: tl.tensor,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    plain, products = add_gradient_parts(parts, K, channels, C, LANES)
    tl.store(sum_dy + channels, plain, channels < C)
    tl.store(sum_dy_xhat + channels, products, channels < C)


@triton.jit
def total_moments(
    parts: tl.tensor, moments: tl.tensor, K: tl.tensor, C: tl.tensor, LANES: tl.constexpr, CHANNELS: tl.constexpr
) -> None:
    """Sums about a value near the first part's mean, which lies so near the whole's that float64 loses nothing."""
    channels, lanes = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.arange(0, LANES)[:, None]
    inside = channels < C
    origin = tl.load(parts + C + channels, inside & (K > 0), 0.0).to(tl.float64)
    counts = tl.zeros((LANES, CHANNELS), tl.float64)
    firsts, seconds = counts, counts
    for start in range(0, K, LANES):
        at, exists = parts + (start + lanes) * 4 * C + channels, (start + lanes < K) & inside
        size = tl.load(at, exists, 0.0).to(tl.int32, bitcast=True).to(tl.float64)
        apart = tl.load(at + C, exists, 0.0).to(tl.float64) - origin + tl.load(at + 2 * C, exists, 0.0).to(tl.float64)
        counts += size
        firsts += size * apart
        seconds += tl.load(at + 3 * C, exists, 0.0).to(tl.float64) + size * apart * apart
    count, first = tl.sum(counts, 0, keep_dims=True), tl.sum(firsts, 0, keep_dims=True)
    drift = first / tl.maximum(count, 1.0)
    squares = tl.sum(seconds, 0, keep_dims=True) - first * drift
    tl.store(moments + channels, count, inside)
    tl.store(moments + C + channels, origin + drift, inside)
    tl.store(moments + 2 * C + channels, tl.where(squares < 0.0, 0.0, squares) / tl.maximum(count - 1.0, 1.0), inside)
