"""How activations are cut into tiles, and tiles shared among programs.

Activations are read as M rows of C channels. Channels-last memory is just that. In planar memory, as in (N, C, H, W), a
channel's rows come in runs of S. A program has one block of channels and every K-th tile of it, on a grid of
(blocks, K), so a sum is left as K parts. A formula that knows nothing of channels reads its tensors flat.

Sizes are arguments of the kernel. Only the `Tile` is compiled in, and a model needs one or two for each formula.
The figures here come from the hardware's published sizes, and have not been tuned on a GPU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wholebatch._kernels.formula import ACTIVATION, CHANNEL, GATE, MOMENTS, PARTS, Formula

FLAT, PLANAR, LAST = "flat", "planar", "channels-last"
THREADS = 256  # of a program
ALIGNMENT = 16  # bytes: the widest load
PART_ROWS = {"moments": 4, "gradient_sums": 2}  # how many float32s a part of each sum has for a channel

_PROGRAMS = 1024  # about 8 for each multiprocessor of an H100
_SUMMING_PROGRAMS = 512  # with their accumulators, about 4 fit on one at a time
_MOST_PARTS = 256  # which one program of the next kernel has to add up
_SCRATCH = 2**20  # bytes, for all of a formula's parts
_LONGEST_32_BIT = 2**31 - 2**23  # a program's last row may pass the end by a tile for each program


class Sizes(NamedTuple):
    layout: str
    samples: int  # of the largest micro-batch
    channels: int
    positions: int  # S: the values that a sample has in one channel


class Tile(NamedTuple):
    layout: str
    rows: int
    channels: int
    vector: int  # values in one load. Sizes along the dense axis are passed in this unit, so the compiler knows it
    long: bool  # whether offsets have 64 bits


def sizes_of(formula: Formula, shape: Sequence[int], planar: bool) -> Sizes:
    if not formula.sums and not any(term.name in (GATE, CHANNEL, MOMENTS) for term in formula.terms):
        return Sizes(FLAT, shape[0], 1, math.prod(shape[1:]))
    positions = math.prod(shape[2:])
    return Sizes(PLANAR if (planar or shape[1] == 1) and positions > 1 else LAST, shape[0], shape[1], positions)


def tile_for(formula: Formula, sizes: Sizes, aligned: bool = True) -> Tile:
    """A thread has one wide load of 16-bit values, or four narrow ones. More would be slower to compile."""
    dense = [term for index, term in enumerate(formula.terms) if term.name == ACTIVATION or index in formula.stored]
    vector = ALIGNMENT // min((term.dtype.itemsize for term in dense), default=4) if aligned else 1
    if sizes.layout == FLAT:  # whose kernel has a tail for what is left over
        return Tile(FLAT, THREADS * (8 if aligned else 4), 1, vector, True)
    if (sizes.positions if sizes.layout == PLANAR else sizes.channels) % vector:
        vector = 1
    channels = 4 if vector > 1 else 8
    if sizes.layout == LAST and (sizes.channels > 8 or vector > 1):
        channels = 32  # which in 16 bits fill the 64 bytes that memory delivers at once
    long = sizes.samples * sizes.channels * sizes.positions > _LONGEST_32_BIT
    return Tile(sizes.layout, THREADS * (8 if vector > 1 else 4) // channels, channels, vector, long)


def most_parts(formula: Formula, sizes: Sizes, tile: Tile) -> int:
    """K for the largest micro-batch."""
    blocks, tiles = max(1, -(-sizes.channels // tile.channels)), -(-sizes.samples * sizes.positions // tile.rows)
    if not formula.sums and not any(term.name == PARTS for term in formula.terms):
        return max(1, min(-(-tiles // 2), _PROGRAMS // blocks))  # two tiles repay the reading of the constants
    part = 4 * sizes.channels * sum(PART_ROWS[term.name] for term in formula.sums)
    # With four tiles or more to a part, the parts are at most a thirtieth of an activation.
    return max(1, min(-(-tiles // 4), _SUMMING_PROGRAMS // blocks, _MOST_PARTS, _SCRATCH // max(part, 1)))


def grid_for(sizes: Sizes, tile: Tile, parts: int, samples: int) -> tuple[int, int, tuple[int, ...]]:
    """The grid for one micro-batch, in which every program has a tile, and the sizes as the kernel takes them."""
    rows = samples * sizes.positions
    tiles = -(-rows // tile.rows)
    if tile.layout == FLAT:
        return tiles, 1, (rows,)
    if tile.layout == PLANAR:
        given = rows // tile.vector, sizes.channels, sizes.positions // tile.vector
    else:
        given = rows, sizes.channels // tile.vector, sizes.positions
    return -(-sizes.channels // tile.channels), min(parts, tiles), given
