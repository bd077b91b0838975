"""Sees that what is offloaded from a CPU really leaves its memory.

glibc keeps freed blocks, which later sizes may not fit, and together they would set the peak. Giving them back costs a
page fault for each page that is used again: after every sweep, that was a fifth of ResNet-50's step. So it is done only
when the process has grown by more than a sweep needs.
"""

import ctypes
import sys

from torch import Tensor

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_WORKING_SET = 12  # times the largest micro-batch that has moved: a bottleneck's backward holds ten, and leaves gaps
_LEAST = 32 * 2**20  # bytes, the largest block that glibc keeps


class Heap:
    def __init__(self) -> None:
        import psutil

        self._process, self._slack = psutil.Process(), _LEAST
        self._floor = self._process.memory_info().rss

    def note(self, moving: Tensor) -> None:
        if _trim is not None and moving.is_cpu and moving.nbytes > _LEAST / 128:
            self._slack = max(self._slack, _WORKING_SET * moving.nbytes)
            if self._process.memory_info().rss > self._floor + self._slack:
                _trim(0)
                self._floor = self._process.memory_info().rss
