"""Records a step and plans it at any number of budgets, without running it or making its batch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._errors import WholebatchError
from wholebatch._exact.block import Block, Directory, options_for
from wholebatch._exact.graph.calls import Cost
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.lower.extents import extents_of, halo_flops
from wholebatch._exact.lower.rows.graph import with_row_kernels
from wholebatch._exact.plan import budgeted
from wholebatch._exact.plan.budget import Budget
from wholebatch._exact.plan.forecast import with_future
from wholebatch._exact.plan.plans import Plan, Shortfall
from wholebatch._exact.record import images
from wholebatch._exact.record.batches import SPLIT_OTHERWISE
from wholebatch._exact.record.lazy import Buffer, is_split, mark_of
from wholebatch._exact.record.pending import Pending
from wholebatch._exact.record.recorder import current
from wholebatch._exact.run import room
from wholebatch._exact.run.ledger import Ledger
from wholebatch._exact.run.values import ancestors
from wholebatch._exact.run.work import Work
from wholebatch._torch import dispatch

LEAST = 1024  # bytes: a budget that gets tiles, if the step can have any


class Step(NamedTuple):
    """A training step, whose `forward` returns the results that the loss is the mean square of, or the loss."""

    model: nn.Module
    batch: Tensor  # which need not have memory of its own
    forward: Callable[[Tensor], list[Tensor]]
    dtype: torch.dtype | None  # of its autocast


class Outcome(NamedTuple):
    peak_bytes: int
    flops_ratio: float
    spilled_bytes: int
    microbatches: tuple[int, int]  # the smallest and the largest
    tiles: int
    halo_ratio: float
    plan: Plan
    graph: Graph


class _Recorded(Exception):
    pass


class _Unrun(Pending):
    def _read(self, tensors: list[Tensor], why: str | None) -> None:
        """A table of positions is made whole to be added to each sample, and so is its gradient. Any values will do."""
        buffers, ledger = [x for x in map(mark_of, tensors) if type(x) is Buffer], self.scope.ledger
        layouts = [buffer.value.layout for buffer in buffers if buffer.value is not None]
        is_blind = why is not None and (why.endswith("needs all of it") or why.startswith("`embedding"))
        is_blind |= why == SPLIT_OTHERWISE
        if not (is_blind and len(layouts) == len(tensors)):
            return super()._read(tensors, why)
        for buffer, layout in zip(buffers, layouts, strict=True):
            ledger.count(whole := layout.empty().zero_(), False)
            dispatch.under(None, buffer.become, whole)

    def _realise(self, buffers: list[Buffer], everything: bool, *, ends: bool = False) -> None:
        if not (ends and self.backward()):
            raise WholebatchError(
                f"the step needs a tensor's values {self.scope.place()}, so it cannot be planned without being run. "
                "Run it under wholebatch.exact, and print wholebatch.explain(model)."
            )
        wanted = [
            buffer.value for buffer in buffers if buffer.value is not None and not buffer.value.made_from_constants
        ]
        raise _Recorded(Work(ancestors(wanted, self.due()), wanted, self.scope.options, self.scope.ledger))


def _on_a_gpu(cost: Cost) -> Cost:
    """It does not unfold a convolution's input, as the CPU does."""
    tiled = cost.tiled and (cost.traffic // 2 + cost.relaid, 0)
    return cost._replace(workspace=cost.relaid, fixed=0, alone=0, tiled=tiled) if cost.flops else cost


class _Ledger(Ledger):
    def __init__(self, for_a_gpu: bool) -> None:
        super().__init__()
        self._for_a_gpu = for_a_gpu
        self.costs: list[Cost] = []  # of the unsplit step's operators

    def note_deferred(self, cost: Cost) -> None:
        self.costs.append(cost)
        super().note_deferred(_on_a_gpu(cost) if self._for_a_gpu else cost)


class Rehearsal:
    """It is recorded as under that `budget`, which decides only whether there are tiles."""

    def __init__(self, step: Step, spill: Directory, budget: int = sys.maxsize, *, for_a_gpu: bool = False) -> None:
        # A limit on the micro-batch allows no whole draw, which would make a tensor of the batch's size.
        options = options_for(step.model, sys.maxsize, budget, "on the host" if for_a_gpu and spill is None else spill)
        self._step, self._for_a_gpu, self._ledger = step, for_a_gpu, _Ledger(for_a_gpu)
        block = Block(step.model, options, gated=False)
        block.ledger = self._ledger
        block.open()
        try:
            recorder: Any = current()
            recorder.pending, self._scope = _Unrun(recorder.scope, recorder.pending.leaving), recorder.scope
            outputs = [y for y in step.forward(step.batch) if y.requires_grad]
            if not (outputs and recorder.pending.used and self._ledger.lazy_tensors):
                raise WholebatchError("nothing can be split. That takes a layer whose result has a gradient.")
            self._forward = self._forecast(recorder.pending, outputs)
            loss: Any = sum(y.square().mean() if y.dim() else y for y in outputs)
            del outputs
            loss.backward()
        except _Recorded as recorded:
            self.graph, self.whole_bytes = self._fused(self._adapted(recorded.args[0].graph)), self._ledger.real.total()
            self._limits = room.limits_of(options, self._ledger, 0)
        finally:
            block.__exit__(KeyboardInterrupt)  # which computes nothing
        if for_a_gpu:
            self._limits = self._limits._replace(accelerator=True, offload_to="disk" if spill else "host", fused=True)
            self._ledger.allowance.as_on_a_gpu()
        self.unsplit_bytes, self.costs, self.is_tiled = (
            self._ledger.unsplit_peak,
            self._ledger.costs,
            self._ledger.is_tiled,
        )

    def _adapted(self, graph: Graph) -> Graph:
        nodes = tuple(node._replace(cost=_on_a_gpu(node.cost)) for node in graph.nodes)
        return graph.changed(nodes) if self._for_a_gpu else graph

    def _fused(self, graph: Graph) -> Graph:
        """With the row kernels that a GPU would have. None is compiled."""
        return with_row_kernels(graph, lambda _: lambda *_: True) if self._for_a_gpu else graph

    def _forecast(self, pending: _Unrun, outputs: list[Tensor]) -> tuple[Graph, int]:
        """What `Exact` would plan as forward returns."""
        ledger = self._ledger
        wanted = list(dict.fromkeys(mark.value for mark in map(mark_of, outputs) if is_split(mark)))
        work = Work(ancestors([*wanted, *ledger.live_values()], pending.due()), wanted, self._scope.options, ledger)
        return self._fused(with_future(self._adapted(work.graph), 0, ledger.copied, True)), len(work.graph.nodes)

    def gets_tiles(self, nbytes: int) -> bool:
        """Whether a run under that budget would."""
        x, self._ledger.allowance.budget = self._step.batch, Budget(nbytes)
        layer = images.first_convolution(self._step.model.modules(), x) if x.dim() > 2 else None
        return layer is not None and images.needs_tiles(self._scope, x, layer, self._step.dtype or x.dtype)

    def least_bytes(self) -> int:
        graph, ledger = self.graph, self._ledger
        # In most programs the forward is planned before backward is known, and the forecast errs on the safe side.
        found = [budgeted.plan(graph, len(graph.nodes), self._limits._replace(room=-1))]
        found.append(budgeted.plan(*self._forward, self._limits._replace(room=-1)))
        least = max(shortfall.least for shortfall in found if isinstance(shortfall, Shortfall))
        return ledger.allowance.enough_for(self.whole_bytes + least, draws=int(ledger.fits.splits))

    def within(self, nbytes: int) -> Outcome | None:
        """None if that budget cannot be met."""
        allowance, graph = self._ledger.allowance, self.graph
        allowance.budget = Budget(nbytes)
        space = allowance.usable(0) - self.whole_bytes - allowance.steady(0)
        plan, nodes, slots = (
            budgeted.plan(graph, len(graph.nodes), self._limits._replace(room=space)),
            graph.nodes,
            graph.slots,
        )
        if isinstance(plan, Shortfall):
            return None
        ran: set[int] = set()
        repeated = 0
        for sweep in plan.sweeps:
            repeated += sum(nodes[index].cost.flops_again for index in ran.intersection(sweep.nodes))
            ran.update(sweep.nodes)
        spilled = sum(slots[value].nbytes for sweep in plan.sweeps for value in (*sweep.fetches, *sweep.offloads))
        tiled = [extents_of(graph, sweep) for sweep in plan.sweeps if sweep.tiled and self.is_tiled]
        halos, flops = sum(halo_flops(graph, tiles) for tiles in tiled), max(self._ledger.flops, 1)
        batch = len(self._step.batch)
        sizes = [sweep.microbatch for sweep in plan.sweeps if sweep.batch == batch and not sweep.tiled] or [batch]
        cuts = (min(sizes), max(sizes)), max(map(len, tiled), default=1), halos / flops
        return Outcome(self.whole_bytes + plan.peak, 1 + (repeated + halos) / flops, spilled, *cuts, plan, graph)


class Rehearsals:
    """A step as it is recorded with tiles and without, for whichever a budget would get."""

    def __init__(self, step: Step, spill: Directory, *, for_a_gpu: bool = False) -> None:
        self.plain = self._tiled = Rehearsal(step, spill, for_a_gpu=for_a_gpu)
        if self.plain.gets_tiles(LEAST):
            with suppress(WholebatchError):  # in tiles, a classifier's head runs whole, which may take values
                self._tiled = Rehearsal(step, spill, LEAST, for_a_gpu=for_a_gpu)

    def _under(self, nbytes: int) -> Rehearsal:
        return self._tiled if self.plain.gets_tiles(nbytes) else self.plain

    def least_bytes(self) -> int:
        least = self._tiled.least_bytes()
        return least if self._under(least) is self._tiled else max(least, self.plain.least_bytes())

    def within(self, nbytes: int) -> Outcome | None:
        return self._under(nbytes).within(nbytes)
