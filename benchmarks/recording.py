"""What a step costs the host before any operator runs: recording it, and planning it at several depths."""

import statistics
import time
from collections import Counter
from unittest import mock

import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wholebatch as wb
from timing import table
from wholebatch._cli.plan.steps import step_of
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.record import pending, updates
from wholebatch._tools.planning.rehearsal import Rehearsal

ROUNDS = 5


def timed(function, spent, key):
    def run(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent[key] += time.perf_counter() - start

    return run


def one_step(model, x):
    """Milliseconds of recording."""
    spent = Counter()
    model.zero_grad()
    with (
        mock.patch.object(pending, "compute", timed(pending.compute, spent, "running")),
        mock.patch.object(updates, "make", timed(updates.make, spent, "running")),
    ):
        timed(lambda: wb.Exact(model, 2)(x).sum().backward(), spent, "all")()
    return 1e3 * (spent["all"] - spent["running"])


def planning(model, shape, device):
    """Seconds, for forward and backward together at an eighth of the memory, and to find the least budget."""
    spent, step = Counter(), Rehearsal(step_of(model.to(device), shape, None), None)
    graphs.clear()
    timed(step.within, spent, "plan")(step.unsplit_bytes // 8)
    timed(step.least_bytes, spent, "least")()
    return spent["plan"], spent["least"]


def floor(model, x):
    class PassOn(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return timed(func, spent, "running")(*args, **kwargs or {})

    spent = Counter()
    model.zero_grad()
    with PassOn():
        timed(lambda: model(x).sum().backward(), spent, "all")()
    return 1e3 * (spent["all"] - spent["running"])


def chain(depth):
    return nn.Sequential(
        *(part for _ in range(depth) for part in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU())),
        nn.AdaptiveAvgPool2d(1),
    )


def report(device):
    models = {"ResNet-50": torchvision.models.resnet50(), **{f"a chain of {n:,}": chain(n) for n in (10, 100, 1000)}}
    x, rows = torch.randn(4, 3, 32, 32, device=device), []
    for name, model in models.items():
        one_step(model.to(device), x)
        rounds = [(one_step(model, x), floor(model, x)) for _ in range(ROUNDS)]
        recording, least = map(statistics.median, zip(*rounds, strict=True))
        seconds = planning(model, (64, 3, 224, 224), device)
        rows.append(
            [name, f"{recording:,.0f}", f"{least:,.0f}", f"{recording / least:.1f}", *(f"{s:.2f}" for s in seconds)]
        )
    return table(["model", "recording, ms", "floor, ms", "times the floor", "a plan, s", "the least budget, s"], rows)
