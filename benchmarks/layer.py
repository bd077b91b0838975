"""One layer on ResNet-50's shapes, forward plus backward inside a window, against stock BatchNorm."""

import copy
import itertools
import statistics

import torch
from fairscale.nn.pipe.batchnorm import DeferredBatchNorm
from matplotlib.figure import Figure
from torch import nn

import wholebatch as wb
from page import DOCS
from timing import interleaved, speed, table, with_spread

RESNET = [(8, 64, 112, 112), (8, 256, 56, 56), (8, 64, 56, 56), (8, 512, 28, 28), (8, 1024, 14, 14), (8, 2048, 7, 7)]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
STOCK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def runner(forward, layer, x, dy, backend="auto"):
    inputs = x, layer.weight, layer.bias

    def run():
        wb.set_backend(backend)
        torch.autograd.grad(forward(x), inputs, dy)

    return run


def measure(x, peers=()):
    """Times for stock BatchNorm, both back ends, and each of `peers`."""
    x, dy = x.requires_grad_(), torch.randn_like(x)
    stock, ours = STOCK[x.dim()](x.shape[1]).to(x.device), wb.convert(STOCK[x.dim()](x.shape[1]).to(x.device))
    plain = copy.deepcopy(ours)
    runs = {
        "stock": runner(stock, stock, x, dy),
        "wholebatch": runner(ours, ours, x, dy),
        "no window": runner(plain, plain, x, dy),
        "portable": runner(ours, ours, x, dy, "portable"),
    }
    if "fairscale" in peers:
        deferred = DeferredBatchNorm(x.shape[1], chunks=10**9).to(x.device)
        runs["fairscale"] = runner(deferred, deferred, x, dy)
    if "compiled stock" in peers:
        torch.compiler.reset()
        runs["compiled stock"] = runner(torch.compile(stock, dynamic=False), stock, x, dy)
    if "memory floor" in peers:
        data = x.detach()
        runs["memory floor"] = lambda: (data * 2, data + dy)
        words, more = (tensor.as_strided((x.numel(),), (1,)).view(torch.int32) for tensor in (data, dy))
        runs["two-pass floor"] = lambda: (words.amax(), data * 2, words.amax(), more.amax(), data + dy)
    with wb.accumulate(ours):
        times = interleaved(runs, x.device)
    wb.set_backend("auto")
    return times


def plot(cases, names, medians):
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, column in zip(names, zip(*medians, strict=True), strict=True):
        axes.plot(column, "o" if name == "wholebatch" else ".", label=name)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(range(len(cases)), [" ".join(map(str, case)) for case in cases], rotation=90, fontsize=7)
    axes.set(ylabel="speed, as a multiple of stock's", ylim=0)
    figure.legend(loc="outside upper center", ncols=len(names))
    figure.savefig(DOCS / "layer.png", dpi=110)


def report(device):
    names = ["wholebatch", "no window", "portable", "fairscale", "compiled stock", "memory floor", "two-pass floor"]
    cases, rows, medians = [], [], []
    for dtype, layout, shape in itertools.product([torch.float32, torch.bfloat16], LAYOUTS, RESNET):
        times = measure(torch.randn(shape, device=device).to(dtype, memory_format=LAYOUTS[layout]), names)
        speeds = [speed(times, name, "stock") for name in names]
        medians.append([quartiles[1] for quartiles in speeds])
        cases.append([shape, str(dtype)[6:], layout])
        stock = f"{statistics.median(times['stock']) * 1e3:.2f}"
        rows.append([*cases[-1], stock, with_spread(speeds[0]), *(f"{median:.2f}" for median in medians[-1][1:])])
    means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*medians, strict=True)]
    if device.type == "cpu":
        plot(cases, names, medians)
    return table(["shape", "dtype", "layout", "stock, ms", *names], [*rows, ["**geometric mean**", "", "", "", *means]])
