"""The same cases on AVX2, for stock's kernels too, where the processor also has AVX-512."""

import itertools
import statistics

import torch

from layer import LAYOUTS, RESNET, measure
from timing import ALLOCATOR, isolated, speed, table
from wholebatch._kernels import native


def geometric_means(device):
    native.chosen, names = native.instruction_sets.index("avx2"), ["wholebatch", "no window", "two-pass floor"]
    cases = itertools.product([torch.float32, torch.bfloat16], LAYOUTS.values(), RESNET)
    inputs = (torch.randn(shape, device=device).to(dtype, memory_format=layout) for dtype, layout, shape in cases)
    medians = [
        [speed(times, name, "stock")[1] for name in names] for times in (measure(x, ["memory floor"]) for x in inputs)
    ]
    tiny = measure(torch.randn(2, 64, 8, 8))
    rows = [
        [title, *(f"{summary(column):.2f}" for column in zip(*medians, strict=True))]
        for title, summary in (("geometric mean", statistics.geometric_mean), ("worst case", min))
    ]
    return table(
        ["AVX2", *names], [*rows, ["(2, 64, 8, 8)", *(f"{speed(tiny, x, 'stock')[1]:.2f}" for x in names[:2]), ""]]
    )


def report(device):
    if device.type != "cpu" or "avx2" not in native.instruction_sets:
        return "This needs a processor with AVX2."
    return isolated(geometric_means, device, environment={**ALLOCATOR, "ATEN_CPU_CAPABILITY": "avx2"})
