"""Takes the recorder away for as long as the model is called in ways that are known to fit.

Watching operators from Python costs more than launching them, even if nothing is done with them. So under a budget,
each module's call passes a gate, which looks only at the outermost. If that fitted before, the recorder leaves the
thread, for backward too, and the step is stock's. The first call that is not known brings it back.

Beneath `torch.compile` the recorder keeps the compiler out, so the first step runs as it was written. Once the call is
known to fit, the gate lets the compiler in again, and the recorder is away for that call alone.

A gate takes the place that `Module.compile` uses, which copies and pickles leave out. A hook would show in them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from wholebatch._exact.plan.budget import size_text
from wholebatch._exact.record import backward, extensions
from wholebatch._exact.record.recorder import Recorder
from wholebatch._exact.run import fits
from wholebatch._exact.run.ledger import Ledger
from wholebatch._torch import dispatch, internals, nodes
from wholebatch._torch.trees import tensors_of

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


@dispatch.passes_through
def unrecorded(ledger: Ledger, call: fits.Call, fit: fits.Fit, run: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a call that fits as if there were no block, and so compiled if a compiled function is around it."""
    ledger.fits.coming, ledger.summary = None, fit.summary
    if dispatch.compiler_callback() and isinstance(run, nn.Module) and type(run).forward.__module__[:6] == "torch.":
        run = dispatch.in_a_frame(run)
    try:
        result = run(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        _ran_out(ledger, fit, error)
        raise
    _ran(ledger, call, fit, result)
    return result


@dispatch.never_compiled
def _ran_out(ledger: Ledger, fit: fits.Fit, error: Exception) -> None:
    if ledger.allowance.budget is not None and ledger.allowance.budget.is_auto:
        ledger.allowance.ran_out(fit.summary.unsplit_bytes)
        size = size_text(ledger.allowance.limit(0)).replace(" ", "")
        note = f'This call had fitted before, so wholebatch ran it unsplit. Run it again, or pass memory="{size}".'
        vars(error).setdefault("__notes__", []).append(note)
    ledger.fits.forget()


@dispatch.never_compiled
def _ran(ledger: Ledger, call: fits.Call, fit: fits.Fit, result: Any) -> None:
    if torch.is_grad_enabled():
        ends: set[Any] = {x.grad_fn for x in tensors_of(result)} - {None}
        ledger.fits.ran(call, fit, ends)
        for node in filter(nodes.is_compiled, ends):
            node.register_prehook(_before_compiled)


@dispatch.never_compiled
def _before_compiled(_: Any) -> None:
    if nodes.task() not in backward.passes:
        dispatch.leave_for_this_node()


@dispatch.never_compiled
def _uncompiled(run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The compiler would skip each frame under the recorder, and some versions would never compile those again."""
    dispatch.excuse_from_compiling()
    return run(*args, **kwargs)


class Gates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._thread, self._task = recorder, threading.get_ident(), nodes.task()
        self._place = dispatch.modes().index(recorder)
        self._inside = self._away = False
        self._first: Hashable = None  # the module that began the step
        self._gates = [_Gate(self, module) for module in dict.fromkeys(recorder.scope.members())]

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

    def _leave(self) -> None:
        if not self._away:
            extensions.stop()
            self._away, _resting.gates = True, self
            dispatch.remove(lambda mode: mode is self._recorder)

    @dispatch.never_compiled
    def _is_outermost(self) -> bool:
        if self._thread != threading.get_ident() or nodes.task() != self._task:
            return False
        recorder = self._recorder
        if not recorder.is_open() or not (self._away or recorder in dispatch.modes()):  # by Ctrl-C, or in a worker
            self.remove()
        return bool(self._gates)

    @dispatch.never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[fits.Call, fits.Fit | None]:
        """Takes the recorder away or brings it back. Returns the fit if it is away."""
        recorder, ledger = self._recorder, self._recorder.scope.ledger
        if ledger.is_open and not ledger.trains and id(module) == self._first:
            recorder.pending.end(after_backward=False)
        if not ledger.awaits_backward:
            self._first = id(module)
        watching = extensions.stop()
        with dispatch.without_subclasses():
            call = fits.describe(module, None, args, kwargs)
        if watching:
            extensions.start()
        fit = admit(ledger, call, recorder.scope.options.budget)
        if fit is None or not fit.plain or recorder.pending.deferring:
            self.wake()
            recorder.scope.expect(fits=fit is not None)
            return call, None
        self._leave()
        return call, fit

    @dispatch.never_compiled
    def _restore(self, away: bool) -> None:
        """`inference_mode` and compiled functions put back the dispatch keys that they found, whatever the modes."""
        if not away:
            self.wake()
        elif not self._away and self._gates:
            try:
                self._leave()
            finally:
                self._recorder.pending.end(after_backward=False)
            self._recorder.hook_results()

    @dispatch.passes_through
    def through(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        compiling = bool(dispatch.compiler_callback())
        if self._inside or not self._is_outermost():
            recorded = compiling and not self._away and self._thread == threading.get_ident()
            return _uncompiled(run, args, kwargs) if recorded else run(*args, **kwargs)
        ledger, was_away = self._recorder.scope.ledger, self._away
        ledger.fits.is_compiled |= compiling
        try:
            self._inside = True
            call, fit = self._enter(module, args, kwargs)
            if fit is None:
                return _uncompiled(run, args, kwargs)
            return unrecorded(ledger, call, fit, module if compiling else run, args, kwargs)
        finally:
            self._inside = False
            if compiling or torch.is_inference_mode_enabled():
                self._restore(was_away)
            elif ledger.fits.is_compiled:  # code that has been compiled passes no gate, unless the recorder is there
                self._restore(False)


class _Gate:
    __slots__ = ("_gates", "_module", "_plain", "_previous")

    def __init__(self, gates: Gates, module: nn.Module) -> None:
        self._gates, self._module, self._plain = gates, module, internals.plain_call(module)
        self._previous = internals.swap_call(module, self)

    def remove(self) -> None:
        if internals.swapped_call(self._module) is self:
            previous = self._previous
            while type(previous) is _Gate and not previous._gates._gates:  # another thread's block has closed since
                previous = previous._previous
            internals.swap_call(self._module, previous)

    @dispatch.passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._gates.through(self._module, self._previous or self._plain, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that makes its own copies."""
        return type(None), ()
