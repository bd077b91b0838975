"""A ResNet-50 step under `Exact`, against the unsplit step and the other ways of saving memory."""

import statistics
import tempfile

import torch
import torchvision

from steps import stepper
from timing import interleaved, speed, table, with_spread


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
    return table(["step", "seconds", "speed"], rows)
