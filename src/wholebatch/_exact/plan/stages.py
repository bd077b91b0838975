"""Cuts a graph at its sums over the batch.

In conv, BatchNorm, ReLU, conv, BatchNorm, the first normalisation must wait for the moments of every micro-batch. So
one sweep runs the first convolution and its moments, and the next runs from that normalisation to the second moments.

Each sum is taken as early as its inputs allow, and everything else runs only when something asks for it. So the sums
fix the sweeps, and what is left to plan is which values wait from one to another.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from wholebatch._exact.graph.calls import JOIN
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.plan.halos import Halos, halos_of
from wholebatch._exact.plan.plans import Sweep
from wholebatch._exact.plan.recomputed import CheaperToRecompute


class Goal(NamedTuple):
    """The nodes that one sweep is for."""

    batch: int
    microbatch: int
    ends: list[int]
    sums: frozenset[int]
    backward: bool


@dataclass(slots=True, eq=False)
class Draft:
    """A sweep that is still being planned."""

    goal: Goal
    batch: int
    microbatch: int
    nodes: Collection[int]
    last_uses: tuple[tuple[int, ...], ...] = ()
    loads: set[int] = field(default_factory=set)  # split values that are read from the device
    fetches: set[int] = field(default_factory=set)  # those that are fetched back
    stores: set[int] = field(default_factory=set)
    offloads: set[int] = field(default_factory=set)
    frees: set[int] = field(default_factory=set)
    forgets: set[int] = field(default_factory=set)
    ahead: int = 0
    behind: int = 0
    halos: Halos | None = None  # if it is tiled

    @property
    def meets_others(self) -> bool:
        """Whether it reads or leaves any micro-batches."""
        return bool(self.loads or self.fetches or self.stores or self.offloads)


class Stages:
    """With `recuts`, nodes of different batches (frames and videos, say) never share a sweep.

    Nodes from `later` on come after all the others. Each of the `cuts` begins a stage too, and then so does going
    between whole samples and their rows. With `joins`, work that is cut finer than a sample shares its samples' sweep.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        recuts: bool,
        later: int | None = None,
        cuts: Collection[int] = (),
        cheaper_to_recompute: CheaperToRecompute | None = None,
        joins: bool = False,
    ) -> None:
        self.cheaper_to_recompute = cheaper_to_recompute or {}
        self.nodes, self.slots, self._is_tiled = graph.nodes, graph.slots, graph.is_tiled
        self.maker = {value: index for index, node in enumerate(self.nodes) for value in node.outputs}
        self.splits = [tuple(value for value in node.inputs if self.slots[value].split) for node in self.nodes]
        self.recut: set[int] = set()  # split values that a sweep is run for: a cut follows, or other micro-batches
        self.crossing: set[int] = set()  # values read at a later stage of the same pass, forward or backward
        self.goals = self._goals(self._postponed(self._stages(recuts, later, cuts), later), joins)

    def _stages(self, recuts: bool, later: int | None, cuts: Collection[int]) -> list[int]:
        """For each node, how many sums over the batch lie on the longest path to it."""
        stages: list[int] = []
        latest_ordered = earliest = cut = 0
        for index, node in enumerate(self.nodes):
            earliest = max(stages, default=0) + 1 if index == later else earliest
            cut = max(stages, default=0) + 1 if index in cuts else cut
            stage = max(earliest, latest_ordered if node.ordered else 0, cut * (node.role != JOIN))
            sources = [(value, self.maker[value]) for value in node.inputs if value in self.maker]
            for value, source in sources:
                maker, split = self.nodes[source], self.slots[value].split
                differs = (maker.batch, maker.microbatch) != (node.batch, node.microbatch)
                # Tiles at two resolutions have different numbers of rows, and still share a sweep.
                if split and differs and (recuts or (cuts and (not self._is_tiled or 1 in (maker.batch, node.batch)))):
                    self.recut.add(value)
                    split = False
                elif split and maker.backward == node.backward and stages[source] < cut <= stage:
                    kept = (x for x in self.cheaper_to_recompute.get(value, (value,)) if x in self.maker)
                    self.recut.update(x for x in kept if self.nodes[self.maker[x]].backward == node.backward)
                stage = max(stage, stages[source] + (maker.batch > 0 and not split))
            self.crossing.update(
                value for value, i in sources if stages[i] < stage and self.nodes[i].backward == node.backward
            )
            latest_ordered = stage if node.ordered else latest_ordered
            stages.append(stage)
        return stages

    def _postponed(self, stages: list[int], later: int | None) -> list[int]:
        """What backward works out from forward's sums waits until it is read. Otherwise no sweep of forward could be
        launched before backward had been recorded."""
        nodes, first = self.nodes[:later], dict[int, int]()
        for index, node in reversed(list(enumerate(nodes))):
            if node.backward and not (node.batch or node.ordered) and first.keys() & node.outputs:
                makers = (self.nodes[self.maker[value]] for value in node.inputs if value in self.maker)
                if not any(maker.backward for maker in makers):
                    stages[index] = min(first[value] for value in node.outputs if value in first)
            first |= {value: min(stages[index], first.get(value, stages[index])) for value in node.inputs}
        return stages

    def _goals(self, stages: list[int], joins: bool) -> list[Goal]:
        groups, batches = defaultdict(list), {node.batch for node in self.nodes if node.outputs} - {0}
        samples = min(batches) if joins and math.gcd(*batches) == min(batches) > 1 else 0
        for index, node in enumerate(self.nodes):
            if not node.batch or any(not self.slots[value].split or value in self.recut for value in node.outputs):
                groups[
                    stages[index], node.batch and (samples or node.batch), node.microbatch if node.batch else 0
                ].append(index)
        return [
            Goal(
                batch,
                microbatch,
                ends,
                frozenset(
                    value for index in ends for value in self.nodes[index].outputs if not self.slots[value].split
                ),
                any(self.nodes[index].backward for index in ends),
            )
            for (_, batch, microbatch), ends in sorted(groups.items())
        ]

    def finished(self, draft: Draft) -> Sweep:
        stores, offloads, frees, forgets = map(frozenset, (draft.stores, draft.offloads, draft.frees, draft.forgets))
        fetches = dict.fromkeys(x for index in draft.nodes for x in self.splits[index] if x in draft.fetches)
        order = draft.batch, draft.microbatch, tuple(draft.nodes), draft.last_uses, draft.goal.sums
        return Sweep(
            *order, stores, offloads, frees, forgets, tuple(fetches), draft.ahead, draft.behind, bool(draft.halos)
        )

    def arrange(self, draft: Draft) -> None:
        """Orders a sweep. A recomputation runs just before its first reader, so that its result is held least long."""
        nodes, order = self.nodes, sorted(draft.nodes)
        if draft.batch and draft.goal.backward:
            turn: dict[int, int] = {}
            needed_at: dict[int, int] = {}
            for index in reversed(order):
                node = nodes[index]
                readers = () if node.backward else [needed_at[value] for value in node.outputs if value in needed_at]
                turn[index] = now = min(readers, default=index)
                for value in node.inputs:
                    needed_at[value] = min(now, needed_at.get(value, now))
            order.sort(key=turn.__getitem__)
        seen: set[int] = set()
        last_uses = []
        for index in reversed(order):
            touched = {*nodes[index].inputs, *nodes[index].outputs} - seen
            last_uses.append(tuple(value for value in touched if self.slots[value].split or not draft.batch))
            seen |= touched
        draft.nodes, draft.last_uses = order, tuple(reversed(last_uses))
        draft.halos = halos_of(nodes, self.slots, order) if any(nodes[index].tiled for index in order) else None
