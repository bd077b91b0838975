"""The copies that autograd makes for a write through a view, which would otherwise cost passes or end the tiles."""

from __future__ import annotations

from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.layout import Split, split_of, view_of
from wholebatch._exact.record.lazy import batch_of, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import known_operator

_ZEROS = known_operator(torch.ops.aten.zeros.default)


def _order(x: Tensor) -> list[tuple[int, int]] | None:
    """Its axes in the order of memory, if it is all of a lazy tensor's."""
    view, layout = view_of(x), mark_of(x).value.layout
    axes = sorted((stride, size) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1)
    is_dense = [stride for stride, _ in axes] == [*accumulate((size for _, size in axes), mul, initial=1)][:-1]
    is_plain = view.dtype is layout.view.dtype and not (view.offset or view.conjugate or view.negative)
    return axes if is_dense and is_plain and x.numel() == layout.numel else None


def without_copying(recorder: Recording, arguments: dict[str, Any]) -> Any:
    """A copy of all of a value is that value. An activation in place after InstanceNorm makes four in backward."""
    place, source = arguments["self"], arguments.get("src", arguments["self"])
    if not (batch_of(place) and batch_of(source) > 1 and _order(place) and _order(source)):
        return NotImplemented
    if (place.shape, place.dtype, place.device) != (source.shape, source.dtype, source.device):
        return NotImplemented
    order, buffer = arguments.get("memory_format"), mark_of(source)
    if not view_of(place).orders(source) or (
        order not in (None, torch.preserve_format) and not source.is_contiguous(memory_format=order)
    ):
        return NotImplemented
    if "src" in arguments:
        mark_of(place).hold(buffer.value)
        return place
    twin = recorder.pending.lazy_tensor(buffer.value, buffer.scope, recorder.pending.backward() is not None)
    return recorder.view(twin, source.shape, source.stride())


def lay_out_zeros(recorder: Recording, place: Tensor, source: Tensor) -> None:
    """After a write through a view, autograd makes the gradient as flat zeros. Only the view that it copies into shows
    where their rows are."""
    batch = batch_of(source)
    split = batch > 1 and place.shape == source.shape and split_of(mark_of(source).value.layout, view_of(source), batch)
    if not (split and batch_of(place)):
        return
    buffer, row = mark_of(place), place.stride(split.axis)
    maker, layout = buffer.value.maker, buffer.value.layout
    if maker is None or maker.call.name != "new_zeros" or len(layout.view.shape) != 1 or not row:
        return
    run = min(
        (stride for size, stride in zip(place.shape, place.stride(), strict=True) if size > 1 and stride > row),
        default=layout.numel,
    )
    if not (run % row or layout.numel % run):
        given = {"size": [layout.numel], "dtype": layout.view.dtype, "device": layout.device}
        zeros = recorder.defer(_ZEROS, given, Start(None, run // row, Split(0, layout.numel // run)))
        if zeros is not NotImplemented:
            buffer.hold(mark_of(zeros).value)
