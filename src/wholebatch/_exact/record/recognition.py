"""Whether the backward pass that is starting has been seen before, and whether anyone could tell if it were skipped."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from wholebatch._batchnorm import normalise
from wholebatch._exact.record.known import KnownBackward
from wholebatch._exact.record.lazy import mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.trace import UNSEEN_VIEWS, Trace
from wholebatch._kernels import backends
from wholebatch._torch import dispatch, flags, internals, nodes, storage

_edges, _variable = attrgetter("next_functions"), attrgetter("variable")
_retains_grad = attrgetter("retains_grad")


@dataclass(slots=True)
class Seen:
    """The latest backward pass whose forward made certain calls. The second that is like it is written down."""

    entries: list[Any]
    graph: list[Any] | None = None
    callers: list[int] | None = None  # the nodes that call an operator even with no gradient
    known: KnownBackward | None = None
    failures: int = 0  # to write it down
    rest: int = 0  # how many more passes are simply recorded before that is tried again
    unhooked: tuple[int, list[int]] | None = (
        None  # how many hooks there had been when these leaves were seen to have none
    )

    def give_up(self) -> None:
        """For longer each time. It may have been only this pass that was unusual."""
        self.graph, self.rest, self.failures = None, 4**self.failures - 1, self.failures + 1

    def stays_unhooked(self) -> None:
        """The hooks that have been registered since were our own."""
        if self.unhooked is not None:
            self.unhooked = nodes.hooks_registered(), self.unhooked[1]


def recognised(recorder: Recording, trace: Trace, root: Any, inherited: bool) -> tuple[Seen, list[Any]] | None:
    """With its nodes, in the order in which they will run. None if the pass must simply be recorded."""
    if not trace.calls or not may_be_known(recorder, trace):
        return None
    scope, ledger, key = recorder.scope, recorder.scope.ledger, hash(tuple(trace.calls))
    memory = ledger.unsplit.total(), ledger.unsplit_peak, ledger.allowance.limit(ledger.unsplit_peak)
    splitting = scope.options, scope.grain, *scope.batches
    entries = [*conditions(recorder, inherited), memory, splitting, *trace.calls, *trace.entries]
    if (seen := ledger.backwards.get(key)) is None or seen.entries != entries:
        ledger.backwards[key] = Seen(entries)
        return None
    if seen.rest:
        seen.rest -= 1
        return None
    buffers = filter(None, (reference() for reference in scope.buffers))
    order = order_of(seen, recorder, trace, root, chain.from_iterable(buffer.tensors for buffer in buffers))
    return (seen, order) if order else None


def order_of(seen: Seen, recorder: Recording, trace: Trace, root: Any, lazy_tensors: Iterable[Any]) -> list[Any] | None:
    """The nodes, if nobody is watching them. `lazy_tensors` are weak references to the forward's."""
    assert trace.first is not None
    # `retain_grad` leaves no sign on a node, but it matters only while its tensor lives.
    with dispatch.without_torch_function():
        if any(map(_retains_grad, storage.all_alive(chain(trace.results, recorder.seen, lazy_tensors)))):
            return None
    if (order := nodes.execution_order(root)) is None:
        seen.give_up()
        return None
    leaves = list(filter(nodes.accumulates, order))
    if (graph := _graph(order, trace.first) + nodes.gradient_dtypes(leaves)) != seen.graph:
        seen.known, seen.graph, seen.callers = None, graph, _callers(order, trace)
    if seen.callers is None:
        seen.give_up()
        return None
    return order if _are_unwatched(leaves, seen, recorder.scope.ledger.device) else None


def may_be_known(recorder: Recording, trace: Trace) -> bool:
    scope, streams = recorder.scope, recorder.pending.streams
    if trace.first is None or trace.hooks != nodes.hooks_registered():
        return False
    if scope.synchronised or scope.crosses_streams or streams.note(scope.ledger.device) or streams.have_been_several:
        return False
    is_watched = dispatch.depth() > 1 or torch.is_anomaly_enabled() or internals.is_transforming()
    return not (is_watched or torch.is_grad_enabled())


def conditions(recorder: Recording, inherited: bool) -> tuple[Any, ...]:
    """What else backward's operators depend on."""
    kinds = "cpu", recorder.scope.ledger.device.type
    autocast = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in kinds]
    return flags.read(), autocast, nodes.keeps_graph(), inherited, recorder.scope.unsplit, backends.state()


def _graph(order: list[Any], first: int) -> list[Any]:
    """Each node's kind, the operator that made it, and where its gradients go."""
    places = dict(zip(order, range(len(order)), strict=True))
    edges = list(chain.from_iterable(chain.from_iterable(map(_edges, order))))
    numbers = [number - first for number in map(nodes.priority, order) if number != nodes.FIRST]
    return [*map(type, order), *numbers, *map(places.get, edges, edges), *nodes.views_in(order)]


def _callers(order: list[Any], trace: Trace) -> list[int] | None:
    """None unless each node is a function of the trace, and does nothing without a gradient."""
    assert trace.first is not None
    inner = {place: node for place, node in enumerate(order) if not nodes.accumulates(node)}
    sources = {source for node in inner.values() for source, _ in node.next_functions} - {None}
    if sources != set(order[1:]) or not all(trace.first <= nodes.priority(x) < trace.last for x in inner.values()):
        return None
    if UNSEEN_VIEWS in trace.entries and nodes.views_in(order):
        return None
    others = {place: node for place, node in inner.items() if not normalise.made(node)}
    if not all(map(nodes.is_built_in, others.values())):
        return None
    calls = {place: nodes.calls_without_a_gradient(node) for place, node in others.items()}
    return None if None in calls.values() else [place for place in calls if calls[place]]


def _are_unwatched(leaves: list[Any], seen: Seen, device: torch.device) -> bool:
    """Whether `.grad` is all that is wanted of each. DDP's hook may be there: it reads `.grad`, and runs anyway."""
    variables = list(map(_variable, leaves))
    if (
        not nodes.will_all_run(leaves)
        or any(map(nodes.has_hooks, variables))
        or {x.device for x in variables} != {device}
    ):
        return False
    if any(x.grad is not None and mark_of(x.grad) is not None for x in variables):  # the program has assigned it
        return False
    identities = list(map(id, variables))
    if seen.unhooked != (nodes.hooks_registered(), identities) and any(map(nodes.has_python_hooks, leaves)):
        return False
    seen.unhooked = nodes.hooks_registered(), identities
    return True
