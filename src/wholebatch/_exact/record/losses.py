"""Cross-entropy, with the number of its labels counted beforehand.

The kernel returns that count for its backward. As a sum over the batch, it would make every micro-batch's backward wait
for all the forwards, which would then have to be recomputed. But it depends on the labels alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.record.lazy import is_split, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import dispatch


def _total_weight(labels: Tensor, weights: Tensor | None, ignored: int, dtype: torch.dtype) -> Tensor:
    counted = labels != ignored
    if weights is None:
        return counted.sum().to(dtype)
    # A label that is out of range is left for the kernel to name.
    return weights[labels.long().clamp(0, len(weights) - 1)].where(counted, 0).sum().to(dtype)


def _forward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    x, labels, weights, reduction, ignored = arguments.values()
    known = mark_of(labels) is None and (weights is None or mark_of(weights) is None)
    if not (reduction and known and is_split(mark_of(x))):
        return NotImplemented
    if (results := recorder.defer(operator, arguments)) is NotImplemented:
        return results
    return results[0], recorder.pending.again(dispatch.under, None, _total_weight, labels, weights, ignored, x.dtype)


EXPANSIONS = dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _forward)
