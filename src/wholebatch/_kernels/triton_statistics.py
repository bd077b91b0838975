"""Kernels on moments alone. Each says so if it has given way, and its caller then uses ATen."""

from typing import Any

import torch
from torch import Tensor

from wholebatch._kernels import triton_kernels, trust
from wholebatch._kernels.fused import check, launch
from wholebatch._kernels.fused.launch import Launch, pointer
from wholebatch._kernels.fused.operators import TYPES
from wholebatch._kernels.operands import DTYPES, PLAIN, are_dense, is_allocated, is_row
from wholebatch._torch.storage import allocator_on

_MERGED_CHANNELS = 8  # for each program
BLANKED = 1024  # numbers, for each program


def reaches(moments: Tensor) -> bool:
    return type(moments) is Tensor and moments.dtype in (torch.float32, torch.float64) and moments.stride(-1) == 1


def blanker(device: torch.device) -> Launch | None:
    """The kernel that writes float32 moments with only their count."""
    return trust.trusted("blank", device, lambda: _blanker(device), lambda built: _check_blank(built, device))


def _blanker(device: torch.device) -> Launch:
    signature = {"moments": "*fp32", "count": "fp32", "C": "i32"}
    return launch.launcher(triton_kernels.blank, signature, device, NUMBERS=BLANKED)


def _check_blank(kernel: Launch, device: torch.device) -> Tensor:
    moments = torch.ones(7, 600, dtype=torch.float32, device=device)
    kernel(2, 2, moments, 7.0, 600)
    expected = torch.tensor([[7], [0], [0]] * 2 + [[1]], dtype=torch.float32, device=device).expand(7, 600)
    return check.differing(moments, expected, 1e-6)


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
    merged = allocator_on(pieces.device)((3, width), (width, 1), torch.float64)
    kernel(-(-width // _MERGED_CHANNELS), 1, pointer(pieces), pointer(merged), count, width, *pieces.stride()[:2])
    return merged


def _check_merge(kernel: Launch, dtype: torch.dtype, device: torch.device) -> Tensor:
    x = check.drawn(torch.Generator("cpu").manual_seed(0), 35, 3, 11).to(device, dtype)
    pieces = torch.stack((torch.full_like(x[:, 0], 3), x.mean(1), x.var(1)))
    expected = torch.full_like(x[0, 0], 105), x.mean((0, 1)), x.var((0, 1))
    return check.differing(_merge(kernel, pieces) / torch.stack(expected), torch.ones_like(x[0]), 1e-4)


def update(mean: Tensor, variance: Tensor, updates: Tensor | None, momentum: float | None, moments: Tensor) -> bool:
    """One layer's update. False, with nothing done, if the kernel has given way or does not take such buffers."""
    if not takes_buffers(mean, variance, updates, moments.shape[1], moments.device):
        return False
    kernel = updater(mean.dtype, moments.dtype, updates is not None, moments.device)
    if kernel is not None:
        rate = float(momentum or 0), int(momentum is None)
        kernel(1, 1, mean, variance, updates, pointer(moments), *rate, moments.shape[1], moments.stride(0))
    return kernel is not None


def takes_a_layer(*tensors: Any) -> bool:
    """Its input, weight, bias, running mean, running variance and counter."""
    x, weight, bias, mean, variance, updates = tensors
    if any(tensor is None for tensor in tensors) or x.dim() < 2 or not are_dense(x, weight, bias):
        return False
    if x.numel() == x.shape[1] or not is_row(weight, x) or not is_row(bias, x):
        return False
    return takes_buffers(mean, variance, updates, x.shape[1], x.device)


def takes_buffers(mean: Tensor, variance: Tensor, updates: Tensor | None, width: int, device: torch.device) -> bool:
    for x in (mean, variance) if updates is None else (mean, variance, updates):
        if not (type(x) in PLAIN and x.device == device and x.is_contiguous() and not x.is_neg() and is_allocated(x)):
            return False
    if updates is not None and (updates.dtype is not torch.long or updates.numel() != 1):
        return False
    return mean.dtype in DTYPES and variance.dtype is mean.dtype and mean.shape == variance.shape == (width,)


def updater(dtype: torch.dtype, moments: torch.dtype, counts: bool, device: torch.device) -> Launch | None:
    """The kernel for buffers and moments of those dtypes, with a counter or without."""
    kind = dtype, moments, counts, device
    return trust.trusted(("update", kind), device, lambda: _updater(*kind), lambda built: _check_update(built, *kind))


def _updater(dtype: torch.dtype, moments: torch.dtype, counts: bool, device: torch.device) -> Launch:
    signature = {"mean": f"*{TYPES[dtype]}", "variance": f"*{TYPES[dtype]}", "updates": "*i64"}
    signature |= {"moments": f"*{TYPES[moments]}", "momentum": "fp32", "averages": "i32", "C": "i32", "stride": "i32"}
    return launch.launcher(triton_kernels.update, signature, device, COUNTS=counts, CHANNELS=512)


def _check_update(kernel: Launch, dtype: torch.dtype, wide: torch.dtype, counts: bool, device: torch.device) -> Tensor:
    """One update by a momentum, one by the count, and one that is dropped."""
    values = check.drawn(torch.Generator("cpu").manual_seed(0), 5, 600).to(device)
    buffers, moments = values[:2].to(dtype, copy=True), values[2:].to(wide) * 8
    updates = torch.full((), 2, dtype=torch.long, device=device)
    expected = buffers.float().lerp(moments[1:].float(), 0.6).lerp(moments[1:].float(), 0.25 * counts)
    given = 1, 1, *buffers, updates if counts else None, moments
    kernel(*given, 0.6, 0, 600, 600)
    kernel(*given, 0.0, 1, 600, 600)
    moments[2, -1:].fill_(torch.inf)
    kernel(*given, 0.6, 0, 600, 600)
    wrong = check.differing(buffers, expected, 1e-4 if dtype is torch.float32 else 1e-2)
    return wrong + (updates != 2 + 2 * counts)
