"""A layer's call of the native kernel, checked once and then repeated with next to no checks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._kernels import native
from wholebatch._kernels.operands import DTYPES, is_allocated, layout_of
from wholebatch._torch.internals import guard_of
from wholebatch._torch.storage import address_to_read

_CPU = torch.device("cpu")


def checked(tensors: tuple[Any, ...], last: object) -> Call | None:
    """For the input, weight, bias, running mean, running variance and counter. None if the kernel cannot take them."""
    x, weight, bias, mean, variance, updates = tensors
    known = last if isinstance(last, Call) and last.is_alike(*tensors) else None
    if known is None:
        if any(tensor is None for tensor in tensors) or not native.covers(x, weight, bias) or x.dim() < 2:
            return None
        rows = weight.data, bias.data, mean, variance
        if not all(native.is_usual(row, x.shape[1:2], torch.float32) for row in rows) or x.numel() == x.shape[1]:
            return None
        if not native.is_usual(updates, (), torch.long):
            return None
    # Sharding frees a storage and keeps its shape, which moves its address.
    places = address_to_read(weight), address_to_read(bias), mean.data_ptr(), variance.data_ptr(), updates.data_ptr()
    if known is not None and places == known.places:
        return known if is_allocated(x) else None
    return Call(tensors, places) if all(map(is_allocated, tensors)) else None


class Call:
    """It holds no tensor. Its addresses serve only the forward for which `checked` has just returned it."""

    def __init__(self, tensors: tuple[Any, ...], places: tuple[int, ...]) -> None:
        x = tensors[0]
        self.is_alike, self.places, self._width = guard_of(*tensors), places, x.shape[1]
        count = x.numel() // self._width
        rows = len(x) if layout_of(x) is torch.contiguous_format else count
        self._sizes = DTYPES[x.dtype], rows, self._width, count // rows
        self._is_alike_in_backward: Any = None

    def _run(self, *rest: Any) -> None:
        run: Any = native.kernel.run
        run(native.chosen, native.thread_pool, torch.get_num_threads(), *self._sizes, *rest, 0, *native.UNBOUNDED)

    def forward(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        y, moments = torch.empty_like(x), torch.empty(3, self._width, dtype=torch.float64, device=_CPU)
        self._run(address_to_read(x), 0, y.data_ptr(), *self.places[:2], moments.data_ptr(), 0, 0, True, eps)
        return y, moments

    def update(self, moments: Tensor, momentum: float | None) -> None:
        mean, variance, updates = self.places[2:]
        native.kernel.update(
            mean, variance, updates, address_to_read(moments), self._width, momentum is None, momentum or 0.0
        )

    def backward(self, dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor, eps: float) -> Any:
        """dx, Σdy and Σdy·x̂, or None if these are not tensors that the kernel takes as they are."""
        tensors = dy, x, moments, weight
        if self._is_alike_in_backward is None or not self._is_alike_in_backward(*tensors):
            row, count = (self._width,), self._sizes[1] * self._sizes[3]
            usual = native.covers(x, weight) and native.covers(dy) and native.is_usual(weight.data, row, torch.float32)
            if not usual or (dy.shape, dy.stride(), dy.dtype) != (x.shape, x.stride(), x.dtype):
                return None
            rows = len(x) if layout_of(x) is torch.contiguous_format else count
            if (DTYPES[x.dtype], rows, x.shape[1], x.numel()) != (*self._sizes[:3], count * self._width):
                return None
            if not native.is_usual(moments, (3, *row), torch.float64):
                return None
            self._is_alike_in_backward = guard_of(*tensors)
        if not all(map(is_allocated, tensors)):
            return None
        dx, sum_dy, sum_dy_xhat = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        at_dy, at_x, at_moments, at_weight = map(address_to_read, tensors)
        sums = sum_dy.data_ptr(), sum_dy_xhat.data_ptr()
        self._run(at_x, at_dy, dx.data_ptr(), at_weight, 0, at_moments, *sums, True, eps)
        return dx, sum_dy, sum_dy_xhat
