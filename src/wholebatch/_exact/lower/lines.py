"""Writes each sweep out as lines, with every view, copy and free decided, so that running one decides nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import Any

from wholebatch._exact.graph.calls import JOIN, Summed
from wholebatch._exact.graph.layout import Layout, Region, View
from wholebatch._exact.graph.nodes import Graph, Node
from wholebatch._exact.lower import program as ir
from wholebatch._exact.lower.alike import Alike, summed_in
from wholebatch._exact.lower.fusion import Group
from wholebatch._exact.lower.operands import call_of, is_part, read_view, whole
from wholebatch._exact.lower.rows.kernels import RowKernel
from wholebatch._exact.plan.plans import Sweep


class Lines:
    def __init__(
        self, graph: Graph, layouts: tuple[Layout, ...], sweep: Sweep, casts: dict[int, int], alike: Alike
    ) -> None:
        self._nodes, self._layouts, self._sweep, self._casts, self._alike = graph.nodes, layouts, sweep, casts, alike
        self._sums: dict[
            tuple[int, int], int
        ] = {}  # the number of each, by its node and its place in the call's `made`
        self._views: dict[int, View | None] = {}  # in which the micro-batch holds each value, if that is known
        self._own: set[int] = set()  # those that it made, and has given to nothing else
        # The number of each such node's kernel, after the groups', and whether its sums count.
        self._row_kernels: dict[tuple[int, bool], int] = {}

    def lower(self, items: list[int | Group]) -> ir.Code:
        sweep, groups = self._sweep, [item for item in items if type(item) is Group]
        totals = [total for item in items if type(item) is int and (total := self._total(item))]
        bodies = self._bodies(items, groups)
        ran = [i for i in sweep.nodes if self._nodes[i].role != JOIN and i not in self._casts.values()]
        ran += [self._casts[number] for number in sweep.sums if number in self._casts]
        wholes = tuple(x for index in ran for x in self._nodes[index].outputs if not self._is_held(x))
        ran += [other for index in ran for other in self._nodes[index].covers]
        kernels = *map(self._kernel, groups), *starmap(self._row_kernel, self._row_kernels)
        return ir.Code(sweep, bodies, kernels, tuple(totals), tuple(dict.fromkeys(ran)), wholes)

    def regions(self, index: int) -> tuple[Region | None, ...]:
        """Those that a node computes, or only the largest if all nodes take the same."""
        return (Region(self._sweep.batch, 0, self._sweep.microbatch),)

    def _bodies(self, items: list[int | Group], groups: list[Group]) -> dict[Region, tuple[ir.Line, ...]]:
        batch, each = self._sweep.batch, self._sweep.microbatch
        regions = (
            [Region(batch, at, min(at + each, batch)) for at in range(0, batch, each)] if batch else [Region(1, 0, 0)]
        )
        bodies = {samples: self._body(items, groups, samples) for samples in {x.stop - x.start for x in regions}}
        return {region: bodies[region.stop - region.start] for region in regions}

    def _tile(self) -> Region | None:
        return None

    def _members(self, item: int | Group) -> tuple[int, ...]:
        return item.nodes if isinstance(item, Group) else (item,)

    def _result(self, index: int | Node, which: int, samples: int) -> ir.Result:
        node = self._nodes[index] if isinstance(index, int) else index
        made, slot = call_of(node).made[which], node.made[which]
        if slot in self._casts:
            return self._result(self._casts[slot], 0, 0)
        return ir.Result(slot, made.layout, self._alike.made_view(node.call, which, samples), made.result or 0)

    def _total(self, index: int) -> ir.Total | None:
        node = self._nodes[index]
        if node.call is None or not self._sweep.batch:
            return None
        hows = {i: made.placement.how for i, made in enumerate(node.call.made) if type(made.placement) is Summed}
        due = [i for i in hows if node.made[i] in self._sweep.sums]
        due = list(hows) if due and node.call.finish else due
        for i in due:
            self._sums[index, i] = len(self._sums)
        results = tuple(self._result(index, i, 0) for i in due)
        return ir.Total(node.call, tuple(hows[i] for i in due), results) if due else None

    def _kernel(self, group: Group) -> ir.Kernel:
        summing = [node for node in map(self._nodes.__getitem__, group.nodes) if call_of(node).sums]
        totals = tuple(self._taken(node, range(len(node.made))) for node in summing)
        return ir.Kernel(group.compiled, group.constants, totals)

    def _row_kernel(self, index: int, sums: bool) -> ir.Kernel:
        rows: RowKernel = self._nodes[index].kernel
        constants: Any = tuple(given.operand for given in rows.constants)
        return ir.Kernel(rows.kernel, constants, tuple(self._taken(*total) for total in rows.totals if sums))

    def _taken(self, node: Node, sums: Sequence[int]) -> ir.Total:
        """By a kernel. One that is run again for its other results has no place for these."""
        results = [self._result(node, which, 0) for which in sums]
        due = (
            x if node.made[i] in self._sweep.sums else x._replace(slot=None) for i, x in zip(sums, results, strict=True)
        )
        return ir.Total(call_of(node), ("add",) * len(results), tuple(due))

    def _body(self, items: list[int | Group], groups: list[Group], samples: int) -> tuple[ir.Line, ...]:
        sweep, lines = self._sweep, []
        members = [[self._nodes[i] for i in self._members(item)] for item in items]
        last = {x: at for at, nodes in enumerate(members) for node in nodes for x in node.inputs + node.outputs}
        kept, self._views, self._own = sweep.stores | sweep.offloads, {}, set()
        for at, (item, nodes) in enumerate(zip(items, members, strict=True)):
            made = [x for node in nodes for x in node.outputs if self._is_held(x) and node.role != JOIN]
            for node in nodes if sweep.batch else ():
                for slot in node.inputs:
                    if self._is_held(slot) and slot not in self._views and slot not in made:
                        lines.append(ir.Line(self._load(node, slot, samples), (slot,) * (slot in kept), ()))
            done = {x for node in nodes for x in node.inputs + node.outputs if last[x] == at}
            instruction: ir.Instruction
            if isinstance(item, Group):
                instruction = self._fused(item, groups.index(item), samples)
            elif nodes[0].kernel is not None:
                instruction = self._rows(item, self._samples(item, samples), len(groups))
            elif nodes[0].role == JOIN:
                slot = nodes[0].inputs[0]
                takes = samples == sweep.batch and slot in self._own and slot in done
                instruction = ir.Join(slot, slot, self._layouts[slot], takes)
            else:
                instruction = self._operator(item, samples, done)
            self._own.update(x for x in made if x not in sweep.stores)
            frees = [x for x in done if x in self._views] if sweep.batch else done & sweep.frees
            latest = max(*self._members(item), *nodes[0].covers, 0)
            lines.append(ir.Line(instruction, tuple(x for x in made if x in kept), tuple(sorted(frees)), latest))
        return tuple(lines)

    def _is_held(self, slot: int) -> bool:
        return self._layouts[slot].batch > 0

    def _samples(self, index: int, samples: int) -> int:
        """A node's own samples in a micro-batch of the sweep's: its frames, say, where those are videos."""
        return samples * self._nodes[index].batch // self._sweep.batch if samples else 0

    def _load(self, node: Any, slot: int, samples: int) -> ir.Load:
        read = node.call and node.call.reads[node.reads.index(slot)]
        plain = read and read.view == read.layout.view
        view = self._views[slot] = (
            read_view(node.call, read, samples * node.batch // self._sweep.batch) if plain else None
        )
        return ir.Load(slot, view, slot in self._sweep.fetches, slot in self._sweep.frees)

    def _operand(self, index: int, which: int, samples: int) -> ir.Part | ir.Whole:
        node = self._nodes[index]
        read, slot = call_of(node).reads[which], node.reads[which]
        if slot is None or not is_part(read):
            return whole(index, node, which)
        view = self._alike.read_view(node.call, which, samples)
        return ir.Part(slot, None if self._views.get(slot) == view else view)

    def _fused(self, group: Group, kernel: int, samples: int) -> ir.Fused:
        own = {index: self._samples(index, samples) for index in group.nodes}
        operands = tuple((self._operand(index, read, own[index]), gate) for index, read, gate in group.operands)
        results = tuple(self._result(index, 0, own[index]) for index in group.stored)
        self._views.update({result.slot: result.view for result in results if result.slot is not None})
        shape, first = list(group.shape), group.nodes[0]
        shape[group.axis] = shape[group.axis] // self._nodes[first].batch * own[first]
        return ir.Fused(kernel, tuple(shape), operands, results)

    def _rows(self, index: int, samples: int, groups: int, sums: bool = True) -> ir.Rows:
        rows: RowKernel = self._nodes[index].kernel
        results = tuple(self._result(node, which, samples) for node, which, _ in rows.stored)
        self._views.update({result.slot: result.view for result in results if result.slot is not None})
        operands: Any = tuple(given.operand for given in rows.varying)
        number = self._row_kernels.setdefault((index, sums), groups + len(self._row_kernels))
        return ir.Rows(number, self._alike.sizes(rows.kernel, rows.accesses, samples), operands, results)

    def _operator(self, index: int, samples: int, done: set[int]) -> ir.Run | ir.Draw:
        node = self._nodes[index]
        call, samples = call_of(node), self._samples(index, samples)
        if call.skips or not (call.random and samples > max(call.grain, 1)):
            return self._run(index, samples, done)
        views, self._views = self._views, {}
        each = self._run(index, 1, set())
        results = tuple(self._result(index, i, samples) for i, slot in enumerate(node.made) if slot is not None)
        self._views = views | {result.slot: result.view for result in results if result.slot is not None}
        parts = [
            x for x in (*(x for _, x in each.operands), *(x.source for x in each.overwrites)) if type(x) is ir.Part
        ]
        return ir.Draw(
            each, tuple({x.slot: self._layouts[x.slot % len(self._layouts)] for x in parts}.items()), results
        )

    def _run(self, index: int, samples: int, done: set[int]) -> ir.Run:
        node = self._nodes[index]
        call = call_of(node)
        summed, tile = summed_in(call) if samples else (), self._tile()
        sums = tuple([(self._sums[index, i], call.made[i].result or 0) for i in summed if (index, i) in self._sums])
        places = self._alike.places(call, samples, tile, bool(sums))
        operands: list[Any] = [(place, ir.Number(index, i)) for place, i in places.numbers]
        operands += [
            (places.of(read.position), self._operand(index, i, samples))
            for i, read in enumerate(call.reads)
            if not read.written
        ]
        overwrites, results = [], []
        for i, (made, slot) in enumerate(zip(call.made, node.made, strict=True)):
            if made.read is not None:
                source = self._operand(index, made.read, samples)
                copies = not (source.slot in self._own and source.slot in done)
                overwrites.append(ir.Overwrite(places.of(call.reads[made.read].position), source, slot, copies))
                self._views |= {slot: self._views.get(source.slot or 0)} if slot is not None and samples else {}
            elif i not in summed:
                results.append(self._result(index, i, samples))
                self._views |= {slot: results[-1].view} if slot is not None and samples else {}
        blank = (places.of(("self", None)), self._result(index, 0, samples)) if call.blank else None
        generator = places.of(("generator", None)) if call.random else None
        given = places.function, places.arguments, tuple(operands), tuple(overwrites), blank, generator, tuple(results)
        return ir.Run(index, call, samples, *given, sums, tile, places.adds, places.aligned, places.packed)
