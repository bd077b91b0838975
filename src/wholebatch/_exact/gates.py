"""Takes the recorder away for as long as the model is called in ways that are known to fit.

Watching operators from Python costs more than launching them, even if nothing is done with them. So under a budget,
each module's call passes a gate, which looks only at the outermost. If that fitted before, the recorder leaves the
thread, for backward too, and the step is stock's. The first call that is not known brings it back.

A gate takes the place that `Module.compile` uses, which copies and pickles leave out. A hook would show in them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from wholebatch._exact import fits
from wholebatch._exact.budget import size_text
from wholebatch._exact.ledger import Ledger
from wholebatch._exact.trace import extensions
from wholebatch._exact.trace.recorder import Recorder
from wholebatch._torch import dispatch, internals, nodes

_resting = threading.local()


def wake() -> None:
    """Brings back this thread's recorder, if it is away."""
    if (gates := getattr(_resting, "gates", None)) is not None:
        gates.wake()


def is_away() -> bool:
    return getattr(_resting, "gates", None) is not None


def leave() -> None:
    if is_away():
        _resting.gates.remove()


def admit(ledger: Ledger, call: fits.Call, budget: Any) -> fits.Fit | None:
    """What is known of a call that fits. Otherwise the ledger is told to expect it."""
    allowance = ledger.allowance
    if ledger.awaits_backward:
        ledger.fits.calls.append(call)
        return None
    allowance.budget = budget
    if ledger.fits.is_idle:
        allowance.forget_free()
    ledger.fits.coming = call
    return ledger.fits.find(call, allowance.holds)


def unrecorded(ledger: Ledger, call: fits.Call, fit: fits.Fit, run: Callable[[], Any]) -> Any:
    ledger.fits.coming, ledger.report = None, fit.report
    try:
        result = run()
    except torch.OutOfMemoryError as error:
        if ledger.allowance.budget is not None and ledger.allowance.budget.is_auto:
            ledger.allowance.ran_out(fit.report.unsplit_bytes)
            size = size_text(ledger.allowance.limit(0)).replace(" ", "")
            note = f'This call had fitted before, so wholebatch ran it unsplit. Run it again, or pass memory="{size}".'
            vars(error).setdefault("__notes__", []).append(note)
        ledger.fits.forget()
        raise
    if torch.is_grad_enabled():
        ledger.fits.ran(call, fit, result)
    return result


class Gates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._thread, self._task = recorder, threading.get_ident(), nodes.task()
        self._place = dispatch.modes().index(recorder)
        self._inside = self._away = False
        self._first: Hashable = None  # the module that began the step
        self._gates = [_Gate(self, module) for module in dict.fromkeys(m for _, m in recorder.scope.modules())]

    def remove(self) -> None:
        self._thread = 0
        for gate in self._gates:
            gate.remove()
        self._gates = []
        if self._away:
            self._away, _resting.gates = False, None

    @property
    def is_away_here(self) -> bool:
        return self._away and self._thread == threading.get_ident()

    def wake(self) -> None:
        if self._away and nodes.task() == self._task:
            self._away, _resting.gates = False, None
            dispatch.push(self._recorder, self._place)

    @dispatch.never_compiled
    def _prepare(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[fits.Call, fits.Fit | None]:
        recorder, ledger = self._recorder, self._recorder.scope.ledger
        if ledger.is_open and not ledger.trains and id(module) == self._first:
            recorder.tape.end(after_backward=False)
        if not ledger.awaits_backward:
            self._first = id(module)
        watching = extensions.stop()
        with dispatch.without_subclasses():
            call = fits.describe(module, None, args, kwargs)
        if watching:
            extensions.start()
        return call, admit(ledger, call, recorder.scope.options.budget)

    def through(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._inside or self._thread != threading.get_ident() or nodes.task() != self._task:
            return run(*args, **kwargs)
        recorder = self._recorder
        if not recorder.is_open() or not (self._away or recorder in dispatch.modes()):  # by Ctrl-C, or in a worker
            self.remove()
            return run(*args, **kwargs)
        try:
            self._inside = True
            call, fit = self._prepare(module, args, kwargs)
            if fit is None or not fit.plain or recorder.tape.deferring:
                self.wake()
                recorder.scope.expect(fits=fit is not None)
                return run(*args, **kwargs)
            if not self._away:
                extensions.stop()
                self._away, _resting.gates = True, self
                dispatch.remove(lambda mode: mode is recorder)
            return unrecorded(recorder.scope.ledger, call, fit, lambda: run(*args, **kwargs))
        finally:
            self._inside = False


class _Gate:
    __slots__ = ("_gates", "_module", "_previous")

    def __init__(self, gates: Gates, module: nn.Module) -> None:
        self._gates, self._module = gates, module
        self._previous = internals.swap_call(module, self)

    def remove(self) -> None:
        if internals.swapped_call(self._module) is self:
            previous = self._previous
            while type(previous) is _Gate and not previous._gates._gates:  # another thread's block has closed since
                previous = previous._previous
            internals.swap_call(self._module, previous)

    @dispatch.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._gates.through(self._module, self._previous or internals.plain_call(self._module), args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that makes its own copies."""
        return type(None), ()
