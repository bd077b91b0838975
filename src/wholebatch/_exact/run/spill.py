"""Where micro-batches of activations and gradients wait: in host memory, or in a file."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import weakref
from bisect import bisect
from collections.abc import Callable
from typing import IO, Any, Protocol

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Waiting(Protocol):
    """A spilled tensor. Its room is given back when this is dropped."""

    def copy_to(self, place: Tensor, length: int, first: int) -> None:
        """Reading it as rows of that `length`, fills each row of `place` from column `first` on."""


class Spill:
    def __init__(self, directory: str | None) -> None:
        self.directory = directory
        self._file: Callable[[], File | None] = lambda: None  # weak: it lasts only while something waits in it

    def put(self, flat: Tensor) -> Waiting:
        """Copies a one-dimensional tensor."""
        if self.directory is None:
            return _OnHost(flat)
        file = self._file()
        if file is None:
            file = File(self.directory)
            self._file = weakref.ref(file)
        return file.put(flat)

    def end_sweep(self) -> None:
        if file := self._file():
            file.tidy()


class _OnHost:
    __slots__ = ("_tensor",)

    def __init__(self, flat: Tensor) -> None:
        if flat.is_cuda:  # pinned, so that the host need not wait: the stream orders the copies out and back
            self._tensor = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat, non_blocking=True)
        else:
            self._tensor = flat.to("cpu", copy=True)

    def copy_to(self, place: Tensor, length: int, first: int) -> None:
        rows = self._tensor.view(-1, length)[:, first : first + place.shape[1]]
        if place.is_cuda and rows.is_contiguous():
            place.copy_(rows, non_blocking=True)
        else:  # the host itself reads it, so the copy out must have ended
            if place.is_cuda:
                torch.cuda.synchronize(place.device)
            place.copy_(rows)


class _InFile:
    __slots__ = ("__weakref__", "_file", "_start")

    def __init__(self, file: File, start: int) -> None:
        self._file, self._start = file, start

    def copy_to(self, place: Tensor, length: int, first: int) -> None:
        host = place if place.is_cpu else torch.empty(place.shape, dtype=place.dtype, device="cpu")
        rows = [host] if host.is_contiguous() and host.shape[1] == length else host.unbind()
        for index, row in enumerate(rows):
            self._file.transfer(self._start + (index * length + first) * row.itemsize, row, place.device, write=False)
        if host is not place:
            place.copy_(host)


class File:
    """One file with no name, so no other user can open it and the system removes it however the process ends."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._extents: dict[Any, tuple[int, int]] = {}  # (start, end), by a weak reference to what waits there
        self._dropped: list[Any] = []
        self._holes: list[tuple[int, int]] = []  # in order
        self.size = self._moved = 0
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="wholebatch-", dir=directory)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        weakref.finalize(self, _discard, self._file, os.getpid())

    def put(self, flat: Tensor) -> Waiting:
        self._reclaim()
        start = self._allocate(flat.nbytes)
        waiting = _InFile(self, start)
        self._extents[weakref.ref(waiting, self._dropped.append)] = start, start + flat.nbytes
        self.transfer(start, flat.cpu(), flat.device, write=True)
        return waiting

    def tidy(self) -> None:
        """glibc keeps freed blocks, which the next sweep's sizes may not fit. Together they would set the peak.

        Giving them back costs page faults, so it is done only where the host is the device.
        """
        self._reclaim()
        if _trim is not None and self._moved > 2**25:
            self._moved = 0
            _trim(0)

    def transfer(self, start: int, flat: Tensor, device: torch.device, *, write: bool) -> None:
        rest = memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")
        self._moved += flat.nbytes if device.type == "cpu" else 0
        try:
            self._file.seek(start)
            while rest:
                moved = self._file.write(rest) if write else self._file.readinto(rest)
                if not moved:
                    raise OSError("the spill file is shorter than what was written to it")
                rest = rest[moved:]
        except OSError as error:
            raise self._failure(error) from error

    def _allocate(self, size: int) -> int:
        for i, (start, end) in enumerate(self._holes):
            if end - start >= size:
                self._holes[i : i + 1] = [(start + size, end)] if end - start > size else []
                return start
        self.size += size
        return self.size - size

    def _reclaim(self) -> None:
        while self._dropped:
            self._free(*self._extents.pop(self._dropped.pop()))

    def _free(self, start: int, end: int) -> None:
        holes, i = self._holes, bisect(self._holes, (start, end))
        if i < len(holes) and holes[i][0] == end:
            end = holes.pop(i)[1]
        if i and holes[i - 1][1] == start:
            i -= 1
            start = holes.pop(i)[0]
        if end == self.size:
            self.size = start
            self._file.truncate(start)
        else:
            holes.insert(i, (start, end))

    def _failure(self, error: OSError) -> WholebatchError:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror or error
        return WholebatchError(
            f"wholebatch cannot spill to {self._directory!r} ({reason}; {self.size / 2**20:.1f} MiB needed so far). "
            "Choose a writable directory with enough space, or pass spill=None to use host memory."
        )


def _discard(file: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a DataLoader worker forked meanwhile holds the file open too
        file.truncate(0)
    file.close()
