"""Cuts a graph into sweeps, for a device that holds one micro-batch.

In conv, BatchNorm, ReLU, conv, BatchNorm, the first normalisation must wait for the moments of every micro-batch. So
one sweep runs the first convolution and its moments, and the next runs from that normalisation to the second moments.
The convolution's output is needed by both, and is stored. Backward needs the ReLU's output too, but that follows
cheaply from what is stored, so it is recomputed.

Each sum is taken as early as its inputs allow, and everything else runs only when something asks for it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field

from wholebatch._exact.plan.outline import Outline, Plan, Sweep

_MOST_REPEATED = 12  # cheap operators worth running again to save storing a value: BatchNorm, Swish and dropout make 8


@functools.lru_cache(maxsize=256)
def plan(outline: Outline) -> Plan:
    return _Planner(outline).plan()


@dataclass
class _Draft:
    batch: int
    microbatch: int
    backward: bool
    nodes: set[int]
    sums: set[int] = field(default_factory=set)
    stores: set[int] = field(default_factory=set)
    joins: set[int] = field(default_factory=set)
    loads: set[int] = field(default_factory=set)


class _Planner:
    def __init__(self, outline: Outline) -> None:
        self.nodes, self.slots, self.wanted = outline.nodes, outline.slots, set(outline.wanted)
        self.maker = {value: index for index, node in enumerate(self.nodes) for value in node.outputs}
        self.stored = {value for value, slot in enumerate(self.slots) if slot.split and value not in self.maker}
        self.made_in: dict[int, _Draft] = {}  # the latest sweep to compute each split value
        self.recut: set[int] = set()  # values that are read in other micro-batches than they were made in
        self.crossing: set[int] = set()  # values read at a later stage of the same pass, forward or backward
        self.stages = self._stages()

    def _stages(self) -> list[int]:
        """For each node, how many sums over the batch lie on the longest path to it."""
        stages: list[int] = []
        latest_ordered = 0
        for node in self.nodes:
            stage = latest_ordered if node.ordered else 0
            sources = [(value, self.maker[value]) for value in node.inputs if value in self.maker]
            for value, source in sources:
                maker, split = self.nodes[source], self.slots[value].split
                if split and (maker.batch, maker.microbatch) != (node.batch, node.microbatch):
                    self.recut.add(value)
                    split = False
                stage = max(stage, stages[source] + (maker.batch > 0 and not split))
            self.crossing.update(
                value for value, i in sources if stages[i] < stage and self.nodes[i].backward == node.backward
            )
            latest_ordered = stage if node.ordered else latest_ordered
            stages.append(stage)
        return stages

    def plan(self) -> Plan:
        groups = defaultdict(list)
        for index, node in enumerate(self.nodes):
            ends = (
                not self.slots[value].split or value in self.wanted or value in self.recut for value in node.outputs
            )
            if not node.batch or any(ends):
                groups[self.stages[index], node.batch, node.microbatch if node.batch else 0].append(index)
        drafts = [self._draft(batch, microbatch, ends) for (_, batch, microbatch), ends in sorted(groups.items())]
        # A model that reads a value at every layer would otherwise run again from its first layer each time.
        for value in sorted(self.made_in):
            if (
                self.slots[value].outlives
                and self.nodes[self.maker[value]].repeated
                and not self._is_cheap(value, may_store=False)
            ):
                self._store(value)
        kept, sweeps = self._kept(), []
        for draft in reversed(drafts):
            sweeps.append(self._finish(draft, (draft.loads | draft.sums) - kept))
            kept |= draft.loads
        return tuple(reversed(sweeps))

    def _draft(self, batch: int, microbatch: int, ends: list[int]) -> _Draft:
        draft = _Draft(batch, microbatch, any(self.nodes[index].backward for index in ends), set(ends))
        results = [value for index in ends for value in self.nodes[index].outputs]
        draft.sums = {value for value in results if not self.slots[value].split}
        draft.joins = self.wanted.intersection(results)
        waiting = list(ends)
        while waiting:
            for value in self.nodes[waiting.pop()].inputs:
                if not self.slots[value].split:
                    draft.loads.add(value)
                elif self.maker.get(value) not in draft.nodes:
                    if self._is_worth_storing(value, draft):
                        self._store(value)
                    if value in self.stored:
                        draft.loads.add(value)
                    else:
                        draft.nodes.add(self.maker[value])
                        waiting.append(self.maker[value])
        made = [value for index in draft.nodes for value in self.nodes[index].outputs if self.slots[value].split]
        draft.loads.difference_update(made)
        self.made_in.update(dict.fromkeys(made, draft))
        for value in self.recut.intersection(results):
            self._store(value)
        return draft

    def _is_worth_storing(self, value: int, reader: _Draft) -> bool:
        earlier = self.made_in.get(value)
        if earlier is None or value in self.stored:
            return False
        # What backward needs of forward is recomputed, as under checkpointing, but only once.
        first_recomputation = reader.backward and not earlier.backward and value not in self.crossing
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
        kept |= self.wanted - self.maker.keys()  # these are joined afterwards
        for node in reversed(self.nodes):
            if any(value in kept and self.slots[value].split and value not in self.stored for value in node.outputs):
                kept.update(node.inputs)
        return kept

    def _finish(self, draft: _Draft, frees: set[int]) -> Sweep:
        # A recomputation runs just before its first reader, so that its result is held for the shortest time.
        turn: dict[int, int] = {}
        needed_at: dict[int, int] = {}
        for index in sorted(draft.nodes, reverse=True):
            node = self.nodes[index]
            readers = [needed_at[value] for value in node.outputs if value in needed_at]
            turn[index] = min(readers) if readers and draft.batch and draft.backward and not node.backward else index
            needed_at.update({value: min(turn[index], needed_at.get(value, turn[index])) for value in node.inputs})
        order = sorted(draft.nodes, key=lambda index: (turn[index], index))
        seen: set[int] = set()
        last_uses = []
        for index in reversed(order):
            touched = {*self.nodes[index].inputs, *self.nodes[index].outputs} - seen
            last_uses.append(tuple(value for value in touched if self.slots[value].split or not draft.batch))
            seen |= touched
        sets = map(frozenset, (draft.sums, draft.stores, draft.joins, frees))
        return Sweep(draft.batch, draft.microbatch, tuple(order), tuple(reversed(last_uses)), *sets)
