"""The passes in C++, for CPU tensors. Nothing reaches the kernel as a pointer until it has been checked here."""

import ctypes

import torch
from torch import Tensor, nn

from wholebatch._base.errors import WholebatchError

try:
    import wholebatch._base.kernels._cpu as _cpu

    instruction_sets = _cpu.instruction_sets()
    missing = None
except ImportError as error:
    instruction_sets = ()
    missing = f"it was not built or does not load ({error}); reinstall wholebatch with g++ or clang++ on the PATH"

chosen = 0  # an index into instruction_sets

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PLAIN = (Tensor, nn.Parameter)


def _find_thread_pool() -> int:
    """The entry to the OpenMP runtime that PyTorch itself loaded, or 0. A second pool would fight it for the cores."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


thread_pool = _find_thread_pool()


def _layout(x: Tensor) -> torch.memory_format | None:
    if x.is_contiguous():
        return torch.contiguous_format
    layout = _CHANNELS_LAST.get(x.dim())
    return layout if layout is not None and x.is_contiguous(memory_format=layout) else None


def covers(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    return (
        x.is_cpu
        and type(x) in _PLAIN
        and x.dtype in _DTYPES
        and x.layout == torch.strided
        and x.numel() > 0
        and not x.is_neg()
        and _layout(x) is not None
        and (weight is None or (type(weight) in _PLAIN and weight.is_cpu and weight.is_contiguous()))
        and (bias is None or (type(bias) in _PLAIN and bias.is_cpu and bias.is_contiguous()))
    )


def _pointer(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> int:
    if tensor is None:
        return 0
    if not (
        tensor.is_cpu
        and tensor.dtype == dtype
        and tensor.shape == shape
        and tensor.is_contiguous(memory_format=layout)
        # Sharding and offloading free a tensor's storage and keep its shape.
        and tensor.untyped_storage().nbytes() >= tensor.storage_offset() * dtype.itemsize + tensor.nbytes
    ):
        raise WholebatchError(
            f"the native kernel needs a dense {dtype} CPU tensor of shape {tuple(shape)} whose storage is allocated, "
            f"and got {tensor.dtype} on {tensor.device}, shape {tuple(tensor.shape)}, strides {tensor.stride()}."
        )
    return tensor.data_ptr()


def _run(
    x: Tensor,
    moments: Tensor,
    eps: float,
    *,
    reduce: bool,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    dy: Tensor | None = None,
    sums: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> None:
    shape, dtype, layout, dense = x.shape, x.dtype, _layout(x), torch.contiguous_format
    if layout is None or dtype not in _DTYPES or len(shape) < 2 or not x.numel():
        raise WholebatchError(f"the native kernel does not cover {dtype}, shape {tuple(shape)}, strides {x.stride()}.")
    c = shape[1]
    count = x.numel() // c
    n = shape[0] if layout == dense else count
    if dy is not None:
        dy = dy.resolve_neg().contiguous(memory_format=layout)
    _cpu.run(
        chosen,
        thread_pool,
        torch.get_num_threads(),
        _DTYPES[dtype],
        n,
        c,
        count // n,
        _pointer(x, shape, dtype, layout),
        _pointer(dy, shape, dtype, layout),
        _pointer(out, shape, dtype, layout),
        _pointer(weight, (c,), torch.float32, dense),
        _pointer(bias, (c,), torch.float32, dense),
        _pointer(moments, (3, c), torch.float64, dense),
        _pointer(sums[0], (c,), torch.float32, dense),
        _pointer(sums[1], (c,), torch.float32, dense),
        reduce,
        eps,
    )


def _new_moments(x: Tensor) -> Tensor:
    return x.new_empty((3, x.shape[1]), dtype=torch.float64)


def _new_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[1], dtype=torch.float32), x.new_empty(x.shape[1], dtype=torch.float32)


def moments(x: Tensor) -> Tensor:
    result = _new_moments(x)
    _run(x, result, 0.0, reduce=True)
    return result


def normalise(x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = torch.empty_like(x)
    _run(x, moments, eps, reduce=False, out=y, weight=weight, bias=bias)
    return y


def gradient_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sums = _new_sums(x)
    _run(x, moments, eps, reduce=True, dy=dy, sums=sums)
    return sums


def input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xhat: Tensor, eps: float
) -> Tensor:
    dx = torch.empty_like(x)
    _run(x, moments, eps, reduce=False, out=dx, weight=weight, dy=dy, sums=(sum_dy, sum_dy_xhat))
    return dx


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """`moments` and `normalise` together, while the data is in cache."""
    y, result = torch.empty_like(x), _new_moments(x)
    _run(x, result, eps, reduce=True, out=y, weight=weight, bias=bias)
    return y, result


def backward(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`gradient_sums` and `input_gradient` together. Returns dx, Σdy and Σdy·x̂."""
    dx, sums = torch.empty_like(x), _new_sums(x)
    _run(x, moments, eps, reduce=True, out=dx, weight=weight, dy=dy, sums=sums)
    return dx, *sums
