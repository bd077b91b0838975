"""One Triton kernel for each `Formula`, generated, compiled and checked at its first use.

    kernel = prepare(formula, shape, planar, device)    # once for each shape
    run = kernel.start(constants)                       # once for each sweep
    run(samples, tensors)                               # one launch for each micro-batch
    run.totals()                                        # one launch for each sum

`tiling` cuts the activations into tiles, `source` writes the kernel from `operators` and `sums`, `launch` compiles it,
`check` holds it against `twin`, and `kernel` runs it. Importing this imports Triton: `backends.fused_on` knows when to.
"""

import functools
from collections.abc import Sequence

import torch

from wholebatch._kernels import trust
from wholebatch._kernels.formula import Formula
from wholebatch._kernels.fused import check, rows, tiling
from wholebatch._kernels.fused.kernel import Compiled, Kernel, Run

__all__ = ["Kernel", "Run", "prepare", "rows"]


def prepare(formula: Formula, shape: Sequence[int], planar: bool, device: torch.device, axis: int = 0) -> Kernel | None:
    """The kernel for micro-batches of at most `shape`, or None if the portable path must do its work.

    `planar` says that the activations are contiguous, and not channels-last. A formula that knows nothing of channels
    takes any dense tensors that have the same strides, as `shape=(numel,)`. Micro-batches differ along `axis`: in their
    samples, or as tiles in their rows.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    sizes = tiling.sizes_of(formula, shape, planar)
    tile = tiling.tile_for(formula, sizes)
    if axis and tile.layout == tiling.PLANAR and sizes.positions // shape[axis] % tile.vector:
        tile = tiling.tile_for(formula, sizes, aligned=False)
    compiled = _compiled(formula, device, tile)
    if compiled is None:
        return None
    narrow = functools.partial(_compiled, formula, device, tiling.tile_for(formula, sizes, aligned=False))
    return Kernel(compiled, sizes, tiling.most_parts(formula, sizes, compiled.tile), narrow, bool(axis))


def _compiled(formula: Formula, device: torch.device, tile: tiling.Tile) -> Compiled | None:
    build = functools.partial(Compiled, formula, tile, device, later=True)
    return trust.trusted((formula, tile), device, build, check.mismatches, Compiled.compile)
