"""Measures one part of one row of the `gpu` section, and prints it as JSON. gpu.py starts it under nullgpu/run."""

import collections
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial

import psutil
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from gpu_cases import DIVISORS, PUBLISHED, ROWS, VARIED
from gpu_language import by_hand, tiles
from nullgpu.measure import MIB, Peaks, measured
from nullgpu.training import Training

KEPT = "step_ms", "host_ms", "device_ms", "launches", "waits", "allocated_mib", "reserved_mib", "warm_reserved_mib"


class Comparison:
    """A row's training step, and stock's figures for it in this process."""

    def __init__(self, key):
        self.row = row = ROWS[key]
        self.training = Training(row.model, row.batch, row.size)
        self.model = self.training.model
        self.stock = self._figures()
        self.plenty = 2 * self.stock["reserved_mib"] * MIB  # a budget that the whole step fits in

    def _figures(self, **how):
        found = measured(self.model, partial(self.training.step, **how))
        if found["unpriced"]:
            raise RuntimeError(f"{found['unpriced']} launches have no price, so the projection would be too quick.")
        return {key: found[key] for key in KEPT}

    def beside_stock(self, **how):
        """The figures of `Training.step(**how)`, with its time and reserved memory as multiples of stock's."""
        try:
            found = self._figures(**how)
        except wb.WholebatchError as error:
            return {"refused": str(error)}
        return found | {
            "time": round(found["step_ms"] / self.stock["step_ms"], 3),
            "memory": round(found["reserved_mib"] / self.stock["reserved_mib"], 3),
        }


def exact(key):
    comparison = Comparison(key)
    found = {"stock": comparison.stock, "fits": comparison.beside_stock(memory=comparison.plenty)}
    for divisor in DIVISORS:
        budget = comparison.stock["allocated_mib"] // divisor
        found[f"1/{divisor}"] = {"budget_mib": budget, **comparison.beside_stock(memory=budget * MIB)}
    if comparison.row.model == "resnet50":
        wb.convert(comparison.model)
        found["converted"] = comparison.beside_stock()
    return found


def checkpointed(key):
    def recomputed(forward, x):
        # A dense block goes on appending to the list that it gives its layers.
        return checkpoint(forward, list(x) if isinstance(x, list) else x, use_reentrant=False)

    comparison = Comparison(key)
    for module in comparison.model.modules():
        if type(module).__name__ in comparison.row.blocks:
            module.forward = partial(recomputed, module.forward)
    return {"stock": comparison.stock, **comparison.beside_stock()}


def compiled(key):
    comparison = Comparison(key)
    return comparison.beside_stock(forward=torch.compile(comparison.model))


def compiled_fits(key):
    comparison = Comparison(key)
    return comparison.beside_stock(forward=torch.compile(comparison.model), memory=comparison.plenty)


def first(key):
    """The CPU seconds, with the compilers', that a first step in 1/4 of the memory takes beyond a stock step's."""

    def seconds(*args):
        start = sum(os.times()[:4])
        training.step(*args)
        return sum(os.times()[:4]) - start

    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TRITON_CACHE_DIR=empty, TORCHINDUCTOR_CACHE_DIR=empty, XDG_CACHE_HOME=empty)
        row = ROWS[key]
        training = Training(row.model, row.batch, row.size)
        peaks = Peaks(training.model)
        stock = seconds()
        return {"extra_s": round(seconds(peaks.allocated // 4) - stock, 1)}


def varied(key):
    """The host's time for steps that take turns, over its time for the same steps when each is repeated."""
    case, training = VARIED[key], Training("resnet50", 64)
    peaks = Peaks(training.model)
    training.step()
    budget, scale = peaks.allocated // 4, 1.0
    training.model.layer2.register_forward_hook(lambda module, args, output: output * scale)
    batches = {shape: training.make_batch(*shape) for shape in case.shapes}

    def timed(shapes, changing):
        nonlocal scale
        times = collections.defaultdict(list)
        for shape in shapes:
            scale *= 0.999 if changing else 1
            start = time.process_time()
            training.step(budget, batch=batches[shape])
            times[shape].append(time.process_time() - start)
        return times

    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    timed(case.shapes * 3, case.scalar)  # from here on every shape is known
    before = resident()
    in_turn = timed(itertools.islice(itertools.cycle(case.shapes), case.steps), case.scalar)
    growth = resident() - before
    steady = {shape: timed([shape] * 7, False)[shape][2:] for shape in batches}
    ours, base = (sum(map(statistics.median, times.values())) for times in (in_turn, steady))
    return {"host": round(ours / base, 2), "growth_mib": round(growth / MIB, 1)}


def published(_):
    """Images a second for timm's models, as its benchmark runs them: float16 autocast and channels-last."""
    import timm

    def projected(name, card, training, batch):
        model = timm.create_model(name).train(training).to("cuda", memory_format=torch.channels_last)
        x = torch.empty(batch, 3, 224, 224, device="cuda", memory_format=torch.channels_last)
        labels = torch.zeros(batch, dtype=torch.long, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

        def step():
            with torch.set_grad_enabled(training), torch.autocast("cuda", torch.float16):
                output = model(x)
            if training:
                F.cross_entropy(output, labels).backward()
                optimizer.step()
                optimizer.zero_grad()

        return round(1e3 * batch / measured(model, step, card, warm=2)["step_ms"])

    return {
        name: {"training": projected(name, "3090", True, read.batch), "inference": projected(name, "4090", False, 512)}
        for name, read in PUBLISHED.items()
    }


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (exact, checkpointed, compiled, compiled_fits, first, varied, published, by_hand, tiles)
    }
    print(json.dumps(parts[sys.argv[1]](sys.argv[2])))
