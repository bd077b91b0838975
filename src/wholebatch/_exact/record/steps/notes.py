"""Writes down a step while it is recorded, so that `replay` can make it again.

Every real tensor that the recorder uses for an operator must be one of its arguments, or come from a function that it
has asked to have called again. Every stand-in must be the very object that an earlier operator returned. The notes end
before the first operator of which that is not so, or that computes anything.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import View, view_of
from wholebatch._exact.lower.program import Program
from wholebatch._exact.record import recognition
from wholebatch._exact.record.cursor import guard_for
from wholebatch._exact.record.known import Deferred, Given, Replay
from wholebatch._exact.record.recognition import Seen
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.standins import Buffer, StandIn, mark_of
from wholebatch._exact.record.steps import progress
from wholebatch._exact.record.steps.known import Ending, History, KnownOperator, KnownStep, Output, Position
from wholebatch._exact.record.steps.source import Source
from wholebatch._exact.record.trace import Trace
from wholebatch._exact.rules.operators import Operator, operator_of
from wholebatch._exact.run.values import Binding, Value
from wholebatch._exact.run.work import Work
from wholebatch._torch import dispatch, flags, nodes, regions, storage
from wholebatch._torch.internals import tree_leaves

_Given = ParamSpec("_Given")
_Item = TypeVar("_Item")
_MOST_OPERATORS = 30_000
_SETTINGS = torch.dtype, torch.layout, torch.memory_format
_NUMBERS = int, float, complex, str, torch.device


class _Untraceable(Exception):
    pass


def _require(holds: Any) -> None:
    if not holds:
        raise _Untraceable


def _or_stop(method: Callable[Concatenate[StepNotes, _Given], None]) -> Callable[Concatenate[StepNotes, _Given], None]:
    @functools.wraps(method)
    def noting(notes: StepNotes, /, *args: _Given.args, **kwargs: _Given.kwargs) -> None:
        try:
            _require(notes.recorder.pending.step_notes is notes)
            method(notes, *args, **kwargs)
        except _Untraceable:
            notes.stop()

    return noting


class _ByIdentity(Generic[_Item]):
    """It keeps nothing alive, since how long things live decides the plan."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], _Item]] = {}

    def get(self, key: object) -> _Item | None:
        found = self._items.get(id(key))
        return found[1] if found is not None and found[0]() is key else None

    def need(self, key: object) -> _Item:
        if (found := self.get(key)) is None:
            raise _Untraceable
        return found

    def __setitem__(self, key: object, item: _Item) -> None:
        self._items[id(key)] = weakref.ref(key), item


