"""The passes, the merge and the update on the Triton kernels. It is imported only when that back end is chosen."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._kernels import triton_kernels as kernels
from wholebatch._kernels.operands import DTYPES, PLAIN, are_dense, is_allocated, layout_of
from wholebatch._torch.storage import is_lazy_copy

INTERPRETED = not isinstance(kernels.moments, triton.JITFunction)  # TRITON_INTERPRET=1 runs them on CPU tensors

# These come from the hardware's published sizes, and have not been tuned on a GPU.
_TILE, _WARPS = 4096, 8  # 16 values for each thread: two 128-bit loads in 16 bits
_PROGRAMS = 1024  # about 8 for each multiprocessor of an H100
_MOST_PARTS = 128  # of a sum. Every program of `input_gradient` reads them all
_LONGEST_32_BIT = 2**31 - _PROGRAMS * _TILE  # a program's row may pass the end by that much


class _Shape(NamedTuple):
    blocks: int  # of channels
    parts: int  # programs for each block, in a kernel that sums
    spread: int  # and in one that does not
    arguments: dict[str, Any]


def takes(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in DTYPES and (device.type == "cuda" or (INTERPRETED and device.type == "cpu"))


def covers(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    return takes(x.device, x.dtype) and are_dense(x, weight, bias)


def reaches(moments: Tensor) -> bool:
    return takes(moments.device, torch.float32) and type(moments) is Tensor and moments.stride(-1) == 1


@functools.lru_cache(maxsize=4096)
def _shape(rows: int, width: int, run: int) -> _Shape:
    """`run` is how many of a channel's values lie side by side."""
    planar = run > 1
    vector = math.gcd(run if planar else width, 8)
    # Few distinct tiles mean few compilations. 32 channels of 16 bits fill the 64 bytes that memory delivers at once.
    channels = (8 if rows <= _TILE // 2 else 1) if planar else 32 if width > 8 else 8
    blocks, tiles = -(-width // channels), -(-rows * channels // _TILE)
    spread = min(tiles, -(-_PROGRAMS // blocks))
    sizes = (rows // vector, width, run // vector) if planar else (rows, width // vector, 1)
    wide = rows * width > _LONGEST_32_BIT
    arguments = dict(zip("MCS", sizes, strict=True), PLANAR=planar, VECTOR=vector, WIDE=wide, num_warps=_WARPS)
    arguments |= {"ROWS": _TILE // channels, "CHANNELS": channels}
    return _Shape(blocks, min(spread, _MOST_PARTS), spread, arguments)


def _shape_of(x: Tensor) -> _Shape:
    rows = x.numel() // x.shape[1]
    return _shape(rows, x.shape[1], rows // x.shape[0] if x.is_contiguous() else 1)


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
        kernel[grid](*arguments, **named)


def _checked(tensor: Tensor | None, shape: tuple[int, ...], x: Tensor, dtype: torch.dtype | None) -> Any:
    """A tensor that we were given, dense as the kernels will read it. Those that are made here need no check."""
    if tensor is None:
        return None
    layout = (layout_of(x) if shape == x.shape else None) or torch.contiguous_format
    tensor = tensor.resolve_neg().contiguous(memory_format=layout)
    if (tensor.shape, tensor.device, tensor.dtype) != (shape, x.device, dtype or tensor.dtype) or not is_allocated(
        tensor
    ):
        raise WholebatchError(
            f"the Triton kernels need a {dtype or 'floating-point'} tensor of shape {tuple(shape)} on {x.device} whose "
            f"storage is allocated, and got {tensor.dtype} on {tensor.device}, shape {tuple(tensor.shape)}."
        )
    return tensor


def _activations(tensor: Tensor | None, x: Tensor) -> Any:
    found = _checked(tensor, x.shape, x, x.dtype)
    # Taking the address of a micro-batch would copy the whole batch that it shares with a snapshot.
    return found.clone() if found is not None and is_lazy_copy(found) else found


def _row(values: Tensor | None, x: Tensor) -> Any:
    return _checked(values, x.shape[1:2], x, torch.float32)


def _moments(values: Tensor, x: Tensor) -> Any:
    return _checked(values, torch.Size((3, x.shape[1])), x, None)


def merge(pieces: Tensor) -> Tensor:
    _, count, width = pieces.shape
    merged = pieces.new_empty((3, width), dtype=torch.float64)
    _launch(kernels.merge, (-(-width // 8),), pieces, merged, count, width, *pieces.stride()[:2], PIECES=64, CHANNELS=8)
    return merged


def moments(x: Tensor) -> Tensor:
    shape = _shape_of(x)
    pieces = x.new_empty((3, shape.parts, x.shape[1]) if shape.parts > 1 else (3, x.shape[1]), dtype=torch.float64)
    _launch(kernels.moments, (shape.blocks, shape.parts), _activations(x, x), pieces, **shape.arguments)
    return merge(pieces) if shape.parts > 1 else pieces


def normalise(
    x: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    bounds: tuple[float, float] | None = None,
) -> Tensor:
    """In the same pass it can add `residual`, and then clamp to `bounds`."""
    shape, y = _shape_of(x), torch.empty_like(x)
    tensors = _activations(x, x), y, _moments(moments, x), _row(weight, x), _row(bias, x), _activations(residual, x)
    limits = (None, None) if bounds is None else map(float, bounds)
    _launch(kernels.normalise, (shape.blocks, shape.spread), *tensors, float(eps), *limits, **shape.arguments)
    return y


def _blank_sums(x: Tensor, parts: int = 1) -> tuple[Tensor, Tensor]:
    size = (parts, x.shape[1]) if parts > 1 else x.shape[1:2]
    return x.new_empty(size, dtype=torch.float32), x.new_empty(size, dtype=torch.float32)


def _parts(dy: Tensor, x: Tensor, moments: Tensor, eps: float, shape: _Shape) -> tuple[Tensor, Tensor]:
    parts, grid = _blank_sums(x, shape.parts), (shape.blocks, shape.parts)
    _launch(kernels.gradient_sums, grid, dy, x, moments, *parts, float(eps), **shape.arguments)
    return parts


def gradient_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    shape, width = _shape_of(x), x.shape[1]
    parts = _parts(_activations(dy, x), _activations(x, x), _moments(moments, x), eps, shape)
    if shape.parts == 1:
        return parts
    sums = _blank_sums(x)
    _launch(kernels.add_parts, (-(-width // 8),), *parts, *sums, shape.parts, width, PIECES=_MOST_PARTS, CHANNELS=8)
    return sums


def input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xhat: Tensor, eps: float
) -> Tensor:
    shape, dx = _shape_of(x), torch.empty_like(x)
    tensors = _activations(dy, x), _activations(x, x), dx, _moments(moments, x), _row(weight, x)
    sums = _row(sum_dy, x), _row(sum_dy_xhat, x), None, None, 1
    grid = shape.blocks, shape.spread
    _launch(kernels.input_gradient, grid, *tensors, *sums, float(eps), PIECES=1, **shape.arguments)
    return dx


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    found = moments(x)
    return normalise(x, found, weight, bias, eps), found


def backward(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`gradient_sums` and `input_gradient`, in two launches. Returns dx, Σdy and Σdy·x̂."""
    shape, dx, sums = _shape_of(x), torch.empty_like(x), _blank_sums(x)
    dy, x, moments = _activations(dy, x), _activations(x, x), _moments(moments, x)
    tensors = dy, x, dx, moments, _row(weight, x), *_parts(dy, x, moments, eps, shape), *sums
    grid = shape.blocks, shape.parts
    _launch(kernels.input_gradient, grid, *tensors, shape.parts, float(eps), PIECES=_MOST_PARTS, **shape.arguments)
    return dx, *sums


def update(mean: Tensor, variance: Tensor, updates: Tensor | None, momentum: float | None, moments: Tensor) -> bool:
    """One layer's update. False, with nothing done, if its buffers are not of a kind that the kernel takes."""
    usual = all(
        type(x) in PLAIN and x.device == moments.device and x.is_contiguous() and is_allocated(x)
        for x in (mean, variance, updates)
        if x is not None
    )
    if not (
        usual
        and mean.dtype in DTYPES
        and variance.dtype in DTYPES
        and mean.shape == variance.shape == moments.shape[1:]
    ):
        return False
    rate = None if momentum is None and updates is not None else float(momentum or 0)
    _launch(kernels.update, (1,), mean, variance, updates, moments, rate, len(mean), moments.stride(0), CHANNELS=512)
    return True
