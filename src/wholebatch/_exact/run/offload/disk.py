"""Offloads to a file. One thread does all the reading and writing, in the order in which it was asked for."""

from __future__ import annotations

import ctypes
import os
import queue
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.plan.budget import free_on_host
from wholebatch._exact.run.offload.extents import Extents
from wholebatch._exact.run.offload.heap import Heap
from wholebatch._exact.run.offload.lanes import lanes_of
from wholebatch._torch.storage import address_to_read

Job = Future[OSError | None]


def free_in(directory: str, of_the_host: float) -> int:
    """The bytes that a file could take there, or where it would be made. A `tmpfs` takes them from memory."""
    import psutil

    path = Path(directory).resolve()
    path = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    mounts = [x for x in psutil.disk_partitions(all=True) if path.is_relative_to(x.mountpoint)]
    in_memory = mounts and max(mounts, key=lambda x: len(x.mountpoint)).fstype in ("tmpfs", "ramfs")
    return int(min(shutil.disk_usage(path).free, of_the_host * free_on_host() if in_memory else sys.maxsize))


class File:
    """One file with no name, so no other user can open it and the system removes it however the process ends."""

    def __init__(self, directory: str) -> None:
        self._directory, self._extents = directory, Extents()
        self._extents.add(0, sys.maxsize)
        self.size, self.heap = 0, Heap()
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            self.worker = _Worker(tempfile.TemporaryFile(buffering=0, prefix="wholebatch-", dir=directory))  # noqa: SIM115
        except OSError as error:
            raise self.failure(error) from error
        weakref.finalize(self, self.worker.close, os.getpid())

    def put(self, flat: Tensor) -> _InFile:
        waiting, out = _InFile(), lanes_of(flat.device)[0]
        start = self._extents.lend(waiting, flat.nbytes)
        assert start is not None
        self.size = max(self.size, start + flat.nbytes)
        self.heap.note(flat)
        written = self.worker.submit(_Worker.write, start, flat.cpu() if out.stream is None else flat, out.now())
        waiting.file, waiting.start, waiting.written = self, start, written
        return waiting

    def tidy(self) -> None:
        """Gives back the end of the file, if nothing waits there."""
        if (needed := self._extents.holes()[-1][0]) < self.size:
            self.size = needed
            self.worker.submit(_Worker.truncate, needed)

    def finish(self, job: Job) -> None:
        if (error := job.result()) is not None:
            raise self.failure(error) from error

    def failure(self, error: OSError) -> WholebatchError:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror or error
        return WholebatchError(
            f"wholebatch cannot spill to {self._directory!r} ({reason}; {self.size / 2**20:.1f} MiB needed so far). "
            "Choose a writable directory with enough space, or pass spill=None to use host memory."
        )


class _InFile:
    __slots__ = ("__weakref__", "file", "start", "written")
    file: File
    start: int
    written: Job

    def wait(self) -> None:
        self.file.finish(self.written)

    def copy_to(self, place: Tensor, length: int, first: int) -> _Read:
        back, size = lanes_of(place.device)[1], place.itemsize
        target = place if place.is_cpu or back.stream is not None else torch.empty_like(place, device="cpu")
        self.file.heap.note(place)
        job = self.file.worker.submit(_Worker.read, self.start + first * size, length * size, target, back.now())
        return _Read(self, job, place, target)


class _Read:
    def __init__(self, source: _InFile, job: Job, place: Tensor, target: Tensor) -> None:
        self._source, self._job, self._place, self._target = source, job, place, target

    def wait(self) -> None:
        self._source.wait()  # a write that failed leaves zeros to be read
        self._source.file.finish(self._job)
        if self._target is not self._place:
            self._place.copy_(self._target)


class _Worker:
    """It does not hold the `File`, which can therefore end the moment that its last tensor is dropped."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy = threading.RLock()
        # An executor would refuse work from a thread that trains on after the main one has returned.
        threading.Thread(target=self._serve, name="wholebatch-offload", daemon=True).start()

    def submit(self, job: Callable[..., None], *arguments: Any) -> Job:
        self._jobs.put((future := Job(), job, [arguments]))
        return future

    def _serve(self) -> None:
        for future, job, arguments in iter(self._jobs.get, None):
            try:
                future.set_result(self._run(job, arguments))
            except Exception as error:
                future.set_exception(error)

    def _run(self, job: Callable[..., None], arguments: list[Any]) -> OSError | None:
        """It lets go of the job's tensors before anyone hears that it has ended. A traceback would hold them."""
        try:
            with self._busy, torch.inference_mode():
                job(self, *arguments.pop())
        except OSError as error:
            return error.with_traceback(None)
        return None

    def write(self, start: int, flat: Tensor, ready: Any) -> None:
        if not flat.is_cpu:
            source, flat = flat, torch.empty_like(flat, device="cpu")
            lanes_of(source.device)[0].copy_aside(flat, source, ready)
        self._move(self._file.write, start, address_to_read(flat), flat.nbytes)

    def read(self, start: int, stride: int, place: Tensor, ready: Any) -> None:
        """Each row of `place` is `stride` bytes after the last."""
        host = place if place.is_cpu else torch.empty(place.shape, dtype=place.dtype, device="cpu")
        whole = host.is_contiguous() and host.shape[1] * host.itemsize == stride
        for index, row in enumerate([host] if whole else host.unbind()):
            self._move(self._file.readinto, start + index * stride, row.data_ptr(), row.nbytes)
        if host is not place:
            lanes_of(place.device)[1].copy_aside(place, host, ready)

    def _move(self, call: Callable[[memoryview], int], start: int, address: int, nbytes: int) -> None:
        rest = memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
        self._file.seek(start)
        while rest:
            if not (moved := call(rest)):
                raise OSError("the spill file is shorter than what was written to it")
            rest = rest[moved:]

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def close(self, owner: int) -> None:
        if os.getpid() == owner:  # a DataLoader worker forked meanwhile holds the file open too
            self._jobs.put(None)
            with self._busy:  # any job that is left then fails, and nobody waits for it
                self._file.truncate(0)
                self._file.close()
        self._file.close()
