"""A bounded memo, so that a run whose shapes never repeat does not fill the host's memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")


class Recent(Generic[_Item]):
    """Keeps at least the `size` entries that were last used, and at most twice as many. Threads may share it."""

    def __init__(self, size: int, weigh: Callable[[Any], int] | None = None) -> None:
        """With `weigh`, `size` is the sum of that over the keys."""
        self._size, self._weigh = size, weigh
        self.clear()

    def clear(self) -> None:
        self._new: dict[Hashable, _Item] = {}
        self._old: dict[Hashable, _Item] = {}
        self._weight = 0

    def get(self, key: Hashable) -> _Item | None:
        found = self._new.get(key)
        if found is None and (found := self._old.get(key)) is not None:
            self[key] = found
        return found

    def __setitem__(self, key: Hashable, item: _Item) -> None:
        if (self._weight if self._weigh else len(self._new)) >= self._size:
            self._new, self._old, self._weight = {}, self._new, 0
        self._new[key] = item
        if self._weigh:
            self._weight += self._weigh(key)


class Returning(Generic[_Item]):
    """As `Recent`, with room for `few` entries, and for `many` more of those that have had to be made again."""

    def __init__(self, few: int, many: int) -> None:
        self._first: Recent[_Item] = Recent(few)
        self._again: Recent[_Item] = Recent(many)
        self._hashes: Recent[bool] = Recent(many)
        self.misses = 0

    def get(self, key: Hashable) -> _Item | None:
        found = self._first.get(key)
        return self._again.get(key) if found is None else found

    def __setitem__(self, key: Hashable, item: _Item) -> None:
        (self._again if self._hashes.get(number := hash(key)) else self._first)[key] = item
        self._hashes[number], self.misses = True, self.misses + 1
