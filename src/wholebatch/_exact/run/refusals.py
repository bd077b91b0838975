"""Why a budget cannot be met, and the least that can."""

from __future__ import annotations

import math

from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.lower.lowering import lowered
from wholebatch._exact.plan import budgeted
from wholebatch._exact.plan.allowance import OverBudget
from wholebatch._exact.plan.budget import Options
from wholebatch._exact.plan.coarse import by_samples
from wholebatch._exact.plan.plans import Limits, Plan, Shortfall
from wholebatch._exact.run import room
from wholebatch._exact.run.ledger import Ledger
from wholebatch._exact.run.reservation import LEAST
from wholebatch._exact.run.room import Moment
from wholebatch._exact.run.values import ancestors
from wholebatch._exact.run.work import Work
from wholebatch._kernels import backends

_OF_ITS_THRESHOLD = 1 / 4  # half of what `record.finer` allows for one sample of a product that is not cut
_MOST_REHEARSED = 50_000  # launches. A refusal must not take minutes to be a little more exact


class Refusals:
    def __init__(self, options: Options, ledger: Ledger, moment: Moment) -> None:
        self._options, self._ledger, self._allowance, self._moment = options, ledger, ledger.allowance, moment
        self.enough = math.inf  # a budget that is accepted, whatever its margin
        self.untiled = math.inf  # the same for a step in tiles, which would have none under that budget
        self._partial = moment.in_forward or (moment.in_backward and not moment.at_the_end)
        self._continues = ledger.trains and not moment.ends_backward

    def overdraft(self) -> tuple[int, str] | None:
        """What the step has taken beyond its budget, and for what. A share is known only once forward has ended."""
        ledger, allowance, budget = self._ledger, self._allowance, self._options.budget
        if budget is None or not budget.is_a_bound:
            return None
        (least, cause), limit = allowance.owed, allowance.limit(ledger.unsplit_peak)
        if ledger.real_peak > limit:
            gradients = 3 * ledger.largest * (ledger.trains and not self._moment.in_backward)  # that backward will hold
            least, cause = max((least, cause), (ledger.real_peak + gradients, self._whole_cause()))
        return (least, cause) if least > limit and not allowance.may_exceed(least, trains=ledger.trains) else None

    def cause(self, step: Work, shortfall: Shortfall, taken: int) -> str:
        joined = sum(step.values[number].layout.nbytes for number in step.joins)
        if 2 * (taken + 4 * joined) > taken + shortfall.least:
            return self._whole_cause()
        crowded = step.bindings[min(shortfall.node, len(step.bindings) - 1) :][:1]
        earlier = ancestors((), crowded, through_stored=True)[::-1]
        place = f"what one sample needs around {self._moment.name([x.parameter for x in earlier if x.parameter])}"
        joins = (
            x.call
            for x in earlier
            if x.call.batch == 1 and any(read.layout and read.layout.batch > 1 for read in x.call.reads)
        )
        if not any(x.call.batch == 1 for x in crowded):
            return place
        return f"{place}, whose tensors are whole" + next(
            (f" since `{call.name}` takes all rows at once" for call in joins), ""
        )

    def _whole_cause(self) -> str:
        whole = self._ledger.so_far().whole
        if not whole:
            return "the tensors that are whole, such as the results and their gradients"
        layer, line, _, why = whole[0]
        return f"the tensors that are whole, the largest in {layer or 'the model'} at {line}, as {why}"

    def error(self, least: int, cause: str, *, is_known: bool = False) -> OverBudget:
        ledger, allowance, offloads = (
            self._ledger,
            self._allowance,
            room.limits_of(self._options, self._ledger, 0).offload_to is not None,
        )
        least = allowance.enough_for(least, draws=ledger.first_drawn, is_known=is_known)
        least = int(least if ledger.drawn else min(least, self.enough, self.untiled))
        if not ledger.is_tiled:  # a smaller budget would get tiles, and nothing is known of what those need
            least = max(least, math.ceil(ledger.tiles_below[0]))
        return allowance.refusal(
            least, cause, ledger.unsplit_peak, partial=self._partial, forecast=self._continues, offloads=offloads
        )

    def reserved_by(self, step: Work, plan: Plan | Shortfall) -> int | None:
        """What the device would lose to the least plan. None if that is not known, as cuDNN's workspaces are not."""
        ledger = self._ledger
        if not ledger.reservation.applies(LEAST) or isinstance(plan, Shortfall):
            return 0 if ledger.device.type == "cpu" else None
        if any(node.call and ("convolution" in node.call.name or "rnn" in node.call.name) for node in step.graph.nodes):
            return None
        if sum(len(x.nodes) * x.batch // x.microbatch for x in plan.sweeps if x.batch) > _MOST_REHEARSED:
            return None
        return (
            ledger.reservation.least_for(
                lowered(step.graph, plan, ledger.real.allowance_left(), backends.state()), step.stored()
            )
            - ledger.gradients
        )

    def enough_without_tiles(self, graph: Graph) -> int:
        """A budget that gets no tiles, and holds the step unsplit or, with a lone sample's kernels, by samples."""
        beside = max(node.cost.alone for node in graph.nodes)
        unsplit = self._allowance.reserved(self._ledger.unsplit_reach + beside)
        return max(math.ceil(self._ledger.tiles_below[0]), unsplit)

    def without_tiles(self, graph: Graph, least: int) -> int:
        """What more it would take, if the budget that is to be named would get no tiles: a sample at the widest
        operator."""
        below, samples = self._ledger.tiles_below
        if not self._ledger.is_tiled or self._allowance.enough_for(least, draws=1) < below:
            return 0
        return max((x.cost.traffic + x.cost.workspace) * 2 // samples + x.cost.fixed for x in graph.nodes)

    def without_finer_cuts(self, graph: Graph, real: int, limits: Limits, least: int) -> int:
        """The same, for what would no longer be cut finer than a sample. With those cuts the plan needs the room of
        `limits`."""
        ledger = self._ledger
        named = self._allowance.enough_for(least, draws=ledger.first_drawn)
        if not (shapes := [shape for shape, below in ledger.finer.items() if named > below]):
            return 0
        found = budgeted.plan(by_samples(graph, shapes, ledger.samples), real, limits)
        # What follows such a product is cut as it is, whatever its shape, and that plan still has those cuts.
        following = int(_OF_ITS_THRESHOLD * max(ledger.finer[shape] for shape in shapes))
        return max(found.least - limits.room if isinstance(found, Shortfall) else 0, following)
