"""Decides whether a BatchNorm subclass can be converted, by reading the bytecode of its forward.

Our layer goes beneath the subclass, so it must normalise through `super().forward` and leave the running statistics to
that. A trial forward would prove less: it takes one branch, and cannot know what arguments to pass.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, cast

import torch

from wholebatch._batchnorm.classes import converted, replacements
from wholebatch._batchnorm.layer import Layer
from wholebatch._torch.internals import StockBatchNorm

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_KERNELS = {word for word in dir(torch) if "batch_norm" in word}
_WRITES = {"add_", "addcmul_", "clamp_", "copy_", "div_", "fill_", "lerp_", "mul_", "sub_", "zero_"}
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD")


def is_library(module_name: object) -> bool:
    """Whether a module is one whose code is known: PyTorch's, NumPy's, Python's or ours."""
    top = str(module_name).partition(".")[0]
    return top in ("torch", "wholebatch", "numpy") or top in sys.stdlib_module_names


def obstacle(cls: type) -> str | None:
    """Why `cls` cannot be converted faithfully, or None if it can."""
    for base in cls.__mro__:
        if base in (Layer, StockBatchNorm) or replacements(base):
            break
        if "forward" not in vars(base) or base.__module__.startswith("wholebatch"):
            continue
        calls_super, functions = False, _reachable(cls, vars(base)["forward"])
        words = {word for function in functions for word in words_in(function)}
        if words & set(_BUFFERS) and (words & _WRITES or any(map(_assigns_items, functions))):
            return f"{base.__name__}.forward appears to write the running statistics itself"
        for function in functions:
            for code in _with_nested(function.__code__):
                if reason := _fault(cls, function, code):
                    return f"{base.__name__}.forward {reason}"
                if {"super", "__class__"} <= set(code.co_names):
                    return f"{base.__name__}.forward passes self.__class__ to super(), which no subclass survives"
                calls_super |= "super" in code.co_names and "forward" in code.co_names
        if not calls_super:
            return f"{base.__name__}.forward does not call super().forward"
    try:
        converted(cast(Any, cls), None)
    except TypeError as error:
        return f"{cls.__name__} cannot be subclassed ({error})"
    return None


@functools.lru_cache(maxsize=4096)
def normalises(cls: type) -> bool:
    """Whether the `forward` of any module's class, or a helper that it mentions, calls one of BatchNorm's kernels."""
    return any(_calls_a_kernel(function) for function in _behind_forward(cls))


def reads_of_training(cls: type) -> int:
    """How many places in them look at `training`."""
    codes = (code for function in _behind_forward(cls) for code in _with_nested(function.__code__))
    return sum(x.opname in _LOOKUPS and x.argval == "training" for code in codes for x in dis.get_instructions(code))


def _behind_forward(cls: type) -> list[FunctionType]:
    forwards = [vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)]
    found: list[FunctionType] = []
    for forward in forwards:
        found += (reached := _reachable(cls, forward))
        if not any("forward" in words_in(function) for function in reached):  # it does not call its base's
            break
    homes = [(function.__globals__.get(word), function) for function in found for word in globals_in(function)]
    methods = [vars(home).get(word) for home, user in homes if isinstance(home, type) for word in words_in(user)]
    static = [function for x in methods if isinstance(x, staticmethod | classmethod) for function in _reachable(cls, x)]
    return list(dict.fromkeys(found + static))


def _calls_a_kernel(function: FunctionType) -> bool:
    """Under any alias, but not as an attribute of `self`, which would be a layer."""
    values = [*map(function.__globals__.get, globals_in(function)), *_closure(function).values()]
    if any(isinstance(x, FunctionType | BuiltinFunctionType) and x.__name__ in _KERNELS for x in values):
        return True
    if not words_in(function) & _KERNELS:
        return False
    steps = pairwise(step for code in _with_nested(function.__code__) for step in dis.get_instructions(code))
    return any(b.opname in (*_LOOKUPS, "IMPORT_FROM") and b.argval in _KERNELS and a.argval != "self" for a, b in steps)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def _words(code: CodeType) -> frozenset[str]:
    return frozenset(word for nested in _with_nested(code) for word in nested.co_names)


def words_in(function: Any) -> frozenset[str]:
    """The attributes and globals that a function mentions."""
    return _words(function.__code__) if isinstance(function, FunctionType) else frozenset()


@functools.lru_cache(maxsize=4096)
def _globals(code: CodeType) -> tuple[str, ...]:
    steps = (step for nested in _with_nested(code) for step in dis.get_instructions(nested))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL")))


def globals_in(function: FunctionType) -> tuple[str, ...]:
    return _globals(function.__code__)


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
        if isinstance(function, type) and issubclass(function, torch.autograd.Function):
            function = function.forward
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType) or function in found:
            continue
        waiting += _closure(function).values()
        waiting.append(getattr(function, "__wrapped__", None))
        if is_library(function.__globals__.get("__name__")):
            continue
        found.append(function)
        words = words_in(function) - {"forward"}
        helpers = [function.__globals__.get(word) for word in globals_in(function)]
        helpers += [vars(home).get(word) for home in helpers if isinstance(home, ModuleType) for word in words]
        waiting += [*helpers, *(inspect.getattr_static(cls, word, None) for word in words)]
    return found


def _assigns_items(function: FunctionType) -> bool:
    return any(step.opname in ("STORE_SUBSCR", "STORE_SLICE") for step in dis.get_instructions(function))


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
            if word == "forward" and isinstance(value, type) and value in cls.__mro__:
                return f"calls {value.__name__}.forward rather than super().forward"
            value = inspect.getattr_static(value, word, None) if isinstance(value, ModuleType | type) else None
            buffer = word if word in _BUFFERS else buffer if word == "data" else None
        else:
            value, buffer = names.get(word) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None, None
        if callable(value) and getattr(value, "__name__", None) in _KERNELS:  # imported under another name
            return f"calls {value.__name__} itself"
    return None
