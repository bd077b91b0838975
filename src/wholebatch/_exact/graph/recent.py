"""A bounded memo, so that a run whose shapes never repeat does not fill the host's memory."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Recent(Generic[_Item]):
    """Keeps at least the `size` entries that were last used, and at most twice as many. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._new: dict[Hashable, _Item] = {}
        self._old: dict[Hashable, _Item] = {}

    def get(self, key: Hashable) -> _Item | None:
        found = self._new.get(key)
        if found is None and (found := self._old.get(key)) is not None:
            self[key] = found
        return found

    def __setitem__(self, key: Hashable, item: _Item) -> None:
        if len(self._new) >= self._size:
            self._new, self._old = {}, self._new
        self._new[key] = item
