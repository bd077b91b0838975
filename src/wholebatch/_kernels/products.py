"""Matrix products in the forms that a GPU is quick at.

A weight's gradient is added to a float32 total within the product's own kernel. Otherwise each micro-batch would write
its part, in 16 bits under autocast, and a second kernel would add that.

A 16-bit product takes an H100 seven times as long if the rows of any of its matrices do not begin on 16 bytes, as those
of GPT-2's 50,257 logits do not. So it is taken in two: 50,256 columns, copied where need be, and the last one.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from wholebatch._kernels import trust
from wholebatch._torch import dispatch

_NARROW = torch.bfloat16, torch.float16
_WIDTH = 8  # of those numbers, in 16 bytes
_LEAST = 256  # on every side of a product, for the copies to take less time than they save


def has_odd_rows(strides: Sequence[int]) -> bool:
    return max(strides) % _WIDTH > 0


def copied(left: Tensor, right: Tensor, result: Tensor) -> list[Tensor]:
    """Those of a product's matrices that `mm` and `addmm` would copy. With none, they are no quicker than PyTorch's."""
    return [x for x in (left, right, result) if has_odd_rows(x.stride())] if _is_worth_cutting(left, right) else []


def _is_worth_cutting(left: Tensor, right: Tensor) -> bool:
    return left.dtype in _NARROW and min(*left.shape, right.shape[1]) >= _LEAST


def _cuts(size: int, is_along_rows: bool) -> list[slice]:
    """The odd end first, so that in 16 bits it is the smaller part of a sum that is rounded twice."""
    even = size - size % _WIDTH
    return [slice(even, None), slice(even)] if is_along_rows and even < size else [slice(None)]


def _write(result: Tensor, start: Tensor | None, left: Tensor, right: Tensor) -> None:
    """`start` + `left` @ `right`."""
    given = result if start is None else start, left, right
    if left.dtype is result.dtype:
        torch.addmm(*given, beta=start is not None, out=result)
    else:
        torch.addmm(*given, result.dtype, beta=start is not None, out=result)


def _write_in_parts(result: Tensor, start: Tensor | None, left: Tensor, right: Tensor) -> None:
    """The same, where only the factors may have odd rows. `start` is a row, or the result itself."""
    is_by_rows = left.stride(1) == 1
    for rows in _cuts(len(left), not is_by_rows):
        part = result[rows]
        so_far = part if start is result else start
        for inner in _cuts(len(right), is_by_rows or right.stride(0) == 1):
            factors = left[rows, inner], right[inner]
            is_large = _is_worth_cutting(*factors)
            _write(part, so_far, *(x.clone() if is_large and has_odd_rows(x.stride()) else x for x in factors))
            so_far = part


def _product(bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if not _is_worth_cutting(left, right):  # as a small micro-batch is not
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    if len(cuts := _cuts(right.shape[1], True)) > 1:
        return torch.cat([_product(None if bias is None else bias[x], left, right[:, x]) for x in cuts[::-1]], 1)
    _write_in_parts(result := left.new_empty(len(left), right.shape[1]), bias, left, right)
    return result


def mm(self: Tensor, mat2: Tensor) -> Tensor:
    return _product(None, self, mat2)


def addmm(self: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """With a bias for each column."""
    return _product(self, mat1, mat2)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """The first overwrites whatever `total` holds."""
    is_odd = has_odd_rows(left.stride()) and _is_worth_cutting(left, right)
    (_write_in_parts if is_odd else _write)(total, None if is_first else total, left, right)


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
