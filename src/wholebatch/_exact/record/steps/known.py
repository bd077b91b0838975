"""A step that has been written down. It holds no tensor and no module.

Its calls, values, lazy tensors and their storages are each numbered in the order in which they are made.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from wholebatch._exact.graph.layout import View
from wholebatch._exact.lower.program import Program
from wholebatch._exact.record.cursor import Place
from wholebatch._exact.record.known import Deferred, KnownBackward
from wholebatch._exact.record.recognition import Seen
from wholebatch._exact.record.steps.progress import Progress
from wholebatch._exact.record.trace import Trace
from wholebatch._exact.run.reservation import Asked
from wholebatch._exact.run.summary import Computation

MISS = object()  # what an operator's function returns if anything differs. It has then changed nothing
_RESTS = 1, 16, 256  # steps, before it is written down again. That takes as long as a few recorded ones
_ODD_STEPS = 4  # in a row, after which a step is taken to have changed


class Position(NamedTuple):
    """How far the step has got, after an operator."""

    calls: int
    contents: int  # of the changes to what storages contain
    entries: int  # of the trace
    last: int  # the trace's last node, counted from the step's first
    place: Place
    progress: Progress


class KnownOperator(NamedTuple):
    target: Any
    clock: int  # the autograd nodes that have been made since the step began
    mode: Any  # see `dispatch.plain_thread`
    function: Callable[[Any, Any, Any], Any]  # takes the replay, and the arguments by position and by name
    after: Position


class Coming(NamedTuple):
    """A lazy tensor that an operator will return."""

    base: int | None  # the first on its storage, if it is a view
    arguments: tuple[Any, ...]  # for `storage.reinterpreted` if so, and otherwise for `storage.without_storage`


class Output(NamedTuple):
    """Where the program leaves a value."""

    slot: int
    is_joined: bool
    view: View


class Ending(NamedTuple):
    """The backward pass that followed, and the one program that computed the whole step."""

    seen: Seen
    backward: KnownBackward
    conditions: Any
    program: Program
    asked: Asked | None
    calls: tuple[int, ...]  # for each of the program's nodes. Backward's are numbered on from forward's
    storages: dict[int, Output]  # those that Python still held
    gradients: dict[int, Output]  # by their registers
    real: tuple[int, int]  # the bytes of whole tensors as it began, and the most that they had come to
    unsplit: int  # and those of the unsplit step
    computation: Computation
    progress: Progress


@dataclass(slots=True)
class KnownStep:
    operators: list[KnownOperator]
    calls: list[Deferred]
    repeatable: set[int]  # the calls that were made inside an `autograd.Function`
    lazy_tensors: list[Coming]
    storages: list[int]  # for each of those
    contents: list[tuple[int, int]]  # a storage, and the value that it comes to contain
    entries: list[Any]  # the trace's, from before the first operator too
    earlier: int  # how many those are
    opening: Hashable  # see `Allowance.recall`
    guess: Any = None  # that its head start followed
    ending: Ending | None = None

    def begins_like(self, trace: Trace) -> bool:
        return trace.entries == self.entries[: self.earlier]


@dataclass(slots=True)
class History:
    """Of the steps that begin alike. They are written down again, ever more rarely, until a replay reaches its end."""

    known: KnownStep | None = None
    rest: int = 2  # by the third step, backward is known and the first sweeps are launched early
    attempts: int = 0

    @property
    def is_due(self) -> bool:
        return self.rest <= 0

    def has_come(self) -> None:
        self.rest -= 1

    def has_ended(self) -> None:
        self.rest, self.attempts = _ODD_STEPS, 1

    def is_written(self, known: KnownStep) -> None:
        self.known, self.rest, self.attempts = known, _RESTS[min(self.attempts, len(_RESTS) - 1)], self.attempts + 1
