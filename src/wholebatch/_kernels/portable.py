"""The passes in fused ATen operators: any device, and nothing read back to the host."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch._kernels.moments import biased_variance, count_of, widest, working_dtype
from wholebatch._torch import internals


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shapes (C,) values to broadcast against `x`."""
    return values.view(-1, *[1] * (x.dim() - 2))


def blank_moments(x: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Moments with only the count, and their other two rows, which stock kernels fill as running statistics."""
    width = x.shape[1]
    blank = x.new_zeros((3, width + -width % 4), dtype=dtype or working_dtype(x))  # cuDNN wants each row on 16 bytes
    moments = blank[:, :width] if width % 4 else blank
    count, mean, variance = moments.unbind()
    # Selective checkpointing refuses a cached tensor whose version has risen.
    with internals.bookkeeping() if internals.is_watched() else nullcontext():
        count.fill_(count_of(x))
    return moments, mean, variance


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Stock BatchNorm (cuDNN on CUDA) with stock's autograd. With momentum 1 it leaves its moments behind, for free."""
    if torch.compiler.is_compiling() or internals.is_transforming():
        # Writes through views do not survive tracing.
        count, mean, variance = (x.new_full(x.shape[1:2], v, dtype=working_dtype(x)) for v in (count_of(x), 0, 0))
        y = F.batch_norm(x, mean, variance, weight, bias, True, 1.0, eps)
        return y, torch.stack((count, mean, variance)).detach()
    moments, mean, variance = blank_moments(x)
    return torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, torch.backends.cudnn.enabled), moments


def moments(x: Tensor) -> Tensor:
    result, mean, variance = blank_moments(x)
    if count_of(x) > 1:
        torch.batch_norm_update_stats(x, mean, variance, 1.0)
    elif count_of(x) == 1:
        mean.copy_(x.flatten())
    return corrected(result, x) if may_drift(x, result) else result


def masked_moments(x: Tensor, mask: Tensor) -> Tensor:
    """The moments of `x` where `mask` is true. Elsewhere `x` must be zero."""
    axes, dtype = [0, *range(2, x.dim())], working_dtype(x)
    count = mask.sum().to(widest(x.device)).expand(x.shape[1])
    guess = (x.sum(axes, dtype=dtype) / count.clamp(min=1)).to(dtype)
    centred = (x - per_channel(guess, x)).mul_(mask)
    drift = centred.sum(axes) / count.clamp(min=1)  # the rounding error of `guess`
    squares = (centred.square_().sum(axes) - count * drift.square()).clamp(min=0)
    return torch.stack((count, guess + drift, squares / (count - 1).clamp(min=1)))


def may_drift(x: Tensor, moments: Tensor) -> bool:
    """On the CPU, stock kernels add channels-last rows one by one in float32. A mean of 1e4 then ruins the variance."""
    return x.is_cpu and moments.dtype == torch.float32 and x.stride(1) == 1


def corrected(moments: Tensor, x: Tensor) -> Tensor:
    """`moments`, taken again by a slower method if the drift in their mean could show in their variance."""
    count = count_of(x)
    if count < 128:
        return moments
    _, mean, variance = moments.unbind()
    if not (variance.addcmul(mean, mean, value=-1e5 * (count * 2**-26) ** 2) < 0).any().tolist():
        return moments
    variance, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())])
    return torch.stack((moments[0], mean, variance))


def normalise(x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    dtype = working_dtype(x)
    return F.batch_norm(x, moments[1].to(dtype), biased_variance(moments).to(dtype), weight, bias, False, 0.0, eps)


def gradient_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dtype = working_dtype(x)
    if not x.numel():
        return x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)
    if dy.stride() != x.stride():  # the CPU kernel misreads one channels-last sample whose batch stride is unusual
        dy = torch.empty_like(x).copy_(dy)
    invstd = (biased_variance(moments) + eps).rsqrt()
    return internals.batch_norm_sums(dy, x, moments[1].to(dtype), invstd.to(dtype))


def input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xhat: Tensor, eps: float
) -> Tensor:
    dtype = working_dtype(x)
    gain = (biased_variance(moments) + eps).rsqrt()
    gain = gain if weight is None else gain * weight
    share = -gain / moments[0].clamp(min=1)
    through_moments = normalise(x, moments, (share * sum_dy_xhat).to(dtype), (share * sum_dy).to(dtype), eps)
    return through_moments.addcmul_(dy, per_channel(gain.to(dtype), x))
