"""Whether a call can be taken a row at a time, and how each of its tensors then lies."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from wholebatch._exact.graph.calls import DROPOUT_MASK, Call, Read, Summed
from wholebatch._exact.graph.layout import Layout, Sizes, Split, View
from wholebatch._exact.lower.operands import is_part
from wholebatch._exact.lower.rows import operators
from wholebatch._exact.lower.rows.access import Access
from wholebatch._exact.lower.rows.operators import setting
from wholebatch._kernels.operands import DTYPES
from wholebatch._kernels.row_formula import WIDEST_HELD

_MOST_AXES, _MOST_JOINED = 5, 4
_MOST_ROWS = 2**31 - 2**20  # which are numbered in 32 bits
_NORMS = "native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"
_ELEMENTWISE = "rsub", "masked_fill", "native_dropout_backward", DROPOUT_MASK


class _Unsuited(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Rowwise:
    write: operators.Write
    reads: tuple[Access, ...]
    made: tuple[Access | None, ...]  # None for a sum over all rows
    orders: tuple[Sizes, ...]  # in which its rows can be gone through, the order of its result's memory first


@functools.lru_cache(maxsize=1024)
def rowwise(call: Call) -> Rowwise | None:
    write = operators.OPERATORS.get(call.name) or (operators.pointwise if operators.pointwise_name(call) else None)
    if write is None or not (call.batch and call.reads) or call.random or any(read.reach for read in call.reads):
        return None
    try:
        return _rowwise(call, write)
    except _Unsuited:
        return None


def _require(holds: Any) -> None:
    if not holds:
        raise _Unsuited


def _rowwise(call: Call, write: operators.Write) -> Rowwise:
    views = [made.layout.view if made.read is None else call.reads[made.read].view for made in call.made]
    shape, along = _row_axis(call, views[0], write is operators.pointwise or call.name in _ELEMENTWISE)
    _require(2 <= len(shape) <= _MOST_AXES and 0 < math.prod(shape) <= _MOST_ROWS * shape[along])
    device, others = call.made[0].layout.device, [axis for axis in range(len(shape)) if axis != along]
    sample_axes: set[int] = set()

    def access(view: View, layout: Layout | None, split: Split | None, has_a_row: bool) -> Access:
        # Each of its axes, as one of `shape`'s.
        places = list(range(len(shape) - len(view.shape), len(shape))) if has_a_row or not view.shape else others
        _require(len(places) == len(view.shape) <= len(shape) and not (view.negative or view.conjugate))
        own = {place: pair for place, pair in zip(places, zip(*view[:2], strict=True), strict=True) if pair[0] != 1}
        width, step = own.pop(along, (1, 0))
        _require(step in (0, 1) and width and all(size == shape[axis] for axis, (size, _) in own.items()))
        sample_axes.update([places[split.axis]] if split is not None and call.batch > 1 else ())
        sizes, strides = (*(shape[x] for x in others), width), (*(own.get(x, (1, 0))[1] for x in others), step)
        return Access(View(sizes, strides, view.offset if layout else 0, view.dtype), layout, 0, call.batch)

    reads = []
    for read in call.reads:
        _check(call, read, device)
        has_a_row = not (call.name.startswith("nll") and read.position[0] != "self")
        reads.append(access(read.view, read.layout if is_part(read) else None, read.split, has_a_row))
    made: list[Access | None] = []
    for how, view in zip(call.made, views, strict=True):
        _require((view.dtype in DTYPES or call.name == DROPOUT_MASK) and view.dtype is how.layout.view.dtype)
        if type(how.placement) is Summed:
            _require(how.placement.how == "add" and (call.name.startswith("nll") or how.layout.numel == shape[along]))
            made.append(None)
            continue
        split: Any = how.placement if how.read is None else call.reads[how.read].split
        _require(math.prod(view.shape) == how.layout.numel and not view.offset and _has_no_gaps(view))
        made.append(found := access(view, how.layout, split, len(view.shape) == len(shape)))
        _require(math.prod(found.view.shape) == how.layout.numel and (found.width == 1 or found.view.strides[-1]))
    _require(len(sample_axes) == (call.batch > 1) and along not in sample_axes)
    axis = others.index(sample_axes.pop()) if sample_axes else 0
    leading = next(filter(None, made), reads[0]).view
    natural = sorted(range(len(others)), key=lambda place: -leading.strides[place])
    return Rowwise(
        write,
        tuple(x._replace(axis=axis) for x in reads),
        tuple(x and x._replace(axis=axis) for x in made),
        tuple(itertools.permutations(natural)),
    )


def _row_axis(call: Call, result: View, is_elementwise: bool) -> tuple[Sizes, int]:
    """The shape that its rows are taken from, and the axis along which each lies."""
    name, shapes = call.name, {read.position[0]: read.view.shape for read in call.reads}
    if is_elementwise:
        dense = [axis for axis, pair in enumerate(zip(*result[:2], strict=True)) if pair[0] > 1 and pair[1] == 1]
        return result.shape, dense[0] if dense and result.shape[-1] > 1 else len(result.shape) - 1
    if name in _NORMS:
        # A row that is looped over cannot be summed with the others too.
        _require(len(setting(call, "normalized_shape")) == 1 and not (call.sums and shapes["input"][-1] > WIDEST_HELD))
        return shapes["input"], len(shapes["input"]) - 1
    if name.startswith("nll"):
        _require("weight" not in shapes and len(shapes["self"]) == 2)
        return shapes["self"], 1
    if name in ("sum", "mean"):
        shape = shapes["self"]
        _require(shape)
        axes = {axis % len(shape) for axis in setting(call, "dim") or range(len(shape))}
        left = set(range(len(shape))) - axes if call.sums else axes
        _require(len(left) == 1)
        return shape, left.pop()
    _require(result.shape and (name != "slice_backward" or setting(call, "step") == 1))
    _require(len(call.reads) <= _MOST_JOINED and all(len(x.view.shape) == len(result.shape) for x in call.reads))
    return result.shape, setting(call, "dim") % len(result.shape)


def _check(call: Call, read: Read, device: torch.device) -> None:
    view, is_a_label = read.view, call.name.startswith("nll") and read.position[0] == "target"
    is_whole_number = is_a_label or call.name == DROPOUT_MASK
    _require(view.dtype is torch.long if is_whole_number else view.dtype in DTYPES or view.dtype is torch.bool)
    _require(read.device == device and (read.layout is None or view.dtype is read.layout.view.dtype))
    # A snapshot of a real tensor with gaps has other strides. So has a slice of several batches laid end to end.
    _require(read.layout is not None or _has_no_gaps(view))
    _require(is_part(read) or read.split is None or read.split.outer == 1)


def _has_no_gaps(view: View) -> bool:
    """Nor any overlap, but for what is broadcast."""
    axes = sorted((stride, size) for size, stride in zip(view.shape, view.strides, strict=True) if stride and size > 1)
    return all(stride == math.prod(size for _, size in axes[:place]) for place, (stride, _) in enumerate(axes))
