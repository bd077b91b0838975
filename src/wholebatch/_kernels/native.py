"""The passes in C++, for CPU tensors. Nothing reaches the kernel as a pointer until it has been checked here."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._kernels.operands import DTYPES, are_dense, is_allocated, layout_of
from wholebatch._torch.internals import library_file
from wholebatch._torch.storage import address_to_read

try:
    import wholebatch._kernels._cpu as _cpu

    kernel, instruction_sets = _cpu, _cpu.instruction_sets()
    missing = None
except ImportError as error:
    instruction_sets = ()
    missing = f"it was not built or does not load ({error}); reinstall wholebatch with g++ or clang++ on the PATH"

chosen = 0  # an index into instruction_sets

_CPU = torch.device("cpu")
UNBOUNDED = -math.inf, math.inf


def _find_thread_pool() -> int:
    """The entry to the OpenMP runtime that PyTorch itself loaded, or 0. A second pool would fight it for the cores."""
    try:
        return ctypes.cast(ctypes.CDLL(library_file()).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


thread_pool = _find_thread_pool()


def takes(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in DTYPES


def covers(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    on_host = x.is_cpu and (weight is None or weight.is_cpu) and (bias is None or bias.is_cpu)
    return on_host and are_dense(x, weight, bias)


def _pointer(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, dense: bool = False) -> int:
    """The address of a tensor that we were given. Those that are made here need no check."""
    if tensor is None:
        return 0
    if (
        tensor.is_cpu
        and tensor.dtype is dtype
        and tensor.shape == shape
        and (dense or tensor.is_contiguous())
        and is_allocated(tensor)
    ):
        return address_to_read(tensor)
    raise WholebatchError(
        f"the native kernel needs a dense {dtype} CPU tensor of shape {tuple(shape)} whose storage is allocated, "
        f"and got {tensor.dtype} on {tensor.device}, shape {tuple(tensor.shape)}, strides {tensor.stride()}."
    )


def _run(
    x: Tensor,
    moments: Tensor | None,
    eps: float,
    *,
    output: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    dy: Tensor | None = None,
    sums: tuple[Tensor, Tensor] | None = None,
    residual: Tensor | None = None,
    bounds: tuple[float, float] | None = None,
    out: Tensor | None = None,
) -> Any:
    """Computes the moments if they are None or, with `dy`, the sums if they are. Returns output, moments and sums."""
    shape, dtype, layout, size = x.shape, x.dtype, layout_of(x), x.numel()
    if layout is None or dtype not in DTYPES or len(shape) < 2 or not size:
        raise WholebatchError(f"the native kernel does not cover {dtype}, shape {tuple(shape)}, strides {x.stride()}.")
    c = shape[1]
    n, row, reduce = shape[0] if layout is torch.contiguous_format else size // c, (c,), False
    if moments is None:
        moments, reduce = torch.empty(3, c, dtype=torch.float64, device=_CPU), True
        at_moments = moments.data_ptr()
    else:
        at_moments = _pointer(moments, (3, c), torch.float64)
    at_dy, at_sums = 0, (0, 0)
    if dy is not None:
        if dy.is_neg() or dy.stride() != x.stride():
            dy = dy.resolve_neg().contiguous(memory_format=layout)
        at_dy = _pointer(dy, shape, dtype, True)
        if sums is None:
            first = torch.empty(c, dtype=torch.float32, device=_CPU)
            sums = first, torch.empty_like(first)
            at_sums, reduce = (sums[0].data_ptr(), sums[1].data_ptr()), True
        else:
            at_sums = _pointer(sums[0], row, torch.float32), _pointer(sums[1], row, torch.float32)
    residual = None if residual is None else residual.resolve_neg().contiguous(memory_format=layout)
    out = torch.empty_like(x) if output and out is None else out
    kernel.run(
        chosen,
        thread_pool,
        torch.get_num_threads(),
        DTYPES[dtype],
        n,
        c,
        size // c // n,
        _pointer(x, shape, dtype, True),
        at_dy,
        0 if out is None else out.data_ptr(),
        _pointer(weight, row, torch.float32),
        0 if bias is None else _pointer(bias, row, torch.float32),
        at_moments,
        *at_sums,
        reduce,
        eps,
        0 if residual is None else _pointer(residual, shape, dtype, True),
        *(bounds or UNBOUNDED),
    )
    return out, moments, sums


def moments(x: Tensor) -> Tensor:
    found: Tensor = _run(x, None, 0.0, output=False)[1]
    return found


def normalise(
    x: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    bounds: tuple[float, float] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """In the same pass it can add `residual`, and then clamp to `bounds`. `out` is a new tensor that is like `x`."""
    y: Tensor = _run(x, moments, eps, output=True, weight=weight, bias=bias, residual=residual, bounds=bounds, out=out)[
        0
    ]
    return y


def gradient_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sums: tuple[Tensor, Tensor] = _run(x, moments, eps, output=False, dy=dy)[2]
    return sums


def input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xhat: Tensor, eps: float
) -> Tensor:
    dx: Tensor = _run(x, moments, eps, output=True, weight=weight, dy=dy, sums=(sum_dy, sum_dy_xhat))[0]
    return dx


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """`moments` and `normalise` together, while the data is in cache."""
    y, found, _ = _run(x, None, eps, output=True, weight=weight, bias=bias)
    return y, found


def backward(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`gradient_sums` and `input_gradient` together. Returns dx, Σdy and Σdy·x̂."""
    dx, _, (sum_dy, sum_dy_xhat) = _run(x, moments, eps, output=True, weight=weight, dy=dy)
    return dx, sum_dy, sum_dy_xhat


def update(mean: Tensor, variance: Tensor, updates: Tensor | None, momentum: float | None, moments: Tensor) -> bool:
    """One layer's update. False, with nothing done, if its buffers are not of a kind that the kernel takes."""
    row = moments.shape[1:]
    if not (
        is_usual(mean, row, torch.float32)
        and is_usual(variance, row, torch.float32)
        and is_usual(moments, (3, row[0]), torch.float64)
        and (updates is None or is_usual(updates, (), torch.long))
    ):
        for freed in (x for x in (mean, variance) if type(x) is Tensor and x.is_cpu and not is_allocated(x)):
            _pointer(freed, row, freed.dtype)  # it raises, where PyTorch's `cat` would crash
        return False
    counter = 0 if updates is None else updates.data_ptr()
    places = mean.data_ptr(), variance.data_ptr(), counter, address_to_read(moments)
    kernel.update(*places, row[0], momentum is None and updates is not None, momentum or 0.0)
    return True


def is_usual(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    plain = type(tensor) is Tensor and tensor.dtype is dtype and tensor.is_cpu and not tensor.is_neg()
    return plain and tensor.shape == shape and tensor.is_contiguous() and is_allocated(tensor)
