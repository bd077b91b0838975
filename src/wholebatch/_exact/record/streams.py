"""Keeps deferred work in order with the user's own CUDA streams.

An operator runs later, on whichever stream is current then, and so outside the waits that the user has put around it.
On the default stream alone that is harmless. Once another is involved, the host waits for the device before and after.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from wholebatch._torch.allocator import on_default_stream


def side_stream(device: torch.device) -> Any:
    """The current stream, unless it is the default one."""
    return None if device.type != "cuda" or on_default_stream(device) else torch.cuda.current_stream(device)


class Streams:
    def __init__(self) -> None:
        self._devices: dict[torch.device, set[Any]] = {}  # each with the side streams that the step has used

    def note(self, device: torch.device) -> bool:
        """Returns whether the current stream is a side one."""
        if (used := self._devices.get(device)) is None:
            if device.type != "cuda":
                return False
            used = self._devices[device] = set()
        if on_default_stream(device):
            return False
        used.add(torch.cuda.current_stream(device))
        return True

    @property
    def have_been_several(self) -> bool:
        return any(self._devices.values())

    @property
    def are_several(self) -> bool:
        return any(self.note(device) or used for device, used in self._devices.items())

    def distrust(self, device: torch.device) -> None:
        """The user has memory there that some stream which we cannot see may use."""
        self._devices.setdefault(device, set()).add(torch.cuda.default_stream(device))

    def wait(self, results: Iterable[Tensor] = ()) -> None:
        """The user takes `results` for the work of the stream that asked for them, and frees them accordingly."""
        for device, used in self._devices.items():
            if self.note(device) or used:
                torch.cuda.synchronize(device)
                for tensor in (tensor for tensor in results if tensor.device == device):
                    for stream in {*used, torch.cuda.default_stream(device)}:
                        tensor.record_stream(stream)
