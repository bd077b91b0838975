"""Finds the `Call` for an operator and its arguments, nearly always by seeing that it is what came next last time.

The calls from one computation to the next are a path in a tree, and the cursor is where the step has got to. If the
next operator matches the branch that was last taken, one guard has checked all its tensors. Otherwise the call is
looked up by a key, or worked out by its rule, and the cursor goes down that branch. Every computation takes it back to
the root, so that a step that has left the path, as a detector's head does, soon finds it again.

The tree is bounded, and holds no tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._exact.graph.calls import POWERS, Call, Position
from wholebatch._exact.graph.layout import view_of
from wholebatch._exact.graph.recent import Returning
from wholebatch._exact.record.lazy import LazyTensor
from wholebatch._exact.rules.calls import Argument, Request, Start, work_out
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import flags
from wholebatch._torch.internals import guard_of

_MOST_CALLS = 1_500, 10_000  # of about 5 KiB each. A Llama has 90 for each length, and a detector 600 for each size
_MOST_PLACES = 20_000  # of about 1 KiB each
_USUAL = (LazyTensor, nn.Parameter, Tensor)
_SETTINGS = (bool, type(None), str, torch.dtype, torch.device, torch.memory_format, torch.layout)
_SEE_FLAGS = ("copy", "clone", "_to_copy")  # real tensors reach these as lazy negatives, which a guard here cannot see

Source = tuple[Any, int] | None  # behind a lazy tensor: its value's layout, and its offset in that


class Known(NamedTuple):
    call: Call | None  # None if it must run whole and at once
    reads: tuple[int, ...]  # which of the tensor arguments each of the call's reads is
    overwrites: tuple[tuple[int, int], ...] = ()  # for each value that is made in place: which it is, and of which
    is_on_cuda: bool = False


_WHOLE = Known(None, ())


class Match(NamedTuple):
    """How to tell that a call has come again."""

    operator: Operator
    context: tuple[Any, ...]  # where splitting starts, the flags, and the type of each argument, by name
    tensors: tuple[str, ...]
    guard: Callable[..., bool]
    constants: dict[str, Any]
    zeros: tuple[tuple[str, bool], ...]  # whether each number is zero, which is all that a rule may know of it


class Place:
    __slots__ = ("branches", "is_usual", "known", "match", "next", "shortcut", "sources")

    def __init__(self, known: Known = _WHOLE, sources: Sequence[Source] = ()) -> None:
        self.known, self.sources = known, list(sources)  # of the call that leads here
        self.match: Match | None = None
        self.shortcut: Any = None  # see `shortcuts`
        self.is_usual = False  # a step has come here again
        self.branches: dict[Call, Place] = {}
        self.next: Place | None = None


Expected = tuple[Place, Match, list[Tensor]]


class _Tree:
    def __init__(self) -> None:
        self.root, self.size = Place(), 0


_tree = _Tree()
_memo: Returning[Known] = Returning(*_MOST_CALLS)


def is_plain(cls: type[Tensor]) -> bool:
    """False for a subclass that wraps other tensors."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def tensors_by_position(arguments: dict[str, Any]) -> dict[Position, Tensor] | None:
    """None if any of them is of a kind that cannot be split."""
    found: dict[Position, Tensor] = {}
    for name, item in arguments.items():
        if isinstance(item, Tensor):
            found[name, None] = item
        elif type(item) is list and item and not isinstance(item[0], int | float):
            found.update({(name, i): part for i, part in enumerate(item) if isinstance(part, Tensor)})
    usual = (
        (type(x) in _USUAL or is_plain(type(x))) and x.layout is torch.strided and not x.is_nested
        for x in found.values()
    )
    return found if all(usual) else None


class Repeated:
    """The calls since the last computation. With new sizes the path is new, but its layers are still alike."""

    __slots__ = ("calls", "shortcuts")

    def __init__(self) -> None:
        self.calls: set[Call | None] = set()
        self.shortcuts: dict[Hashable, list[Any]] = {}  # by the call before, the operator, and the pass


