"""The passes as formulas, on Triton. Each falls back by itself if its kernel has given way."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._kernels import fused, portable, triton_statistics, trust
from wholebatch._kernels import stock_call as stock_call
from wholebatch._kernels.formula import ACTIVATION, CHANNEL, MOMENTS, NUMBER, PARTS, Formula, Term
from wholebatch._kernels.fused.launch import INTERPRETED as INTERPRETED
from wholebatch._kernels.fused.launch import Launch, pointer
from wholebatch._kernels.fused.tiling import ALIGNMENT
from wholebatch._kernels.operands import are_dense, is_allocated, is_row, layout_of
from wholebatch._torch.cuda import address_of
from wholebatch._torch.internals import guard_of

_WIDE = torch.float32, torch.float64  # the dtypes of moments


def _formula(name: str, dtype: torch.dtype, moments: torch.dtype, weight: bool, bias: bool) -> Formula:
    terms: list[Term] = []

    def given(kind: str, dtype: torch.dtype = torch.float32, present: bool = True) -> int | None:
        terms.extend([Term(kind, (), dtype)] * present)
        return len(terms) - 1 if present else None

    inputs = [given(ACTIVATION, dtype) for _ in range(1 if name in ("moments", "normalise") else 2)]
    if name != "moments":
        inputs += given(MOMENTS, moments), given(NUMBER)
    if name in ("moments", "gradient_sums"):
        return Formula(tuple(terms), (), (Term(name, tuple(inputs)),))
    inputs.append(given(CHANNEL, present=weight))
    if name == "normalise":
        inputs.append(given(CHANNEL, present=bias))
    else:
        inputs += [given(PARTS)] * 2 if name == "backward" else [given(CHANNEL), given(CHANNEL)]
    result = Term("normalise" if name == "normalise" else "input_gradient", tuple(inputs), dtype)
    return Formula((*terms, result), (len(terms),))


@functools.lru_cache(maxsize=4096)
def _prepared(kind: Any, shape: torch.Size, planar: bool, device: torch.device, refusals: int) -> fused.Kernel | None:
    """With `refusals` in the key, a kernel that was refused only for the length of a capture is asked for again."""
    return fused.prepare(_formula(*kind), shape, planar, device)


def _kernel(
    name: str, x: Tensor, moments: torch.dtype | None = None, weight: Tensor | None = None, bias: Tensor | None = None
) -> fused.Kernel | None:
    kind = name, x.dtype, moments, weight is not None, bias is not None
    return _prepared(kind, x.shape, x.is_contiguous(), x.device, trust.refusals)


def _checked(tensor: Tensor, shape: tuple[int, ...], x: Tensor, dtypes: tuple[torch.dtype, ...], layout: Any) -> Tensor:
    """A tensor that we were given, dense as the kernels will read it. Those that are made here need no check."""
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != x.device or not _has_memory(tensor):
        raise WholebatchError(
            f"the Triton kernels need a {dtypes[-1]} tensor of shape {tuple(shape)} on {x.device} whose storage is "
            f"allocated, and got {tensor.dtype} on {tensor.device}, shape {tuple(tensor.shape)}."
        )
    if tensor.is_neg() or not tensor.is_contiguous(memory_format=layout):
        return tensor.resolve_neg().contiguous(memory_format=layout)
    return tensor


def _has_memory(tensor: Tensor) -> bool:
    """A broadcast gradient rightly has fewer bytes than values."""
    return is_allocated(tensor) or (0 in tensor.stride() and tensor.untyped_storage().nbytes() > 0)


def _activations(tensor: Tensor, x: Tensor) -> Tensor:
    return _checked(tensor, x.shape, x, (x.dtype,), layout_of(x) or torch.contiguous_format)


def _rows(x: Tensor, *rows: Tensor | None) -> list[Tensor]:
    shape = (x.shape[1],)
    return [_checked(row, shape, x, _WIDE[:1], torch.contiguous_format) for row in rows if row is not None]


def _moments(values: Tensor, x: Tensor) -> Tensor:
    return _checked(values, (3, x.shape[1]), x, _WIDE, torch.contiguous_format)


def _result(kernel: fused.Kernel, constants: list[Any], *activations: Tensor) -> Tensor:
    result = torch.empty_like(activations[-1])
    kernel.start(constants)(kernel.sizes.samples, (*activations, result))
    return result


def _summed(kernel: fused.Kernel, constants: list[Any], *activations: Tensor) -> fused.Run:
    run = kernel.start(constants)
    run(kernel.sizes.samples, activations)
    return run


def moments(x: Tensor) -> Tensor:
    x = _activations(x, x)
    if (kernel := _kernel("moments", x)) is None:
        return portable.moments(x).double()
    return _summed(kernel, [], x).totals()[0][0]


def normalise(x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    x, constants = _activations(x, x), [_moments(moments, x), float(eps), *_rows(x, weight, bias)]
    if (kernel := _kernel("normalise", x, moments.dtype, weight, bias)) is None:
        return portable.normalise(x, moments, weight, bias, eps)
    return _result(kernel, constants, x)


def gradient_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dy, x, moments = _activations(dy, x), _activations(x, x), _moments(moments, x)
    if (kernel := _kernel("gradient_sums", x, moments.dtype)) is None:
        return portable.gradient_sums(dy, x, moments, eps)
    sum_dy, sum_dy_xhat = _summed(kernel, [moments, float(eps)], dy, x).totals()[0]
    return sum_dy, sum_dy_xhat


def input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xhat: Tensor, eps: float
) -> Tensor:
    dy, x = _activations(dy, x), _activations(x, x)
    constants = [_moments(moments, x), float(eps), *_rows(x, weight, sum_dy, sum_dy_xhat)]
    if (kernel := _kernel("input_gradient", x, moments.dtype, weight)) is None:
        return portable.input_gradient(dy, x, moments, weight, sum_dy, sum_dy_xhat, eps)
    return _result(kernel, constants, dy, x)


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    found = moments(x)
    return normalise(x, found, weight, bias, eps), found


def backward(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`gradient_sums` and `input_gradient`, in two launches. Returns dx, Σdy and Σdy·x̂."""
    dy, x, moments = _activations(dy, x), _activations(x, x), _moments(moments, x)
    summing, finishing = _kernel("gradient_sums", x, moments.dtype), _kernel("backward", x, moments.dtype, weight)
    if summing is None or finishing is None:
        sums = gradient_sums(dy, x, moments, eps)
        return input_gradient(dy, x, moments, weight, *sums, eps), *sums
    parts = _summed(summing, [moments, float(eps)], dy, x).parts()
    return _result(finishing, [moments, float(eps), *_rows(x, weight), *parts], dy, x), *parts[2:]


