"""The converted layer: one forward for every mode.

`Layer` sits at the bottom of a class's bases, directly above PyTorch's own base class, so that a subclass's
`super().forward` arrives here.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wholebatch._batchnorm import fairscale, normalise, shortcut
from wholebatch._batchnorm.masks import mask_for
from wholebatch._batchnorm.running import Running
from wholebatch._batchnorm.settings import Settings
from wholebatch._batchnorm.tracker import Tracker, check_mask, note, record
from wholebatch._distributed import ranks
from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._kernels import portable
from wholebatch._kernels.channels import count_of, working_dtype
from wholebatch._torch import dispatch
from wholebatch._torch.internals import (
    StockBatchNorm,
    check_rank,
    is_exporting,
    is_replica,
    is_transforming,
    is_vmapped,
    is_watched,
    member_tables,
)
from wholebatch._torch.recomputation import is_recomputing

_ALONE = Tracker()  # for a frozen layer, which never communicates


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
        return getattr(layer._wholebatch.settings, self.key)

    def __set__(self, layer: Layer, value: object) -> None:
        if self.key not in vars(layer):
            raise AttributeError(f"{self.key} is read-only: call wholebatch.convert(model, sync=..., group=...).")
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
        vars(self)["_wholebatch"] = Tracker(Settings(sync=sync or "off", group=group))
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **stock)
        if sync not in (None, "off"):
            ranks.resolve(group)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            if self.training and (y := shortcut.forward(self, input)) is not None:
                return self._wholebatch_normalised(y)
            if dispatch.is_looked_on():
                whole: Tensor = torch.overrides.handle_torch_function(Layer.forward, (), self, input)
                return whole
        mean, weight = self.running_mean, self.weight  # once, since a module's members are slow to look up
        _check_input(self, input, weight if mean is None else mean)
        mask = None if self._wholebatch.masking is None else _mask(self._wholebatch, input)
        x = input if mask is None else torch.where(mask, input, 0)  # not a product, which would keep a NaN
        if self.training or mean is None:
            y = self._wholebatch_normalised(_by_batch(self, x, mean, weight, mask))
        else:
            y = _by_running_statistics(self, x, mean, weight)
        return y if mask is None else torch.where(mask, y, 0)

    def _wholebatch_normalised(self, y: Tensor) -> Tensor:
        """For mixins. Every name on this class could collide with a subclass's, so the helpers are functions."""
        return y

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        return super().register_forward_pre_hook(fairscale.mute(hook), **options)

    def register_forward_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        return super().register_forward_hook(fairscale.mute(hook), **options)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._wholebatch.pending.buffers_replaced()  # `.to()` replaces the buffers
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _replicate_for_data_parallel(self) -> Any:
        settings = self._wholebatch.settings
        deferred = settings.chunks != 1 and not self._wholebatch.pending.in_window()
        if deferred or (settings.sync != "off" and ranks.is_running()):
            raise WholebatchError(
                f"{name(settings.path)} is deferred or synchronised, and nn.DataParallel would make its updates in "
                "copies that it throws away. Use DistributedDataParallel, or call wholebatch.convert(model, "
                "sync='off') and make each step's forwards under wholebatch.accumulate(model)."
            )
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def reset_running_stats(self) -> None:
        self._wholebatch.pending.take()
        super().reset_running_stats()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(prefix + key in state_dict for key in ("running_mean", "running_var")):
            self._wholebatch.pending.take()
            self._wholebatch.pending.buffers_replaced()  # assign=True replaces the buffers
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        sync = self._wholebatch.settings.sync
        stock: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return stock if sync == "off" else f"{stock}, sync={sync!r}"


def _mask(tracker: Tracker, x: Tensor) -> Tensor | None:
    assert tracker.masking is not None
    if torch.compiler.is_compiling():
        block = tracker.masking.block
        if not is_exporting():
            check_mask(tracker.handle, tracker.masking.token)
    else:
        block = tracker.masking.choose(tracker.path)
    return None if block is None else mask_for(block, x)


