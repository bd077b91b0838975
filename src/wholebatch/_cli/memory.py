"""Measures the memory that a block of code adds at its peak."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import torch


def _status(key: str) -> int:
    found = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


class PeakMemory:
    """Afterwards, `added` is in bytes: allocated on a GPU, resident on Linux, and None where it cannot be measured."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self.added: int | None = None
        self._before: int | None = None

    def __enter__(self) -> PeakMemory:
        with suppress(OSError, AttributeError, RuntimeError):  # no /proc, or a device that keeps no such figures
            if self._device.type == "cpu":
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                self._before = _status("VmRSS")
            else:
                self._module.reset_peak_memory_stats(self._device)
                self._before = self._module.memory_allocated(self._device)
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            peak = _status("VmHWM") if self._device.type == "cpu" else self._module.max_memory_allocated(self._device)
            self.added = max(peak - self._before, 0)