class StepNotes:
    def __init__(self, recorder: Recording, history: History) -> None:
        self._recorder, self._history, self._trace = weakref.ref(recorder), history, recorder.scope.trace
        self._first, self._launched = regions.clock(), 0
        self._known = KnownStep([], [], set(), [], [], [], len(self._trace.entries), None)
        self._calls, self._values = _ByIdentity[int](), _ByIdentity[int]()
        self._tensors, self._storages = _ByIdentity[int](), _ByIdentity[int]()
        self._value_count, self._contents = 0, list[int]()  # the second for each storage
        self._guards: dict[Hashable, Any] = {}
        self._functions: dict[Hashable, Any] = {}
        self._expected: tuple[Seen, Any, Any] | None = None
        self._wanted: dict[int, weakref.ref[Value]] = {}  # by their storages
        self._gradients: dict[int, weakref.ref[Value]] = {}  # by their registers
        self._ran: tuple[tuple[int, ...], dict[int, Output], dict[int, Output]] | None = None
        # Of the operator that is being recorded.
        self._source: Source | None = None
        self._entry: tuple[Any, int, Any] = None, 0, None
        self._names, self._count = _ByIdentity[str](), 0
        self._buffers: list[tuple[weakref.ref[Buffer], str, View]] = []  # each with a tensor on it
        self._flags: flags.Flags = ()
        self._others: list[tuple[Any, str]] = []  # results that are not single tensors, and may depend on values

    @property
    def recorder(self) -> Recording:
        recorder = self._recorder()
        assert recorder is not None
        return recorder

    @property
    def source(self) -> Source:
        _require(self._source is not None)
        assert self._source is not None
        return self._source

    def stop(self) -> None:
        """The operators that are complete can be replayed."""
        pending = self.recorder.pending
        if pending.step_notes is self:
            pending.step_notes = None
            if self._known.operators:
                self._history.is_written(self._known)

    @_or_stop
    def before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        operator, scope = operator_of(func), self.recorder.scope
        _require(operator and self._source is None and len(self._known.operators) < _MOST_OPERATORS)
        assert operator is not None
        _require(not (operator.communicates or operator.resizes or operator.composite or "_foreach" in operator.name))
        _require(mode := dispatch.plain_thread(self.recorder.task, scope.ledger.device)())
        enclosing, replaying = regions.position()
        _require(not (replaying or any(map(regions.repeats_faithfully, enclosing))))
        source = self._source = Source()
        self._entry = func, regions.clock() - self._first, mode
        source.unpack(names := [f"a{place}" for place in range(len(args))], "args")
        if kwargs:
            source.misses_if(f"not kwargs or tuple(kwargs) != {source.constant(tuple(kwargs))}")
            source.unpack([f"a{len(args) + place}" for place in range(len(kwargs))], "kwargs.values()")
            names += [f"a{len(args) + place}" for place in range(len(kwargs))]
        else:
            source.misses_if("kwargs")
        real: dict[str, Tensor] = {}
        for name, item in zip(names, (*args, *kwargs.values()), strict=True):
            self._check(name, item, real)
        self._check_real(operator, real)
        if not self._known.operators:
            source.add("step.begin()")

    def _check(self, name: str, item: Any, real: dict[str, Tensor]) -> None:
        source = self.source
        if isinstance(item, Tensor):
            if (same := self._names.get(item)) is not None:
                return source.misses_if(f"{name} is not {same}")
            self._names[item] = name
            if type(mark := mark_of(item)) is Buffer:
                back = source.constant(self._tensors.need(item) - len(self._known.storages))
                source.misses_if(f"{name} is not step.tensors[{back}]()")
                self._buffers.append((weakref.ref(mark), name, view_of(item)))
            else:
                real[name] = item
        elif item is None or type(item) is bool or isinstance(item, _SETTINGS):
            source.misses_if(f"{name} is not {source.constant(item)}")
        elif type(item) is list and all(type(part) is int for part in item):
            source.misses_if(f"type({name}) is not list or {name} != {source.constant(list(item))}")
        elif type(item) is list:
            source.misses_if(f"type({name}) is not list")
            source.unpack(names := [f"{name}_{place}" for place in range(len(item))], name)
            for part_name, part in zip(names, item, strict=True):
                self._check(part_name, part, real)
        else:
            self._check_number(name, item)

    def _check_number(self, name: str, item: Any) -> None:
        source = self.source
        _require(type(item) in _NUMBERS)
        source.misses_if(f"type({name}) is not {source.constant(type(item))} or {name} != {source.constant(item)}")
        if type(item) is complex or (type(item) is float and not item):  # a zero equals its negative
            source.misses_if(f"repr({name}) != {source.constant(repr(item))}")
        elif type(item) is torch.device and item.index is None and item.type != "cpu":  # whichever is current
            _require(item.type == "cuda")
            current = torch.cuda.current_device
            source.misses_if(f"{source.constant(current)}() != {source.constant(current())}")

    def _check_real(self, operator: Operator, real: dict[str, Tensor]) -> None:
        source, pending = self.source, self.recorder.pending
        for x in real.values():
            _require(type(x) in (Tensor, nn.Parameter, StandIn) and x.layout is torch.strided and not x.is_nested)
        if real:
            kind = (
                operator,
                *(
                    (type(x), view_of(x)._replace(offset=0), x.device, x.requires_grad, x.is_inference())
                    for x in real.values()
                ),
            )
            _require(guard := self._guards.setdefault(kind, guard_for(operator, list(real.values()))))
            source.misses_if(f"not {source.constant(guard)}({', '.join(real)})")
        for name, x in real.items():
            _require((mark := mark_of(x)) in (None, pending))  # the second for statistics that await an update
            source.misses_if(f"getattr(storage_of({name}), MARK, None) is not {'step.pending' if mark else None}")
            if x.requires_grad:  # see `Trace.note_whole`
                source.misses_if(f"{name}.storage_offset() != {source.constant(x.storage_offset())}")

    @_or_stop
    def after(self, result: Any) -> None:
        source, known, recorder, trace = self.source, self._known, self.recorder, self._trace
        scope = recorder.scope
        _require(known.calls and result is not NotImplemented and trace is scope.trace and trace.first is not None)
        _require(len(trace.entries) >= len(known.entries) and len(trace.calls) == len(known.calls))
        _require(not (scope.unsplit or scope.crosses_streams or scope.synchronised) and scope.ledger.is_open)
        returned = next((name for other, name in self._others if other is result), None)
        _require(returned or all(isinstance(x, Tensor | None) for other, _ in self._others for x in tree_leaves(other)))
        returned = returned or self._operand(result)
        for buffer in (reference() for reference, _, _ in self._buffers):
            if buffer is not None:
                self._note_contents(buffer)
        if self._flags:
            source.misses_if(f"{source.constant(flags.read)}({len(self._flags) > 1}) != {source.constant(self._flags)}")
        if not known.operators:
            known.opening = scope.ledger.allowance.opening
            source.add("step.look_ahead()")
        if (start := scope.ledger.head_start) is not None and start.launched > self._launched:
            self._launched, known.guess = start.launched, start.guess or known.guess
            source.add(f"step.launch({source.constant(len(start.bindings))})")
        source.add(f"return {returned}")
        known.entries += trace.entries[len(known.entries) :]
        counts = len(known.calls), len(known.contents), len(known.entries)
        so_far = progress.of(scope, known.operators[-1].after.progress if known.operators else ())
        position = Position(*counts, trace.last - self._first, recorder.pending.cursor.place, so_far)
        known.operators.append(KnownOperator(*self._entry, source.function(self._functions), position))
        self._source, self._flags, self._others = None, (), []
        self._names, self._count, self._buffers = _ByIdentity(), 0, []

    def _note_contents(self, buffer: Buffer) -> None:
        number, value = self._storages.need(buffer), self._values.need(buffer.value)
        if self._contents[number] != value:
            self._contents[number] = value
            self._known.contents.append((number, value))

    def _operand(self, item: Any) -> str:
        if isinstance(item, Tensor):
            return self._names.get(item) or self._stand_in(item)
        if type(item) in (list, tuple):
            parts = "".join(f"{self._operand(part)}, " for part in item)
            return f"[{parts}]" if type(item) is list else f"({parts})"
        if type(item) is dict:
            return f"{{{', '.join(f'{key!r}: {self._operand(part)}' for key, part in item.items())}}}"
        return "step.recorder" if item is self.recorder else self.source.constant(item)

    def _name(self, tensor: Tensor) -> str:
        self._count += 1
        name = self._names[tensor] = f"x{self._count}"
        return name

    def _stand_in(self, tensor: Tensor) -> str:
        """One that this operator has made, on a new storage or as a view."""
        buffer, view, source = mark_of(tensor), view_of(tensor), self.source
        _require(type(buffer) is Buffer and buffer.value is not None and buffer.scope is self.recorder.scope)
        _require(type(tensor) is StandIn and self._tensors.get(tensor) is None and not any(view[4:]))
        name, constant, layout = self._name(tensor), source.constant, buffer.value.layout
        if (number := self._storages.get(buffer)) is None:
            number = self._storages[buffer] = len(self._contents)
            self._contents.append(-1)
            described = storage.description(tuple(view.shape), view.strides, view.dtype, layout.device, view.offset)
            nbytes = storage.storage_of(tensor).nbytes()
            source.add(f"{name} = step.stand_in({constant(described)}, {constant(layout.device)}, {constant(nbytes)})")
        else:
            bases = [(other, its) for reference, other, its in self._buffers if reference() is buffer]
            _require(bases and bases[0][1].dtype is view.dtype)
            place = tuple(view.shape), view.strides, view.offset - bases[0][1].offset
            source.add(f"{name} = step.view({bases[0][0]}, {', '.join(map(constant, place))})")
        self._buffers.append((weakref.ref(buffer), name, view))
        self._tensors[tensor] = len(self._known.storages)
        self._known.storages.append(number)
        return name

    def _take_results(self, result: Any, name: str) -> None:
        if isinstance(result, Tensor):
            if self._names.get(result) is None:
                _require(type(mark_of(result)) is not Buffer)
                self._names[result] = name
        elif type(result) in (list, tuple):
            for place, part in enumerate(result):
                self._take_results(part, f"{name}[{place}]")

    @_or_stop
    def requires(self, predicate: Callable[..., Any], args: Sequence[Any]) -> None:
        """Its tensors must be among the operator's arguments."""
        before = self._count
        self.source.misses_if(f"not {self.source.constant(predicate)}({', '.join(map(self._operand, args))})")
        _require(self._count == before)

    @_or_stop
    def again(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        if self._source is None:  # it is a known backward pass's, which calls it again for itself
            return
        call = f"{self.source.constant(function)}({', '.join(map(self._operand, args))})"
        self._count += 1
        self.source.add(f"{(name := f'x{self._count}')} = {call}")
        self._take_results(result, name)
        if not isinstance(result, Tensor | None):
            self._others.append((result, name))

    @_or_stop
    def deferred(
        self, binding: Binding | None, given: list[Any], saved: Sequence[bool], values: list[Value], repeats: bool
    ) -> None:
        """`given` are its inputs, with the tensors themselves where it has their snapshots."""
        _require(binding is not None and binding.options == self.recorder.scope.options and not binding.call.ordered)
        assert binding is not None
        _require(all(type(x) in (int, float, bool, complex) for x in binding.numbers))
        call, known, source = binding.call, self._known, self.source
        self._note_flags(call)
        inputs = tuple(self._values.need(x) if type(x) is Value else None for x in given)
        if None in inputs or call.random:
            is_saved = iter(saved)
            snapshots = "".join(
                "None, " if type(x) is Value else f"step.snapshot({self._names.need(x)}, {next(is_saved)}), "
                for x in given
            )
            numbers, seed = source.constant(binding.numbers), "step.pending.seed" if call.random else 0
            source.add(f"step.given.append(Given({source.constant(call)}, ({snapshots}), {numbers}, {seed}, 0))")
        else:
            source.add(f"step.given.append({source.constant(Given(call, (), binding.numbers, 0, 0))})")
        self._calls[binding] = len(known.calls)
        if repeats:
            known.repeatable.add(len(known.calls))
        traits = binding.numbers, None, binding.learns, binding.parameter, values[0].loose
        known.calls.append(Deferred(call, inputs, *traits, self._value_count))
        for value in values:
            self._values[value] = self._value_count
            self._value_count += 1

    def _note_flags(self, call: Call) -> None:
        _require(call.flags[: len(self._flags)] == self._flags[: len(call.flags)])
        self._flags = max(self._flags, call.flags, key=len)

    @_or_stop
    def backward(self, trace: Trace, seen: Seen, replay: Replay, inherited: bool) -> None:
        """A known backward pass has been bound, just after the last operator."""
        _require(self._source is None and self._expected is None and inherited and not nodes.keeps_graph())
        _require(trace is self._trace and trace.entries == self._known.entries)
        self._expected = seen, weakref.ref(replay), recognition.conditions(self.recorder, inherited)
        for number, reference in enumerate(replay.bindings):
            if (binding := reference()) is not None:
                self._calls[binding] = len(self._known.calls) + number

    @_or_stop
    def computing(self, buffers: Sequence[Buffer]) -> None:
        _require(self._expected is not None and self._ran is None)
        assert self._expected is not None
        self._wanted = {self._storages.need(x): weakref.ref(x.value) for x in buffers if x.value and not x.backward}
        self._gradients = {register: weakref.ref(value) for register, value in self._expected[1]().values().items()}
        wanted = [*self._wanted.values(), *self._gradients.values()]
        _require(len(wanted) == len(buffers) == len({id(reference()) for reference in wanted}))

    @_or_stop
    def running(self, work: Work, program: Program) -> None:
        _require(self._expected is not None and self._ran is None and not work.graph.has_stored)

        def outputs(values: dict[int, weakref.ref[Any]]) -> dict[int, Output]:
            found: dict[int, Any] = {key: reference() for key, reference in values.items()}
            _require(all(value in work.numbers for value in found.values()))
            return {key: Output(work.numbers[x], x.layout.batch > 0, x.layout.view) for key, x in found.items()}

        self._ran = tuple(map(self._calls.need, work.bindings)), outputs(self._wanted), outputs(self._gradients)
        start = self.recorder.scope.ledger.head_start
        if start is not None and start.is_running(work, program):
            _require(start.guess is self._known.guess)
        elif start is not None:  # the next step may start early, and would be the better one to write down
            _require(self._known.guess is None and self._history.attempts)

    @_or_stop
    def computed(self, left: Sequence[Buffer]) -> None:
        """Those stand-ins could still be asked for."""
        _require(self._ran is not None and not left)
        assert self._expected is not None
        assert self._ran is not None
        (seen, _, conditions), scope = self._expected, self.recorder.scope
        ledger = scope.ledger
        _require(len(ledger.computations) == 1)
        program = (computation := ledger.computations[0]).program
        assert seen.known is not None
        asked, so_far = ledger.reservation.asked_of(program), progress.of(scope)
        self._known.ending = Ending(seen, seen.known, conditions, program, asked, *self._ran, computation, so_far)
        self.stop()
