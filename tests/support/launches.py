"""Counts what would be launched on a GPU, on any device: ATen operators, collectives and Triton kernels."""

import contextlib
import gc
import sys
from collections import Counter
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from support import emulator
from support.oracle import VIEWS

_FREE = VIEWS | {"empty", "empty_like", "new_empty", "empty_strided", "as_strided", "contiguous", "expand"}


@contextlib.contextmanager
def _triton_named():
    """Puts each Triton launch in the profile. The checks before a first use are on a thread that it does not see."""
    module = sys.modules.get("wholebatch._kernels.fused.launch")
    if module is None:
        yield
        return
    if module.INTERPRETED:
        owner, method, name_of = module, "interpret", lambda function, *_: function.fn.__name__
    else:
        owner, method = module.triton.runtime.driver.active.launcher_cls, "__call__"
        binaries = [x for x in gc.get_objects() if type(x) is module.triton.compiler.CompiledKernel]
        names = {binary.function: binary.name for binary in binaries}
        name_of = lambda *args: names.get(args[5], "compiled meanwhile")  # noqa: E731
    launch = getattr(owner, method)

    def named(*args):
        with record_function(f"triton::{name_of(*args)}"):
            launch(*args)

    with mock.patch.object(owner, method, named):
        yield


def launches(run):
    """By name. It leaves out what gloo's threads do, and what Triton's interpreter does to run a kernel."""
    with _triton_named(), profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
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
