"""The Triton kernels that see no activations, and so are not formulas: blank moments, the merge and the update."""

import triton
import triton.language as tl


@triton.jit
def blank(moments: tl.tensor, count: tl.tensor, C: tl.tensor, NUMBERS: tl.constexpr) -> None:
    """As `portable.blank_moments`, in one launch. The grid's second size is how many, end to end."""
    at = tl.program_id(0) * NUMBERS + tl.arange(0, NUMBERS)
    tl.store(moments + tl.program_id(1) * 3 * C + at, tl.where(at < C, count, 0.0), at < 3 * C)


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
    tl.store(merged + channels, count, channels < C)
    tl.store(merged + C + channels, mean, channels < C)
    tl.store(merged + 2 * C + channels, squares / tl.maximum(count - 1.0, 1.0), channels < C)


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
    averages: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    COUNTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program looks at every channel, and writes only if all would be finite and the count is above 1."""
    rate = momentum
    if COUNTS:
        rate = tl.where(averages != 0, tl.div_rn(1.0, (tl.load(updates) + 1).to(tl.float32)), momentum)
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
    if COUNTS:
        tl.store(updates, tl.load(updates) + accepted)
