"""How much of the device a sweep takes.

While a sweep runs, the values that it stores grow by a micro-batch at a time, and those that it frees shrink. So its
peak is in the first micro-batch or in the last: what waits then, plus the most that one micro-batch holds.
"""

from __future__ import annotations

from collections.abc import Mapping

from wholebatch._exact.plan.halos import Halos
from wholebatch._exact.plan.stages import Draft, Stages

Cut = tuple[int, int]  # the samples in each micro-batch of a value that waits, and in all of it


class Footprint:
    """Whole values are the same in every plan, so they are counted once, here.

    One that a split node reads stays to the end, since that node may be recomputed.
    """

    def __init__(self, stages: Stages, gradients: int) -> None:
        self.stages, self.sizes = stages, [slot.nbytes for slot in stages.slots]
        nodes, slots, goals = stages.nodes, stages.slots, stages.goals
        stays = {value for node in nodes if node.batch for value in node.inputs}
        last = {value: end for goal in goals for end in goal.ends for value in nodes[end].inputs + nodes[end].outputs}
        self.wholes: list[int] = []  # for each goal, the most bytes of whole values, beyond parameter gradients
        self.frees: list[set[int]] = []
        held = [0, 0]  # other values, and gradients
        for goal in goals:
            most, frees = 0, set()
            for ends in [goal.ends] if goal.batch else [[end] for end in goal.ends]:
                for value in (value for end in ends for value in nodes[end].outputs if not slots[value].split):
                    held[slots[value].gradient] += slots[value].nbytes
                most = max(
                    most, held[0] + max(held[1] - gradients, 0) + (0 if goal.batch else nodes[ends[0]].cost.fixed)
                )
                for value in {value for end in ends for value in nodes[end].inputs + nodes[end].outputs}:
                    slot = slots[value]
                    if not (slot.split or slot.outlives or value in stays) and last[value] in ends:
                        frees.add(value)
                        held[slot.gradient] -= slot.nbytes if value in stages.maker else 0
            self.wholes.append(most)
            self.frees.append(frees)

    def added(self, draft: Draft, cuts: Mapping[int, Cut], *, spare: bool = True) -> tuple[int, int]:
        """The most that `draft` adds to the split values that wait at its start, and the node that is running then."""
        if not draft.batch:
            return 0, next(iter(draft.nodes))
        if draft.halos and draft.microbatch < draft.batch:
            return self._added_by_tiles(draft, draft.halos, cuts, spare)
        nodes, slots, sizes = self.stages.nodes, self.stages.slots, self.sizes
        batch, microbatch, stores, frees = draft.batch, draft.microbatch, draft.stores, draft.frees
        share, lone = microbatch / batch, microbatch == 1
        # What is stored in the sweep's own micro-batches is used as it is, and freed at once. Larger ones go late.
        unread, in_place, late = set(draft.fetches), set(), 0.0
        for value in draft.loads:
            samples, among = cuts.get(value, (microbatch, batch))
            ours, theirs = microbatch * among, samples * batch
            if ours != theirs:
                nests = theirs > ours and (samples == among or theirs % ours == 0)
                if nests and not slots[value].interleaved:
                    in_place.add(value)
                else:
                    unread.add(value)
                if value in frees and (theirs > ours or ours % theirs):
                    late += sizes[value] * (samples / among - share * nests)
            elif value not in frees:
                in_place.add(value)
        live, most, at, scratch = 0, 0.0, 0, 0
        for index, last_uses in zip(draft.nodes, draft.last_uses, strict=True):
            node = nodes[index]
            if unread:
                for value in unread.intersection(node.inputs):
                    live += sizes[value]
                    unread.remove(value)
            for value in node.outputs:
                live += sizes[value] if slots[value].split else 0
            taken, cost = node.overwrites, node.cost
            scratch += cost.scratch
            reused = taken in last_uses and not (taken in stores or taken in draft.loads or taken in draft.fetches)
            working = live - (sizes[taken] if reused and taken is not None else 0) + cost.workspace + cost.spare * spare
            if (now := working * share + cost.fixed + cost.parts * (share < 1) + cost.alone * lone) > most:
                most, at = now, index
            for value in last_uses:
                if value not in stores and value not in in_place:
                    live -= sizes[value]
        most += scratch
        grown, shrunk = sum(map(sizes.__getitem__, stores)), sum(map(sizes.__getitem__, frees))
        return int(most + max(0.0, min(grown * (1 - share), max(grown - shrunk, 0) * (1 - share) + late))), at

    def _added_by_tiles(self, draft: Draft, halos: Halos, cuts: Mapping[int, Cut], spare: bool) -> tuple[int, int]:
        """Each value takes its halo too. So a tile that is loaded is a copy, and so is one that is stored."""
        nodes, slots, sizes, share = self.stages.nodes, self.stages.slots, self.sizes, draft.microbatch / draft.batch

        def held(value: int, halo: float | None = None) -> float:
            return sizes[value] * min(share + (halos.values.get(value, 0) if halo is None else halo), 1)

        unread, late = draft.loads | draft.fetches, 0.0
        for value in draft.loads:
            samples, among = cuts.get(value, (draft.microbatch, draft.batch))
            same = (samples, among) == (draft.microbatch, draft.batch) and not halos.values[value]
            if value not in draft.frees and (same or (samples == among and not slots[value].interleaved)):
                unread.remove(value)
            elif value in draft.frees and not same:
                late += min(sizes[value] * samples / among + held(value), sizes[value])
        copied, live, most, at = set(unread), 0.0, 0.0, 0
        for index, last_uses in zip(draft.nodes, draft.last_uses, strict=True):
            node, made = nodes[index], [value for value in nodes[index].outputs if slots[value].split]
            arriving = unread.intersection(node.inputs)
            unread -= arriving
            copied.update(made)
            live += sum(map(held, (*arriving, *made)))
            # What is fetched, offloaded or trimmed for the store is copied on its way. Offloads are decided later.
            moving = max((held(x) for x in (*arriving, *made) if x in draft.fetches or x in made), default=0)
            taken, cost = node.overwrites, node.cost
            reused = taken in last_uses and not (
                taken in draft.stores or taken in draft.loads or taken in draft.fetches
            )
            workspace, fixed = cost.tiled or (cost.workspace + cost.spare * spare, cost.fixed)
            working = workspace * min(share + halos.nodes[index], 1) + fixed + cost.parts
            working += sum(held(value, halo) for value, halo in halos.crops.get(index, ()))
            if (now := live + max(working, moving) - (held(taken) if reused and taken is not None else 0)) > most:
                most, at = now, index
            live += sum(
                sizes[value] * share for value in (*arriving, *made) if value in draft.stores and halos.values[value]
            )
            for value in last_uses:
                if value in copied and not (value in draft.stores and not halos.values[value]):
                    live -= held(value)
        grown, shrunk = sum(map(sizes.__getitem__, draft.stores)), sum(map(sizes.__getitem__, draft.frees))
        return int(most + max(0.0, min(grown * (1 - share), max(grown - shrunk, 0) * (1 - share) + late))), at
