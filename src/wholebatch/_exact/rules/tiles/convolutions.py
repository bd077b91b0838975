"""Convolutions on tiles. The gradient of a convolution's input is a transposed convolution, and the other way round.

Every result is computed by the rows that it has, so no two tiles add to one row, and each position counts once in a
weight's gradient. `record.tiles` therefore asks for the input's gradient apart from the weight's.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.rules.layers import convolution_results
from wholebatch._exact.rules.step import Mixes, Placement, Step
from wholebatch._exact.rules.tiles.tile import Tile, cut, per_axis, row_axis, rule, same_rows, with_item

_aten = torch.ops.aten


class _Window(NamedTuple):
    """A convolution from a `wide` shape to a `narrow` one. If it is transposed, its input is the narrow one."""

    axis: int
    wide: tuple[int, ...]
    narrow: tuple[int, ...]
    extents: list[int]  # of the dilated kernel
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def _along(self) -> tuple[int, int, int]:
        return self.extents[self.axis - 2], self.stride[self.axis - 2], self.padding[self.axis - 2]

    def padded(self, rows: int) -> list[int]:
        return with_item(self.padding, self.axis - 2, rows)

    def wide_rows(self, start: int, stop: int) -> tuple[int, int]:
        extent, stride, padding = self._along()
        return start * stride - padding, (stop - 1) * stride - padding + extent

    def _trimmed(self, start: int) -> int:
        """The padding with which a transposed convolution begins at that row, and misses no window that reaches it."""
        extent, stride, padding = self._along()
        return extent - 1 + (start + padding - extent + 1) % stride

    def narrow_rows(self, start: int, stop: int) -> tuple[int, int]:
        (extent, stride, padding), trimmed = self._along(), self._trimmed(start)
        first = (start - trimmed + padding) // stride
        return first, first + (stop - start + 2 * trimmed - extent) // stride + 1

    def narrowed(self, tile: Tile, x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int] | None) -> Tensor:
        zeros = [0] * len(self.stride)
        y = torch.convolution(
            x, weight, bias, self.stride, padding or self.padded(0), self.dilation, False, zeros, self.groups
        )
        # A transposed convolution's output padding can be long enough for one more window.
        shape = with_item(self.narrow, self.axis, tile.stop - tile.start)
        return y if list(y.shape) == shape else y[tuple(map(slice, shape))]

    def widened(self, tile: Tile, y: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int] | None) -> Tensor:
        padding = padding or self.padded(self._trimmed(tile.start))
        sizes = with_item(self.wide, self.axis, tile.stop - tile.start)
        axes = zip(sizes[2:], y.shape[2:], self.stride, padding, self.extents, strict=True)
        rest = [size + 2 * pad - (count - 1) * stride - extent for size, count, stride, pad, extent in axes]
        return torch.convolution(y, weight, bias, self.stride, padding, self.dilation, True, rest, self.groups)


def _window(step: Step, result: tuple[int, ...]) -> _Window:
    x, kernel = step["input"].shape, step["weight"].shape[2:]
    if len(x) != len(kernel) + 2 or step["input"].dtype.is_complex or 0 in x:
        raise Mixes
    stride, padding, dilation = (per_axis(step[key], len(kernel)) for key in ("stride", "padding", "dilation"))
    extents = [each * (size - 1) + 1 for size, each in zip(kernel, dilation, strict=True)]
    wide, narrow = (result, x) if step["transposed"] else (x, result)
    convolution_results(step)
    return _Window(row_axis(wide), wide, narrow, extents, stride, padding, dilation, step["groups"])


def _one_way(step: Step, window: _Window, key: str, widens: bool) -> Placement:
    apply, span = (window.widened, window.narrow_rows) if widens else (window.narrowed, window.wide_rows)
    rows = step.out.shape[window.axis]

    def compute(tile: Tile, weight: Tensor, bias: Tensor | None = None, **arguments: Any) -> Tensor:
        if tile.stop - tile.start == rows:
            return apply(tile, arguments[key], weight, bias, window.padding)
        return apply(tile, tile.spanned(key, arguments[key]), weight, bias, None)

    return cut(step, window.axis, rows, compute, {key: span})


@rule("convolution _convolution")
def _forward(step: Step) -> Placement:
    return _one_way(step, _window(step, tuple(step.out.shape)), "input", step["transposed"])


@rule("convolution_backward")
def _backward(step: Step) -> Placement:
    wanted, transposed = step["output_mask"], step["transposed"]
    window = _window(step, step["grad_output"].shape)
    axis = window.axis
    if (wanted[0] and any(wanted[1:])) or (transposed and all(wanted[1:])):
        raise Mixes
    if wanted[0]:
        step.dropped.append("input")
        return _one_way(step, window, "grad_output", not transposed)
    if not wanted[1]:
        step.dropped += "input", "weight"

        def for_the_bias(tile: Tile, grad_output: Tensor, **_: Any) -> Any:
            return None, None, grad_output.sum([0, *range(2, grad_output.dim())])

        cut(step, axis, step["grad_output"].shape[axis], for_the_bias, {"grad_output": same_rows})
        return Summed()
    wide, narrow = ("grad_output", "input") if transposed else ("input", "grad_output")
    rest = with_item(per_axis(step["output_padding"], len(window.stride)), axis - 2, 0)

    def for_the_weight(tile: Tile, **arguments: Any) -> Any:
        changes = {wide: tile.spanned(wide, arguments[wide]), "padding": window.padded(0), "output_padding": rest}
        return _aten.convolution_backward.default(**arguments | changes)

    cut(step, axis, window.narrow[axis], for_the_weight, {wide: window.wide_rows, narrow: same_rows})
    return Summed()
