"""Where the pieces of activations and gradients wait: in host memory, or in a file."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import weakref
from bisect import bisect
from collections.abc import Hashable
from typing import IO, NamedTuple, Protocol

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Spill(Protocol):
    def put(self, key: Hashable, tensor: Tensor) -> None:
        """Keeps `tensor`, which nobody may write to afterwards."""

    def get(self, key: Hashable, *, last: bool) -> Tensor | None:
        """The tensor, on its own device, or None if there is none. With `last`, it is forgotten."""

    def end_stage(self) -> None: ...

    def close(self) -> None: ...


def axis_order(tensor: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    strides = tensor.stride()
    if tensor.is_contiguous() or 0 in strides:
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


class Host:
    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Tensor, torch.device]] = {}

    def put(self, key: Hashable, tensor: Tensor) -> None:
        device = tensor.device
        if tensor.is_cuda:  # pinned, so that the host need not wait: the stream orders the copies out and back
            tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
        self._held[key] = tensor.cpu(), device

    def get(self, key: Hashable, *, last: bool) -> Tensor | None:
        found = self._held.pop(key, None) if last else self._held.get(key)
        return None if found is None else found[0].to(found[1], non_blocking=found[1].type == "cuda")

    def end_stage(self) -> None:
        pass

    def close(self) -> None:
        self._held.clear()


class _Extent(NamedTuple):
    start: int
    size: int
    shape: torch.Size
    order: list[int]
    dtype: torch.dtype
    device: torch.device


class Disk:
    """One file with no name, so no other user can open it and the system removes it however the process ends."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._extents: dict[Hashable, _Extent] = {}
        self._holes: list[tuple[int, int]] = []  # (start, end), in order
        self._end = self._moved = 0
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="wholebatch-", dir=directory)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        self._finalizer = weakref.finalize(self, _discard, self._file, os.getpid())

    def end_stage(self) -> None:
        """glibc keeps freed blocks, which the next stage's sizes may not fit. Together they would set the peak.

        Giving them back costs page faults, so it is done only where the host is the device.
        """
        if _trim is not None and self._moved > 2**25:
            self._moved = 0
            _trim(0)

    def close(self) -> None:
        self._finalizer()

    def put(self, key: Hashable, tensor: Tensor) -> None:
        order = axis_order(tensor)
        data = tensor.resolve_conj().resolve_neg().permute(order).contiguous().cpu()
        start = self._allocate(data.nbytes)
        self._transfer(start, data, write=True)
        self._moved += data.nbytes if tensor.is_cpu else 0
        self._extents[key] = _Extent(start, data.nbytes, tensor.shape, order, tensor.dtype, tensor.device)

    def get(self, key: Hashable, *, last: bool) -> Tensor | None:
        extent = self._extents.pop(key, None) if last else self._extents.get(key)
        if extent is None:
            return None
        tensor = torch.empty_permuted(extent.shape, extent.order, dtype=extent.dtype, device="cpu")
        self._transfer(extent.start, tensor, write=False)
        self._moved += extent.size if extent.device.type == "cpu" else 0
        if last:
            self._free(extent.start, extent.start + extent.size)
        return tensor.to(extent.device)

    def _transfer(self, start: int, dense: Tensor, *, write: bool) -> None:
        rest = memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())).cast("B")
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
        self._end += size
        return self._end - size

    def _free(self, start: int, end: int) -> None:
        if start == end:
            return
        holes, i = self._holes, bisect(self._holes, (start, end))
        if i < len(holes) and holes[i][0] == end:
            end = holes.pop(i)[1]
        if i and holes[i - 1][1] == start:
            i -= 1
            start = holes.pop(i)[0]
        if end == self._end:
            self._end = start
            self._file.truncate(start)
        else:
            holes.insert(i, (start, end))

    def _failure(self, error: OSError) -> WholebatchError:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror or error
        return WholebatchError(
            f"Exact cannot spill to {self._directory!r} ({reason}; {self._end / 2**20:.1f} MiB needed so far). "
            "Choose a writable directory with enough space, or pass spill=None to use host memory."
        )


def _discard(file: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a DataLoader worker forked meanwhile holds the file open too
        file.truncate(0)
    file.close()
