"""Side-by-side timing, and tables of the results."""

import statistics
import time

import torch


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


def speed(times, name, baseline):
    """The quartiles of `name`'s speed as a multiple of `baseline`'s, taken round by round."""
    return statistics.quantiles([b / t for t, b in zip(times[name], times[baseline], strict=True)], n=4)


def with_spread(quartiles):
    return "{1:.2f} ({0:.2f} to {2:.2f})".format(*quartiles)


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
