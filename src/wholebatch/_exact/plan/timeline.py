"""When each value would be needed if everything were kept, and what it would cost to have it some other way."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.plan.coarse import coarse_in
from wholebatch._exact.plan.footprint import Footprint
from wholebatch._exact.plan.plans import Limits
from wholebatch._exact.plan.recomputed import cheaper_to_recompute_in
from wholebatch._exact.plan.stages import Stages
from wholebatch._exact.plan.tied import tied_in


class Machine(NamedTuple):
    """Only the ratios matter."""

    flops: float  # a second
    memory: float  # bytes a second
    call: float  # seconds for each operator on each micro-batch
    calls: int  # that the average operator, on the whole batch, is taken to be worth at the least


_CPU = Machine(1e11, 1e10, 4e-4, 24)  # two cores of a Xeon. A call also costs the efficiency of a larger one
GPU = Machine(1e14, 9e11, 3e-5, 8)  # an RTX 4090 or an A100, by published throughputs
_BUS = {"host": 2e10, "disk": 1e9}  # bytes a second: PCIe 4, and an SSD
_FUSED = (
    0.5  # of a pointwise operator's traffic and launch that is left when it shares a kernel: usually two or three do
)
_HALO = 3.0  # launches for an operator that reads a halo, which has to be joined to the tile and padded
_LONG = 12  # backward nodes in one sweep. Between BatchNorm layers there are fewer, and nothing to gain by cutting
_NEAR = 8  # operators, from a value back to a smaller one that is worth keeping in its place


class Timeline:
    """Time is counted in goals. Those from `pause` on are only forecast."""

    def __init__(self, graph: Graph, real: int, limits: Limits, cuts: Collection[int] = ()) -> None:
        self.tied = tied_in(graph)
        cheaper_to_recompute = cheaper_to_recompute_in(graph, self.tied, limits.fused)
        self.coarse = set(following := coarse_in(graph))
        self.stages = stages = Stages(
            graph,
            recuts=False,
            later=real,
            cuts=cuts,
            cheaper_to_recompute=cheaper_to_recompute,
            joins=bool(following) and not cuts,
        )
        self.nodes, self.slots, self.limits = graph.nodes, graph.slots, limits
        self.graph, self.is_tiled, self.has_cuts = graph, graph.is_tiled, bool(cuts)
        self.footprint = Footprint(stages, limits.gradients)
        self.pause = sum(goal.ends[0] < real for goal in stages.goals)
        self.machine = machine = GPU if limits.accelerator else _CPU
        self.shares = [_FUSED if limits.fused and node.cheap and not node.kernel else 1.0 for node in self.nodes]
        self.launches = [_HALO if node.halos else share for node, share in zip(self.nodes, self.shares, strict=True)]
        self.seconds = [self._seconds(index, node.cost.flops) for index, node in enumerate(self.nodes)]
        self.again = [self._seconds(index, node.cost.flops_again) for index, node in enumerate(self.nodes)]
        # A step too small to keep the device busy is planned as a larger one of its shape would be.
        self.call = min(machine.call, sum(self.seconds) / max(len(self.nodes), 1) / machine.calls)
        self.call = machine.call if limits.fused and limits.accelerator else self.call
        self.bus = _BUS[limits.offload_to or "host"]
        self.readers: list[list[int]] = [[] for _ in self.slots]
        for index, values in enumerate(stages.splits):
            for value in values:
                self.readers[value].append(index)
        self.size = len(self.nodes) + sum(map(len, stages.splits))  # which planning takes time in proportion to
        self.effort = 0  # nodes that evictors have looked at
        self.needs: dict[int, list[int]] = defaultdict(list)
        self.born: dict[int, int] = {}  # when each node first runs
        self.waits: set[int] = set()  # values that wait for something that is not forecast
        self._keep_everything()
        for value, served in following.items():
            self.needs[value] = sorted({time for x in served for time in self.needs[x]})
        backward = Counter(now for index, now in self.born.items() if self.nodes[index].backward)
        self.has_long_sweeps = (
            bool(cuts or following) or max(backward.values(), default=0) > _LONG
        )  # or had, before the cuts
        self._sources: dict[bool, dict[int, list[int]]] = {}
        self.reach = self._reach()

    def _seconds(self, index: int, flops: int) -> float:
        return max(
            flops / self.machine.flops, self.shares[index] * self.nodes[index].cost.traffic / self.machine.memory
        )

    def _keep_everything(self) -> None:
        stages, needs, born = self.stages, self.needs, self.born
        present = {value for value, slot in enumerate(self.slots) if slot.held or slot.offloaded}
        for now, goal in enumerate(stages.goals):
            waiting = list(goal.ends)
            born.update(dict.fromkeys(waiting, now))
            while waiting:
                for value in stages.splits[waiting.pop()]:
                    if value in stages.cheaper_to_recompute and value not in stages.recut:
                        born.setdefault(stages.maker[value], now)
                        waiting.append(stages.maker[value])
                    elif value in present or stages.maker[value] in born:
                        if now not in needs[value][-1:]:
                            needs[value].append(now)
                    else:
                        born[stages.maker[value]] = now
                        waiting.append(stages.maker[value])
        for value, slot in enumerate(self.slots):
            if slot.split and slot.outlives and value not in self.tied and max(needs[value], default=-1) < self.pause:
                needs[value].append(self.pause)
                self.waits.add(value)

    def with_sources(self, *, far: bool) -> dict[int, list[int]]:
        """`needs`, and for a value that something larger follows from, the needs of that too.

        DenseNet's joined features follow cheaply from each one. With `far`, a wide gradient follows from the narrow one
        before it, through a convolution. That pays only in the least room.
        """
        if far in self._sources:
            return self._sources[far]
        stages, needs, sizes = self.stages, self.needs, self.footprint.sizes
        serves: dict[int, list[int]] = defaultdict(list)
        for value in [value for value, times in needs.items() if times and value in stages.maker]:
            maker = stages.maker[value]
            last, seen = needs[value][-1], set[int]()
            waiting = [(maker, _NEAR)] if far or not self.nodes[maker].backward else []
            while waiting:
                index, steps = waiting.pop()
                steps -= 1 if self.nodes[index].cheap else _NEAR // 2 + 1 if far else _NEAR + 1
                for source in set(stages.splits[index]) - seen if steps >= 0 else ():
                    seen.add(source)
                    if max(needs[source], default=-1) < last:
                        serves[source].append(value)
                        waiting += [(stages.maker[source], steps)] if source in stages.maker else ()
        found = self._sources[far] = defaultdict(list, needs)
        for source, served in serves.items():
            # Gradients are needed one after another, so only the largest counts.
            together = max if self.nodes[stages.maker[served[-1]]].backward else sum
            if source not in self.tied and together(sizes[value] for value in served) > sizes[source]:
                found[source] = sorted({*needs[source], *(time for value in served for time in needs[value])})
        return found

    def _reach(self) -> list[int]:
        """For each value, the last time at which it is needed, or anything is that follows from it in the same pass."""
        reach = [max(self.needs[value], default=-1) for value in range(len(self.slots))]
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            latest = max((reach[value] for value in node.outputs if self.slots[value].split), default=-1)
            for value in self.stages.splits[index]:
                if value in self.stages.maker and self.nodes[self.stages.maker[value]].backward == node.backward:
                    reach[value] = max(reach[value], latest)
        return reach
