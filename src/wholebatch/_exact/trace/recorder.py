"""Sees every operator that this thread dispatches, and decides whether it is put off, or runs now and whole.

It sits below autograd and autocast. So composite functions arrive in parts, casts are explicit, and which gradients
exist is never its concern.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact import rules
from wholebatch._exact.graph import Options
from wholebatch._exact.trace import backward, batchnorm, deferral, draws, extensions, recurrent, starts, whole
from wholebatch._exact.trace.operators import Operator, operator_of
from wholebatch._exact.trace.recipes import Start
from wholebatch._exact.trace.scope import Scope, running_module
from wholebatch._exact.trace.standins import Buffer, StandIn, is_split, mark_of, tensors_in
from wholebatch._exact.trace.streams import side_stream
from wholebatch._exact.trace.tape import Tape
from wholebatch._kernels.operands import PLAIN
from wholebatch._torch import dispatch, internals, nodes, storage

_MOST_CALLS = 8  # of the model with no backward pass, before what they returned is computed: SwAV takes 8 views
_FEWEST_TO_PRUNE = 4096
_EXPANSIONS = batchnorm.EXPANSIONS | recurrent.EXPANSIONS
_COUNT = torch.ops.aten.add_.Tensor


def current() -> Recorder | None:
    return next((mode for mode in reversed(dispatch.modes()) if isinstance(mode, Recorder) and mode.is_open()), None)


@dispatch.never_compiled
def _resume(scope: Scope, _: Any) -> None:
    """Called before a node of the block runs. Autograd takes the mode off the stack again after that node."""
    found, recorder = backward.passes.get(nodes.task()), current() if dispatch.depth() else None
    inherited = recorder is not None
    if recorder is None:
        recorder = found.recorder if found is not None else Recorder(scope, -1)
        recorder.scope = scope
        recorder.tape.scopes.add(scope)
        dispatch.push(recorder)
    node = nodes.running()
    if found is None or node not in found.ours:
        (found or backward.Pass(recorder, inherited)).visit(node, scope, backward.Hooks(scope, _resume))


class Recorder(dispatch.Mode):
    def __init__(self, scope: Scope, task: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scope, self.hooks = scope, backward.Hooks(scope, _resume)
        self.tape = Tape(scope, self.hooks.on_tensor)
        self.is_open: Callable[[], Any] = lambda: True
        self.whole_in: Any = None  # an autograd node that runs compiled code
        self._moving = False  # `Exact` is moving a batch to the model's device
        self.counted: Any = None  # the stock layer that has just raised its counter, for an update that is to be made
        self._task = task  # the backward pass that the block itself is in, as when a checkpoint recomputes it
        self._folded: tuple[Callable[[], Any], int] = lambda: None, 0
        self._seen: list[weakref.ref[Tensor]] = []  # results
        self._prune_at = _FEWEST_TO_PRUNE

    @dispatch.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watching = extensions.stop()
        try:
            if types and not all(map(deferral.is_plain, types)) and not dispatch.depth():
                return NotImplemented  # the operators on what that subclass wraps will come back here
            with dispatch.without_torch_function():
                result = self._handle(func, args, kwargs or {})
            if torch.is_grad_enabled() or internals.is_inside_autograd_function():  # autograd may give it a node
                self._note(result)
            return result
        finally:
            if self.tape.deferring or (watching and (extensions.state.calls or nodes.task() != self._task)):
                extensions.start()

    @contextmanager
    def moving_a_batch(self) -> Iterator[None]:
        try:
            self._moving = True
            yield
        finally:
            self._moving = False

    def _note(self, result: Any) -> None:
        self._seen += map(weakref.ref, tensors_in([result]))
        if len(self._seen) > self._prune_at:
            self._seen = [weakref.ref(tensor) for tensor in storage.all_alive(self._seen)]
            self._prune_at = 2 * len(self._seen) + _FEWEST_TO_PRUNE

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operator = operator_of(func)
        if operator is None:
            return self._higher_order(func, args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if operator.composite and dispatch.is_composite(func, tensors[0].device.type if tensors else "cpu"):
            return dispatch.decompose(self, func, args, kwargs)
        marks = [mark for mark in map(mark_of, tensors) if mark is not None]
        in_backward = nodes.task() != self._task
        ledger = self.scope.ledger
        if in_backward and (
            (ours := marks or self.tape.deferring or ledger.awaits_backward) or self.scope.synchronised
        ):
            self._join_backward(bool(ours))
        if operator.is_view:
            return self._view(operator, args, kwargs, marks)
        if not (ledger.is_open or in_backward) and self.is_open() and (self._moving or self.scope.is_in_forward()):
            self._open_step(kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu")))
        if ledger.is_open and not ledger.trains and torch.is_grad_enabled():
            ledger.trains = any(tensor.requires_grad for tensor in tensors)
        if func is _COUNT and Buffer not in map(type, marks) and not args[0].dim():
            self.counted = batchnorm.note_count(self, args[0])
        expand = draws.draw if operator.random and operator.rule else _EXPANSIONS.get(operator.name)
        if (operator.written or operator.communicates) and tensors and not tensors[0].is_cpu and self.tape.used:
            self._before_writing(operator, args, kwargs, tensors)
        if operator.resizes:
            storage.stop_sharing(tensors)
        if marks or expand or operator.communicates or in_backward or self._moving or operator.name in starts.NAMES:
            arguments = dict(zip(operator.arguments, args, strict=False), **kwargs)
            with self.tape.lock:
                if expand and (result := expand(self, operator, arguments)) is not NotImplemented:
                    return result
                start = None if any(map(is_split, marks)) else self._start(operator, arguments, in_backward)
                if marks or start or operator.communicates:
                    return self.call(operator, arguments, start)
        return self._run(operator, args, kwargs, tensors)

    def _before_writing(self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> None:
        if not operator.communicates:
            written = [x for key, x in zip(operator.arguments, args, strict=False) if key in operator.written]
            tensors = tensors_in((*written, *kwargs.values()))
        tensors = [tensor for tensor in tensors if tensor.layout is torch.strided and mark_of(tensor) is None]
        self.tape.before_writing(tensors)
        shared = [tensor for tensor in tensors if type(tensor) in PLAIN and storage.is_lazy_copy(tensor)]
        if shared and (operator.name == "record_stream" or side_stream(shared[0].device) is not None):
            self.tape.streams.distrust(shared[0].device)  # the allocator ignores `record_stream` on shared memory
            storage.stop_sharing(shared)  # CUDA copies on the default stream, unordered with this write
            torch.cuda.synchronize(shared[0].device)

    def _open_step(self, device: torch.device) -> None:
        dispatch.under(None, self.scope.open_step, device)
        self.tape.used |= self.scope.options.budget is not None  # backward counts too, even if nothing is split

    def _run(self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        found = self.tape.backward()
        # What is done as `.grad` is written, by DDP or by an optimizer in a hook, is not the step's.
        counts = not (found.foreign or nodes.accumulates(nodes.running())) if found else self.scope.ledger.is_open
        if operator.written or not counts:
            return dispatch.run(operator.target, args, kwargs)
        return whole.run(self.tape, operator, args, kwargs, tensors, found is not None)

    def _higher_order(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`torch.cond` and its kin take functions, which may reach anything that Python holds."""
        if internals.is_inside_autograd_function():
            # Only the compiler finds the tensors that those functions close over. They would get no gradient.
            remedy = "Use Python's `if` instead" if func.name() == "cond" else "Close the block before calling it"
            raise WholebatchError(
                f"`{func.name()}` {self.scope.place()} needs torch.compile for its gradients, and wholebatch.exact "
                f"runs compiled code as it was written. {remedy}."
            )
        self.tape.settle()
        return func(*args, **kwargs)

    def _view(self, operator: Operator, args: Any, kwargs: dict[str, Any], marks: list[Any]) -> Any:
        if marks and type(marks[0]) is Buffer and marks[0].real is None:
            result = dispatch.under(None, lambda: operator.target(*args, **kwargs))
            for tensor in tensors_in((result,)):
                if tensor is not args[0]:
                    marks[0].track(tensor)
            return result
        if marks:
            self.tape.read(args[:1])
        result = dispatch.run(operator.target, args, kwargs)
        if operator.name in ("view", "_unsafe_view") and args[0].dim() > 2:
            self._folded = weakref.ref(result), args[0].shape[0]
        return result

    def hook_results(self, always: bool = False) -> None:
        """Sees that a later backward pass is recorded too. It can enter the graph only at a tensor that is real."""
        seen, self._seen = self._seen, []
        # DDP sends gradients as they arrive, so a rank whose batch was too small to split must be as late as others.
        if always or self.tape.used or self.scope.synchronised:
            with dispatch.without_torch_function():
                for tensor in storage.all_alive(seen):
                    if type(tensor) is not StandIn:
                        self.hooks.on_tensor(tensor)

    def _join_backward(self, ours: bool) -> None:
        found, node = backward.passes.get(nodes.task()), nodes.running()
        if node is not None and (found is None or node not in found.ours):
            found = found or backward.Pass(self, True, foreign=not ours)
            if found.nested or nodes.priority(node) > self.scope.floor:
                found.visit(node, self.scope, self.hooks)

    def start_at_layer(self, key: str, x: Tensor, axis: int = 0) -> Start | None:
        """How to split a layer's input, if that is whole and the layer is the model's."""
        if is_split(mark_of(x)) or x.layout is not torch.strided or x.is_nested:
            return None
        start = starts.at_layer(key, x, axis, self._folded[1] if self._folded[0]() is x else None)
        scope, ledger = self.scope, self.scope.ledger
        if start is None or not self.is_open():
            return None
        module = running_module()
        if module is None or not self.scope.owns(module) or not starts.is_allowed(x.device):
            return None
        # A loop that only collects results would otherwise hold every batch that went in.
        if scope.started(module) >= (_MOST_CALLS if torch.is_grad_enabled() else 1):
            self.tape.settle() if ledger.trains else self.tape.end(after_backward=False)
            scope.started(module)
        if not ledger.is_open and self.tape.backward() is None:
            self._open_step(x.device)
        ledger.trains |= torch.is_grad_enabled() and (
            x.requires_grad or any(p.requires_grad for p in module.parameters(False))
        )
        ledger.allowance.recall((id(module), x.shape, x.dtype, torch.is_grad_enabled()))
        if start.batch <= scope.options.grain or scope.unsplit:
            return None
        scope.note_batch(start.batch)
        return start

    def _start(self, operator: Operator, arguments: dict[str, Any], in_backward: bool) -> Start | None:
        if self._moving and operator.name == "_to_copy" and arguments["self"].dim() and not self.scope.unsplit:
            self.scope.note_batch(len(arguments["self"]))
            return Start(("self", None), len(arguments["self"]))
        if (key := starts.LAYERS.get(operator.name)) is not None:
            return self.start_at_layer(key, arguments[key])
        start = operator.rule and starts.at_growth(operator, arguments, self.scope.batches, in_backward)
        if not start or not self.is_open() or not starts.is_allowed(arguments.get("device") or torch.device("cpu")):
            return None
        found = backward.passes.get(nodes.task()) if in_backward else None
        ours = found is not None and nodes.running() in found.ours
        return start if ours or (self.tape.deferring and self.scope.owns(running_module())) else None

    def defer(
        self, operator: Operator, arguments: dict[str, Any], start: Start | None = None, options: Options | None = None
    ) -> Any:
        """Stand-ins for the operator's results, or `NotImplemented` if it must run now."""
        if operator.rule is None or extensions.state.calls or (self.whole_in and self.whole_in is nodes.running()):
            return NotImplemented
        return deferral.defer(
            self.tape, options or self.scope.options, operator, arguments, start, nodes.task() != self._task
        )

    def call(self, operator: Operator, arguments: dict[str, Any], start: Start | None = None) -> Any:
        """The operator's results: stand-ins if it can be put off, and otherwise real."""
        while (result := self.defer(operator, arguments, start)) is NotImplemented:
            # A table of positions, say, can have been split along the wrong axis. It is enough to make that whole.
            marked = [(mark_of(tensor), tensor) for tensor in tensors_in(arguments.values())]
            sizes = {mark.value.layout.nbytes: tensor for mark, tensor in marked if is_split(mark)}
            if len(sizes) < 2 or operator.rule is None or 2 * min(sizes) > max(sizes):
                return self.run_whole(operator, arguments)
            self.tape.read([sizes[min(sizes)]], f"`{operator.name}` needs all of it")
        return result

    def run_whole(self, operator: Operator, arguments: dict[str, Any]) -> Any:
        if operator.communicates:
            self.tape.flush()
        if operator.name in rules.making.NAMES and not operator.written:  # it never looks at the values
            return dispatch.under(None, self._run, operator, (), arguments, [])
        tensors = tensors_in(arguments.values())
        if waiting := [tensor for tensor in tensors if mark_of(tensor) is not None]:
            learning = [x for x in waiting if x.requires_grad and torch.is_grad_enabled() and is_split(mark_of(x))]
            nbytes = sum(mark_of(x).value.layout.nbytes for x in learning)
            self.tape.read(waiting, f"`{operator.name}` cannot take one micro-batch at a time")
            self.scope.ledger.joined = max(self.scope.ledger.joined, nbytes)
        return self._run(operator, (), arguments, tensors)
