"""Lets a model that is larger than this machine be built and recorded on it, as if for a GPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wholebatch._torch import dispatch, schemas
from wholebatch._torch.trees import map_tensors, tensors_of

_LARGE = 2**18  # numbers. Masks and indices, whose values a model may look at, are smaller or are no floats
_WIDENED = {F.layer_norm, F.group_norm, F.softmax, F.log_softmax, Tensor.softmax, torch.softmax, torch.pow, Tensor.pow}


def _shaped(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class Untouched(dispatch.Observer):
    """An operator on large tensors gets its result's memory, and writes nothing. The system then lends no page of
    it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, tensors_of((args, kwargs))
        large = any(x.numel() >= _LARGE and x.is_floating_point() and x.is_cpu for x in given)
        if not large or (schema := schemas.schema_of(func)).is_view or schema.has_out or schema.name == "_lazy_clone":
            return func(*args, **kwargs)
        if schema.written == ("self",) and torch.Tag.inplace_view not in func.tags:
            return args[0] if args else kwargs["self"]
        try:
            shaped_args, shaped = map_tensors(_shaped, (args, kwargs))
            result = (
                None
                if schema.written
                else func(*shaped_args, **shaped | {"device": "meta"} if "device" in kwargs else shaped)
            )
        except (RuntimeError, NotImplementedError):  # its result's shape depends on values
            result = None
        return func(*args, **kwargs) if result is None else map_tensors(_unwritten, result)


def _unwritten(like: Tensor) -> Tensor:
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    return made if made.numel() >= _LARGE and made.is_floating_point() else made.zero_()  # a loop may wait on a mask


class AsOnAGpu(TorchFunctionMode):
    """Where the CPU would choose operators that take other memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:  # the CPU's fused kernel has no dropout, and a GPU's stores no mask
            return func(
                *args[:4], **dict(zip(("dropout_p", "is_causal"), args[4:], strict=False)) | kwargs | {"dropout_p": 0.0}
            )
        if func is F.dropout and kwargs.get("training", True) and 0 < kwargs.get("p", 0) < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func in _WIDENED and torch.is_autocast_enabled("cpu") and isinstance(args[0], Tensor):
            args = args[0].float() if args[0].is_floating_point() else args[0], *args[1:]
        return func(*args, **kwargs)