def _by_running_statistics(layer: Layer, x: Tensor, mean: Tensor, weight: Tensor | None) -> Tensor:
    bias: Tensor | None = layer.bias
    if weight is not None and weight.dtype != mean.dtype:
        # FSDP's mixed precision casts parameters and not buffers, which stock BatchNorm refuses on the CPU.
        weight, bias = weight.to(mean.dtype), None if bias is None else bias.to(mean.dtype)
    return F.batch_norm(x, mean, layer.running_var, weight, bias, False, layer.momentum or 0.0, layer.eps)


def _by_batch(layer: Layer, x: Tensor, mean: Tensor | None, weight: Tensor | None, mask: Tensor | None) -> Tensor:
    tracker, compiling, dtype = layer._wholebatch, torch.compiler.is_compiling(), working_dtype(x)
    if layer.eps <= 0:
        raise BadValue(f"{name(tracker.path)} has eps={layer.eps}: batch_norm eps must be positive during training.")
    weight, bias = _widen(layer, weight, x, dtype), _widen(layer, layer.bias, x, dtype)
    if not compiling and layer.training and tracker.pending.in_window() and not tracker.pending.pools_for(mean):
        _check_target(layer, mean)
    if not layer.training:  # frozen, with no running statistics
        if mask is not None:
            return normalise.batch_norm(x, weight, bias, layer.eps, _ALONE, mask)[0]
        if count_of(x) == 1:
            raise normalise.one_value(tracker.path, x.shape)
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, layer.eps)
    tracks = layer.track_running_stats and mean is not None
    if tracks and not compiling and is_transforming() and mask is None and any(map(is_vmapped, (x, mean))):  # type: ignore[arg-type]
        return _as_stock(layer, x, weight, bias)
    y, moments = normalise.batch_norm(x, weight, bias, layer.eps, tracker, mask)
    if tracks:
        doubtful = x.detach() if mask is None and portable.may_drift(x, moments) else None
        if compiling or is_watched():
            record(tracker.handle, moments, doubtful, *_running(layer), torch.is_grad_enabled(), compiling)
        else:
            note(tracker, moments, lambda: _running(layer), torch.is_grad_enabled(), doubtful)
    return y


