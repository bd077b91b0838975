"""One Triton kernel for each `RowFormula`, generated, compiled and checked at its first use.

kernel = prepare(formula, rows, width, device)    # once for each shape
sizes = kernel.sized(rows, walks)                 # once for each size of micro-batch
run = kernel.start(constants)                     # once for each sweep
run(sizes, tensors)                               # one launch for each micro-batch
run.totals()                                      # one launch for each total
"""

from functools import partial

import torch

from wholebatch._kernels import trust
from wholebatch._kernels.fused.rows import check
from wholebatch._kernels.fused.rows.kernel import Compiled, Kernel
from wholebatch._kernels.fused.rows.source import tile_for
from wholebatch._kernels.row_formula import RowFormula, parts_for

_MOST_BLOCKS = 65_535  # of a row: CUDA allows no more programs on the second axis of a grid


def prepare(formula: RowFormula, rows: int, width: int, device: torch.device) -> Kernel | None:
    """For micro-batches out of that many rows. None if PyTorch's operators must do its work."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    tile = tile_for(formula, width)
    tried = check.width_to_try(formula, tile, width)
    if tried is None or (not tile.loops and width > _MOST_BLOCKS * tile.columns):
        return None
    build = partial(Compiled, formula, tile, device, later=True)
    compiled = trust.trusted((formula, tile), device, build, lambda x: check.mismatches(x, tried), Compiled.compile)
    return None if compiled is None else Kernel(compiled, width, parts_for(rows))
