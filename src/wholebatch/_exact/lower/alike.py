"""What follows from a call and the size of its micro-batch alone, and so is the same in every layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from wholebatch._exact.graph.calls import TILE, Call, PerSample, Position, Summed
from wholebatch._exact.graph.layout import Region, View
from wholebatch._exact.lower.operands import made_view, needs_alignment, packing, read_view
from wholebatch._exact.lower.rows.access import Access
from wholebatch._kernels import products
from wholebatch._torch import flags, schemas


def summed_in(call: Call) -> list[int]:
    return [i for i, made in enumerate(call.made) if type(made.placement) is Summed] if call.sums else []


def _can_add(call: Call) -> bool:
    """A product refuses a 32-bit result if it has been told to add in 16. With odd rows in that, it is slow."""
    if call.target is products.mm and products.has_odd_rows(call.made[0].layout.view.strides):
        return False
    dtype, device = call.reads[0].view.dtype, call.reads[0].device
    return not (dtype is torch.float16 and flags.adds_in_float16(call.flags)) and products.can_add(dtype, device)


class _Places:
    """Numbers an operator's arguments. A tensor that belongs in a list gets a place of its own, after the others."""

    def __init__(self, call: Call, samples: int, tile: Region | None, sums: bool) -> None:
        changes = {at: item.size * samples if type(item) is PerSample else item for at, item in call.changes}
        changes |= {at: tile[1:] for at, item in call.changes if item is TILE and tile}
        if samples and not sums and call.name == "convolution_backward":  # run again for the input's gradient alone
            changes |= {("output_mask", call.made[i].result): False for i in summed_in(call)}
        filled = [read.position for read in call.reads]
        filled += [(key, None) for key, given in (("self", call.blank), ("generator", call.random)) if given]
        named = dict(call.arguments)
        for (key, index), item in changes.items():
            named[key] = item if index is None else [*named[key][:index], item, *named[key][index + 1 :]]
        named |= {key: None for key, _ in filled if key not in named}
        self._names, self._listed = list(named), [position for position in filled if position[1] is not None]
        self.arguments = *named.values(), *[None] * len(self._listed)
        direct = None if self._listed else schemas.by_position(call.target, tuple(self._names))
        self.function = direct or functools.partial(_by_name, call.target, self._names, self._listed)
        self.numbers = [(self.of((key, None)), i) for i, key in enumerate(call.numbers) if (key, None) not in changes]
        self.adds = call.name == "mm" and len(self.arguments) == 2 and sums and _can_add(call)
        self.aligned = tuple(self.of(read.position) for read in call.reads if needs_alignment(call, read, samples))
        self.packed = tuple((self.of(x.position), order) for x in call.reads if (order := packing(call, x, samples)))

    def of(self, position: Position) -> int:
        listed = position[1] is not None
        return len(self._names) + self._listed.index(position) if listed else self._names.index(position[0])


class Alike:
    """Remembers those while one program is lowered."""

    def __init__(self) -> None:
        self.places, self.sizes = functools.cache(_Places), functools.cache(_sizes_of)
        self.read_view, self.made_view = functools.cache(_read_view), functools.cache(_made_view)


def _read_view(call: Call, which: int, samples: int) -> View:
    return read_view(call, call.reads[which], samples)


def _made_view(call: Call, which: int, samples: int) -> View:
    return made_view(call, call.made[which], samples)


def _sizes_of(kernel: Any, accesses: tuple[Access, ...], samples: int) -> Any:
    return kernel.sized(accesses[0].rows(samples), [access.walk(samples) for access in accesses])


def _by_name(target: Callable[..., Any], names: list[str], listed: list[Any], *arguments: Any) -> Any:
    named = dict(zip(names, arguments, strict=False))
    for place, (key, index) in enumerate(listed, len(names)):
        named[key] = [*named[key][:index], arguments[place], *named[key][index + 1 :]]
    return target(**named)