class Cursor:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        if _tree.size >= _MOST_PLACES:
            _tree.root, _tree.size = Place(), 0
        self.place = _tree.root
        self.repeated = Repeated()

    def expects(self, operator: Operator, arguments: dict[str, Any], start: Start | None) -> Expected | None:
        """If the call looks like the one that came next last time: that, and its tensors."""
        place = self.place.next
        if place is None or (match := place.match) is None or match.operator is not operator:
            return None
        if match.context != _context(operator, arguments, start) or not match.constants.items() <= arguments.items():
            return None
        for name, is_zero in match.zeros:
            if (arguments[name] == 0) != is_zero:
                return None
        tensors = list(map(arguments.__getitem__, match.tensors))
        return (place, match, tensors) if match.guard(*tensors) else None

    def advance(self, expected: Expected, sources: list[Source], grain: int) -> Known | None:
        """The expected call, if the same kinds of value feed it too."""
        place = expected[0]
        if place.sources != sources or place.known.call.grain != grain:  # type: ignore[union-attr]
            return None
        self.place, place.is_usual = place, True
        return place.known

    def step(self, known: Known, sources: Sequence[Source]) -> Place:
        """Down the branch for that call."""
        assert known.call is not None
        if (place := self.place.branches.get(known.call)) is not None:
            self.place.next, place.is_usual = place, True
        elif _tree.size < _MOST_PLACES:
            place, _tree.size = self.place.branches.setdefault(known.call, Place(known, sources)), _tree.size + 1
            self.place.next = place
        else:
            place = Place(known, sources)  # off the tree, until the next computation
        self.place = place
        return place

    def branch(
        self, operator: Operator, arguments: dict[str, Any], start: Start | None, sources: list[Source], grain: int
    ) -> Known:
        """The slow way, for a call that was not expected."""
        tensors = tensors_by_position(arguments) or {}
        settings, numbers, key = _settings(operator, arguments)
        for x, source in zip(tensors.values(), sources, strict=True):
            key += x.shape, x.stride(), x.dtype, source or x.device, x.is_conj(), x.is_neg()
        key += start, grain
        if (known := _memo.get(tuple(key))) is None:
            described = tuple(
                Argument(position, view_of(x), x.device, source and source[0])
                for (position, x), source in zip(tensors.items(), sources, strict=True)
            )
            call = work_out(Request(operator, settings, numbers, described, grain, start), list(tensors.values()))
            known = _memo[tuple(key)] = _WHOLE if call is None else _known(call, list(tensors))
        if known.call is None or not (place := self.step(known, sources)).is_usual:
            return known  # with a new length most places are never come to again, so a guard would be made in vain
        names = tuple(name for name, index in tensors if index is None)
        listed = any(type(item) is list and None in item for item in settings.values())
        if names and not listed and (guard := guard_for(operator, list(tensors.values()))):
            constants = {name: item for name, item in settings.items() if name not in (*names, *numbers)}
            zeros = tuple((name, arguments[name] == 0) for name in numbers)
            place.match = Match(operator, _context(operator, arguments, start), names, guard, constants, zeros)
        return known


def _known(call: Call, positions: list[Position]) -> Known:
    reads = tuple(positions.index(read.position) for read in call.reads)
    overwrites = tuple((number, reads[made.read]) for number, made in enumerate(call.made) if made.read is not None)
    return Known(call, reads, overwrites, call.made[0].layout.device.type == "cuda")


def guard_for(operator: Operator, tensors: list[Tensor]) -> Callable[..., bool] | None:
    """None if it could not tell them from others, such as their lazy conjugates."""
    sees_flags = operator.name in _SEE_FLAGS
    if any(map(Tensor.is_complex, tensors)) or (sees_flags and any(map(Tensor.is_neg, tensors))):
        return None
    guard = guard_of(*tensors)
    return (lambda *xs: guard(*xs) and not any(map(Tensor.is_neg, xs))) if sees_flags else guard


def _context(operator: Operator, arguments: dict[str, Any], start: Start | None) -> tuple[Any, ...]:
    return start, flags.read(operator.has_flags), *arguments, *map(type, arguments.values())


def _settings(operator: Operator, arguments: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...], list[Any]]:
    """The arguments less their tensors, the names of those that are numbers, and a key for the rest."""
    settings, numbers = arguments.copy(), []
    key: list[Any] = [operator, flags.read(operator.has_flags), *arguments]
    for name, item in arguments.items():
        kind = type(item)
        if kind in _SETTINGS:
            key.append(item)
        elif isinstance(item, Tensor):
            settings[name] = None
            key.append(Tensor)
        elif kind is list:
            settings[name] = [None if isinstance(part, Tensor) else part for part in item]
            key.append(tuple(Tensor if isinstance(part, Tensor) else part for part in item))
        elif name.startswith("scales") and kind is float:  # it decides which rows a tile reads
            key.append(item)
        elif name == "exponent" and kind in (int, float) and item in POWERS:  # each has a kernel of its own
            key += kind, item
        elif kind is float or name in operator.numbers or kind is torch.Generator:
            numbers.append(name)
            key.append((kind, item == 0))  # a rate that changes at every step must not fill the memo
        else:
            key.append(item)
    return settings, tuple(numbers), key
