"""Sweeps whose pointwise operators are Triton kernels, against the oracle: on a GPU, or in Triton's interpreter."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import wholebatch as wb
from exact.test_tiles import tiled
from support.oracle import same_step
from support.twins import Kernels
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.lower import lines
from wholebatch._kernels.formula import GATE

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = [pytest.mark.cuda] * (DEVICE.type == "cuda")
LAYOUTS = [torch.contiguous_format, torch.channels_last]
ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "hardtanh": lambda: nn.ReLU6(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "silu": lambda: nn.SiLU(inplace=True),
    "hardswish": lambda: nn.Hardswish(inplace=True),
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
}
PASSES = {"moments", "normalise", "gradient_sums", "input_gradient"}


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    """Counts each operator and kind of operand in the kernels of the sweeps that are lowered."""
    found, kernel = Counter(), lines.Lines._kernel

    def noting(sweep, group):
        formula = group.compiled.compiled.formula
        found.update(term.name for term in formula.terms + formula.sums)
        return kernel(sweep, group)

    wb.set_backend("triton")
    graphs.clear()
    monkeypatch.setattr(lines.Lines, "_kernel", noting)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return found


class Block(nn.Module):
    """A residual block whose shortcut has a BatchNorm too."""

    def __init__(self, activation, middle=nn.Identity, **options):
        super().__init__()
        self.stem, self.activation = nn.Conv2d(3, 6, 1, bias=False), activation()
        first, second, short = ([nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6, **options)] for _ in range(3))
        self.long, self.short = nn.Sequential(*first, activation(), middle(), *second), nn.Sequential(*short)
        self.head = nn.Conv2d(6, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.activation(self.long(x).add_(self.short(x))))


def batch(layout=torch.contiguous_format, samples=5):
    x = torch.randn(samples, 3, 3, 4) + torch.arange(samples).view(-1, 1, 1, 1) / 3
    return x.to(DEVICE, memory_format=layout)


def check(model, x, layout=torch.contiguous_format, steps=1, **settings):
    model.to(DEVICE, memory_format=layout)
    oracle = copy.deepcopy(model).double()
    for step in range(steps):
        with Kernels() as kernels:
            same_step(model, oracle, x + step, wb.Exact(model, **settings or {"microbatch": 2}))
        assert min(kernels.rows["convolution"]) < len(x)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_joins_the_passes_in_forward_and_backward(name, layout, fused):
    check(Block(ACTIVATIONS[name]), batch(layout), layout)
    assert {*PASSES, "add", name, "threshold_backward" if name == "relu" else f"{name}_backward"} <= fused.keys()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_channel_gate(layout, fused):
    check(Block(nn.SiLU, lambda: SqueezeExcitation(6, 2, scale_activation=nn.Hardsigmoid)), batch(layout), layout)
    assert {GATE, "mul"} <= fused.keys()


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None, "eps": 0.1}], ids=str)
@pytest.mark.parametrize("convert", [lambda model: model, wb.convert], ids=["stock", "converted"])
def test_under_a_budget_and_for_converted_layers(convert, options, fused):
    check(convert(Block(nn.ReLU, **options)), batch(), steps=2, microbatch=3, memory="1GiB")
    assert fused.keys() >= PASSES


def test_numbers_that_change_at_every_step_reach_the_kernel(fused):
    class Scaled(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return nn.functional.leaky_relu(x * (self.calls / 2) + self.calls, 1 / (1 + self.calls)) / self.calls

    check(Block(nn.ReLU, Scaled), batch(), steps=3)
    assert {"mul", "div", "leaky_relu"} <= fused.keys()


class Broadcast(nn.Module):
    """Operands of every shape that broadcasts, real and split, and views that no kernel may take for dense."""

    def __init__(self, shape):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        mixed = (x * self.scale - x.mean((2, 3), keepdim=True)).relu() + x.amax((1, 2, 3), keepdim=True)
        return (mixed * x.flip(3)[:, :, :1].sigmoid() + x[:, :1]).relu() * x.mean(0).sigmoid()


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (6, 1, 1), (5, 1, 1, 1), (5, 6, 1, 1), (5, 6, 3, 4)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_operands_that_broadcast(shape, layout):
    check(Block(nn.ReLU, lambda: Broadcast(shape)), batch(layout), layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_under_autocast_it_is_as_close_to_the_oracle_as_stock_is(dtype, layout, fused):
    model, x, found = Block(nn.SiLU).to(DEVICE, memory_format=layout), batch(layout, 16), []
    for kind in ("oracle", "stock", "exact"):
        twin = copy.deepcopy(model).double() if kind == "oracle" else copy.deepcopy(model)
        with torch.autocast(DEVICE.type, dtype, enabled=kind != "oracle"):
            y = (wb.Exact(twin, 6) if kind == "exact" else twin)(x.to(twin.stem.weight.dtype))
        y.double().sin().sum().backward()
        found.append(torch.cat([p.grad.double().flatten() for p in twin.parameters()]))
    oracle, stock, ours = found
    assert (ours - oracle).norm() <= 2 * (stock - oracle).norm()
    assert fused.keys() >= PASSES


def test_sweeps_run_unfused_if_their_kernels_give_way(fused, monkeypatch):
    monkeypatch.setattr("wholebatch._kernels.fused.prepare", lambda *_: None)
    check(Block(nn.ReLU), batch(), steps=2)
    graphs.clear()
    assert not fused


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d, lambda width: nn.GroupNorm(2, width)])
def test_norms_on_tiles(norm, samples, layout, fused):
    layers = (x for _ in range(2) for x in (nn.Conv2d(4, 4, 3, padding=1), norm(4), nn.SiLU()))
    model = nn.Sequential(*layers, nn.Conv2d(4, 1, 1)).to(DEVICE, memory_format=layout)
    x = torch.randn(samples, 4, 19, 3).to(DEVICE, memory_format=layout)
    # On the CPU, stock's InstanceNorm has a wrong gradient for one channels-last sample.
    oracle = copy.deepcopy(model).to(torch.float64, memory_format=torch.contiguous_format)
    oracle.register_forward_pre_hook(lambda _, args: args[0].contiguous())
    with tiled(0, rows=7) as (_, tiles):
        same_step(model, oracle, x, wb.Exact(model, memory="1GiB"))
    assert tiles
    is_plain = norm is nn.BatchNorm2d or (samples == 1 and layout is torch.contiguous_format)
    assert not is_plain or fused.keys() >= PASSES
