"""Records a step and plans it at any number of budgets, without running it or making its batch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._errors import WholebatchError
from wholebatch._exact.block import Block, Directory, options_for
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.plan import budgeted
from wholebatch._exact.plan.budget import Budget
from wholebatch._exact.plan.forecast import with_future
from wholebatch._exact.plan.plans import Plan, Shortfall
from wholebatch._exact.record.pending import Pending
from wholebatch._exact.record.recorder import current
from wholebatch._exact.record.standins import Buffer, is_split, mark_of
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import operator_of
from wholebatch._exact.run import room
from wholebatch._exact.run.ledger import Ledger
from wholebatch._exact.run.values import ancestors
from wholebatch._exact.run.work import Work
from wholebatch._torch import dispatch
from wholebatch._torch.trees import tensors_of


class Outcome(NamedTuple):
    peak_bytes: int
    flops_ratio: float
    spilled_bytes: int
    microbatches: tuple[int, int]  # the smallest and the largest


class _Recorded(Exception):
    pass


class _Unrun(Pending):
    def _realise(self, buffers: list[Buffer], everything: bool, *, ends: bool = False) -> None:
        if not (ends and self.backward()):
            raise WholebatchError(
                f"the step needs a tensor's values {self.scope.place()}, so it cannot be planned without being run. "
                "Run it under wholebatch.exact, and print wholebatch.explain(model)."
            )
        wanted = [buffer.value for buffer in buffers if buffer.value is not None and not buffer.value.loose]
        raise _Recorded(Work(ancestors(wanted, self.due()), wanted, self.scope.options, self.scope.ledger))


class Rehearsal:
    """A step on a batch of that shape, whose loss is the mean square of each result."""

    def __init__(self, model: nn.Module, shape: Sequence[int], spill: Directory = None) -> None:
        # A ledger of its own, which allows no whole draw, since that would make a tensor of the batch's size.
        self._options, self._ledger = options_for(model, sys.maxsize, sys.maxsize, spill), Ledger()
        like, self._batch = next(model.parameters(), torch.empty(0)), shape[0]
        block = Block(model, self._options, gated=False)
        block.ledger = self._ledger
        block.open()
        try:
            recorder: Any = current()
            recorder.pending = _Unrun(recorder.scope, recorder.pending.leaving)
            made = {"size": list(shape), "dtype": like.dtype, "device": like.device}
            x = dispatch.under(
                None, recorder.defer, operator_of(torch.ops.aten.zeros.default), made, Start(None, shape[0])
            )
            if x is NotImplemented and shape[0] > 1:  # so small that it is simply made
                x = torch.zeros(**made)  # type: ignore[call-overload]
            outputs = [y for y in tensors_of(model(x)) if y.requires_grad] if x is not NotImplemented else []
            if outputs:
                self._forward = self._forecast(recorder.pending, outputs)
                loss: Any = sum(y.square().mean() for y in outputs)
                del outputs
                loss.backward()
            raise WholebatchError(
                "nothing can be split. That takes a batch of 2 or more, and a layer whose result has a gradient."
            )
        except _Recorded as recorded:
            self._work: Work = recorded.args[0]
            self._real, self._limits = self._ledger.real.total(), room.limits_of(self._options, self._ledger, 0)
        finally:
            block.__exit__(KeyboardInterrupt)  # which computes nothing
        self.unsplit_bytes = self._ledger.unsplit_peak

    def _forecast(self, pending: _Unrun, outputs: list[Tensor]) -> tuple[Graph, int]:
        """What `Exact` would plan as forward returns."""
        ledger = self._ledger
        wanted = list(dict.fromkeys(mark.value for mark in map(mark_of, outputs) if is_split(mark)))
        forward = Work(ancestors([*wanted, *ledger.live_values()], pending.due()), wanted, self._options, ledger)
        return with_future(forward.graph, 0, ledger.copied, True), len(forward.graph.nodes)

    def _plan(self, nbytes: int) -> Plan | Shortfall:
        allowance, graph = self._ledger.allowance, self._work.graph
        allowance.budget = Budget(nbytes)
        space = allowance.usable(0) - self._real - allowance.steady(0)
        return budgeted.plan(graph, len(graph.nodes), self._limits._replace(room=space))

    def least_bytes(self) -> int:
        graph, ledger = self._work.graph, self._ledger
        # In most programs the forward is planned before backward is known, and the forecast errs on the safe side.
        found = [budgeted.plan(graph, len(graph.nodes), self._limits._replace(room=-1))]
        found.append(budgeted.plan(*self._forward, self._limits._replace(room=-1)))
        least = max(shortfall.least for shortfall in found if isinstance(shortfall, Shortfall))
        return ledger.allowance.enough_for(self._real + least, draws=ledger.fits.splits)

    def within(self, nbytes: int) -> Outcome | None:
        """None if that budget cannot be met."""
        plan, nodes, slots = self._plan(nbytes), self._work.graph.nodes, self._work.graph.slots
        if isinstance(plan, Shortfall):
            return None
        ran: set[int] = set()
        repeated = spilled = 0
        away: set[int] = set()  # spilled, and not on the device
        ever_spilled: set[int] = set()
        for sweep in plan.sweeps:
            made = {value for index in sweep.nodes for value in nodes[index].outputs}
            fetched = away.intersection(value for index in sweep.nodes for value in nodes[index].inputs) - made
            spilled += sum(slots[value].nbytes for value in (*fetched, *sweep.spills))
            repeated += sum(nodes[index].cost.flops_again for index in ran.intersection(sweep.nodes))
            ran.update(sweep.nodes)
            ever_spilled |= sweep.spills
            away = (away | (ever_spilled & (sweep.spills | sweep.frees))) - sweep.stores
        sizes = [sweep.microbatch for sweep in plan.sweeps if sweep.batch == self._batch] or [self._batch]
        ratio = 1 + repeated / max(self._ledger.flops, 1)
        return Outcome(self._real + plan.peak, ratio, spilled, (min(sizes), max(sizes)))
