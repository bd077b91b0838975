"""GroupNorm's own steps, between BatchNorm's passes: see `record.groups`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.rules.passes import whole_operator
from wholebatch._kernels.moments import merge


def _group_moments(moments: Tensor, groups: int, eps: float, dtype: torch.dtype) -> Any:
    """Each channel is given its group's. With them come the mean and 1/deviation that stock saves for backward."""
    merged = merge(moments.view(3, groups, -1).transpose(1, 2).contiguous())
    count, mean, variance = merged
    rstd = (variance * (1 - 1 / count) + eps).rsqrt()
    return merged.repeat_interleave(moments.shape[1] // groups, 1), mean.to(dtype, copy=True), rstd.to(dtype)


def _group_moments_like(moments: Tensor, groups: int, dtype: torch.dtype, **_: Any) -> Any:
    return torch.empty_like(moments), moments.new_empty(groups, dtype=dtype), moments.new_empty(groups, dtype=dtype)


def _saved_moments(mean: Tensor, rstd: Tensor, count: int, channels: int, wide: torch.dtype) -> Tensor:
    """For an `eps` of 0, which backward is not told."""
    variance = rstd.to(wide).flatten().pow(-2) * (count / (count - 1))
    rows = torch.full_like(variance, count), mean.to(wide).flatten(), variance
    return torch.stack(rows).repeat_interleave(channels, 1)


def _repeated(parameter: Tensor, samples: int) -> Tensor:
    return parameter.repeat(samples)


def _group_sums(sum_dy: Tensor, sum_dy_xhat: Tensor, weight: Tensor | None, samples: int, groups: int) -> Any:
    """Each channel is given its group's two sums for the gradient before the weight. Then the parameters' gradients."""
    sums = torch.stack((sum_dy, sum_dy_xhat)).view(2, samples, -1)
    grouped = (sums if weight is None else sums * weight).view(2, samples * groups, -1)
    spread = grouped.sum(2, keepdim=True).expand_as(grouped).reshape(2, -1).to(sums.dtype)
    dbias, dweight = sums.sum(1).to(sums.dtype if weight is None else weight.dtype)
    return spread[0].clone(), spread[1].clone(), dweight.clone(), dbias.clone()


MOMENTS = whole_operator(_group_moments, _group_moments_like)
SAVED_MOMENTS, REPEATED, SUMS = (whole_operator(target) for target in (_saved_moments, _repeated, _group_sums))
