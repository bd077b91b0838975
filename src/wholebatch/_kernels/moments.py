"""The merge rule.

The moments of a piece of a batch are one (3, C) tensor, never in 16 bits. Its rows are each channel's count, mean and
unbiased variance. The last is the centred sum of squares over `count - 1` (zero for fewer than two values), which is
the form that fused kernels give and `running_var` takes. The count is a row so that it never has to reach the host.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from wholebatch._kernels import backends
from wholebatch._kernels.channels import widest

MOST_PIECES = 32  # that wait. Waiting costs no operator, so they are merged only when there are so many
_device = attrgetter("device")


def merge(pieces: Tensor) -> Tensor:
    """The moments of the union of K pieces, given as (3, K, C).

    The squared deviations are those within each piece, (count − 1)·variance, and those between, count·(its mean − the
    mean)². They are arranged here for the fewest launches, which is why their sum and its divisor are both negated.
    """
    triton = backends.triton_on(pieces)
    merged: Tensor | None = None if triton is None else triton.merge(pieces)
    if merged is not None:
        return merged
    counts, means, variances = pieces.unbind()
    dtype = widest(pieces.device)
    merged = pieces.new_empty((3, pieces.shape[2]), dtype=dtype)
    count, mean, variance = merged.unbind()
    torch.sum(counts, 0, dtype=dtype, out=count)
    torch.sum((counts / count.clamp(min=1)).mul_(means), 0, out=mean)
    apart = means - mean
    squares = torch.addcmul(variances, counts, torch.addcmul(variances, apart, apart), value=-1).sum(0)
    # One bit short of 1, so that a single value's 0 is divided by something. No other count is changed by it.
    torch.div(squares, torch.rsub(count, 1 - torch.finfo(dtype).eps / 2), out=variance)
    return merged


def merge_layers(layers: Sequence[Sequence[Tensor]], widths: Sequence[int], device: torch.device) -> Tensor:
    """Merges each layer's pieces, giving (3, ΣC). The number of operators does not depend on the number of layers."""
    depth = max(1, *map(len, layers))
    short = list({width for pieces, width in zip(layers, widths, strict=True) if len(pieces) < depth})
    blanks = torch.zeros(3, sum(short), dtype=torch.float32, device=device).split(short, dim=1) if short else ()
    blank = dict(zip(short, blanks, strict=True))
    table = [
        _on(device, pieces[k]) if k < len(pieces) else blank[width]
        for k in range(depth)
        for pieces, width in zip(layers, widths, strict=True)
    ]
    joined = torch.cat(table, dim=1) if len(table) > 1 else table[0]
    return merge(joined.view(3, depth, -1)) if depth > 1 else joined


def merge_pieces(pieces: list[Tensor]) -> Tensor:
    """One layer's, on the device of the latest."""
    if len(set(map(_device, pieces))) > 1:
        pieces = [_on(pieces[-1].device, piece) for piece in pieces]
    return merge(torch.stack(pieces, 1))


def pile(pieces: list[Tensor], new: Tensor) -> list[Tensor]:
    """Adds a piece to those that wait."""
    pieces = [*pieces, new]
    return pieces if len(pieces) < MOST_PIECES else [merge_pieces(pieces)]


def _on(device: torch.device, piece: Tensor) -> Tensor:
    return piece if piece.device == device else piece.to(widest(device)).to(device)
