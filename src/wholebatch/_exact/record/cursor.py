"""Finds the `Call` for an operator and its arguments, nearly always by seeing that it is what came next last time.

The calls from one computation to the next are a path in a tree, and the cursor is where the step has got to. If the
next operator matches the branch that was last taken, one guard has checked all its tensors. Otherwise the call is
looked up by a key, or worked out by its rule, and the cursor goes down that branch. Every computation takes it back to
the root, so that a step that has left the path, as a detector's head does, soon finds it again.

The tree is bounded, and holds no tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._exact.graph.calls import POWERS, Call, Position
from wholebatch._exact.graph.layout import view_of
from wholebatch._exact.graph.recent import Recent
from wholebatch._exact.record.standins import StandIn
from wholebatch._exact.rules.calls import Argument, Request, Start, work_out
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import flags
from wholebatch._torch.internals import guard_of

_MOST_CALLS = 10_000  # a detector has some 600 for each image size, of about 2 KiB each
_MOST_PLACES = 20_000  # of about 1 KiB each
_USUAL = (StandIn, nn.Parameter, Tensor)
_SETTINGS = (bool, type(None), str, torch.dtype, torch.device, torch.memory_format, torch.layout)
_SEE_FLAGS = ("copy", "clone", "_to_copy")  # real tensors reach these as lazy negatives, which a guard here cannot see

Source = tuple[Any, int] | None  # behind a stand-in: its value's layout, and its offset in that


class Known(NamedTuple):
    call: Call | None  # None if it must run whole and at once
    reads: tuple[int, ...]  # which of the tensor arguments each of the call's reads is


class Match(NamedTuple):
    """How to tell that a call has come again."""

    operator: Operator
    context: tuple[Any, ...]  # where splitting starts, the flags, and the type of each argument, by name
    tensors: tuple[str, ...]
    guard: Callable[..., bool]
    constants: dict[str, Any]
    zeros: tuple[tuple[str, bool], ...]  # whether each number is zero, which is all that a rule may know of it
    sources: list[Source]
    known: Known


class _Place:
    __slots__ = ("branches", "match", "next")

    def __init__(self, match: Match | None = None) -> None:
        self.match = match
        self.branches: dict[Call, _Place] = {}
        self.next: _Place | None = None


Expected = tuple[_Place, Match, list[Tensor]]


class _Tree:
    def __init__(self) -> None:
        self.root, self.size = _Place(), 0


_tree = _Tree()
_memo: Recent[Known] = Recent(_MOST_CALLS)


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


class Cursor:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        if _tree.size >= _MOST_PLACES:
            _tree.root, _tree.size = _Place(), 0
        self._place = _tree.root

    def expects(self, operator: Operator, arguments: dict[str, Any], start: Start | None) -> Expected | None:
        """If the call looks like the one that came next last time: that, and its tensors."""
        place = self._place.next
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
        place, match, _ = expected
        if match.sources != sources or match.known.call.grain != grain:  # type: ignore[union-attr]
            return None
        self._place = place
        return match.known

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
            reads = tuple(list(tensors).index(read.position) for read in call.reads) if call else ()
            known = _memo[tuple(key)] = Known(call, reads)
        if known.call is None or _tree.size >= _MOST_PLACES:
            return known
        _tree.size += known.call not in self._place.branches
        place = self._place.branches.setdefault(known.call, _Place())
        self._place.next, self._place, names = place, place, tuple(name for name, index in tensors if index is None)
        plain = operator.name not in _SEE_FLAGS or not any(x.is_neg() for x in tensors.values())
        listed = any(type(item) is list and None in item for item in settings.values())
        if names and not listed and plain and not any(x.is_complex() for x in tensors.values()):
            constants = {name: item for name, item in settings.items() if name not in (*names, *numbers)}
            zeros = tuple((name, arguments[name] == 0) for name in numbers)
            guard = _guard(operator, list(tensors.values()))
            context = _context(operator, arguments, start)
            place.match = Match(operator, context, names, guard, constants, zeros, sources, known)
        return known


def _guard(operator: Operator, tensors: list[Tensor]) -> Callable[..., bool]:
    guard = guard_of(*tensors)
    return (lambda *xs: guard(*xs) and not any(x.is_neg() for x in xs)) if operator.name in _SEE_FLAGS else guard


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
