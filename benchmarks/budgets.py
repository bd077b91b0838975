"""What the benchmarks of `memory=` share: one process measures each contender's memory, and then times them in turn."""

import ctypes
import statistics
import time
from dataclasses import dataclass, field

import torch

import wholebatch as wb
from timing import speed, table, with_spread
from wholebatch._cli.memory import PeakMemory

# Freed blocks go straight back to the system, so that the resident size is what is in use.
EXACT_SIZES = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h


@dataclass
class Contender:
    name: str
    model: torch.nn.Module
    step: object
    explained: bool = False
    added: int = 0
    peak: int = 0  # beyond the parameter gradients
    report: object = None
    seconds: list = field(default_factory=list)

    def measure(self, device):
        self.model.zero_grad()
        with PeakMemory(device) as peak:
            self.step()
        self.added = peak.added
        self.peak = peak.added - sum(p.grad.nbytes for p in self.model.parameters() if p.grad is not None)
        self.report = wb.explain(self.model) if self.explained else None
        self.model.zero_grad()
        return self


def race(contenders, device, rounds):
    """With glibc told to keep what is freed, as for every other timing."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0), libc.mallopt(_TRIM_THRESHOLD, -1)
    contenders[0].step()  # the unsplit step grows the heap for all
    for _ in range(rounds):
        for contender in contenders:
            start = time.perf_counter()
            contender.step()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            contender.seconds.append(time.perf_counter() - start)
            contender.model.zero_grad()


def relative_speed(contender, unsplit):
    return speed({0: contender.seconds, 1: unsplit.seconds}, 0, 1)


def cells(contender, unsplit):
    report, mib = contender.report, 2**20
    return [
        contender.name,
        f"{contender.added / mib:,.0f}",
        f"{contender.peak / mib:,.0f}",
        "" if contender is unsplit else f"1/{unsplit.added / contender.peak:.1f}",
        f"{report.peak_bytes / mib:,.0f}" if report else "",
        f"{report.flops_ratio:.2f}" if report else "",
        f"{report.spilled_bytes / 2**30:.2f}" if report and report.spilled_bytes else "",
        f"{statistics.median(unsplit.seconds):.1f} s"
        if contender is unsplit
        else with_spread(relative_speed(contender, unsplit)),
    ]


def results(rows):
    memory = "added, MiB", "less gradients", "as a share", "`explain`"
    return table(["step", *memory, "arithmetic", "spilled, GiB", "speed"], rows)
