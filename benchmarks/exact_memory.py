"""The memory that a ResNet-50 step adds, each case in a new process with the allocator at its defaults."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torchvision

from steps import stepper
from timing import table
from wholebatch._cli.memory import PeakMemory
from wholebatch._exact.run.spill import File

CASES = [
    ("unsplit", 64),
    ("every block checkpointed", 64),
    ("plain accumulation", 64),
    *(("Exact", n) for n in (16, 64, 160)),
]


def measure(method, batch, device):
    model, x = torchvision.models.resnet50().to(device), torch.randn(batch, 3, 224, 224, device=device)
    sizes, tidy = [0], File.tidy
    File.tidy = lambda file: (sizes.append(file.size), tidy(file))
    with tempfile.TemporaryDirectory() as folder:
        step = stepper(model, x, method, spill=folder)
        with PeakMemory(device) as peak:
            step()
    return peak.added, max(sizes)


def isolated(function, *args):
    defaults = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, defaults, clear=True), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def report(device):
    results = [isolated(measure, method, batch, device) for method, batch in CASES]
    rows = [
        [
            method,
            batch,
            f"{added / 2**20:,.0f}",
            f"1/{results[0][0] / added:.1f}",
            f"{disk / 2**30:.2f}" if disk else "",
        ]
        for (method, batch), (added, disk) in zip(CASES, results, strict=True)
    ]
    return table(["step", "batch", "added, MiB", "of unsplit at 64", "spilled, GiB"], rows)