def checked(tensors: tuple[Any, ...], last: object) -> Call | None:
    """For the input, weight, bias, running mean, running variance and counter. None if the kernels cannot take them."""
    x, weight, bias, mean, variance, updates = tensors
    known = last if isinstance(last, Call) and last.is_alike(*tensors) else None
    if known is None and not triton_statistics.takes_a_layer(*tensors):
        return None
    # Sharding frees a storage and keeps its shape, which moves its address.
    places = address_of(weight), address_of(bias), mean.data_ptr(), variance.data_ptr(), updates.data_ptr()
    if known is not None and places == known.places:
        return known if is_allocated(x) else None
    if not all(map(is_allocated, tensors)):
        return None
    summing, normalising = _kernel("moments", x), _kernel("normalise", x, torch.float64, weight, bias)
    updating = triton_statistics.updater(mean.dtype, torch.float64, True, x.device)
    if summing is None or normalising is None or updating is None:
        return None
    return Call(tensors, places, summing, normalising, updating)


class Call:
    """A layer's call, checked once and then repeated with next to no checks, as `checked.Call` is on the CPU.

    On a GPU it holds no tensor. Its addresses serve only the forward for which `checked` has just returned it.
    """

    def __init__(
        self,
        tensors: tuple[Any, ...],
        places: tuple[int, ...],
        summing: fused.Kernel,
        normalising: fused.Kernel,
        updating: Launch,
    ) -> None:
        self.is_alike, self.places, self._width = guard_of(*tensors), places, tensors[0].shape[1]
        self._summing, self._normalising, self._updating = summing, normalising, updating
        self._layout = _new_like(tensors[0])
        self._pointers = tensors[1:] if INTERPRETED else places
        self._backward: Any = None  # a guard, and for tensors that pass it the two kernels and the layout of dx

    def forward(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        summing, eps = self._summing, float(eps)
        if address_of(x) % ALIGNMENT:
            ((found,),) = _summed(summing, [], x).totals()
            return _result(self._normalising, [found, eps, *self._pointers[:2]], x), found
        summing.once(at := pointer(x), pointer(parts := summing.new_parts()))
        (found,), y = summing.total(0, parts, summing.grid[1]), summing.compiled.empty(*self._layout)
        self._normalising.once(at, pointer(y), pointer(found), eps, *self._pointers[:2])
        return y, found

    def update(self, moments: Tensor, momentum: float | None) -> None:
        rate = float(momentum or 0), int(momentum is None)
        self._updating(1, 1, *self._pointers[2:], pointer(moments), *rate, self._width, self._width)

    def backward(self, dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor, eps: float) -> Any:
        """dx, Σdy and Σdy·x̂, or None if these are not tensors that the kernels take as they are."""
        tensors, known = (dy, x, moments, weight), self._backward
        if known is None or not known[0](*tensors):
            if not (are_dense(x, weight, None) and are_dense(dy, None, None) and is_row(weight, x)):
                return None
            if (dy.shape, dy.stride(), dy.dtype, dy.device) != (x.shape, x.stride(), x.dtype, x.device):
                return None
            if not triton_statistics.reaches(moments) or _moments(moments, x) is not moments:
                return None
            kernels = _kernel("gradient_sums", x, moments.dtype), _kernel("backward", x, moments.dtype, weight)
            if None in kernels:
                return None
            known = self._backward = guard_of(*tensors), *kernels, _new_like(x)
        if not all(map(is_allocated, tensors)):
            return None
        _, summing, finishing, layout = known
        if (address_of(dy) | address_of(x)) % ALIGNMENT:
            return backward(dy, x, moments, weight, eps)
        given, constants = (pointer(dy), pointer(x)), (pointer(moments), float(eps))
        summing.once(*given, *constants, at := pointer(parts := summing.new_parts()))
        dx, sums = summing.compiled.empty(*layout), (summing.new_row(), summing.new_row())
        finishing.once(*given, pointer(dx), *constants, pointer(weight), at, summing.grid[1], *map(pointer, sums))
        del parts  # an address keeps nothing alive
        return dx, *sums


def _new_like(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(x.shape), torch.empty_like(x, device="meta").stride(), x.dtype
