"""Counts the bytes of tensors for as long as they live."""

from __future__ import annotations

import weakref
from typing import Any


class Token:
    """Hung on a storage, and freed with it."""

    __slots__ = ("__weakref__", "shared")
    shared: Token  # the same for the memory, which snapshots of the storage keep


class Tally:
    """No Python runs as an owner is freed, where it would swallow a Ctrl-C. The count catches up when it is read."""

    def __init__(self, allowance: int) -> None:
        self._allowance = allowance  # bytes of parameter gradients that do not count
        self._sizes: dict[weakref.ref[Any], tuple[int, bool]] = {}
        self._gone: list[weakref.ref[Any]] = []
        self._note_gone, self._totals = self._gone.append, [0, 0]

    def add(self, owner: object, nbytes: int, gradient: bool = False) -> weakref.ref[Any]:
        self._sizes[reference := weakref.ref(owner, self._note_gone)] = nbytes, gradient
        self._totals[gradient] += nbytes
        return reference

    def __contains__(self, owner: object) -> bool:
        return owner is not None and weakref.ref(owner) in self._sizes

    def total(self) -> int:
        while self._gone:
            nbytes, gradient = self._sizes.pop(self._gone.pop(), (0, False))
            self._totals[gradient] -= nbytes
        others, gradients = self._totals
        return others + gradients - self._allowance if gradients > self._allowance else others

    def allowance_left(self) -> int:
        self.total()
        return max(self._allowance - self._totals[1], 0)
