"""Side-by-side timing, and tables of the results."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

# glibc otherwise returns large blocks to the system on every call, and page faults swamp the timings.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**31 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def interleaved(runs, device, rounds=15, calls=None):
    """Seconds per call of each of `runs`, once per round. They take turns, so that a slow spell hits all alike."""

    def timed(run, calls, warm):
        if warm:
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / calls

    slowest = max(timed(run, 1, warm=True) for run in runs.values())
    calls = calls or max(1, round(0.02 / slowest))
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(timed(run, calls, warm=calls > 1 or slowest < 0.2))
    return times


def isolated(function, *args, environment=None):
    """Calls `function` in a new process, with the allocator at its defaults but for `environment`."""
    defaults = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, defaults | (environment or {}), clear=True), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def speed(times, name, baseline):
    """The quartiles of `name`'s speed as a multiple of `baseline`'s, taken round by round."""
    ratios = [b / t for t, b in zip(times[name], times[baseline], strict=True)]
    return statistics.quantiles(ratios, n=4, method="exclusive" if len(ratios) > 4 else "inclusive")


def with_spread(quartiles):
    return "{1:.2f} ({0:.2f} to {2:.2f})".format(*quartiles)


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
