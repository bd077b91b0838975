"""Operators that move rows: padding, joining, cropping and shuffling pixels."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch._exact.graph.calls import Span, Summed
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules import making
from wholebatch._exact.rules.step import Mixes, Placement, Step
from wholebatch._exact.rules.tiles.tile import FEWEST_ROWS, Tile, cut, framed, row_axis, rule, same_rows, with_item


def _axis(step: Step) -> int:
    """Where the rows are. If nothing is cut yet, they are taken to be an image's."""
    found = next((x.split.axis for _, x in step.tensors() if x.split and x.split.outer == 1), None)
    if found is None and (step.out.ndim < 3 or any(x.split for _, x in step.tensors())):
        raise Mixes
    return row_axis(step.out.shape) if found is None else found


def _shifted(rows: int) -> Span:
    return lambda start, stop: (start - rows, stop - rows)


def _among(first: int, step: int, count: int) -> Span:
    """Which of `count` rows, placed at `first` and at every `step`-th after it, lie in a range."""
    return lambda start, stop: (max(-((first - start) // step), 0), min(-((first - stop) // step), count))


def _put(whole: Tensor, tile: Tile, key: str, part: Tensor, first: int, step: int) -> Tensor:
    low, high = tile.spans[key, None]
    if low < high:
        at = first + low * step - tile.start
        place = whole[(*[slice(None)] * tile.axis, slice(at, at + (high - low - 1) * step + 1, step))]
        place.copy_(tile.spanned(key, part))
    return whole


@rule("constant_pad_nd")
def _pad(step: Step) -> Placement:
    axis, pad = _axis(step), step["pad"]
    at = 2 * (step.out.ndim - 1 - axis)
    if not any(pad[at : at + 2]):
        raise Mixes

    def compute(tile: Tile, self: Tensor, value: Any = 0, **_: Any) -> Tensor:
        return F.pad(tile.spanned("self", self, value), [*pad[:at], 0, 0, *pad[at + 2 :]], value=value)

    return cut(step, axis, step.out.shape[axis], compute, {"self": _shifted(pad[at])})


@rule("cat")
def _cat(step: Step) -> Placement:
    axis, spans, first = _axis(step), {}, 0
    if step["dim"] % step.out.ndim != axis or any(x.ndim != step.out.ndim for _, x in step.tensors()):
        raise Mixes
    for position, x in step.tensors():
        spans[position], first = _among(first, 1, x.shape[axis]), first + x.shape[axis]

    def compute(tile: Tile, tensors: list[Tensor], **_: Any) -> Tensor:
        parts = [(x, tile.firsts[at], *tile.spans[at]) for x, at in zip(tensors, spans, strict=True)]
        return torch.cat([framed(x, axis, first, low, high) for x, first, low, high in parts if low < high], axis)

    return cut(step, axis, first, compute, spans)


@rule("slice_backward")
def _slice_backward(step: Step) -> Placement:
    axis, shape = _axis(step), step.out.shape
    if step["dim"] % len(shape) != axis:
        raise Mixes
    first, _, every = slice(step["start"], step["end"], step["step"]).indices(shape[axis])

    def compute(tile: Tile, grad_output: Tensor, **_: Any) -> Tensor:
        zeros = grad_output.new_zeros(with_item(shape, axis, tile.stop - tile.start))
        return _put(zeros, tile, "grad_output", grad_output, first, every)

    span = _among(first, every, step["grad_output"].shape[axis])
    return cut(step, axis, shape[axis], compute, {"grad_output": span})


@rule("pixel_shuffle pixel_unshuffle")
def _shuffle(step: Step) -> Placement:
    """A row of the smaller image is several of the larger, and needs no halo."""
    x = step["self"]
    if x.ndim != 4 or x.split != Split(2) or (rows := min(x.shape[2], step.out.shape[2])) < 2:
        raise Mixes
    step.batch = rows
    return step.lead()


@rule(making.SIZED)
def _sized(step: Step) -> Placement:
    """An image that is made like another, as circular padding does before it copies rows into it."""
    lender, shape = step["self"], step.out.shape
    if lender is None or lender.split != Split(2) or lender.ndim != len(shape) or shape[2] < FEWEST_ROWS:
        raise Mixes
    step.batch = shape[2]
    making.fill_a_blank(step)
    return Split(2)


def crop(self: Tensor, axis: int, first: int, every: int, count: int) -> Tensor:
    """What a view of some rows shows, as a value of its own."""
    return self[(*[slice(None)] * axis, slice(first, first + (count - 1) * every + 1, every))].clone()


@rule("crop")
def _crop(step: Step) -> Placement:
    axis, first, every, count = (step[key] for key in ("axis", "first", "every", "count"))
    rows = step["self"].shape[axis]
    if count >= FEWEST_ROWS or 2 * count > rows:

        def compute(tile: Tile, self: Tensor, **_: Any) -> Tensor:
            return crop(self, axis, first + tile.start * every - tile.first("self"), every, tile.stop - tile.start)

        spans = {"self": lambda start, stop: (first + start * every, first + (stop - 1) * every + 1)}
        return cut(step, axis, count, compute, spans)

    def some_of_them(tile: Tile, self: Tensor, **_: Any) -> Tensor:
        """So few are whole. They may be wanted at the other end of the image, and no halo should reach so far."""
        low, high = _among(first, every, count)(tile.start, tile.stop)
        if high <= low:
            return self.new_zeros(with_item(self.shape, axis, count))
        return framed(crop(self, axis, first + low * every - tile.start, every, high - low), axis, low, 0, count)

    cut(step, axis, rows, some_of_them, {"self": same_rows})
    return Summed()


def paste(self: Tensor, source: Tensor, axis: int, first: int, every: int) -> Tensor:
    """Writes back what `crop` took."""
    self[(*[slice(None)] * axis, slice(first, first + (source.shape[axis] - 1) * every + 1, every))].copy_(source)
    return self


@rule("paste")
def _paste(step: Step) -> Placement:
    axis, first, every = (step[key] for key in ("axis", "first", "every"))

    def compute(tile: Tile, self: Tensor, source: Tensor, **_: Any) -> Tensor:
        return _put(self, tile, "source", source, first, every)

    spans = {"self": same_rows, "source": _among(first, every, step["source"].shape[axis])}
    return cut(step, axis, step["self"].shape[axis], compute, spans)
