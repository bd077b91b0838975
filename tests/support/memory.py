"""Measures a step's peak memory by counting bytes, on any device."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from support import emulator


@contextlib.contextmanager
def metered(device):
    """Afterwards, `peak` has the most bytes that were added. On the CPU that includes the kernels' own workspace."""
    if device.type == "cuda":
        if not emulator.is_installed():
            pytest.skip("a real GPU adds cuDNN's workspace, and does not count the bytes on its bus")
        with emulator.metered() as meter:
            yield meter
        return
    meter = SimpleNamespace(peak=0, to_host=0, to_device=0)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield meter
    held = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            meter.peak = max(meter.peak, held)
