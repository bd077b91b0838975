"""On CUDA, a linear layer's gradient is added to its total by the matrix product itself."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import wholebatch as wb
from support.oracle import same_gradients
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