def _as_stock(layer: Layer, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Under `vmap` the buffers stand for many, as in an ensemble, and only stock's kernel can update those."""
    tracker, running = layer._wholebatch, _running(layer)
    if tracker.settings.chunks != 1 or tracker.settings.peers("full") or tracker.settings.peers("running"):
        raise WholebatchError(
            f"{name(tracker.path)} is deferred or synchronised, which it cannot be under vmap. Loop over the models."
        )
    if not tracker.counts(torch.is_grad_enabled()):
        return F.batch_norm(x, running.mean.clone(), running.variance.clone(), weight, bias, True, 0.0, layer.eps)
    rate = running.momentum
    if rate is None:
        rate = 0.0 if running.updates is None else 1 / (float(running.updates) + 1)
    y = F.batch_norm(x, running.mean, running.variance, weight, bias, True, rate, layer.eps)
    if running.updates is not None:
        running.updates.add_(1)
    return y


def _running(layer: Any) -> Running:
    momentum = getattr(layer, "momentum", None)  # tracing drops it
    return Running(layer.running_mean, layer.running_var, layer.num_batches_tracked, momentum)


def _check_target(layer: Layer, mean: Tensor | None) -> None:
    """A window updates the layer's own buffers, so its forwards must not have been meant for others."""
    tracker = layer._wholebatch
    if mean is None or tracker.pending.paused or is_replica(layer) or is_recomputing():
        return
    if not tracker.pending.claim(mean):
        raise WholebatchError(
            f"{name(tracker.path)} has had its running_mean replaced since the accumulate() window opened, as by "
            "functional_call. Swap buffers between windows, or make this forward under paused()."
        )


def _widen(layer: Layer, parameter: Tensor | None, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A 16-bit parameter is cast up, so that the statistics are not computed in 16 bits."""
    if parameter is None:
        return None
    if parameter.dtype == dtype:
        return parameter.contiguous()  # stock's backward on the CPU ignores a weight's stride
    if parameter.dtype.itemsize > 2 and x.numel():
        reason = f"mixed dtype. The layer holds {parameter.dtype} and got {x.dtype}. Cast one to the other"
        raise _bad_input(layer, x, reason)
    return parameter.to(dtype)


def _check_input(layer: Layer, x: Tensor, sized: Tensor | None) -> None:
    """`sized` gives the width. Pruning tools replace the tensors and leave `num_features` behind."""
    try:
        check_rank(layer, x)
    except ValueError as error:
        raise _bad_input(layer, x, f"{error}. Reshape it, or use the BatchNorm class for that rank") from None
    shape = x.shape
    if len(shape) < 2 or shape[1] == 0:
        raise _bad_input(layer, x, "it needs a batch axis and at least one channel")
    if not x.is_floating_point():
        quantised = "Call wholebatch.revert(model) before quantising, which finds BatchNorm layers by their exact type"
        remedy = quantised if x.is_quantized else "Cast it to a floating-point dtype"
        raise _bad_input(layer, x, f'"batch_norm" not implemented for {x.dtype}. {remedy}')
    if sized is not None and shape[1] != sized.shape[0]:
        stock = f"{'weight' if sized is layer.weight else 'running_mean'} should contain {shape[1]} elements"
        reason = f"the layer has {len(sized)} channels, not {shape[1]} ({stock} not {len(sized)}). Put them on axis 1"
        raise _bad_input(layer, x, reason)


def _bad_input(layer: Layer, x: Tensor, reason: str) -> BadValue:
    return BadValue(f"{name(layer._wholebatch.path)} cannot take input of shape {tuple(x.shape)}: {reason}.")


def running_of(layer: StockBatchNorm) -> Running | None:
    """The layer's running statistics, unless it has none or is lazy and has yet to run."""
    if layer.running_mean is None or layer.running_var is None or nn.parameter.is_lazy(layer.running_mean):
        return None
    return _running(layer)


class BatchNorm1d(nn.BatchNorm1d, Layer):
    """`nn.BatchNorm1d`, converted: for (N, C) or (N, C, L) input. See `BatchNorm2d`.

    Args:
        num_features (int): The channels, C. This and the other stock arguments are `nn.BatchNorm1d`'s.
        sync (str | None): As for `convert`.
        group (ProcessGroup | int | None): As for `convert`.

    Examples:
        >>> wb.BatchNorm1d(4)(torch.randn(8, 4)).shape
        torch.Size([8, 4])
    """

    __module__ = "wholebatch"


class BatchNorm2d(nn.BatchNorm2d, Layer):
    """`nn.BatchNorm2d`, converted: for (N, C, H, W) input. Its forward returns a tensor of the same shape.

    In training, y = (x - mean) / sqrt(variance + eps) * weight + bias, with each channel's mean and biased variance.
    The running statistics take the unbiased variance, once per real forward or once per accumulation window, and never
    from a checkpoint's recomputation. Eval mode is stock.

    Args:
        num_features (int): The channels, C. This and the other stock arguments are `nn.BatchNorm2d`'s.
        sync (str | None): As for `convert`.
        group (ProcessGroup | int | None): As for `convert`.

    Examples:
        >>> layer = wb.BatchNorm2d(4, sync="full")
        >>> isinstance(layer, nn.BatchNorm2d), layer.sync
        (True, 'full')
    """

    __module__ = "wholebatch"


class BatchNorm3d(nn.BatchNorm3d, Layer):
    """`nn.BatchNorm3d`, converted: for (N, C, D, H, W) input. See `BatchNorm2d`.

    Args:
        num_features (int): The channels, C. This and the other stock arguments are `nn.BatchNorm3d`'s.
        sync (str | None): As for `convert`.
        group (ProcessGroup | int | None): As for `convert`.

    Examples:
        >>> wb.BatchNorm3d(4)(torch.randn(2, 4, 3, 3, 3)).shape
        torch.Size([2, 4, 3, 3, 3])
    """

    __module__ = "wholebatch"
