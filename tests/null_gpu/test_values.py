"""A test that calls `assert_close` has values for its small tensors, and can fail."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wholebatch as wb

pytestmark = pytest.mark.null_gpu


def test_small_tensors_have_the_cpus_values():
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh()), torch.randn(3, 4)
    want = model(x)
    got = model.cuda()(x.cuda())
    assert_close(got.cpu(), want)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(got + 1e-3, got)


def test_what_comes_from_a_large_tensor_is_never_close():
    total = torch.zeros(2**16, device="cuda").sum()
    with pytest.raises((AssertionError, RuntimeError)):
        assert_close(total, total)


def test_a_write_leaves_a_lazy_clone_as_it_was():
    x = torch.ones(4).cuda()
    clone = torch._lazy_clone(x)
    x.add_(1)
    assert_close(torch.stack([clone, x]).cpu(), torch.tensor([[1.0] * 4, [2.0] * 4]))


def test_a_teacher_that_moves_after_its_forward_gives_the_old_output():
    """CUDA's multi-tensor kernels would write through the snapshot of its weights."""
    teacher, x = nn.Linear(8, 8).cuda().requires_grad_(False), torch.randn(6, 8, device="cuda")
    want = teacher(x)
    with wb.exact(teacher, 2):
        got = teacher(x)
        torch._foreach_add_(list(teacher.parameters()), 1.0)
    assert_close(got, want)
    assert not torch.allclose(teacher(x), want)
