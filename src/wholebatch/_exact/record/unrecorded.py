"""Runs a call that has fitted before without the recorder, and notices if this time it will not.

A call can grow with nothing to show it in its arguments: the model may choose a scale, or find more objects. So the
sizes of its functions' results are added up, which costs a twentieth of recording them. Once they pass what they came
to before by more than the budget has to spare, the recorder takes over in mid-call. What autograd has saved by then is
whole, and waits off the device if it would crowd the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.functional import ARGUMENTS
from wholebatch._exact.plan.budget import size_text
from wholebatch._exact.record import backward, stock
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.run import fits, saved
from wholebatch._exact.run.ledger import Ledger
from wholebatch._torch import dispatch, internals, nodes, regions
from wholebatch._torch.trees import tensors_of

Resume = Callable[[], Recording]  # puts a recorder on the thread


class Watch(dispatch.FunctionMode):
    """Adds up the bytes that a call's functions return."""

    def __init__(self) -> None:
        self.total = self.largest = 0
        self.most = fits.Sizes(math.inf, math.inf)
        self.outgrown: Callable[[Tensor], None] | None = None
        self.updates: stock.Updates | None = None

    @dispatch.passes_through
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        if func in ARGUMENTS and self.updates is not None:
            given = dict(zip(ARGUMENTS[func], args, strict=False), **kwargs or {})
            if given.get("training") and given["running_mean"] is not None:
                self.updates.before_normalising(given["input"], given["running_mean"], given["running_var"])
        result = func(*args, **kwargs) if kwargs else func(*args)
        first = result[0] if type(result) is tuple and result else result
        if not isinstance(first, Tensor) or (args and first is args[0]):
            return result
        with dispatch.without_subclasses():
            nbytes = first.numel() * first.itemsize
        self.total += nbytes
        if nbytes > self.largest:
            self.largest = nbytes
        if (self.total > self.most.total or nbytes > self.most.largest) and not internals.is_transforming():
            outgrown, self.most = self.outgrown, fits.Sizes(math.inf, math.inf)
            assert outgrown is not None
            outgrown(first)
        return result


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
    return ledger.fits.find(call, ledger.holds_unsplit)


@dispatch.never_compiled
def measure(ledger: Ledger, call: fits.Call | None, run: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a call that is being recorded. If it may turn out to fit, its sizes are noted."""
    dispatch.excuse_from_compiling()
    if call is None or call.is_opaque:
        return run(*args, **kwargs)
    if not ledger.fits.may_fit(call):
        ledger.fits.measured(call, None)
        return run(*args, **kwargs)
    with (watch := Watch()):
        result = run(*args, **kwargs)
    ledger.fits.measured(call, fits.Sizes(watch.total, watch.largest))
    return result


@dispatch.passes_through
def run_call(call: Unrecorded, run: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As if there were no block, and so compiled if a compiled function is around it."""
    if dispatch.compiler_callback() and isinstance(run, nn.Module) and type(run).forward.__module__[:6] == "torch.":
        run = dispatch.in_a_frame(run)
    try:
        call.start()
        result = run(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        call.ran_out(error)
        raise
    finally:
        call.stop()
    call.ended(result)
    return result


class Unrecorded:
    @dispatch.never_compiled
    def __init__(self, ledger: Ledger, module: nn.Module, call: fits.Call, fit: fits.Fit, resume: Resume) -> None:
        self._ledger, self._call, self._fit, self._resume = ledger, call, fit, resume
        self._first = regions.clock()  # of its autograd nodes
        self._updates = stock.Updates(internals.modules_of([module]))
        self._watch, self._has_grown = Watch(), False

    @dispatch.never_compiled
    def start(self) -> None:
        ledger, watch, fit, budget = self._ledger, self._watch, self._fit, self._ledger.allowance.budget
        ledger.fits.coming, ledger.summary, ledger.reservation.has_missed_calls = None, fit.summary, True
        if self._call.is_opaque:
            return
        watch.updates, watch.outgrown = self._updates, self._outgrown
        if (sizes := ledger.fits.sizes_of(self._call)) and not (budget and budget.share == 1):
            nbytes = fit.summary.unsplit_bytes
            spare = (ledger.allowance.usable(nbytes) - nbytes) / fit.calls
            # A result may come with more that is not seen. The largest needs gradients, and a convolution's workspace.
            watch.most = fits.Sizes(sizes.total + spare / 4, sizes.largest + spare / 16)
        dispatch.enter_function_mode(watch)

    @dispatch.never_compiled
    def stop(self) -> None:
        self._watch.__exit__()
        self._watch.outgrown = None
        self._updates.settle()

    @dispatch.never_compiled
    def _outgrown(self, latest: Tensor) -> None:
        self._watch.updates, self._has_grown = None, True
        self._updates.settle()
        self._ledger.fits.forget(self._call)
        recorder = self._resume()
        scope = recorder.scope
        scope.expect(fits=False)
        scope.disown_older_nodes()  # backward through what has run is whole, as it was
        recorder.open_step(latest.device)
        with dispatch.without_torch_function():
            dispatch.under(None, saved.take_over, self._ledger, scope.options, latest, self._first)

    @dispatch.never_compiled
    def ran_out(self, error: Exception) -> None:
        allowance = self._ledger.allowance
        if allowance.budget is not None and allowance.budget.is_auto:
            allowance.ran_out(self._fit.summary.unsplit_bytes)
            size = size_text(allowance.limit(0)).replace(" ", "")
            note = f'This call had fitted before, so wholebatch ran it unsplit. Run it again, or pass memory="{size}".'
            vars(error).setdefault("__notes__", []).append(note)
        self._ledger.fits.forget()

    @dispatch.never_compiled
    def ended(self, result: Any) -> None:
        if torch.is_grad_enabled() and not self._has_grown:
            ends: set[Any] = {x.grad_fn for x in tensors_of(result)} - {None}
            self._ledger.fits.ran(self._call, self._fit, ends)
            for node in filter(nodes.is_compiled, ends):
                node.register_prehook(_before_compiled)


@dispatch.never_compiled
def _before_compiled(_: Any) -> None:
    if nodes.task() not in backward.passes:
        dispatch.leave_for_this_node()
