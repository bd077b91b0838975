"""A ResNet-50 step under `Exact`, against the unsplit step and the other ways of saving memory."""

import statistics
import tempfile
import time

import torch
import torchvision

import wholebatch as wb
from steps import stepper
from timing import interleaved, speed, table, with_spread


def capture_time(model, x):
    """The first call's time less the second's, on input so small that little else takes any."""
    exact, times = wb.Exact(model, 8), []
    for _ in range(2):
        start = time.perf_counter()
        exact(x[..., :8, :8])
        times.append(time.perf_counter() - start)
    return times[0] - times[1]


def report(device):
    model, x = torchvision.models.resnet50().to(device), torch.randn(16, 3, 224, 224, device=device)
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: stepper(model, x, name) for name in ("unsplit", "plain accumulation", "every block checkpointed")}
        runs["`Exact`, host spill"] = stepper(model, x, "Exact")
        runs["`Exact`, disk spill"] = stepper(model, x, "Exact", spill=folder)
        times = interleaved(runs, device, rounds=5)
    rows = [
        [name, f"{statistics.median(times[name]):.2f}", with_spread(speed(times, name, "unsplit"))] for name in runs
    ]
    text = table(["step", "seconds", "speed"], rows)
    return f"{text}\n\nCapture adds {capture_time(model, x):.1f} s to the first call with each new shape."
