"""What the rules for tiles share.

Rows 4 to 8 of a 3×3 convolution's result read rows 3 to 9 of its input: that is their *span*. Rows 0 to 4 would read
from -1. They are given the rows that exist, and `framed` adds the padding, which so belongs to the true border alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import TILE, Position, Reach, Span, Summed
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules.step import Mixes, Rule, Step
from wholebatch._exact.rules.step import rule as any_rule

FEWEST_ROWS = 8  # in a result that is worth cutting, if its input is whole
_MOST_TILES = 128  # that an operator remembers

RULES: dict[str, Rule] = {}
rule = partial(any_rule, table=RULES)


class Tile(NamedTuple):
    """The rows that are being computed, and for each argument the first row that it was given, and its span."""

    axis: int
    start: int
    stop: int
    firsts: Mapping[Position, int]
    spans: Mapping[Position, tuple[int, int]]

    def first(self, key: str) -> int:
        return self.firsts[key, None]

    def spanned(self, key: str, x: Tensor, fill: Any = 0) -> Tensor:
        """Exactly the rows of that argument's span."""
        return framed(x, self.axis, self.first(key), *self.spans[key, None], fill)


def row_axis(shape: Sequence[int]) -> int:
    """PyTorch pools a signal as an image of one row."""
    return 3 if len(shape) == 4 and shape[2] == 1 else 2


def with_item(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def per_axis(setting: Sequence[int] | int, count: int) -> list[int]:
    """One number may stand for all the spatial axes."""
    listed = [setting] if isinstance(setting, int) else list(setting)
    return listed * count if len(listed) == 1 else listed


def framed(x: Tensor, axis: int, first: int, start: int, stop: int, fill: Any = 0) -> Tensor:
    """Rows `start` to `stop` of something of which `x` has those from `first`, and which is `fill` elsewhere."""
    if start == first and stop - start == x.shape[axis] > 0:  # as away from the borders
        return x
    low, high = max(start, first), min(stop, first + x.shape[axis])
    if high <= low:
        return x.new_full(with_item(x.shape, axis, stop - start), fill)
    if high - low < x.shape[axis]:
        x = x.narrow(axis, low - first, high - low)
    pad = [0, 0] * (x.dim() - axis - 1) + [low - start, stop - high]
    return torch.constant_pad_nd(x, pad, fill) if any(pad) else x


def same_rows(start: int, stop: int) -> tuple[int, int]:
    return start, stop


def cut(
    step: Step,
    axis: int,
    rows: int,
    compute: Callable[..., Any],
    spans: Mapping[Any, Span],
    *,
    is_stocks: bool = True,
) -> Split:
    """The operator runs as `compute(tile, **arguments)`, on tiles of that many rows in all.

    `spans` are by argument or position. With one tile the operator itself runs, if its result `is_stocks`.
    """
    placed = {(key, None) if isinstance(key, str) else key: span for key, span in spans.items()}
    operands = dict(step.tensors())
    if rows < (2 if any(x.split for x in operands.values()) else FEWEST_ROWS) or not step.out.numel():
        raise Mixes
    step.batch, stock, reaches = rows, step.target, step.reaches
    for position, span in placed.items():
        if not operands[position].shape[axis]:
            raise Mixes
        step.needs[position], reaches[position] = Split(axis), Reach(operands[position].shape[axis], rows, span)
    runs_stocks = is_stocks and not step.dropped

    @lru_cache(maxsize=_MOST_TILES)
    def tile_of(start: int, stop: int) -> Tile:
        firsts = {position: reach.of(start, stop)[0] for position, reach in reaches.items()}
        return Tile(axis, start, stop, firsts, {position: span(start, stop) for position, span in placed.items()})

    def run(tile: tuple[int, int], **arguments: Any) -> Any:
        if runs_stocks and tile == (0, rows):
            return stock(**arguments)
        return compute(tile_of(*tile), **arguments)

    step.target, step.changes["tile", None] = run, TILE
    return Split(axis)


def gathered(step: Step, key: str, axis: int, each: Callable[..., Any], finish: Callable[..., Any]) -> Summed:
    """For a result with few rows. `each` makes every row of a tile small, and `finish` gets all of those together."""
    rows = step[key].shape[axis]

    def compute(tile: Tile, **arguments: Any) -> Any:
        return tuple(framed(x, axis, tile.start, 0, rows) for x in each(tile, arguments[key]))

    cut(step, axis, rows, compute, {key: same_rows}, is_stocks=False)
    step.finish = finish
    return Summed()
