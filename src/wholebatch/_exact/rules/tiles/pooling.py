"""Max pooling on tiles. The indices that it returns count from the first row of the whole, as stock's do."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.rules.step import Mixes, Placement, Step
from wholebatch._exact.rules.tiles.tile import Tile, cut, framed, gathered, per_axis, row_axis, rule, with_item

_ADAPTIVE = {4: torch.ops.aten.adaptive_max_pool2d.default, 5: torch.ops.aten.adaptive_max_pool3d.default}


def _geometry(step: Step) -> tuple[tuple[int, ...], int, int]:
    """The input's shape, the axis of its rows, and the positions in a row."""
    shape = step["self"].shape
    if len(shape) != (5 if "3d" in step.name else 4) or not step["self"].dtype.is_floating_point:
        raise Mixes
    return shape, (axis := row_axis(shape)), math.prod(shape[axis + 1 :])


def _settings(step: Step) -> dict[str, Any]:
    given = {key: step[key] for key in ("kernel_size", "padding", "dilation")}
    given["stride"] = step["stride"] or step["kernel_size"]
    return {key: per_axis(item, step["self"].ndim - 2) for key, item in given.items()}


def _is_global(step: Step, settings: dict[str, Any]) -> bool:
    return tuple(settings["kernel_size"]) == step["self"].shape[2:] and not any(settings["padding"])


def _along(settings: dict[str, Any], axis: int) -> tuple[int, int, int, int]:
    """A window's extent, stride, padding and dilation along the rows. The settings are left with no padding there."""
    kernel, padding, dilation, stride = (item[axis - 2] for item in settings.values())
    settings["padding"] = with_item(settings["padding"], axis - 2, 0)
    return dilation * (kernel - 1) + 1, stride, padding, dilation


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _forward(step: Step) -> Placement | list[Placement]:
    (_, axis, row), settings, pool = _geometry(step), _settings(step), step.target
    if _is_global(step, settings):
        return _adaptive(step)
    extent, stride, padding, dilation = _along(settings, axis)

    def span(start: int, stop: int) -> tuple[int, int]:
        return start * stride - padding, (stop - 1) * stride - padding + extent

    def compute(tile: Tile, self: Tensor, ceil_mode: bool = False, **_: Any) -> Any:
        y, indices = pool(tile.spanned("self", self, -math.inf), **settings, ceil_mode=ceil_mode)
        first = span(tile.start, tile.stop)[0]
        indices += first * row
        if first < 0:  # where a window holds nothing but -inf, stock points to its first row that is no padding
            indices = torch.where(indices < 0, indices % (dilation * row), indices)
        return y, indices

    return cut(step, axis, step.out.shape[axis], compute, {"self": span})


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _backward(step: Step) -> Placement | list[Placement]:
    (shape, axis, row), settings, unpool = _geometry(step), _settings(step), step.target
    if _is_global(step, settings):
        return _adaptive_backward(step)
    extent, stride, padding, _ = _along(settings, axis)
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    order = torch.contiguous_format if step.out.is_contiguous() else last

    def span(start: int, stop: int) -> tuple[int, int]:
        return -((extent - 1 - padding - start) // stride), (stop - 1 + padding) // stride + 1

    def compute(tile: Tile, grad_output: Tensor, indices: Tensor, ceil_mode: bool, **_: Any) -> Tensor:
        first, rows = tile.first("indices") * stride - padding, (indices.shape[axis] - 1) * stride + extent
        like = torch.empty(
            with_item(shape, axis, rows), dtype=grad_output.dtype, device=indices.device, memory_format=order
        )
        indices = (indices - first * row).clamp_(0, rows * row - 1)  # a trial on zeros must stay within bounds too
        dx = unpool(grad_output, like, **settings, ceil_mode=ceil_mode, indices=indices)
        return framed(dx, axis, first, tile.start, tile.stop)

    step.dropped.append("self")
    return cut(step, axis, shape[axis], compute, {"grad_output": span, "indices": span})


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive(step: Step) -> Placement:
    """Each row is pooled alone, and then the rows. Both take the first of equal values, as stock does."""
    (shape, axis, row), sizes, dtype = _geometry(step), list(step.out.shape[2:]), step.out.dtype
    pool = _ADAPTIVE[len(shape)]

    def each(tile: Tile, x: Tensor) -> Any:
        y, indices = pool(x, with_item(sizes, axis - 2, x.shape[axis]))
        return y, indices + tile.start * row

    def finish(values: Tensor, indices: Tensor) -> Any:
        y, chosen = pool(values.to(dtype), sizes)
        return y, indices.flatten(2).gather(2, chosen.flatten(2)).view(y.shape)

    return gathered(step, "self", axis, each, finish)


@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def _adaptive_backward(step: Step) -> Placement:
    shape, axis, row = _geometry(step)
    pooled = step["indices"].shape[axis]

    def compute(tile: Tile, grad_output: Tensor, indices: Tensor, **_: Any) -> Tensor:
        dx = grad_output.new_zeros(with_item(shape, axis, tile.stop - tile.start))
        places, count = indices.flatten(2) - tile.start * row, (tile.stop - tile.start) * row
        inside = places.clamp(0, count - 1)
        dx.flatten(2).scatter_add_(2, inside, grad_output.flatten(2).where(inside == places, 0))
        return dx

    step.dropped.append("self")
    spans = dict.fromkeys(("grad_output", "indices"), lambda start, stop: (0, pooled))
    return cut(step, axis, shape[axis], compute, spans)
