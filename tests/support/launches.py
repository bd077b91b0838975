"""Counts what would be launched on a GPU, on any device: ATen operators, collectives and Triton kernels."""

import contextlib
import sys
from collections import Counter
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from support import emulator
from support.oracle import VIEWS

_FREE = VIEWS | {"empty", "empty_like", "new_empty", "empty_strided", "as_strided", "contiguous", "expand"}


def launches(run):
    """By name. It leaves out what gloo's threads do, and what Triton's interpreter does to run a kernel."""
    passes = sys.modules.get("wholebatch._kernels.triton_passes") or mock.Mock()
    launch = passes._launch

    def named(kernel, *args, **kwargs):
        with record_function(f"triton::{kernel.fn.__name__}"):
            launch(kernel, *args, **kwargs)

    with (
        mock.patch.object(passes, "_launch", named),
        profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording,
    ):
        run()
    events, found = recording.events(), Counter()
    elsewhere = {event.thread for event in events if event.name.startswith("gloo:")}
    ours = {event.thread for event in events if event.name.startswith(("c10d::", "autograd::", "triton::"))}
    for event in events:
        space, _, name = event.name.partition("::")
        parent = event.cpu_parent
        while parent is not None and not parent.name.startswith(("aten::", "triton::", "c10d::")):
            parent = parent.cpu_parent
        copies = any(child.name in ("aten::_to_copy", "aten::clone") for child in event.cpu_children)
        if parent is None and (event.thread in ours or not elsewhere):
            if space == "c10d":
                found["collective"] += 1
            elif space == "triton" or (space == "aten" and (name not in _FREE or copies)):
                found[name] += 1
    return found


@contextlib.contextmanager
def never_waiting():
    """Fails if the host waits for the GPU, real or emulated."""
    if emulator.is_installed():
        with emulator.metered() as meter:
            yield
        assert meter.waits == 0
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
