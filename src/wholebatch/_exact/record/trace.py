"""What a forward has dispatched since the last backward pass, as far as its own backward can depend on it.

Two forwards with equal traces have given autograd the same operators, with the same constants, on tensors of the same
shapes. So their nodes will dispatch the same operators in turn: see `known`. The trace holds no tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.run.values import Value
from wholebatch._torch import internals, nodes, regions

_MOST_ENTRIES = 2**18  # some 30,000 operators. A loop that never calls backward must not fill the host's memory
UNSEEN_VIEWS = object()  # an entry: see `gives_a_history`
_requires_grad = attrgetter("requires_grad")


def constants(items: Iterable[Any]) -> list[Any]:
    """An operator's arguments, with the class in place of each tensor."""
    return [Tensor if isinstance(x, Tensor) else constants(x) if type(x) in (list, tuple) else x for x in items]


def makes_a_node(tensors: Iterable[Tensor]) -> bool:
    """Whether an operator on these may have a part in autograd's graph."""
    return any(map(_requires_grad, tensors)) if torch.is_grad_enabled() else internals.is_inside_autograd_function()


def gives_a_history(tensors: Sequence[Tensor]) -> bool:
    """Whether a write to the first makes it need a gradient. Its views then get nodes too, and they were never seen."""
    return any(map(_requires_grad, tensors)) and not tensors[0].requires_grad


class Trace:
    """Autograd numbers its nodes as it makes them. Each from `first` to before `last` is an operator's in `entries`."""

    __slots__ = ("calls", "entries", "first", "hooks", "last", "numbers", "results", "seeds", "values")

    def __init__(self, first: int | None) -> None:
        self.forget()
        self.first: int | None = first
        self.last = first or 0

    def forget(self) -> None:
        """Nodes may have been made that the entries do not explain. It begins again after the next operator."""
        self.first = None
        self.entries: list[Any] = []  # one flat list, which the garbage collector takes for one object
        self.calls: list[Call] = []
        self.values: list[weakref.ref[Value]] = []  # that were made, in order
        self.numbers: dict[int, int] = {}  # the place of each in `values`, by its id
        self.seeds: list[int] = []  # of the random operators
        self.results: list[weakref.ref[Tensor]] = []  # real ones, once the block has closed
        self.hooks = 0  # how many had ever been registered, on anything, as it began

    def following(self) -> Trace:
        return Trace(None if self.first is None else self.last)

    def note_operator(self, func: Any, arguments: Sequence[Any], values: Iterable[Value | None]) -> None:
        """`values` are what the lazy tensors among its tensors contain."""
        if len(self.entries) > _MOST_ENTRIES or internals.has_saved_tensor_hooks():
            return self.forget()
        self.begin()
        assert self.first is not None
        self.entries += func, self.last - self.first, *arguments, *map(self.numbers.get, map(id, values))

    def begin(self) -> None:
        """Before an operator is noted."""
        self.last = regions.clock()
        if self.first is None:
            self.first = self.last
        if not self.entries:
            self.hooks = nodes.hooks_registered()

    def extend(self, entries: list[Any], calls: Sequence[Any], values: list[Value]) -> None:
        """By the first calls of a step, which a replay has made. Each has its `call` and `seed`."""
        self.entries += entries
        self.calls, self.seeds = [x.call for x in calls], [x.seed for x in calls if x.call.random]
        self.values, self.numbers = list(map(weakref.ref, values)), dict(zip(map(id, values), count()))

    def note_whole(self, tensors: Iterable[Tensor]) -> None:
        """The operator runs now. Of one that is deferred, the `Call` says what its tensors are like."""
        try:
            for x in tensors:
                offset = x.requires_grad and x.storage_offset()  # where a batch lies in its dataset is of no account
                self.entries += x.shape, x.stride(), offset, x.dtype, x.device, x.layout, x.is_conj(), x.is_neg()
        except RuntimeError:  # it has no sizes or no strides, being lazy, nested or sparse
            self.forget()

    def note_deferred(self, call: Call, values: list[Value], seed: int) -> None:
        self.calls.append(call)
        for value in values:
            self.numbers[id(value)] = len(self.values)
            self.values.append(weakref.ref(value))
        if call.random:
            self.seeds.append(seed)

    def note_computed(self, values: Iterable[Value]) -> None:
        """What autograd has saved of these is real from now on."""
        self.entries += None, *map(self.numbers.get, map(id, values))
