"""Writes a sweep out for each of its tiles, since their halos differ at the borders and their rows need not divide."""

from __future__ import annotations

from collections.abc import Iterator

from wholebatch._exact.graph.calls import JOIN
from wholebatch._exact.graph.layout import Layout, Region
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.lower import program as ir
from wholebatch._exact.lower.alike import Alike
from wholebatch._exact.lower.extents import Extents, extents_of, halo_flops, reads_of, rows_read
from wholebatch._exact.lower.fusion import Group
from wholebatch._exact.lower.lines import Lines
from wholebatch._exact.lower.operands import call_of, is_part, read_view, whole
from wholebatch._exact.plan.plans import Sweep


def _is_same(first: Region, second: Region) -> bool:
    return first.around(second.batch) == second and second.around(first.batch) == first


class TileLines(Lines):
    def __init__(
        self, graph: Graph, layouts: tuple[Layout, ...], sweep: Sweep, casts: dict[int, int], alike: Alike
    ) -> None:
        super().__init__(graph, layouts, sweep, casts, alike)
        self._tiles = extents_of(graph, sweep)
        self._halo_flops = halo_flops(graph, self._tiles)
        self._region = Region(1, 0, 0)  # of the line that is being written
        self._crops: dict[tuple[int, Region], int] = {}  # for that line, the slot that holds those rows of a value
        self._is_halo = False  # it has rows of other tiles, and so must add nothing to a sum

    def lower(self, items: list[int | Group]) -> ir.Code:
        return super().lower(items)._replace(halo_flops=self._halo_flops)

    def regions(self, index: int) -> tuple[Region | None, ...]:
        return tuple(tile.nodes.get(index) for tile in self._tiles)

    def _bodies(self, items: list[int | Group], groups: list[Group]) -> dict[Region, tuple[ir.Line, ...]]:
        bodies, spent = {}, dict[int, int]()
        for extents in reversed(self._tiles):
            present = [item for item in items if self._members(item)[0] in extents.nodes]
            bodies[extents.tile] = tuple(self._lines(present, groups, extents, spent))
            spent |= {slot: min(rows.start, spent.get(slot, rows.start)) for slot, rows in extents.values.items()}
        return dict(reversed(bodies.items()))

    def _lines(
        self, items: list[int | Group], groups: list[Group], extents: Extents, spent: dict[int, int]
    ) -> Iterator[ir.Line]:
        sweep, members = self._sweep, [[self._nodes[i] for i in self._members(item)] for item in items]
        last = {x: at for at, nodes in enumerate(members) for node in nodes for x in node.inputs + node.outputs}
        self._views, self._own, seen = {}, set(), set[int]()
        for at, (item, nodes) in enumerate(zip(items, members, strict=True)):
            made = [x for node in nodes for x in node.outputs if self._is_held(x) and node.role != JOIN]
            for slot in dict.fromkeys(x for node in nodes for x in node.inputs if self._is_held(x)):
                if slot not in seen and slot not in made:
                    yield from self._loaded(slot, extents, spent)
                    seen.add(slot)
            seen.update(made)
            done = {x for node in nodes for x in node.inputs + node.outputs if last[x] == at and self._is_held(x)}
            region, core = extents.nodes[self._members(item)[0]], extents.tile.among(nodes[0].batch)
            if isinstance(item, Group) or region == core or not sweep.sums.intersection(nodes[0].outputs):
                yield from self._at(region, item, groups, extents, done, made)
            else:  # its halo is wanted of one result, and must not count in another that is a sum
                yield from self._at(core, item, groups, extents, set(), [])
                sums, self._sums, self._is_halo = self._sums, {}, True
                yield from self._at(region, item, groups, extents, done, made)
                self._sums, self._is_halo = sums, False
            self._own.update(x for x in made if x not in sweep.stores)
        for slot in sorted(extents.values.keys() - seen):  # it is to be stored, and what would read it is not wanted
            yield from self._loaded(slot, extents, spent)
            yield ir.Line(ir.At(extents.tile), (), (slot,))

    def _loaded(self, slot: int, extents: Extents, spent: dict[int, int]) -> list[ir.Line]:
        sweep, rows = self._sweep, extents.values[slot]
        is_last = slot in sweep.frees or slot in sweep.forgets
        load = ir.Load(slot, None, slot in sweep.fetches, is_last, rows, spent.get(slot, rows.batch))
        return self._kept(load, [slot], extents)

    def _at(
        self, region: Region, item: int | Group, groups: list[Group], extents: Extents, done: set[int], made: list[int]
    ) -> Iterator[ir.Line]:
        self._region, self._crops, nodes = region, {}, [self._nodes[index] for index in self._members(item)]
        for slot, wanted in ((slot, rows_read(x, which, region)) for x in nodes for which, slot in reads_of(x)):
            if self._is_held(slot) and not _is_same(extents.values[slot], wanted) and (slot, wanted) not in self._crops:
                into = self._crops[slot, wanted] = slot + len(self._layouts) * (len(self._crops) + 1)
                self._own |= {into} if self._layouts[slot].outer > 1 else set()  # otherwise it is a view
                yield ir.Line(ir.Crop(slot, into, self._layouts[slot], extents.values[slot], wanted), (), ())
        yield ir.Line(ir.At(region), (), ())
        done = done.union(self._crops.values())
        instruction: ir.Instruction
        if isinstance(item, Group):
            instruction = self._fused(item, groups.index(item), 1)
        elif nodes[0].kernel is not None:
            instruction = self._cropped(self._rows(item, self._samples(item, 1), len(groups), not self._is_halo))
        elif nodes[0].role == JOIN:
            slot = nodes[0].inputs[0]
            takes = region.stop - region.start == region.batch and slot in self._own and slot in done
            instruction = ir.Join(slot, self._crops.get((slot, region), slot), self._layouts[slot], takes)
        else:
            instruction = self._operator(item, 1, done)
        *lines, final = self._kept(instruction, made, extents)
        yield from (*lines, final._replace(frees=tuple(sorted(done))))

    def _cropped(self, rows: ir.Rows) -> ir.Rows:
        operands = (
            x._replace(slot=self._crops.get((x.slot, self._region), x.slot)) if type(x) is ir.Part else x
            for x in rows.operands
        )
        return rows._replace(operands=tuple(operands))

    def _kept(self, instruction: ir.Instruction, slots: list[int], extents: Extents) -> list[ir.Line]:
        """That line, and those that store the tile's own rows of what it has made."""
        held = {x: extents.values[x] for x in slots if x in self._sweep.stores or x in self._sweep.offloads}
        cores = {x: core for x, rows in held.items() if (core := extents.tile.among(rows.batch)).start < core.stop}
        trimmed = [ir.Crop(x, None, self._layouts[x], held[x], core) for x, core in cores.items() if core != held[x]]
        keeps = tuple(x for x, core in cores.items() if core == held[x])
        return [ir.Line(instruction, keeps, ()), *(ir.Line(crop, (), ()) for crop in trimmed)]

    def _samples(self, index: int, samples: int) -> int:
        return self._region.stop - self._region.start

    def _operand(self, index: int, which: int, samples: int) -> ir.Part | ir.Whole:
        node = self._nodes[index]
        read, slot, rows = call_of(node).reads[which], node.reads[which], rows_read(node, which, self._region)
        if slot is None or not is_part(read):
            return whole(index, node, which)._replace(region=rows if read.reach else None)
        view = read_view(call_of(node), read, rows.stop - rows.start if read.reach else samples)
        slot = self._crops.get((slot, rows), slot)
        return ir.Part(slot, None if self._views.get(slot) == view else view)

    def _tile(self) -> Region | None:
        return self._region
