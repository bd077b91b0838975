"""A layer's call on a small input on a GPU: stock's kernel and autograd, and our update.

There the device waits for the host, and a Python `autograd.Function` costs that more than our kernels would save. As in
`portable`, stock's kernel is given blank moments for its running statistics, with a momentum of 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from wholebatch._kernels import triton_statistics
from wholebatch._kernels.fused.launch import INTERPRETED, Launch, pointer
from wholebatch._kernels.operands import is_allocated
from wholebatch._torch import cuda, internals, storage

SMALL = 2**25  # bytes. On an H100 our kernels save 1.6 µs a MB, and cost its host some 60 µs more than this path
_address = pointer if INTERPRETED else Tensor.data_ptr  # of moments, which no snapshot shares


def checked(tensors: tuple[Any, ...], last: Any) -> StockCall | None:
    """As `triton_passes.checked`."""
    x, _, _, mean, variance, updates = tensors
    is_alike = type(last) is StockCall and last.is_alike(*tensors)
    if is_alike and (mean.data_ptr(), variance.data_ptr(), updates.data_ptr()) == last.places:
        return last  # type: ignore[no-any-return]
    if not triton_statistics.takes_a_layer(*tensors) or not all(map(is_allocated, tensors)):
        return None
    if x.dim() > 5 or x.shape[1] % 4:  # cuDNN takes no more axes, and wants each row of the moments on 16 bytes
        return None
    updaters = {x: triton_statistics.updater(mean.dtype, x, True, mean.device) for x in (torch.float32, torch.float64)}
    blanker = triton_statistics.blanker(x.device)
    return None if blanker is None or None in updaters.values() else StockCall(tensors, blanker, updaters)


class StockCall:
    """On a GPU it holds no tensor of the layer's. Its addresses serve only the forward that has just `checked` it."""

    def __init__(self, tensors: tuple[Any, ...], blanker: Launch, updaters: dict[torch.dtype, Any]) -> None:
        x, width = tensors[0], tensors[0].shape[1]
        self.is_alike, self.places = internals.guard_of(*tensors), tuple(map(Tensor.data_ptr, tensors[3:]))
        self._blanker, self._updaters = blanker, updaters
        self._buffers = tensors[3:] if INTERPRETED else self.places
        self._width, self._count = width, float(x.numel() // width)
        self._programs, self._empty = -(-3 * width // triton_statistics.BLANKED), storage.allocator_on(x.device)
        self._device, self._left = x.device.index, dict[int, Iterator[Tensor]]()  # blanks, by the stream that made them

    def _blanks(self, count: int) -> Tensor:
        """So many blank moments, one below another, in one launch."""
        blanks = self._empty((3 * count, self._width), (self._width, 1), torch.float32)
        self._blanker(self._programs, count, _address(blanks), self._count, self._width)
        return blanks

    def _one_of(self, coming: int) -> Tensor:
        stream = 0 if INTERPRETED else cuda.raw_stream(self._device)
        if (left := self._left.get(stream)) and (moments := next(left, None)) is not None:
            return moments
        moments, *others = self._blanks(coming).chunk(coming)
        self._left = {stream: iter(others)}
        return moments

    def normalised(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, coming: int) -> tuple[Tensor, Tensor]:
        """With stock's autograd node, and the moments. So many forwards, this one among them, are `coming`."""
        width, view = self._width, storage.reinterpreted
        moments = self._blanks(1) if coming == 1 else self._one_of(coming)
        mean, variance = view(moments, (width,), (1,), width), view(moments, (width,), (1,), 2 * width)
        return torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, internals.uses_cudnn()), moments

    def update(self, moments: Tensor, momentum: float | None) -> None:
        rate = float(momentum or 0), int(momentum is None)
        self._updaters[moments.dtype](1, 1, *self._buffers, _address(moments), *rate, self._width, self._width)
