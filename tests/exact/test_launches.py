"""What a split step would launch on a GPU, counted on the portable path."""

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import emulator
from support.launches import launches
from support.networks import unit
from wholebatch._cli.networks import resnet

STOCK_RESNET = 571  # launches in a step, with the gradients accumulated


@pytest.mark.parametrize("convert", [lambda model: model, wb.convert], ids=["stock", "converted"])
def test_a_convolution_batchnorm_and_relu_take_24_for_each_microbatch(convert):
    wb.set_backend("portable")

    def count(depth, microbatches):
        model = convert(nn.Sequential(*(layer for _ in range(depth) for layer in unit(8))))
        x = torch.randn(2 * microbatches, 8, 4, 4)
        wb.Exact(model, 2)(x).sum().backward()
        return launches(lambda: wb.Exact(model, 2)(x).sum().backward()).total()

    each = {n: (count(6, n) - count(3, n)) / 3 for n in (8, 16)}
    assert (each[16] - each[8]) / 8 <= 20  # the rest is per-channel arithmetic, done once
    assert each[8] / 8 <= 24


@pytest.mark.cuda
@pytest.mark.emulated
def test_resnet50_at_an_eighth_of_the_memory():
    model, x = resnet().cuda(), torch.randn(64, 3, 96, 96).cuda()
    with emulator.metered() as meter, wb.exact(model, memory=1 / 8):
        model(x).square().mean().backward()
    report = wb.explain(model)
    assert meter.launches <= 16 * STOCK_RESNET
    assert (meter.waits, meter.to_host, report.spilled_bytes) == (0, 0, 0)
    assert report.flops_ratio <= 1.8
    assert meter.peak - sum(p.nbytes for p in model.parameters()) <= report.unsplit_bytes / 8
