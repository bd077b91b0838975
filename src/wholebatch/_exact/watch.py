"""The Python state that a forward pass may read or write. A graph is reused only while that state is unchanged.

The state is found without running anything: each module's simple attributes and tensors, and whatever its code
mentions by name, in attributes, closures and globals.
"""

from __future__ import annotations

import enum
import functools
import random
import sys
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from numbers import Number
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.subclasses import globals_in, is_library, words_in
from wholebatch._batchnorm.tracker import Tracker
from wholebatch._torch import internals
from wholebatch._torch.trees import tensors_of

_SIMPLE = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.memory_format}
_FEW = 32  # a container this small is watched even if no code names it: PyTorch's own layers read such attributes
_DEPTH = 4  # of plain objects within plain objects
# Sources of chance with no state to compare.
_UNFORESEEABLE = {"urandom", "default_rng", "SystemRandom", "secrets", "uuid4", "time_ns"}
_OPEN = ("types", "argparse", "collections", "_thread")  # standard modules whose objects are users' own data
_INERT = ("logging.", "typing.", "torch._", "wholebatch.")  # their objects' state reaches no result
_SHARED_MEMORY = ("ctypes", "multiprocessing.sharedctypes", "multiprocessing.managers")
_CACHED = type(functools.cache(len))

# For each model, the names that its code has been found to mention. They only grow.
_vocabularies: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class Survey:
    """One look at the state. Two surveys' `facts` are equal if nothing has changed in between."""

    def __init__(self, model: nn.Module, call: Any) -> None:
        self._words = _vocabularies.setdefault(model, {"forward", "__call__"})
        self._arguments = set(map(id, tensors_of(call)))  # any other that the call holds becomes part of the graph
        known = 0
        while known < len(self._words):  # each function found brings names that may lead to more
            known = len(self._words)
            self.facts: list[Any] = []
            self.containers: list[tuple[Any, nn.Module]] = []
            self.fakes: list[tuple[Tensor, nn.Module]] = []
            self.caches: list[Any] = []
            self.foreseeable = True
            self._seen: dict[int, Any] = {}  # holds each object, so that its id is not reused
            self._owner = model
            self._by_identity = True  # the graph holds the model's own tensors, and takes the arguments afresh
            self._visit(model, 0)
            self._by_identity = False
            self._visit(call, 0)

    def _first_time(self, item: Any) -> bool:
        new = id(item) not in self._seen
        self._seen[id(item)] = item
        return new

    def _visit(self, item: Any, depth: int) -> None:
        kind, facts = type(item), self.facts
        facts.append(kind)
        if kind in _SIMPLE or isinstance(item, enum.Enum):
            facts.append(item)
        elif isinstance(item, tuple | frozenset):
            self._visit_all(item, depth)
        elif isinstance(item, Tensor):
            self._visit_tensor(item)
        elif isinstance(item, nn.Module | type | ModuleType | FunctionType):
            self._visit_code(item, depth)
        elif isinstance(item, random.SystemRandom | Iterator) or kind.__module__.startswith(_SHARED_MEMORY):
            self.foreseeable = False
        elif isinstance(item, ContextVar):
            self._visit(item.get(None), depth + 1)
        elif kind is _CACHED:
            self.caches.append(item)
            self._visit(item.__wrapped__, depth)
        elif isinstance(item, random.Random):
            facts.append(hash(item.getstate()))
        elif kind.__module__.startswith("numpy"):
            facts.append(numpy_state(item))
        elif isinstance(item, MethodType):
            self._visit_all((item.__func__, item.__self__), depth)
        elif isinstance(item, BuiltinMethodType) and not isinstance(item.__self__, ModuleType | type | None):
            self._visit_all((item.__name__, item.__self__), depth)
        elif isinstance(item, MappingProxyType):
            self._visit_all(list(item.items()) if self._first_time(item) else (), depth)
        elif isinstance(item, ref):
            self._visit(item(), depth)
        elif isinstance(item, staticmethod | classmethod | property):
            self._visit(item.fget if isinstance(item, property) else item.__func__, depth)
        elif isinstance(item, functools.partial):
            self._visit_all((item.func, item.args, item.keywords), depth)
        elif isinstance(item, Tracker | slice):
            facts.append(repr(item))
        elif self._first_time(item):
            self._visit_object(item, depth)

    def _visit_all(self, items: Any, depth: int) -> None:
        self.facts.append(len(items))
        for item in items:
            self._visit(item, depth)

    def _visit_tensor(self, tensor: Tensor) -> None:
        if internals.is_fake(tensor):
            self.fakes.append((tensor, self._owner))
        strides = tensor.stride() if tensor.layout == torch.strided else None
        self.facts += [tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad]
        if self._by_identity or id(tensor) not in self._arguments:
            self.facts.append(id(tensor))
        if (own := vars(tensor)) and not internals.is_fake(tensor) and self._first_time(tensor):
            self._visit_all([own[word] for word in sorted(self._words & own.keys())], 1)

    def _visit_code(self, item: Any, depth: int) -> None:
        """Something that has state of its own, whether it was reached from the model or from an argument."""
        self.facts.append(item.__code__ if isinstance(item, FunctionType) else id(item))
        if not self._first_time(item):
            return
        before, self._by_identity = (self._owner, self._by_identity), True
        if isinstance(item, nn.Module):
            self._visit_module(item)
        elif isinstance(item, FunctionType):
            self._visit_function(item, depth)
        else:
            self._visit_namespace(item, depth)
        self._owner, self._by_identity = before

    def _visit_module(self, module: nn.Module) -> None:
        self._owner = module
        own, *tables = internals.member_tables(module)
        self.containers += [(table, module) for table in (own, *tables) if isinstance(table, dict)]
        self.facts.append(module.training)
        self._visit(type(module), 0)
        for table in tables:
            self.facts += table.keys()
            self._visit_all(list(table.values()), 0)
        for key, item in own.items():
            if key == "momentum" and isinstance(module, internals.StockBatchNorm):
                continue  # it is read at each update, and schedules change it at every step
            if type(item) in _SIMPLE:
                self.facts += (key, item)
            elif not internals.is_module_machinery(key) and (key in self._words or _is_plain(item)):
                self.facts.append(key)
                self._visit(item, 0)

    def _visit_namespace(self, space: type | ModuleType, depth: int) -> None:
        for owner in space.__mro__ if isinstance(space, type) else [space]:
            if not is_library(owner.__module__ if isinstance(owner, type) else owner.__name__):
                members = vars(owner)
                self._visit_all([members[word] for word in sorted(self._words & members.keys())], depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        names = function.__globals__
        found = [getattr(function, "__wrapped__", None)]
        if not is_library(names.get("__name__")):
            words = words_in(function) | _strings(function.__code__)
            self._words |= words
            self.foreseeable &= not words & _UNFORESEEABLE
            found += [function.__defaults__, *(names[word] for word in globals_in(function) if word in names)]
            found += [sys.modules[word] for word in sorted(words_in(function)) if word in sys.modules]
            found += [vars(function)[word] for word in sorted(words & vars(function).keys())]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    found.append(cell.cell_contents)
        self._visit_all(found, depth)

    def _visit_object(self, item: Any, depth: int) -> None:
        if isinstance(item, dict | list | set | deque):
            self.containers.append((item, self._owner))
            self._visit_all(list(item.items() if isinstance(item, dict) else item), depth)
            if not getattr(item, "__dict__", None):
                return
        kind = type(item)
        slots = [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ()) if slot[:2] != "__"]
        opaque = not (slots or hasattr(item, "__dict__"))
        library = is_library(kind.__module__) and kind.__module__ not in _OPEN
        closed = depth >= _DEPTH or opaque or f"{kind.__module__}.".startswith(_INERT)
        if closed or library:
            # One that compares by value is its own fact; any other is known by its identity.
            self.facts.append(item if isinstance(item, Hashable) else id(item))
        if closed:
            self.foreseeable &= isinstance(item, Hashable) or not opaque  # otherwise it can change unseen
            return
        known = len(self.containers)
        self._visit_all([kind, getattr(item, "__dict__", None), *(getattr(item, x, None) for x in slots)], depth + 1)
        if library and not kind.__module__.startswith("torch."):
            del self.containers[known:]  # a queue or an event is not ours to undo: another thread may have written it


def _is_plain(item: Any) -> bool:
    if isinstance(item, list | dict | set):
        return len(item) <= _FEW
    return isinstance(item, tuple | Tensor | Tracker | FunctionType | Number | enum.Enum)


@functools.lru_cache(maxsize=4096)
def _strings(code: CodeType) -> frozenset[str]:
    """Those that could be given to `getattr`."""
    return frozenset(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())


def numpy_state(item: Any) -> Hashable:
    if hasattr(item, "tobytes"):
        return item.shape, str(item.dtype), hash(item.tobytes())
    if hasattr(item, "get_state"):
        return tuple(numpy_state(part) if hasattr(part, "tobytes") else part for part in item.get_state())
    return repr(item.bit_generator.state) if hasattr(item, "bit_generator") else id(item)
