"""Decides whether a BatchNorm subclass can be converted, by reading the bytecode of its forward.

Our layer goes beneath the subclass, so it must normalise through `super().forward` and leave the running statistics to
that. A trial forward would prove less: it takes one branch, and cannot know what arguments to pass.
"""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from wholebatch._base.torch_internals import StockBatchNorm
from wholebatch._core.classes import replacements
from wholebatch._core.layer import Layer

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_KERNELS = {word for word in dir(torch) if "batch_norm" in word}
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD")


def obstacle(cls: type) -> str | None:
    """Why `cls` cannot be converted faithfully, or None if it can."""
    for base in cls.__mro__:
        if base in (Layer, StockBatchNorm) or replacements(base):
            break
        if "forward" not in vars(base) or base.__module__.startswith("wholebatch"):
            continue
        calls_super = False
        for function in _reachable(cls, vars(base)["forward"]):
            for code in _with_nested(function.__code__):
                if reason := _fault(cls, function, code):
                    return f"{base.__name__}.forward {reason}"
                calls_super |= "super" in code.co_names and "forward" in code.co_names
        if not calls_super:
            return f"{base.__name__}.forward does not call super().forward"
    return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _closure(function: FunctionType) -> dict[str, Any]:
    try:
        return dict(inspect.getclosurevars(function).nonlocals)
    except ValueError:  # a cell that is still empty
        return {}


def _reachable(cls: type, forward: Any) -> list[FunctionType]:
    """`forward`, what it wraps, and the user's methods and functions that these mention."""
    found: list[FunctionType] = []
    waiting = [forward]
    while waiting:
        function = waiting.pop()
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType) or function in found:
            continue
        waiting += _closure(function).values()
        waiting.append(getattr(function, "__wrapped__", None))
        if str(function.__globals__.get("__name__")).partition(".")[0] in ("torch", "wholebatch"):
            continue
        found.append(function)
        for word in {word for code in _with_nested(function.__code__) for word in code.co_names} - {"forward"}:
            waiting.append(inspect.getattr_static(cls, word, None))
            helper = function.__globals__.get(word)
            if getattr(helper, "__globals__", None) is function.__globals__:
                waiting.append(helper)
    return found


def _fault(cls: type, function: FunctionType, code: CodeType) -> str | None:
    names = {**function.__globals__, **_closure(function)}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    value: Any = None  # what the last few steps have looked up, if that is known
    buffer: str | None = None  # the buffer that they started from
    for before, step in pairwise(steps[:1] + steps):
        word = step.argval
        if step.opname in (*_LOOKUPS, "IMPORT_FROM") and word in _KERNELS and before.argval != "self":
            return f"calls {word} itself"
        if step.opname == "STORE_ATTR" and (word in _BUFFERS or buffer):
            return f"writes {buffer or word} itself"
        if step.opname in _LOOKUPS:
            if buffer and word.endswith("_") and not word.endswith("__"):
                return f"writes {buffer} itself"
            if word == "forward" and isinstance(value, type) and value in cls.__mro__:
                return f"calls {value.__name__}.forward rather than super().forward"
            value = inspect.getattr_static(value, word, None) if isinstance(value, ModuleType | type) else None
            buffer = word if word in _BUFFERS else buffer if word == "data" else None
        else:
            value, buffer = names.get(word) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None, None
        if callable(value) and getattr(value, "__name__", None) in _KERNELS:  # imported under another name
            return f"calls {value.__name__} itself"
    return None
