"""The converted layer: one forward for every mode.

`Layer` sits at the bottom of a class's bases, directly above PyTorch's own base class, so that a subclass's
`super().forward` arrives here.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch._base.errors import BadValue, name
from wholebatch._base.moments import count_of, working_dtype
from wholebatch._base.torch_internals import StockBatchNorm, member_tables
from wholebatch._core import normalise, ranks
from wholebatch._core.running import Running
from wholebatch._core.tracker import Tracker, record


def check_options(sync: object, group: object) -> None:
    if sync not in (None, "off", "running", "full"):
        raise BadValue(f"sync must be 'off', 'running', 'full' or None, not {sync!r}.")
    ranks.check_group(group)


def idle_group(group: object) -> BadValue:
    return BadValue(f"group={group!r} would have no effect without `sync`. Add sync='full' or sync='running'.")


class _Setting:
    """A readable setting. It gives way to an attribute of the same name that a converted subclass already had."""

    def __set_name__(self, owner: type, key: str) -> None:
        self.key = key

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Any:
        if layer is None:
            return self
        for table in member_tables(layer):
            if self.key in table:
                return table[self.key]
        return getattr(layer._wholebatch, self.key)

    def __set__(self, layer: Layer, value: object) -> None:
        if self.key not in vars(layer):
            raise AttributeError(f"{self.key} is read-only: call wholebatch.convert(model, {self.key}=...).")
        vars(layer)[self.key] = value


class Layer(StockBatchNorm):
    _wholebatch: Tracker
    sync = _Setting()
    group = _Setting()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sync: str | None = None,
        group: ranks.Group = None,
        **stock: Any,
    ) -> None:
        check_options(sync, group)
        if sync is None and group is not None:
            raise idle_group(group)
        tracker = vars(self)["_wholebatch"] = Tracker()
        tracker.sync, tracker.group = sync or "off", group
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **stock)
        if tracker.sync != "off":
            ranks.resolve(group)

    # fairscale's checkpoint_wrapper would otherwise turn tracking off in the first pass, the only one that records.
    disable_patch_batchnorm = True

    def forward(self, input: Tensor) -> Tensor:
        self._check_input(input)
        if self.training:
            return self._train(input)
        if self.running_mean is None and count_of(input) == 1:
            raise normalise.one_value(self._wholebatch.path, input)
        mean, weight, bias = self.running_mean, self.weight, self.bias
        if mean is not None and weight is not None and weight.dtype != mean.dtype:
            # FSDP's mixed precision casts parameters and not buffers, which stock BatchNorm refuses on the CPU.
            weight, bias = weight.to(mean.dtype), None if bias is None else bias.to(mean.dtype)
        return F.batch_norm(input, mean, self.running_var, weight, bias, mean is None, self.momentum or 0.0, self.eps)

    def _train(self, x: Tensor) -> Tensor:
        tracker = self._wholebatch
        if self.eps <= 0:
            raise BadValue(f"{name(tracker.path)} has eps={self.eps}. It must be positive in training.")
        weight, bias = self._widen(self.weight, x), self._widen(self.bias, x)
        y, moments = normalise.batch_norm(x, weight, bias, self.eps, tracker)
        mean = self.running_mean
        if self.track_running_stats and mean is not None:
            buffers = mean, self.running_var, self.num_batches_tracked
            compiled = torch.compiler.is_compiling()
            record(tracker.handle, moments, *buffers, self.momentum, torch.is_grad_enabled(), compiled)
        return y

    def _widen(self, parameter: Tensor | None, x: Tensor) -> Tensor | None:
        """A 16-bit parameter is cast up, so that the statistics are not computed in 16 bits."""
        dtype = working_dtype(x)
        if parameter is None or parameter.dtype == dtype:
            return parameter
        if parameter.dtype.itemsize > 2:
            raise BadValue(
                f"{name(self._wholebatch.path)} holds {parameter.dtype} and got {x.dtype} input. Cast one to the other."
            )
        return parameter.to(dtype)

    def _check_input(self, x: Tensor) -> None:
        try:
            self._check_input_dim(x)  # type: ignore[no-untyped-call]
        except ValueError as error:
            raise self._bad_input(x, f"{error}. Reshape it, or use the BatchNorm class for that rank") from None
        if x.dim() < 2 or x.shape[1] == 0:
            raise self._bad_input(x, "it needs a batch axis and at least one channel")
        if not x.is_floating_point():
            raise self._bad_input(x, f"it is {x.dtype}. Cast it to a floating-point dtype")
        # Not `num_features`: pruning tools replace the tensors and leave that behind.
        sized = self.running_mean if self.running_mean is not None else self.weight
        if sized is not None and x.shape[1] != sized.shape[0]:
            raise self._bad_input(x, f"the layer has {sized.shape[0]} channels, not {x.shape[1]}. Put them on axis 1")

    def _bad_input(self, x: Tensor, reason: str) -> BadValue:
        return BadValue(f"{name(self._wholebatch.path)} cannot take input of shape {tuple(x.shape)}: {reason}.")

    def reset_running_stats(self) -> None:
        self._wholebatch.take()
        super().reset_running_stats()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(prefix + key in state_dict for key in ("running_mean", "running_var")):
            self._wholebatch.take()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        sync = self._wholebatch.sync
        stock: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return stock if sync == "off" else f"{stock}, sync={sync!r}"


def running_of(layer: StockBatchNorm) -> Running | None:
    """The layer's running statistics, unless it has none or is lazy and has yet to run."""
    mean, variance = layer.running_mean, layer.running_var
    if mean is None or variance is None or nn.parameter.is_lazy(mean):
        return None
    return Running(mean, variance, layer.num_batches_tracked, layer.momentum)


class BatchNorm1d(nn.BatchNorm1d, Layer):
    """`nn.BatchNorm1d`, converted: for (N, C) or (N, C, L) input. See `BatchNorm2d`."""

    __module__ = "wholebatch"


class BatchNorm2d(nn.BatchNorm2d, Layer):
    """`nn.BatchNorm2d`, converted: for (N, C, H, W) input.

    In training, y = (x - mean) / sqrt(variance + eps) * weight + bias, with each channel's mean and biased variance.
    The running statistics take the unbiased variance, once per real forward or once per `accumulate` window, and never
    from a replay. An update from no samples, or to a non-finite value, is dropped. Eval mode is stock.

    It takes the stock arguments, and `sync` and `group` as `convert` does.
    """

    __module__ = "wholebatch"


class BatchNorm3d(nn.BatchNorm3d, Layer):
    """`nn.BatchNorm3d`, converted: for (N, C, D, H, W) input. See `BatchNorm2d`."""

    __module__ = "wholebatch"
