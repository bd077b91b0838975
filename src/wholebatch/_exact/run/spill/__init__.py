"""Where micro-batches of activations and gradients wait, off the device: in host memory, or in a file.

Every copy is only started. Whoever starts one must keep it, and call its `wait` before using or freeing either end.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from wholebatch._exact.run.spill.disk import File
from wholebatch._exact.run.spill.host import Arena


class Copy(Protocol):
    def wait(self) -> None:
        """Puts what follows after the copy. Between a GPU and host memory, it is the GPU that waits."""


class Waiting(Copy, Protocol):
    """A spilled tensor, and the copy that takes it there. Its room is given back when this is dropped."""

    def copy_to(self, place: Tensor, length: int, first: int) -> Copy:
        """Reading it as rows of that `length`, fills each row of `place` from column `first` on."""


class Spill:
    def __init__(self, directory: str | None, arenas: dict[torch.device, Arena]) -> None:
        """`arenas` outlast the block, because pinning memory takes far longer than filling it."""
        self.directory, self._arenas = directory, arenas
        self._file: Callable[[], File | None] = lambda: None  # weak: it lasts only while something waits in it

    def _arena(self, device: torch.device) -> Arena:
        return self._arenas.get(device) or self._arenas.setdefault(device, Arena(device))

    def reserve(self, device: torch.device, nbytes: int) -> None:
        """A plan is about to spill up to that much more."""
        if self.directory is None:
            self._arena(device).reserve(nbytes)

    def put(self, flat: Tensor) -> Waiting:
        """Starts to copy a one-dimensional tensor."""
        if self.directory is None:
            return self._arena(flat.device).put(flat)
        file = self._file()
        if file is None:
            file = File(self.directory)
            self._file = weakref.ref(file)
        return file.put(flat)

    def end_sweep(self) -> None:
        if file := self._file():
            file.tidy()
