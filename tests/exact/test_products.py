"""On CUDA, a linear layer's gradient is added to its total by the product itself, and odd widths are aligned."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import wholebatch as wb
from support.oracle import close, same_gradients
from wholebatch._kernels import products

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_total_is_the_oracles_and_16_bits_are_added_only_where_they_can_be(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).cuda()
    oracle, x = copy.deepcopy(model).double(), torch.randn(7, 3, 8).cuda()
    oracle(x.double()).sin().sum().backward()
    can_add = products.can_add(dtype, x.device)
    with mock.patch.object(products, "add_product", wraps=products.add_product) as added, wb.exact(model, 3):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.bfloat16):
            y = model(x)
        y.float().sin().sum().backward()
    same_gradients(model, oracle, dtype)
    assert can_add or dtype is torch.bfloat16
    assert [call.kwargs["is_first"] for call in added.call_args_list].count(False) == 4 * can_add


@pytest.mark.parametrize("widths", [(16, 27, 16), (19, 16, 21), (17, 23, 9)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_layers_of_odd_widths_are_taken_in_aligned_parts(widths, bias, dtype, monkeypatch):
    monkeypatch.setattr(products, "_LEAST", 8)
    model = nn.Sequential(nn.Linear(*widths[:2], bias), nn.Tanh(), nn.Linear(*widths[1:], bias)).cuda()
    oracle, x = copy.deepcopy(model).double(), torch.randn(7, 11, widths[0]).cuda()
    oracle(x.double()).sin().mean().backward()
    with mock.patch.object(products, "_write", wraps=products._write) as written, wb.exact(model, 3):
        with torch.autocast("cuda", dtype):
            y = model(x)
        y.float().sin().mean().backward()
    close(y, oracle(x.double()), dtype)
    same_gradients(model, oracle, dtype)
    large = [call.args for call in written.call_args_list if min(*call.args[2].shape, call.args[3].shape[1]) >= 8]
    assert len(large) >= 15
    assert not any(products.has_odd_rows(x.stride()) for result, _, *factors in large for x in (result, *factors))


@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)), ids=str)
def test_a_product_in_parts_is_exact_on_whole_numbers(flips, monkeypatch):
    """Whichever sizes are odd, and whichever way each factor lies. The sums stay below 256."""
    monkeypatch.setattr(products, "_LEAST", 8)
    for rows, inner, columns in itertools.product((8, 13, 17), repeat=3):
        factors = [torch.randint(-3, 4, shape).cuda().bfloat16() for shape in ((rows, inner), (inner, columns))]
        left, right = (x.T.contiguous().T if flip else x for x, flip in zip(factors, flips, strict=True))
        bias, expected = torch.randint(9, (columns,)).cuda().bfloat16(), left.double() @ right.double()
        assert torch.equal(products.mm(left, right).double(), expected)
        assert torch.equal(products.addmm(bias, left, right).double(), expected + bias)
        total = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
        for is_first in (True, False):
            products.add_product(total, left, right, is_first=is_first)
        assert torch.equal(total.double(), 2 * expected)
