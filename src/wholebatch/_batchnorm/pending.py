"""The moments that wait for a layer's next update, and the windows and pauses that decide which do."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from wholebatch._kernels.moments import pile


@dataclass(eq=False)
class Opening:
    """One opening of an accumulation window, which all its layers look at.

    A window opens and closes by a single assignment to `is_open`, and layers hold this weakly. So wherever Ctrl-C
    falls, no layer is left pooling for a window that nobody will close.
    """

    is_open: bool = False
    check: Callable[[], None] | None = None  # closes the window if its owner has gone


class Pending:
    def __init__(self) -> None:
        self._pieces: list[Tensor] = []
        self.count = 0  # of forwards. It is up to date once `in_window` has been asked
        self.paused = 0  # by so many blocks
        self._opening: weakref.ref[Opening] | None = None
        self._target: Tensor | None = None  # the running mean that the open window is pooling for
        self.lock = threading.RLock()

    def join(self, opening: Opening, target: Tensor | None) -> None:
        """Pools for the buffer `target` until `opening` closes. What is pending then is discarded."""
        self._target, self._opening = target, weakref.ref(opening)

    def in_window(self) -> bool:
        if self._opening is None:
            return False
        opening = self._opening()
        if opening is not None and opening.check is not None:
            opening.check()
        if opening is None or not opening.is_open:
            with self.lock:
                self._pieces, self.count, self._target, self._opening = [], 0, None, None
        return self._opening is not None

    def pools_for(self, mean: Tensor | None) -> bool:
        return mean is self._target

    def claim(self, mean: Tensor) -> bool:
        """Makes `mean` the buffer to pool for, unless there is one already."""
        if self._target is None:
            self._target = mean
        return self.pools_for(mean)

    def buffers_replaced(self) -> None:
        self._target = None

    @contextmanager
    def pause(self) -> Iterator[None]:
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    def forwards(self) -> int:
        self.in_window()
        return self.count

    def pieces(self) -> list[Tensor]:
        self.in_window()
        return self._pieces

    def add(self, moments: Tensor, due_at: int | None = None) -> list[Tensor]:
        """Adds one forward's moments. If `due_at` forwards then wait, hands them all over.

        Those are never stored, so Ctrl-C cannot leave them to join the next batch's.
        """
        with self.lock:
            pieces, forwards = pile(self._pieces, moments), self.count + 1
            due = due_at is not None and forwards >= due_at
            self._pieces, self.count = ([], 0) if due else (pieces, forwards)
        return pieces if due else []

    def take(self) -> list[Tensor]:
        """Hands over what is pending, and forgets it."""
        self.in_window()
        with self.lock:
            pieces, self._pieces, self.count = self._pieces, [], 0
        return pieces
