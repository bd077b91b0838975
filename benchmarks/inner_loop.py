"""What Python costs for each operator on each micro-batch of a split step, on tensors too small to cost anything."""

import statistics
import time
from collections import defaultdict
from unittest import mock

import torch

import wholebatch as wb
from recording import chain
from timing import table
from wholebatch._exact.lower.program import Run
from wholebatch._exact.run import instructions


def report(device):
    whole, inside = defaultdict(list), defaultdict(list)

    def timed(function, times, position):
        def run(*args):
            start = time.perf_counter()
            result = function(*args)
            times[args[position].call.name].append(1e6 * (time.perf_counter() - start))
            return result

        return run

    wb.set_backend("portable")
    model, x = wb.Exact(chain(10).to(device), 1, memory="1GiB"), torch.randn(64, 3, 4, 4, device=device)
    model(x).sum().backward()
    with (
        mock.patch.dict(instructions._HANDLERS, {Run: timed(instructions.Loop._run, whole, 1)}),
        mock.patch.object(instructions, "invoke", timed(instructions.invoke, inside, 0)),
    ):
        for _ in range(5):
            model(x).sum().backward()
    wb.set_backend("auto")
    rows = []
    for name in (name for name, times in whole.items() if len(times) >= 5 * 9 * len(x)):
        around = statistics.median(a - b for a, b in zip(whole[name], inside[name], strict=True))
        rows.append([f"`{name}`", f"{statistics.median(inside[name]):.0f}", f"{around:.0f}"])
    return table(["operator", "its own calls, µs", "the loop around it, µs"], rows)
