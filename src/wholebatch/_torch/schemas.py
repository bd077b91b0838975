"""The private PyTorch names for what an operator takes, which kernel it has, and how it is quickest called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C


class Schema(NamedTuple):
    name: str  # without the underscore of an in-place form
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    numbers: frozenset[str]  # arguments in which a Python number is a value, not a size or an axis
    is_view: bool
    has_out: bool
    takes_lists: bool  # of tensors
    tensors: int  # arguments that are one, or a list of them


def schema_of(operator: Any) -> Schema:
    schema = operator._schema
    name, arguments = schema.name.removeprefix("aten::"), schema.arguments
    aliases = any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns)
    name = name if name.endswith("__") else name.removesuffix("_")
    reshapes = torch.Tag.inplace_view in operator.tags and name not in ("resize", "resize_as", "set")
    return Schema(
        name,
        tuple(argument.name for argument in arguments),
        {argument.name: argument.default_value for argument in arguments if argument.has_default_value()},
        tuple(argument.name for argument in arguments if argument.is_write),
        frozenset(argument.name for argument in arguments if str(argument.type) in _NUMBERS),
        operator.namespace == "aten" and (aliases or reshapes or name in _UNDECLARED_VIEWS),
        any(argument.is_out for argument in arguments),
        any("List" in str(argument.type) and "Tensor" in str(argument.type) for argument in arguments),
        sum("Tensor" in str(argument.type) for argument in arguments),
    )


_NUMBERS = ("Tensor", "number", "Optional[number]")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def is_pointwise(operator: Any, name: str) -> bool:
    """In-place forms often lack the tag that their out-of-place twins carry."""
    twin = getattr(getattr(torch.ops.aten, name, None), operator._overloadname or "default", operator)
    return operator.namespace == "aten" and torch.Tag.pointwise in (*operator.tags, *twin.tags)


@functools.cache
def is_composite(operator: Any, device_type: str | None) -> bool:
    """Whether the operator is defined in terms of others, and has no kernel of its own for that device."""
    if not _C._dispatch_has_kernel(operator.name()):
        return False
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    kernels = ["CompositeExplicitAutograd", *([_C._dispatch_key_for_device(device_type)] if device_type else [])]
    return bool(has("CompositeImplicitAutograd") and not any(map(has, kernels)))


# Operators whose Python bindings take half as long, with the arguments that those take by position.
_BINDINGS: dict[int, tuple[Callable[..., Any], tuple[str, ...]]] = {
    id(operator): (getattr(torch, name), schema_of(operator).arguments[:count])
    for name, count in {"convolution": 9, "mm": 2, "bmm": 2, "addmm": 3}.items()
    for operator in [getattr(torch.ops.aten, name).default]
}


def by_position(function: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any] | None:
    """The quickest way to call `function` with the arguments of those names, in order. None if it needs the names."""
    if (binding := _BINDINGS.get(id(function))) is not None and names == binding[1]:
        return binding[0]
    operator: Any = function
    if is_operator(function):
        positional = [argument.name for argument in operator._schema.arguments if not argument.kwarg_only]
        return operator._op if list(names) == positional[: len(names)] else None
    code = getattr(function, "__code__", None)
    return function if code is not None and names == code.co_varnames[: code.co_argcount] else None


def is_operator(function: Any) -> bool:
    """False for `torch.cond` and its kin, which take functions."""
    return isinstance(function, torch._ops.OpOverload)


def convolves_by_onednn(shape: Sequence[int], weight: Tensor, options: list[Any]) -> bool:
    """Whether the CPU would, for input of that shape."""
    if len(shape) == 3:  # PyTorch would make a signal of that shape, in order to see it as an image
        shape, weight = (*shape[:2], 1, shape[2]), weight.unsqueeze(2)
        options = [
            [first, *item] if isinstance(item, list) else item
            for first, item in zip((1, 0, 1, 0, 0, 0), options, strict=True)
        ]
    x, kernel = (torch.empty((), dtype=weight.dtype, device="cpu").expand(size) for size in (shape, weight.shape))
    return not _C._select_conv_backend(x, kernel, None, *options, None).name.startswith(("Slow", "Nnpack", "Winograd"))


def convolution_format(x: Tensor, weight: Tensor, options: list[Any]) -> torch.memory_format:
    """The memory format in which this device's kernel would return a convolution."""
    backend = _C._select_conv_backend(x, weight, None, *options, None)
    found: torch.memory_format = _C._conv_determine_backend_memory_format(x, weight, backend)
    return found
