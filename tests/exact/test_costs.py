"""The workspace that the planner expects of the CPU's kernels, against what they allocate."""

import pytest
import torch

from support.memory import metered
from wholebatch._exact.rules import costs
from wholebatch._exact.rules.operators import operator_of

aten = torch.ops.aten


def check(function, *args):
    operator, cpu = operator_of(function), torch.device("cpu")
    with metered(cpu) as meter:
        results = function(*args)
    results = [x for x in (results if isinstance(results, tuple) else (results,)) if x is not None]
    tensors = [x for x in args if isinstance(x, torch.Tensor)] + results
    cost = costs.cost_of(
        operator.name, operator.cheap, dict(zip(operator.arguments, args, strict=False)), results, cpu, tensors
    )
    # Kernels for other processors may take less, which only wastes room.
    assert meter.peak <= 1.1 * (sum(x.nbytes for x in results) + cost.workspace + cost.fixed + cost.alone)
    return meter.peak - sum(x.nbytes for x in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "groups", "transposed"),
    [
        ((4, 3, 96, 96), 64, 7, 2, 1, False),
        ((16, 128, 24, 24), 32, 1, 1, 1, False),
        ((16, 64, 24, 24), 128, 1, 2, 1, False),
        ((4, 8, 64, 64), 8, 3, 1, 1, False),
        ((4, 72, 32, 32), 72, 3, 1, 72, False),
        ((4, 64, 32, 32), 32, 2, 2, 1, True),
        ((2, 16, 16, 16, 16), 16, 3, 1, 1, False),
        ((1, 8, 24, 24, 24), 8, 3, 1, 1, False),
        ((4, 32, 2000), 32, 5, 1, 1, False),
    ],
)
def test_a_convolution(dtype, shape, outputs, size, stride, groups, transposed):
    torch.set_num_threads(1)
    axes, x = len(shape) - 2, torch.randn(shape, dtype=dtype)
    channels = (shape[1], outputs) if transposed else (outputs, shape[1] // groups)
    weight = torch.randn(*channels, *[size] * axes, dtype=dtype)
    options = [stride] * axes, [size // 2] * axes, [1] * axes, transposed, [0] * axes, groups
    check(aten.convolution.default, x, weight, None, *options)
    y = aten.convolution(x, weight, None, *options)
    check(aten.convolution_backward.default, y, x, weight, None, *options, [True, True, False])


def test_losses_and_casts():
    x = torch.rand(8, 4096)
    assert check(aten.mse_loss.default, x, x / 2) >= x.nbytes
    assert check(aten.mul.Tensor, x, x > 0.5) >= x.nbytes
    assert check(aten.sum.default, x > 0.5) >= 2 * x.nbytes
