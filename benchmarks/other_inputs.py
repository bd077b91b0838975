"""Tiny, (N, C), 3-D and masked input."""

import copy
import statistics

import torch
from torch import nn

import wholebatch as wb
from layer import measure, runner
from timing import interleaved, speed, table, with_spread

SHAPES = [(2, 64, 8, 8), (256, 1024), (4096, 256), (2, 32, 32, 48, 48)]


def masked(device):
    """The baseline gathers the real frames, runs stock BatchNorm on them, and scatters the result."""
    x = torch.randn(16, 256, 500, device=device, requires_grad=True)
    mask, dy = (torch.arange(500) < torch.linspace(200, 500, 16)[:, None]).to(device), torch.randn_like(x)
    stock, ours = nn.BatchNorm1d(256).to(device), wb.BatchNorm1d(256).to(device)

    def gathered(x):
        frames = x.transpose(1, 2)
        return frames.new_zeros(frames.shape).index_put((mask,), stock(frames[mask])).transpose(1, 2)

    runs = {"stock": runner(gathered, stock, x, dy), "wholebatch": runner(ours, ours, x, dy)}
    plain = copy.deepcopy(ours)
    runs["no window"] = runner(plain, plain, x, dy)
    with wb.accumulate(ours), wb.masked(nn.ModuleList([ours, plain]), mask):
        return interleaved({**runs, "portable": runner(ours, ours, x, dy, "portable")}, device)


def report(device):
    results = {shape: measure(torch.randn(shape, device=device)) for shape in SHAPES}
    results["(16, 256, 500), masked"] = masked(device)
    wb.set_backend("auto")
    rows = [
        [
            case,
            f"{statistics.median(times['stock']) * 1e3:.2f}",
            *(with_spread(speed(times, name, "stock")) for name in ("wholebatch", "no window", "portable")),
        ]
        for case, times in results.items()
    ]
    return table(["input", "stock, ms", "wholebatch", "no window", "portable"], rows)
