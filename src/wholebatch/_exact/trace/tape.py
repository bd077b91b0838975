"""What has been recorded and has yet to run, and the moments at which it must."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor

from wholebatch._exact.allowance import OverBudget
from wholebatch._exact.graph import Op, Value
from wholebatch._exact.run.flush import compute, spread_loss
from wholebatch._exact.run.room import Moment
from wholebatch._exact.trace import updates
from wholebatch._exact.trace.scope import Scope
from wholebatch._exact.trace.snapshots import Snapshots
from wholebatch._exact.trace.standins import MARK, Buffer, StandIn, mark_of, unguard
from wholebatch._exact.trace.streams import Streams
from wholebatch._torch import dispatch, nodes, storage


class Tape:
    def __init__(self, scope: Scope, leaving: Callable[[Tensor], None]) -> None:
        self.scope = scope
        self.scopes = {scope}  # a backward pass may go through several blocks
        self.leaving = leaving  # hears of each tensor that becomes real
        self.lock = threading.RLock()  # autograd has a thread for each device
        self.deferring = False  # Python may hold a stand-in
        self.used = False  # it has made one
        self.snapshots, self.streams = Snapshots(), Streams()
        self.updates: list[updates.Update] = []
        self.backward: Callable[[], Any] = lambda: None  # a weak reference to the backward pass being recorded
        self._sums: list[weakref.ref[Op]] = []
        self._collectives: list[Op] = []  # other ranks wait for these, whether or not this one needs the result
        self._awaiting: list[Tensor] = []

    def add(self, op: Op) -> None:
        """Takes note of an operator with a result that is not split."""
        if op.ordered:
            self._collectives.append(op)
        elif op.recipe.batch or op.backward:  # other work on sums waits until it is asked for
            self._sums.append(weakref.ref(op))

    def stand_in(self, value: Value, backward: bool) -> Tensor:
        buffer = Buffer(self, value, backward)
        tensor, self.deferring, self.used = buffer.first_tensor(), True, True
        ledger, layout = value.options.ledger, value.layout
        self.scope.buffers.append(reference := weakref.ref(buffer))
        ledger.unsplit.add(buffer, layout.nbytes, not layout.batch and ledger.is_gradient(tensor.numel(), backward))
        if layout.batch and value.options.budget is not None:
            ledger.standins.append(reference)
        return tensor

    def put_off(self, update: updates.Update) -> None:
        """The running statistics stay as they are until something looks at them."""
        self.updates.append(update)
        for tensor in update.buffers():
            setattr(storage.storage_of(tensor), MARK, self)
            self._awaiting.append(tensor)
            if type(tensor) is Tensor:
                tensor.__class__ = StandIn
        if (
            any(tensor.is_cpu and not storage.storage_of(tensor).resizable() for tensor in update.buffers())
            and update.moments
        ):
            self.flush()  # NumPy has a view of it, and could look at any time

    def rejoin(self) -> bool:
        """Resumes recording for a hook that autograd calls before ours."""
        found = self.backward()
        if found is None or found.task != nodes.task():
            return False
        dispatch.push(found.recorder)
        return True

    def read(self, tensors: Iterable[Tensor], why: str | None = None) -> None:
        """Makes tensors real. With `why`, that is reported."""
        self._run(self._read, list(tensors), why)

    def flush(self) -> None:
        """Runs every sum, collective and update that waits."""
        if self._sums or self._collectives or self.updates:
            self._run(self._realise, [], True)

    def settle(self, *, gradients: bool = False, leaving: Collection[Any] = ()) -> None:
        """Makes real whatever Python holds, and with `gradients` all that backward has made. The rest can wait."""
        self._run(self._settle, gradients, leaving)

    def before_writing(self, tensors: list[Tensor] | None = None) -> None:
        """Those tensors may be about to change, or with None any."""
        if self.snapshots.borrowed:
            self._run(self._own, tensors)

    def _own(self, tensors: list[Tensor] | None = None) -> None:
        if self.snapshots.borrowed:
            self.streams.wait()
            self.snapshots.own(tensors)
            self.streams.wait()

    def abandon(self) -> None:
        """Forgets what waits. The running statistics stay as they were."""
        self._run(lambda: updates.abandon(self._take()[1]))
        self.scope.ledger.fail()

    def end(self, *, after_backward: bool) -> None:
        """Settles, at the end of a backward pass or of the forwards before one."""
        self.settle(gradients=after_backward)
        for scope in self.scopes if after_backward else (self.scope,):
            scope.ledger.close(after_backward=after_backward)

    def _fail(self, taken: list[updates.Update], error: BaseException) -> None:
        updates.abandon(taken)
        values = [buffer.value for buffer in self._live() if buffer.value]
        if isinstance(error, OverBudget):
            self.scope.ledger.restore_buffers()
            for value in values:
                value.op = value.tensor = value.pieces = value.spilled = None
        spread_loss(values)
        self.scope.ledger.fail()

    @dispatch.never_compiled
    def _run(self, work: Callable[..., None], *args: Any) -> None:
        profile = sys.getprofile() if self.deferring and getattr(sys.getprofile(), "is_ours", False) else None
        try:
            if profile:
                sys.setprofile(None)
            with self.lock, dispatch.without_torch_function(), dispatch.kernels_only():
                dispatch.under(dispatch.only_observes, work, *args)
        finally:
            if profile:
                sys.setprofile(profile)

    def _read(self, tensors: list[Tensor], why: str | None) -> None:
        marks = list(map(mark_of, tensors))
        buffers = [mark for mark in marks if type(mark) is Buffer and mark.value is not None]
        values = [buffer.value for buffer in buffers if buffer.value is not None]
        if why is not None and (sizes := [value.layout.nbytes for value in values if value.layout.batch]):
            self.scope.note_whole(max(sizes), why)
        if buffers or self in marks:
            self._realise(buffers, self in marks or not all(value.loose for value in values))
        for tensor in tensors:
            if type(mark := mark_of(tensor)) is Buffer:
                mark.fill(tensor)
            elif mark is not None:
                mark.flush()

    def _live(self) -> list[Buffer]:
        """Those that can still be computed."""
        for scope in self.scopes:
            scope.buffers = [
                ref for ref in scope.buffers if (buffer := ref()) and buffer.value and not buffer.value.lost
            ]
        return [buffer for scope in self.scopes for reference in scope.buffers if (buffer := reference())]

    def _settle(self, gradients: bool, leaving: Collection[Any]) -> None:
        live = (buffer for buffer in self._live() if buffer not in leaving)
        wanted = [buffer for buffer in live if (gradients and buffer.backward) or buffer.is_reachable()]
        if not gradients and self.scope.options.budget is not None:  # the plan must know what room the copies take
            self._own()
        self._realise(wanted, True, ends=True)
        self.deferring = False
        self.scope.settled()
        if not leaving:  # those would hold the whole backward pass for a moment longer
            self._own()
        storage.end_snapshots()

    def due(self) -> list[Op]:
        return [*self._collectives, *(op for reference in self._sums if (op := reference()) and not op.ran)]

    def _take(self) -> tuple[list[Op], list[updates.Update]]:
        due, taken, awaiting = self.due(), self.updates, self._awaiting
        self._sums, self._collectives, self.updates, self._awaiting = [], [], [], []
        for tensor in awaiting:
            vars(storage.storage_of(tensor)).pop(MARK, None)
            unguard(tensor)
        return due, taken

    def _realise(self, buffers: list[Buffer], everything: bool, *, ends: bool = False) -> None:
        due, taken = self._take() if everything else ([], [])
        marks = [mark_of(moments) for update in taken for moments in update.moments]
        wanted = {buffer: buffer.value for buffer in (*buffers, *marks) if buffer and buffer.value is not None}
        values = list(dict.fromkeys(wanted.values()))
        scope, in_backward = self.scope, self.backward() is not None
        in_forward = scope.options.budget is not None and not in_backward and scope.is_in_forward()
        try:
            self.streams.wait()
            moment = Moment(in_forward, in_backward, ends, not everything, scope.name)
            real = dict(zip(values, compute(due, values, scope.options, moment), strict=True))
        except BaseException as error:
            self._fail(taken, error)
            raise
        for buffer, value in wanted.items():
            value.options.ledger.count(real[value], buffer.backward and not value.layout.batch)
            dispatch.under(None, buffer.become, real[value])
        updates.make(taken)
        self.streams.wait(real.values())
