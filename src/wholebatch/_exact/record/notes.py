"""Writes down a backward pass while it is recorded, so that `known` can make it again.

Every tensor that the pass reads must be traced to where it came from: the root's gradient, what the running node has
saved, the forward's values, or an earlier line. If one cannot be, or a value decides anything, there are no notes.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from torch import Tensor

from wholebatch._exact.graph.layout import View
from wholebatch._exact.record import known
from wholebatch._exact.record.known import Deferred, Given, Gradient, KnownBackward, Real, Saved, Whole
from wholebatch._exact.record.lazy import Buffer, tensors_in
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.record.trace import Trace
from wholebatch._exact.record.tracing import Untraceable, present, require
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.step import never_split
from wholebatch._exact.run.values import Binding, Value
from wholebatch._torch import nodes, storage

_Given = ParamSpec("_Given")
_DEPEND_ON_VALUES = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded
# Autograd frees saved tensors as it goes, but a replay runs its whole operators first and keeps all their results. So
# those may come to this share of the budget or, with no budget, of the unsplit step's memory.
_OF_THE_BUDGET, _OF_THE_STEP = 1 / 32, 1 / 4


class _Origin(NamedTuple):
    memory: weakref.ref[Any]
    register: int
    view: View  # of the tensor in that register
    offset: int


def _has_sizes(x: Any) -> bool:
    """Whether its values may be constants of its node's operators, as a packed sequence's lengths are."""
    return bool(known.like(x)) and x.is_cpu and x.dtype is torch.long and x.dim() == 1 and len(x) > 0


def _or_give_up(method: Callable[Concatenate[Notes, _Given], None]) -> Callable[Concatenate[Notes, _Given], None]:
    @functools.wraps(method)
    def noting(notes: Notes, /, *args: _Given.args, **kwargs: _Given.kwargs) -> None:
        try:
            require(notes.is_complete and notes.thread == threading.get_ident())
            method(notes, *args, **kwargs)
        except Untraceable:
            notes.is_complete = False

    return noting


class Notes:
    """It holds no tensor and no value, since how long those live decides the plan."""

    def __init__(self, scope: Scope, trace: Trace, order: list[Any]) -> None:
        self.is_complete, self.thread = True, threading.get_ident()
        self._scope, self._trace, self._nodes = scope, trace, {node: index for index, node in enumerate(order)}
        self._count, self._flops, self._whole_bytes = 0, scope.ledger.flops, 0
        self._given: tuple[known.Like | None, ...] = ()
        self._origins: dict[int, _Origin] = {}  # of the memory that the pass has made or was given, by its id
        self._values: dict[int, int] = {}  # the register of each, by its id
        self._saved: dict[tuple[int, nodes.Place], Saved] = {}
        self._sizes: list[tuple[int, nodes.Place]] = []  # if no operator is given one, C++ may have read it directly
        self._forward: list[tuple[int, int]] = []
        self._before: list[Deferred | Whole] = []
        self._after: list[Whole] = []
        self._last: int | None = None
        self._lazy_tensors: list[tuple[int, bool]] = []
        self._peak = 0
        self._gradients: list[tuple[int, Real, bool]] = []

    def _register(self, more: int = 1) -> int:
        self._count += more
        return self._count - more

    def _origin_of(self, x: Tensor) -> _Origin | None:
        found = self._origins.get(id(storage.storage_of(x)))
        return found if found is not None and found.memory() is not None else None

    def _is_in(self, register: int, x: Tensor) -> None:
        like = present(known.like(x))
        memory = storage.storage_of(x)
        self._origins[id(memory)] = _Origin(weakref.ref(memory), register, like[0], int(x.storage_offset()))

    def _real(self, x: Tensor) -> Real:
        like = present(known.like(x))
        origin, saved = self._origin_of(x), self._saved_as(x)
        require((origin is None) != (saved is None))  # with both, another step could tell them apart
        _, register, view, offset = origin or saved  # type: ignore[misc]
        require(view.dtype is x.dtype)
        wanted = like[0]._replace(offset=int(x.storage_offset()) - offset)
        return Real(register, None if wanted == view else wanted)

    def _saved_as(self, x: Tensor) -> _Origin | None:
        node, memory = nodes.running(), storage.storage_of(x)
        places = ((place, nodes.unpacked(node, place)) for place in nodes.places_of(node))
        found = [(place, y) for place, y in places if known.like(y) and storage.storage_of(y) is memory]
        if not found:
            return None
        (place, first), *others = found
        like, offset, index = known.like(first), int(first.storage_offset()), self._nodes[node]
        assert like is not None
        if (index, place) not in self._saved:
            aliases = tuple((other, y.storage_offset() - offset) for other, y in others)
            self._saved[index, place] = Saved(self._register(), index, place, like, aliases)
        return _Origin(weakref.ref(memory), self._saved[index, place].register, like[0], offset)

    def _value(self, value: Value) -> int:
        if id(value) not in self._values:
            number = present(self._trace.numbers.get(id(value)))
            require(self._trace.values[number]() is value)
            self._values[id(value)] = self._register()
            self._forward.append((self._values[id(value)], number))
        return self._values[id(value)]

    def _blanked(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self._real(item)
        return [self._blanked(x) for x in item] if type(item) in (list, tuple) else item

    @_or_give_up
    def root(self, gradients: Sequence[Tensor | None]) -> None:
        self._given = tuple(x if x is None else known.like(x) for x in gradients)
        for node, index in self._nodes.items():
            places = nodes.places_of(node)
            self._sizes += [(index, place) for place in places if _has_sizes(nodes.unpacked(node, place))]
        for x in gradients:
            register = self._register()
            if x is not None:
                require(known.like(x) and self._origin_of(x) is None)
                self._is_in(register, x)

    @_or_give_up
    def deferred(self, binding: Binding | None, given: list[Value | Tensor], values: list[Value]) -> None:
        """`given` are its inputs, with the tensors themselves where it has their snapshots."""
        binding = present(binding)
        require(self._last is None)
        require(binding.options == self._scope.options and not binding.call.ordered)
        require(all(type(x) in (int, float, bool, complex) for x in binding.numbers))
        require(not binding.call.random or self._trace.seeds.count(binding.seed) == 1)
        inputs = tuple(self._value(x) if isinstance(x, Value) else self._real(x) for x in given)
        weights = (x for x, read in zip(inputs, binding.call.reads, strict=True) if read.split is None)
        parameter = next((x.register for x in weights if type(x) is Real), None)
        seed, first = (
            self._trace.seeds.index(binding.seed) if binding.call.random else None,
            self._register(len(values)),
        )
        self._values.update({id(value): first + index for index, value in enumerate(values)})
        traits = binding.numbers, seed, binding.weight_gradient_bytes, parameter, values[0].made_from_constants
        self._before.append(Deferred(binding.call, inputs, *traits, first))

    @_or_give_up
    def whole(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if nodes.accumulates(nodes.running()):  # which `Replay.deliver` does for itself
            return
        tags = getattr(operator.target, "tags", () if operator.rule is never_split else None)  # ours have none
        require(not (operator.communicates or operator.resizes or any(x in _DEPEND_ON_VALUES for x in present(tags))))
        require(
            all(x is None or isinstance(x, Tensor) for x in (result if type(result) in (list, tuple) else [result]))
        )
        given = self._blanked(args), {key: self._blanked(item) for key, item in kwargs.items()}
        results: list[int | None] = []
        for x in tensors_in((result,)):
            require(known.like(x))
            is_new = self._origin_of(x) is None
            results.append(self._register() if is_new else None)
            if is_new:
                require(self._saved_as(x) is None)
                self._is_in(self._count - 1, x)
                self._whole_bytes += x.nbytes if self._last is None else 0
        (self._before if self._last is None else self._after).append(Whole(operator, *given, tuple(results)))

    @_or_give_up
    def computing(self, live: list[Buffer], spent: Collection[Buffer]) -> None:
        """The last node has run, and those lazy tensors are what is left of the pass."""
        require(self._last is None and all(map(nodes.accumulates, [*self._nodes][self._nodes[nodes.running()] + 1 :])))
        aliases = {(x.node, place) for x in self._saved.values() for place, _ in x.aliases}
        require((self._saved.keys() | aliases).issuperset(self._sizes))
        ledger = self._scope.ledger
        self._last, self._flops, self._peak = (
            self._nodes[nodes.running()],
            ledger.flops - self._flops,
            ledger.unsplit_peak,
        )
        self._lazy_tensors = [(self._value(x.value), x in spent) for x in live if x.value is not None]
        require(len(dict(self._lazy_tensors)) == len(live))
        limit = ledger.allowance.limit(self._peak) * _OF_THE_BUDGET
        require(self._whole_bytes <= (self._peak * _OF_THE_STEP if self._scope.options.budget is None else limit))

    @_or_give_up
    def computed(self, live: list[Buffer]) -> None:
        for buffer, (register, is_spent) in zip(live, self._lazy_tensors, strict=True):
            if not is_spent:
                require(buffer.real is not None and self._origin_of(buffer.real) is None)
                assert buffer.real is not None
                self._is_in(register, buffer.real)

    @_or_give_up
    def read(self) -> None:
        """Something is being computed. Before the last node, that means that an operator needs whole gradients."""
        require(self._last is not None)

    @_or_give_up
    def gradient(self, x: Tensor | None) -> None:
        require(self._last is not None and nodes.running() in self._nodes)
        if x is not None:
            source = self._real(x)
            is_dense = x.nbytes == storage.storage_of(x).nbytes() and (source.view is None or 0 not in x.stride())
            self._gradients.append((self._nodes[nodes.running()], source, is_dense))

    def finished(self) -> KnownBackward | None:
        if not self.is_complete or self._last is None or Deferred not in map(type, self._before):
            return None
        uses = Counter(source.register for _, source, _ in self._gradients)
        made = set(range(len(self._given), self._count)) - {x.register for x in self._saved.values()}
        gradients = tuple(
            Gradient(leaf, source, is_dense and uses[source.register] == 1 and source.register in made)
            for leaf, source, is_dense in self._gradients
        )
        late = {x.register for line in self._after for x in _reals([line.args, list(line.kwargs.values())])}
        calls, numbers = tuple(line for line in self._before if isinstance(line, Deferred)), count()
        before: list[int | Whole] = []
        for line in self._before:
            if isinstance(line, Whole):
                before.append(line)
                continue
            number = next(numbers)
            if line.call.random or Real in map(type, line.inputs):
                before.append(number)
        return KnownBackward(
            self._count,
            self._given,
            tuple(self._saved.values()),
            tuple(self._forward),
            calls,
            tuple(Given(line.call, (), line.numbers, 0, 0) for line in calls),
            tuple(before),
            self._last,
            tuple(self._lazy_tensors),
            tuple(self._after),
            tuple((late | uses.keys()) - dict(self._lazy_tensors).keys()),
            gradients,
            self._flops,
            self._peak,
        )


def _reals(item: Any) -> list[Real]:
    return [item] if type(item) is Real else [x for part in item for x in _reals(part)] if type(item) is list else []
