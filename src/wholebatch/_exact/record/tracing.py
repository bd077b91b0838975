"""For notes on a backward pass or on a step, which trace every tensor to where it came from, or give up."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")


class Untraceable(Exception):
    pass


def require(holds: Any) -> None:
    if not holds:
        raise Untraceable


def present(item: _Item | None) -> _Item:
    if item is None:
        raise Untraceable
    return item


class ByIdentity(Generic[_Item]):
    """A dictionary that keeps no key alive, since how long things live decides the plan."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], _Item]] = {}

    def get(self, key: object) -> _Item | None:
        found = self._items.get(id(key))
        return found[1] if found is not None and found[0]() is key else None

    def __getitem__(self, key: object) -> _Item:
        return present(self.get(key))

    def __setitem__(self, key: object, item: _Item) -> None:
        self._items[id(key)] = weakref.ref(key), item
