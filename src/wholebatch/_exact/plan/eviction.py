"""Decides which values wait on the device, by playing the step through.

Each sweep computes what it needs from whatever is at hand, and keeps all that a later sweep will need. When that is
more than there is room for, values are evicted, the cheapest first: the one that takes least time to get back, for its
size and for how long it would have waited. That time counts the evicted values on either side of it too, so what stays
is spread along the network as checkpoints are.

Nothing runs yet, so an eviction is backdated to the value's last use. The sweeps in between gain its room too.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from typing import NamedTuple

from wholebatch._exact.plan.footprint import Cut
from wholebatch._exact.plan.stages import Draft, Goal
from wholebatch._exact.plan.timeline import Timeline

# Keeping nothing at all costs the square of the depth. These allow that for 25 layers, and beyond them set the floor.
_MOST_NODES, _MOST_RUNS = 8000, 2.5  # nodes in all sweeps: so many, and so many more for each node
# Nodes to look at in pricing evictions, for each node and edge. An unrolled loop with nothing kept takes their square.
_MOST_LOOKS = 150
_DRAFTING = 8  # looks, that it is worth to put a node in a sweep


class Style(NamedTuple):
    """One way of choosing. Several are tried."""

    halvings: int  # of the batch, for the micro-batch that every sweep leaves room for
    offloads: bool = False
    patience: float = 1.0  # the power to which a value's wait counts
    downstream: float = 1.0  # the weight of what is evicted after it
    far: bool = False  # see `Timeline.with_sources`
    halos: float = math.inf  # operators with a halo that may be recomputed in a row, before offloading is forced


class Schedule(NamedTuple):
    before: Draft  # what is done before the first sweep
    drafts: list[Draft]
    seconds: float  # of arithmetic and traffic


def halved(batch: int, halvings: int, most: int) -> int:
    """Powers of two, so that one sweep's micro-batches nest in another's."""
    return min(batch, most, 1 << max((batch - 1).bit_length() - halvings, 0))


class Evictor:
    def __init__(self, timeline: Timeline, room: float, style: Style) -> None:
        self.timeline, self.room, self.style = timeline, room, style
        self.stages, self.sizes = timeline.stages, timeline.footprint.sizes
        self.needs = timeline.with_sources(far=style.far)
        self.stored: dict[int, Cut] = {value: slot.held for value, slot in enumerate(timeline.slots) if slot.held}
        self.bytes = sum(self.sizes[value] for value in self.stored)
        self.offloaded = {value for value, slot in enumerate(timeline.slots) if slot.offloaded}
        self.before = Draft(Goal(0, 0, [], frozenset(), False), 0, 0, ())
        self.used_in = dict.fromkeys(self.stored, self.before)  # the last sweep to use each value on the device
        self.fetched_in = dict.fromkeys(self.offloaded, self.before)
        self.ran = {index for index, node in enumerate(timeline.nodes) if node.repeated}
        self.last_need = [max(self.needs[value][-1:], default=-1) for value in range(len(timeline.slots))]
        self.ending: dict[int, list[int]] = {}
        for value, slot in enumerate(timeline.slots):
            if slot.split and self._may_go(value):
                self.ending.setdefault(self.last_need[value], []).append(value)
        self.queue: list[tuple[float, int]] = []  # a score that is no higher than the true one, and the value
        self._cut_of: dict[int, Cut] = {}  # of the values that have left the device
        self.now, self.seconds = 0, 0.0
        self._looks = _MOST_LOOKS * timeline.size if timeline.has_long_sweeps else math.inf  # that are left

    def schedule(self, most_seconds: float = math.inf) -> Schedule | None:
        """None if it does not fit, or would be slower than that."""
        timeline, drafts = self.timeline, []
        allowed = _MOST_NODES + _MOST_RUNS * len(timeline.nodes)
        self._retire(self.ending.get(-1, ()))
        self.queue = [(0.0, value) for value in sorted(self.stored)]
        for now, goal in enumerate(self.stages.goals):
            self.now = now
            while (fits := self._fit(draft := self._draft(goal))) is None:
                allowed -= len(draft.nodes)
            allowed -= len(draft.nodes)
            if not fits or allowed < 0 or self.seconds > most_seconds:
                return None
            for index in draft.nodes:
                self.seconds += timeline.again[index] if index in self.ran else timeline.seconds[index]
            self.seconds += sum(self.sizes[value] for value in draft.fetches) / timeline.bus
            self.ran.update(draft.nodes)
            self.fetched_in.update(dict.fromkeys(draft.fetches, draft))
            drafts.append(draft)
            if self.now == timeline.pause:
                self._pause(draft)
            self._retire(self.ending.get(self.now, ()))
        return Schedule(self.before, drafts, self.seconds)

    def _may_go(self, value: int) -> bool:
        """Whether it can be dropped once it is not needed."""
        return value in self.stages.maker or not self.timeline.slots[value].outlives

    def _pause(self, idle: Draft) -> None:
        """Python goes on from here, and may ask for anything that it holds."""
        for value in self.timeline.waits:
            if value in self.stored:
                self.used_in[value] = idle
            if value in self.offloaded:
                self.fetched_in[value] = idle

    def _retire(self, values: list[int] | tuple[()]) -> None:
        for value in values:
            if value in self.stored:
                self._drop(value)
            if value in self.offloaded:
                self.offloaded.remove(value)
                draft = self.fetched_in.pop(value)
                draft.offloads.remove(value) if value in draft.offloads else draft.forgets.add(value)

    def _next_need(self, value: int, start: int) -> int | None:
        times = self.needs[value]
        index = bisect_left(times, start)
        return times[index] if index < len(times) else None

    def _draft(self, goal: Goal) -> Draft:
        stages, nodes, waiting = self.stages, set(goal.ends), list(goal.ends)
        draft = Draft(goal, goal.batch, 0, nodes)
        while waiting:
            for value in stages.splits[waiting.pop()]:
                if value in self.stored:
                    draft.loads.add(value)
                elif value in self.offloaded:
                    draft.fetches.add(value)
                elif (index := stages.maker[value]) not in nodes:
                    nodes.add(index)
                    waiting.append(index)
        if goal.batch:  # a sweep over videos can recompute their frames
            batches = {stages.nodes[index].batch for index in nodes}
            if 1 in batches or not any(stages.nodes[index].tiled for index in nodes):
                draft.batch = math.gcd(*batches)
            most = min(stages.nodes[index].microbatch * draft.batch // stages.nodes[index].batch for index in nodes)
            draft.microbatch = halved(draft.batch, self.style.halvings, max(most, 1))
        stages.arrange(draft)
        self.timeline.effort += _DRAFTING * len(nodes)
        return draft

    def _fit(self, draft: Draft) -> bool | None:
        """Keeps what there is room for. None if one of the sweep's own inputs had to go: it must be redrafted."""
        stages, sizes, now = self.stages, self.sizes, self.now
        made = {value for index in draft.nodes for value in stages.nodes[index].outputs if stages.slots[value].split}
        for value in made & (draft.loads | draft.fetches):  # one output of an operator that runs for another
            draft.loads.discard(value)
            draft.fetches.discard(value)
        earlier = {value: self.used_in[value] for value in draft.loads}
        self.used_in.update(dict.fromkeys(draft.loads, draft))
        for value in sorted(made | draft.fetches | draft.loads):
            if self._next_need(value, now + 1) is not None:
                if value not in self.stored:
                    self._keep(value, draft)
                heapq.heappush(self.queue, (0.0, value))
            elif value in draft.loads and self._may_go(value):
                self._drop(value)
        cuts = {value: self.stored.get(value) or self._cut_of[value] for value in draft.loads}
        if self.room == math.inf:
            return True
        gauge = _Gauge(self, draft, cuts)
        evicted: list[tuple[int, Draft, bool]] = []
        # The sweep's own inputs go before the coarse values that they would be recomputed from.
        spares = not self.style.offloads and any(x in stages.maker for x in draft.loads - self.timeline.coarse)
        spared = self.timeline.coarse.intersection(self.stored) - draft.stores if spares else set()
        while gauge.is_over() and self._looks > 0 and (found := self._cheapest(spared)) is not None:
            evicted.append((found[0], self.used_in[found[0]], found[1]))
            self._evict(*found)
            gauge.note(found[0])
        for value in sorted(spared):
            heapq.heappush(self.queue, (0.0, value))
        if not gauge.is_over():
            for value, user, offloads in reversed(evicted[:-1][-8:]):  # a large one may have made room for small ones
                if not offloads:
                    self._keep(value, user)
                    gauge.note(value)
                    if gauge.is_over():
                        self._drop(value)
                        gauge.note(value)
                    else:
                        heapq.heappush(self.queue, (0.0, value))
            return True
        # Every value that could go has gone, and what the sweep itself reads is too much.
        inputs = [value for value in draft.frees if value in stages.maker or self.style.offloads]
        if not inputs or self._looks <= 0:
            return False
        for value in draft.offloads:
            self.offloaded.remove(value)
        for value in list(draft.frees):
            self._keep(value, draft)
        self.used_in.update(earlier)
        value = min(inputs, key=lambda value: (self._price(value, now, math.inf)[0] / sizes[value], value))
        self._evict(value, self._price(value, now, math.inf)[1])
        return None

    def _keep(self, value: int, user: Draft) -> None:
        if value in user.frees:
            user.frees.remove(value)
            self.stored[value] = self._cut_of[value]
        else:
            user.stores.add(value)
            self.stored[value] = user.microbatch, user.batch
        self.used_in[value] = user
        self.bytes += self.sizes[value]

    def _drop(self, value: int) -> None:
        user = self.used_in.pop(value)
        user.stores.remove(value) if value in user.stores else user.frees.add(value)
        self._cut_of[value] = self.stored.pop(value)
        self.bytes -= self.sizes[value]

    def _evict(self, value: int, offloads: bool) -> None:
        if offloads and value not in self.offloaded:
            self.offloaded.add(value)
            self.used_in[value].offloads.add(value)
            self.fetched_in[value] = self.used_in[value]
            self.seconds += self.sizes[value] / self.timeline.bus
        self._drop(value)

    def _cheapest(self, spared: set[int]) -> tuple[int, bool] | None:
        """Scores only rise while a value waits, so each is worked out only until it is known not to be the lowest."""
        queue = self.queue
        while queue:
            _, value = heapq.heappop(queue)
            if value not in self.stored or value in spared or not (value in self.stages.maker or self.style.offloads):
                continue
            need = self._next_need(value, self.now + 1) or len(self.stages.goals)
            worth = self.sizes[value] * (need - self.now) ** self.style.patience
            rival = queue[0][0] if queue else math.inf
            price, offloads = self._price(value, need, 2 * rival * worth)
            if price / worth <= rival:
                return value, offloads
            heapq.heappush(queue, (price / worth, value))
        return None

    def _price(self, value: int, need: int, enough: float) -> tuple[float, bool]:
        """The seconds that evicting it would add, or at least `enough`; and whether it is better offloaded."""
        timeline, stages, stored, offloaded = self.timeline, self.stages, self.stored, self.offloaded
        if value in offloaded:
            return self.sizes[value] / timeline.bus, False
        offload = 2 * self.sizes[value] / timeline.bus if self.style.offloads else math.inf
        if value not in stages.maker:
            return offload, True
        if (capacity := timeline.limits.capacity) < math.inf and sum(
            self.sizes[x] for x in (value, *offloaded)
        ) > capacity:
            offload = math.inf
        if value in timeline.coarse:
            return offload, offload < math.inf
        enough, maker = min(enough, offload), stages.maker[value]
        seen, waiting, price = {maker}, [maker], timeline.again[maker] + timeline.call
        while waiting and price <= enough:
            for source in stages.splits[waiting.pop()]:
                index = stages.maker.get(source)
                lasts = index is None or self.last_need[source] >= need
                if lasts and source in offloaded and source not in stored:
                    price += self.sizes[source] / timeline.bus
                elif not (lasts and source in stored) and index is not None and index not in seen:
                    seen.add(index)
                    waiting.append(index)
                    price += timeline.again[index] + timeline.call
        waiting, backward, chain = [value], stages.nodes[maker].backward, list(seen)
        while waiting and price <= enough and self.style.downstream:
            for index in timeline.readers[waiting.pop()]:
                if index not in seen and stages.nodes[index].backward == backward and self._has_run(index):
                    seen.add(index)
                    gone = [
                        result
                        for result in stages.nodes[index].outputs
                        if timeline.reach[result] > self.now and result not in stored and result not in offloaded
                    ]
                    price += self.style.downstream * timeline.again[index] if gone else 0
                    waiting += gone
                    chain += [index] * bool(gone)
        self._looks -= len(seen)
        timeline.effort += len(seen)
        if offload < math.inf and self.style.halos < math.inf:  # each widens the tiles of all those before it
            price = math.inf if sum(bool(stages.nodes[index].halos) for index in chain) > self.style.halos else price
        return min(price, offload), offload < price

    def _has_run(self, index: int) -> bool:
        return index in self.ran or self.timeline.born.get(index, self.now + 1) <= self.now


class _Gauge:
    """Whether a sweep is over the room. That takes a pass over its nodes, so bounds serve while they can."""

    def __init__(self, evictor: Evictor, draft: Draft, cuts: dict[int, Cut]) -> None:
        self._evictor, self._draft, self._cuts = evictor, draft, cuts
        self._footprint, self._own = evictor.timeline.footprint, draft.stores | draft.loads
        self._room = evictor.room - self._footprint.wholes[evictor.now]
        self._added = self._doubt = 0
        self._measure()

    def _measure(self) -> None:
        self._added, self._doubt = self._footprint.added(self._draft, self._cuts)[0], 0

    def note(self, value: int) -> None:
        """That value has come or gone."""
        self._doubt += self._footprint.sizes[value] if value in self._own else 0

    def is_over(self) -> bool:
        size = self._footprint.sizes.__getitem__
        waiting = self._evictor.bytes - sum(map(size, self._draft.stores)) + sum(map(size, self._draft.frees))
        if self._doubt and abs(waiting + self._added - self._room) <= self._doubt:
            self._measure()
        return waiting + self._added > self._room
