"""One layer, forward plus backward inside a window, against stock BatchNorm."""

import itertools
import statistics

import torch
from fairscale.nn.pipe.batchnorm import DeferredBatchNorm
from torch import nn

import wholebatch as wb
from timing import interleaved, speed, table, with_spread

RESNET = [(8, 64, 112, 112), (8, 256, 56, 56), (8, 64, 56, 56), (8, 512, 28, 28), (8, 1024, 14, 14), (8, 2048, 7, 7)]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def measure(shape, dtype, layout, device):
    x = torch.randn(shape, device=device).to(dtype, memory_format=layout).requires_grad_()
    dy = torch.randn_like(x)

    def runner(layer, backend="auto"):
        def run():
            wb.set_backend(backend)
            torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), dy)

        return run

    ours = wb.BatchNorm2d(shape[1]).to(device)
    runs = {
        "stock": runner(nn.BatchNorm2d(shape[1]).to(device)),
        "wholebatch": runner(ours),
        "portable": runner(ours, "portable"),
        "fairscale": runner(DeferredBatchNorm(shape[1], chunks=10**9).to(device)),
    }
    with wb.accumulate(ours):
        times = interleaved(runs, device)
    wb.set_backend("auto")
    return times


def report(device):
    names, rows, medians = ["wholebatch", "portable", "fairscale"], [], []
    for dtype, layout, shape in itertools.product([torch.float32, torch.bfloat16], LAYOUTS, RESNET):
        times = measure(shape, dtype, LAYOUTS[layout], device)
        speeds = [speed(times, name, "stock") for name in names]
        medians.append([quartiles[1] for quartiles in speeds])
        stock = f"{statistics.median(times['stock']) * 1e3:.2f}"
        rows.append([shape, str(dtype)[6:], layout, stock, *map(with_spread, speeds)])
    means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*medians, strict=True)]
    rows.append(["**geometric mean**", "", "", "", *means])
    return table(["shape", "dtype", "layout", "stock, ms", *names], rows)
