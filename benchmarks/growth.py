"""How time and memory grow at ten times the batch, the number of micro-batches and the depth."""

import statistics
import tempfile

import torch
from torch import nn

from steps import stepper
from timing import interleaved, isolated, table
from wholebatch._cli.memory import PeakMemory

# Batch, micro-batch and depth.
CASES = {"base": (20, 10, 3), "batch": (200, 10, 3), "micro-batches": (20, 1, 3), "depth": (20, 10, 30)}
METHODS = ["unsplit", "accumulate", "Exact"]


def make_step(method, case, device, folder):
    batch, microbatch, depth = CASES[case]
    layers = [part for _ in range(depth) for part in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(device)
    return stepper(model, torch.randn(batch, 16, 64, 64, device=device), method, microbatch, folder)


def memory(*arguments):
    step = make_step(*arguments)
    with PeakMemory(arguments[2]) as peak:
        step()
    return peak.added


def report(device):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for method in METHODS:
            times = interleaved({case: make_step(method, case, device, folder) for case in CASES}, device, rounds=3)
            base, *seconds = map(statistics.median, times.values())
            rows.append([method, "time", f"{base * 1e3:.0f} ms", *(f"×{s / base:.1f}" for s in seconds)])
            base, *sizes = (isolated(memory, method, case, device, folder) for case in CASES)
            rows.append([method, "memory", f"{base / 2**20:.0f} MiB", *(f"×{size / base:.1f}" for size in sizes)])
    return table(["step", "", "base", *(f"10 × the {case}" for case in list(CASES)[1:])], rows)
