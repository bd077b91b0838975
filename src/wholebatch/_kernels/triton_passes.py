"""The passes as formulas, the merge and the update, on Triton. Each falls back alone if its kernel has given way."""

import functools
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._kernels import fused, portable, triton_kernels, trust
from wholebatch._kernels.formula import ACTIVATION, CHANNEL, MOMENTS, NUMBER, PARTS, Formula, Term
from wholebatch._kernels.fused import check, launch
from wholebatch._kernels.fused.launch import INTERPRETED as INTERPRETED
from wholebatch._kernels.fused.launch import Launch, pointer, readable
from wholebatch._kernels.fused.operators import TYPES
from wholebatch._kernels.operands import DTYPES, PLAIN, is_allocated, layout_of

_WIDE = torch.float32, torch.float64  # the dtypes of moments
_MERGED_CHANNELS = 8  # for each program


def reaches(moments: Tensor) -> bool:
    return type(moments) is Tensor and moments.dtype in _WIDE and moments.stride(-1) == 1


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
    name: str, x: Tensor, moments: Tensor | None = None, weight: Tensor | None = None, bias: Tensor | None = None
) -> fused.Kernel | None:
    kind = name, x.dtype, None if moments is None else moments.dtype, weight is not None, bias is not None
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
    kernel.start(constants)(result.shape[0], [*activations, result])
    return result


def moments(x: Tensor) -> Tensor:
    x = _activations(x, x)
    if (kernel := _kernel("moments", x)) is None:
        return portable.moments(x).double()
    run = kernel.start(())
    run(x.shape[0], [x])
    return run.totals()[0][0]


def normalise(x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    x, constants = _activations(x, x), [_moments(moments, x), float(eps), *_rows(x, weight, bias)]
    if (kernel := _kernel("normalise", x, moments, weight, bias)) is None:
        return portable.normalise(x, moments, weight, bias, eps)
    return _result(kernel, constants, x)


def gradient_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dy, x, moments = _activations(dy, x), _activations(x, x), _moments(moments, x)
    if (kernel := _kernel("gradient_sums", x, moments)) is None:
        return portable.gradient_sums(dy, x, moments, eps)
    run = kernel.start((moments, float(eps)))
    run(x.shape[0], [dy, x])
    sum_dy, sum_dy_xhat = run.totals()[0]
    return sum_dy, sum_dy_xhat


def input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xhat: Tensor, eps: float
) -> Tensor:
    dy, x = _activations(dy, x), _activations(x, x)
    constants = [_moments(moments, x), float(eps), *_rows(x, weight, sum_dy, sum_dy_xhat)]
    if (kernel := _kernel("input_gradient", x, moments, weight)) is None:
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
    summing, finishing = _kernel("gradient_sums", x, moments), _kernel("backward", x, moments, weight)
    if summing is None or finishing is None:
        sums = gradient_sums(dy, x, moments, eps)
        return input_gradient(dy, x, moments, weight, *sums, eps), *sums
    run = summing.start((moments, float(eps)))
    run(x.shape[0], [dy, x])
    parts = run.parts()
    return _result(finishing, [moments, float(eps), *_rows(x, weight), *parts], dy, x), *parts[2:]


def merge(pieces: Tensor) -> Tensor | None:
    """None if the kernel has given way."""
    dtype, device = pieces.dtype, pieces.device
    kernel = trust.trusted(
        ("merge", dtype), device, lambda: _merger(dtype, device), lambda built: _check_merge(built, dtype, device)
    )
    return None if kernel is None else _merge(kernel, pieces)


def _merger(dtype: torch.dtype, device: torch.device) -> Launch:
    signature = {"pieces": f"*{TYPES[dtype]}", "merged": "*fp64", "K": "i32", "C": "i32"}
    signature |= {"row_stride": "i64", "piece_stride": "i64"}
    return launch.launcher(triton_kernels.merge, signature, device, PIECES=32, CHANNELS=_MERGED_CHANNELS)


def _merge(kernel: Launch, pieces: Tensor) -> Tensor:
    _, count, width = pieces.shape
    merged = pieces.new_empty((3, width), dtype=torch.float64)
    kernel(-(-width // _MERGED_CHANNELS), 1, readable(pieces), merged, count, width, *pieces.stride()[:2])
    return merged


def _check_merge(kernel: Launch, dtype: torch.dtype, device: torch.device) -> Tensor:
    x = check.drawn(torch.Generator("cpu").manual_seed(0), 35, 3, 11).to(device, dtype)
    pieces = torch.stack((torch.full_like(x[:, 0], 3), x.mean(1), x.var(1)))
    expected = torch.full_like(x[0, 0], 105), x.mean((0, 1)), x.var((0, 1))
    return check.differing(_merge(kernel, pieces) / torch.stack(expected), torch.ones_like(x[0]), 1e-4)


def update(mean: Tensor, variance: Tensor, updates: Tensor | None, momentum: float | None, moments: Tensor) -> bool:
    """One layer's update. False, with nothing done, if the kernel has given way or does not take such buffers."""
    device = moments.device
    for x in (mean, variance) if updates is None else (mean, variance, updates):
        if not (type(x) in PLAIN and x.device == device and x.is_contiguous() and is_allocated(x)):
            return False
    if not (
        mean.dtype in DTYPES and variance.dtype is mean.dtype and mean.shape == variance.shape == moments.shape[1:]
    ):
        return False
    if updates is not None and (updates.dtype is not torch.long or updates.numel() != 1):
        return False
    kind = mean.dtype, moments.dtype, updates is not None, momentum is None and updates is not None
    kernel = trust.trusted(
        ("update", kind), device, lambda: _updater(*kind, device), lambda built: _check_update(built, *kind, device)
    )
    if kernel is not None:
        kernel(1, 1, mean, variance, updates, pointer(moments), float(momentum or 0), mean.shape[0], moments.stride(0))
    return kernel is not None


def _updater(dtype: torch.dtype, moments: torch.dtype, counts: bool, averages: bool, device: torch.device) -> Launch:
    signature = {"mean": f"*{TYPES[dtype]}", "variance": f"*{TYPES[dtype]}", "updates": "*i64"}
    signature |= {"moments": f"*{TYPES[moments]}", "momentum": "fp32", "C": "i32", "stride": "i32"}
    return launch.launcher(triton_kernels.update, signature, device, COUNTS=counts, AVERAGES=averages, CHANNELS=512)


def _check_update(
    kernel: Launch, dtype: torch.dtype, wide: torch.dtype, counts: bool, averages: bool, device: torch.device
) -> Tensor:
    """One update that is made, and one that is dropped. The momentum is also what the average would weigh it by."""
    values = check.drawn(torch.Generator("cpu").manual_seed(0), 5, 600).to(device)
    buffers, found = values[:2].to(dtype, copy=True), values[2:].to(wide) * 8
    updates = torch.full((), 3, dtype=torch.long, device=device)
    expected = torch.lerp(buffers.float(), found[1:].float(), 0.25)
    for _ in range(2):
        kernel(1, 1, *buffers, updates if counts else None, found, 0.0 if averages else 0.25, 600, 600)
        found[2, -1:].fill_(torch.inf)
    return check.differing(buffers, expected, 1e-4 if dtype is torch.float32 else 1e-2) + (updates != 3 + counts)
