"""Lends ranges of a file or of an arena. Each comes back when its borrower is dropped."""

import weakref
from bisect import bisect
from typing import Any


class Extents:
    def __init__(self) -> None:
        self._holes: list[tuple[int, int]] = []  # (start, end), in order
        self._lent: dict[Any, tuple[int, int]] = {}  # by a weak reference to the borrower
        self._dropped: list[Any] = []  # any thread may drop a borrower, so it only leaves a note here

    def holes(self) -> list[tuple[int, int]]:
        while self._dropped:
            self.add(*self._lent.pop(self._dropped.pop()))
        return self._holes

    def add(self, start: int, end: int) -> None:
        holes, i = self._holes, bisect(self._holes, (start, end))
        if i < len(holes) and holes[i][0] == end:
            end = holes.pop(i)[1]
        if i and holes[i - 1][1] == start:
            i -= 1
            start = holes.pop(i)[0]
        holes.insert(i, (start, end))

    def lend(self, borrower: object, size: int) -> int | None:
        """The start of the first range that is large enough, if there is one."""
        for i, (start, end) in enumerate(self.holes()):
            if end - start >= size:
                self._holes[i : i + 1] = [(start + size, end)] if end - start > size else []
                self._lent[weakref.ref(borrower, self._dropped.append)] = start, start + size
                return start
        return None
