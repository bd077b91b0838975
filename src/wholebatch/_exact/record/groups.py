"""GroupNorm on tiles, as BatchNorm's four passes.

The batch is seen as one sample whose channels are all the samples' channels, which is how InstanceNorm arrives already.
Each of those gets its moments, and those of a group are merged.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.layout import Split
from wholebatch._exact.record import batchnorm
from wholebatch._exact.record.lazy import is_split, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules import groups, passes
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._exact.rules.tiles import row_axis
from wholebatch._kernels.channels import widest

_aten = torch.ops.aten
_CLONE, _MULTIPLY = known_operator(_aten.clone.default), known_operator(_aten.mul.Tensor)
_CAST = known_operator(_aten._to_copy.default)


def _is_tiled(x: Tensor) -> bool:
    return is_split(mark := mark_of(x)) and mark.value.layout.batch > 1 and x.dim() > 2 and x.is_floating_point()


def _by_rows(x: Tensor) -> Start | None:
    axis = row_axis(x.shape)
    return None if is_split(mark_of(x)) else Start(("self", None), x.shape[axis], Split(axis))


def _contiguous(recorder: Recording, x: Tensor) -> Tensor:
    arguments = {"self": x, "memory_format": torch.contiguous_format}
    return x if x.is_contiguous() else recorder.call(_CLONE, arguments, _by_rows(x))


def _as_one(recorder: Recording, x: Tensor) -> Tensor:
    return x if len(x) == 1 else recorder.view(_contiguous(recorder, x), (1, -1, *x.shape[2:]))


def _as_many(recorder: Recording, y: Tensor, like: Tensor) -> Tensor:
    return y if len(like) == 1 else recorder.view(_contiguous(recorder, y), like.shape)


def _forward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    x, weight, bias, samples, channels, _, count, eps = arguments.values()
    parameters = [p for p in (weight, bias) if p is not None]
    dtypes = (x.dtype, torch.float32) if x.is_cpu and x.itemsize == 2 else (x.dtype,)
    usual = all(p.shape == (channels,) and p.dtype in dtypes and p.device == x.device for p in parameters)
    if not (usual and _is_tiled(x)) or channels % count:  # stock's kernel will say what is wrong
        return NotImplemented
    one = _as_one(recorder, x)
    if (moments := recorder.defer(passes.MOMENTS, {"x": one, "mask": None})) is NotImplemented:
        return moments
    given = {"groups": samples * count, "eps": eps, "dtype": next((p.dtype for p in parameters), x.dtype)}
    moments, *saved = recorder.call(groups.MOMENTS, {"moments": moments, **given})
    if samples > 1:
        weight, bias = (
            p if p is None else recorder.call(groups.REPEATED, {"parameter": p, "samples": samples})
            for p in (weight, bias)
        )
    given = {"x": one, "moments": batchnorm.ready(recorder, moments, x, eps), "weight": weight, "bias": bias}
    y = recorder.call(passes.NORMALISE, {**given, "eps": eps})
    return _as_many(recorder, y, x), *(recorder.view(each, (samples, count)) for each in saved)


def _backward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    dy, x, mean, rstd, weight, samples, channels, _, count, wanted = arguments.values()
    if not _is_tiled(x) or dy is None or (wanted[2] and weight is None and mean.dtype != x.dtype):
        return NotImplemented
    sizes = {"count": math.prod(x.shape[1:]) // count, "channels": channels // count, "wide": widest(x.device)}
    moments = recorder.call(groups.SAVED_MOMENTS, {"mean": mean, "rstd": rstd, **sizes})
    given = {"x": _as_one(recorder, x), "moments": batchnorm.ready(recorder, moments, x, 0.0), "eps": 0.0}
    sum_dy, sum_dy_xhat = recorder.call(passes.GRADIENT_SUMS, {"dy": _as_one(recorder, dy), **given})
    sums = {"sum_dy": sum_dy, "sum_dy_xhat": sum_dy_xhat, "weight": weight, "samples": samples, "groups": count}
    *totals, dweight, dbias = recorder.call(groups.SUMS, sums)
    dx = None
    if wanted[0]:
        if weight is not None:  # it differs within a group, so it cannot be left to the last
            gate = recorder.view(weight, (-1, *[1] * (x.dim() - 2)))
            dy = recorder.call(_MULTIPLY, {"self": dy, "other": gate}, _by_rows(dy))
            dy = dy if dy.dtype == x.dtype else recorder.call(_CAST, {"self": dy, "dtype": x.dtype})
        dx = _as_many(
            recorder, batchnorm.input_gradient(recorder, {"dy": _as_one(recorder, dy), **given}, None, totals), x
        )
    return dx, dweight if wanted[1] else None, dbias if wanted[2] else None


EXPANSIONS = {"native_group_norm": _forward, "native_group_norm_backward": _backward}
