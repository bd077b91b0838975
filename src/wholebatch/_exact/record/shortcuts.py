"""Defers an operator at once, if it is just what came next the last time that the step was here.

The recorder's questions about an operator have the same answers whenever its arguments are alike, unless they read the
step's memory or the call stack. So where none did, the cursor's place is given a shortcut: a check of the arguments,
and the `Call` that they led to. The check changes nothing, so after a miss the recorder simply asks its questions.

A step with new sizes has no such places. But its layers are alike, so it tries the shortcuts that have followed the
same call in its earlier layers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from wholebatch._exact.record import deferral, starts
from wholebatch._exact.record.cursor import Cursor, Known, Place, Source, guard_for
from wholebatch._exact.record.lazy import MARK, Buffer
from wholebatch._exact.record.pending import Pending
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.record.trace import constants, gives_a_history
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import flags
from wholebatch._torch.storage import storage_of

_JOIN = "cat", "stack"  # their first argument is a list of tensors
_MOST_TRIED = 4  # for one operator, as for the products that follow a cast in one layer


class Shortcut(NamedTuple):
    operator: Operator
    state: Hashable  # see `state_of`
    types: tuple[type, ...]  # of the arguments
    are_tensors: tuple[bool, ...]
    are_constants: tuple[bool, ...]
    constants: list[Any]  # its numbers too
    names: tuple[str, ...]  # of those that are given by name
    guard: Callable[..., bool]
    sources: list[Source]
    known: Known
    numbers: tuple[Any, ...]
    traced: list[Any]
    summed: starts.Summed | None


def state_of(scope: Scope, operator: Operator) -> Hashable:
    """All else that the recorder's answers, and the rule's, depend on."""
    return scope.grain, *scope.ledger.finer, flags.read(operator.has_flags)


def _items(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator.name in _JOIN:
        args = *args[0], *args[1:]
    return (*args, *kwargs.values()) if kwargs else args


def is_due(before: Place, cursor: Cursor) -> bool:
    """Whether one call has led on from that place, and has come before: here in another step, or elsewhere in this."""
    place, calls = cursor.place, cursor.repeated.calls
    has_come = place.is_usual or place.known.call in calls
    calls.add(place.known.call)
    return has_come and place is before.next


def offer(before: Place, cursor: Cursor, backward: bool) -> None:
    """The shortcut that has just been made, for wherever else the same call comes before it."""
    if (shortcut := cursor.place.shortcut) is not None:
        found = cursor.repeated.shortcuts.setdefault((before.known.call, id(shortcut.operator.target), backward), [])
        found[:] = shortcut, *found[: _MOST_TRIED - 1]


def after(place: Place, cursor: Cursor, func: Any, backward: bool) -> Sequence[Shortcut]:
    """Those to try for that operator."""
    if place.next is not None and (shortcut := place.next.shortcut) is not None and shortcut.operator.target is func:
        return (shortcut,)
    return cursor.repeated.shortcuts.get((place.known.call, id(func), backward), ())


def make(
    place: Place, scope: Scope, operator: Operator, args: Any, kwargs: dict[str, Any], summed: starts.Summed | None
) -> Shortcut | None:
    """For the call that has just led to that place."""
    call, items = place.known.call, _items(operator, args, kwargs)
    assert call is not None
    are_tensors = tuple(isinstance(x, Tensor) for x in items)
    tensors, named = list(compress(items, are_tensors)), dict(zip(operator.arguments, args, strict=False), **kwargs)
    numbers = tuple(map(named.__getitem__, call.numbers))
    if call.blank or len(tensors) != len(place.sources) or (operator.written and None in place.sources):
        return None
    if operator.written and gives_a_history(tensors):
        return None
    if operator.cheap and any(isinstance(x, float | complex) and x == 0 for x in numbers):  # which equals its negative
        return None
    if (device := kwargs.get("device")) and device.index is None and device.type != "cpu":  # whichever is current
        return None
    if (guard := guard_for(operator, tensors)) is None:
        return None
    are_constants = tuple(not is_a_tensor for is_a_tensor in are_tensors)
    checks = tuple(map(type, items)), are_tensors, are_constants, list(compress(items, are_constants)), tuple(kwargs)
    traced = [*kwargs, *constants((*args, *kwargs.values()))]
    return Shortcut(
        operator, state_of(scope, operator), *checks, guard, place.sources, place.known, numbers, traced, summed
    )


def take(shortcut: Shortcut, pending: Pending, scope: Scope, args: Any, kwargs: dict[str, Any], backward: bool) -> Any:
    """Lazy tensors for the operator's results, or None if anything differs."""
    operator, state, types, are_tensors, are_constants, fixed, names, guard, sources, known, numbers, traced, summed = (
        shortcut
    )
    items = _items(operator, args, kwargs)
    if tuple(map(type, items)) != types or list(compress(items, are_constants)) != fixed or tuple(kwargs) != names:
        return None
    tensors = list(compress(items, are_tensors))
    if not guard(*tensors) or state_of(scope, operator) != state:
        return None
    marks, values, made_from_constants = [], [], True
    for tensor, source in zip(tensors, sources):  # noqa: B905 (their types have been counted, and it is quicker)
        marks.append(mark := getattr(storage_of(tensor), MARK, None))
        if source is None:
            if mark is not None:
                return None
        elif type(mark) is not Buffer or (value := mark.value) is None or mark.scope is not scope:
            return None
        elif value.layout is source[0] and tensor.storage_offset() == source[1]:
            values.append(value)
            made_from_constants = made_from_constants and value.made_from_constants
        else:
            return None
    pending.cursor.step(known, sources).shortcut = shortcut
    if not backward:
        scope.trace.note_operator(operator, traced, values)
        if summed is not None:
            scope.note_sum(summed)
    named = dict(zip(operator.arguments, args, strict=False), **kwargs) if operator.written else kwargs
    return deferral.bind(pending, scope, known, tensors, marks, numbers, made_from_constants, backward, named)
