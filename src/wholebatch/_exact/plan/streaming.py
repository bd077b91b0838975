"""Plans for `microbatch` alone: the device holds one micro-batch, and whatever waits is offloaded.

In conv, BatchNorm, ReLU, the convolution's output is needed by two sweeps, and waits. Backward needs the ReLU's output
too, but that follows cheaply from what waits, so it is recomputed.
"""

from __future__ import annotations

from wholebatch._exact.graph.cache import kept_with_its_graph
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.plan import overlap
from wholebatch._exact.plan.footprint import Footprint
from wholebatch._exact.plan.plans import Limits, Plan, most_offloaded
from wholebatch._exact.plan.stages import Draft, Goal, Stages

_MOST_REPEATED = 12  # cheap operators worth running again to save storing a value: BatchNorm, Swish and dropout make 8


@kept_with_its_graph
def plan(graph: Graph, limits: Limits) -> Plan:
    """With nowhere to offload, as on a CPU with no directory, values wait on the device."""
    return _Planner(graph).plan(limits)


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stages = stages = Stages(graph, recuts=True)
        self.nodes, self.slots, self.maker, self.crossing = graph.nodes, graph.slots, stages.maker, stages.crossing
        self.stored = {value for value, slot in enumerate(self.slots) if slot.split and value not in self.maker}
        self.made_in: dict[int, Draft] = {}  # the latest sweep to compute each split value

    def plan(self, limits: Limits) -> Plan:
        drafts = [self._draft(goal) for goal in self.stages.goals]
        # A model that reads a value at every layer would otherwise run again from its first layer each time.
        for value in sorted(self.made_in):
            if (
                self.slots[value].outlives
                and self.nodes[self.maker[value]].repeated
                and not self._is_cheap(value, may_store=False)
            ):
                self._store(value)
        kept = self._kept()
        for draft in reversed(drafts):
            self.stages.arrange(draft)
            draft.frees = draft.loads - kept
            kept |= draft.loads
            if limits.offload_to:
                draft.offloads, draft.stores = draft.stores, set()
                draft.fetches = {value for value in draft.loads if not self.slots[value].held}
                draft.forgets = draft.frees & draft.fetches
                draft.loads -= draft.fetches
                draft.frees -= draft.fetches
        footprint = Footprint(self.stages, limits.gradients)
        overlap.allot(drafts, footprint.sizes)
        held, peaks = sum(slot.nbytes for slot in self.slots if slot.held), []
        for draft, wholes, frees in zip(drafts, footprint.wholes, footprint.frees, strict=True):
            peaks.append(held + wholes + footprint.added(draft, {}, spare=False)[0] + draft.ahead + draft.behind)
            held += sum(footprint.sizes[v] for v in draft.stores) - sum(footprint.sizes[v] for v in draft.frees)
            draft.frees |= frees
        sweeps = (self.stages.finished(draft)._replace(peak=peak) for draft, peak in zip(drafts, peaks, strict=True))
        return Plan(self.graph, tuple(sweeps), max(peaks, default=0), waits=most_offloaded(drafts, footprint.sizes))

    def _draft(self, goal: Goal) -> Draft:
        nodes, waiting = set(goal.ends), list(goal.ends)
        draft = Draft(goal, goal.batch, min(goal.microbatch, goal.batch), nodes)
        while waiting:
            for value in self.stages.splits[waiting.pop()]:
                if self.maker.get(value) not in nodes:
                    if self._is_worth_storing(value, goal):
                        self._store(value)
                    if value in self.stored:
                        draft.loads.add(value)
                    else:
                        nodes.add(self.maker[value])
                        waiting.append(self.maker[value])
        made = [value for index in nodes for value in self.nodes[index].outputs if self.slots[value].split]
        draft.loads.difference_update(made)
        self.made_in.update(dict.fromkeys(made, draft))
        for value in self.stages.recut.intersection(value for end in goal.ends for value in self.nodes[end].outputs):
            self._store(value)
        return draft

    def _is_worth_storing(self, value: int, reader: Goal) -> bool:
        earlier = self.made_in.get(value)
        if earlier is None or value in self.stored:
            return False
        # What backward needs of forward is recomputed, as under checkpointing, but only once.
        first_recomputation = reader.backward and not earlier.goal.backward and value not in self.crossing
        return not first_recomputation and not self._is_cheap(value, may_store=True)

    def _store(self, value: int) -> None:
        if value not in self.stored:
            self.stored.add(value)
            self.made_in[value].stores.add(value)

    def _is_cheap(self, value: int, *, may_store: bool) -> bool:
        """Whether it follows cheaply from no more bytes than its own, as DenseNet's joined features do.

        Those must be stored already or, with `may_store`, add fewer bytes to what waits than the value itself would.
        """
        steps, sources, waiting = set(), set(), [value]
        while waiting:
            found = waiting.pop()
            if found in self.stored or not (node := self.nodes[self.maker[found]]).cheap:
                sources.add(found)
            elif self.maker[found] not in steps:
                steps.add(self.maker[found])
                waiting += (source for source in node.inputs if self.slots[source].split)
                if len(steps) > _MOST_REPEATED:
                    return False
        size, unstored = self.slots[value].nbytes, sources - self.stored
        if value in sources or (unstored and not may_store):
            return False
        added = sum(self.slots[source].nbytes for source in unstored - self.crossing)
        return added < size and sum(self.slots[source].nbytes for source in sources) <= size

    def _kept(self) -> set[int]:
        """What outlives the plan, and whatever it would take to recompute that."""
        kept = {value for value, slot in enumerate(self.slots) if slot.outlives}
        for node in reversed(self.nodes):
            if any(value in kept and self.slots[value].split and value not in self.stored for value in node.outputs):
                kept.update(node.inputs)
        return kept
