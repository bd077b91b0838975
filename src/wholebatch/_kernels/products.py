"""Adds a matrix product to a float32 total within the product's own kernel, as a weight's gradient wants.

Otherwise each micro-batch would write its part, in 16 bits under autocast, and a second kernel would add that.
"""

import functools

import torch
from torch import Tensor

from wholebatch._kernels import trust
from wholebatch._torch import dispatch

_NARROW = torch.bfloat16, torch.float16


def add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """The first overwrites whatever `total` holds."""
    if left.dtype is total.dtype:
        total.addmm_(left, right, beta=not is_first)
    else:
        torch.addmm(total, left, right, torch.float32, beta=not is_first, out=total)


@functools.cache
def can_add(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether 16-bit factors can give a 32-bit result depends on the card and on PyTorch's version, so it is tried.

    That is done on this thread, since cuBLAS would keep a workspace for another.
    """
    if device.type != "cuda" or dtype not in _NARROW:
        return device.type == "cuda" and dtype is torch.float32
    try:
        with trust.free_to_wait():
            return not dispatch.under(None, _mismatches, dtype, device)
    except (RuntimeError, TypeError):
        return False


def _mismatches(dtype: torch.dtype, device: torch.device) -> int:
    """On small whole numbers, whose sums are exact in 32 bits and not in 16."""
    left, right = (torch.arange(64 * size, device="cpu").view(64, size) % 29 for size in (8, 16))
    total = torch.full((8, 16), torch.nan, dtype=torch.float32, device=device)
    for is_first in (True, False):
        add_product(total, left.to(device, dtype).T, right.to(device, dtype), is_first=is_first)
    return int((total != (2 * left.T @ right).to(device)).sum())
