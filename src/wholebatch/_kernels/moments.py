"""The merge rule.

The moments of a piece of a batch are one (3, C) tensor, never in 16 bits. Its rows are each channel's count, mean and
unbiased variance. The last is the centred sum of squares over `count - 1` (zero for fewer than two values), which is
the form that fused kernels give and `running_var` takes. The count is a row so that it never has to reach the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def working_dtype(x: Any) -> torch.dtype:
    """The dtype of per-channel values that meet the activations `x`."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def count_of(x: Tensor) -> int:
    """Values per channel."""
    return x.numel() // x.shape[1]


def squares(moments: Tensor | Sequence[Tensor]) -> Tensor:
    """The sum of squared deviations from the mean."""
    return (moments[0] - 1).clamp_(min=0).mul_(moments[2])


def biased_variance(moments: Tensor) -> Tensor:
    """The variance that normalises."""
    return moments[2] * (1 - moments[0].clamp(min=1).reciprocal())


def merge(pieces: Tensor) -> Tensor:
    """The moments of the union of K pieces, given as (3, K, C)."""
    counts, means, _ = rows = pieces.to(widest(pieces.device)).unbind()
    count = counts.sum(0)
    mean = (counts * means).sum(0).div_(count.clamp(min=1))
    within_and_between = squares(rows).addcmul_(counts, (means - mean).square_())
    return torch.stack((count, mean, within_and_between.sum(0).div_((count - 1).clamp(min=1))))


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


def pile(pieces: list[Tensor], new: Tensor) -> list[Tensor]:
    """Adds a piece to those that wait. Waiting costs no operator, so they are merged only when there are 32."""
    pieces = [*pieces, new]
    return pieces if len(pieces) < 32 else [merge_layers([pieces], [new.shape[1]], new.device)]


def _on(device: torch.device, piece: Tensor) -> Tensor:
    return piece if piece.device == device else piece.to(widest(device)).to(device)
