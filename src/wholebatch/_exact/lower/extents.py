"""Which rows of each node and value one tile of a sweep takes.

A tile owns its share of every value's rows, its *core*: that is what it stores, and what it adds to a sum. A
convolution then asks for a row more on each side of its input, so whatever makes that input computes those too, and so
on up the sweep. Neighbouring tiles thus repeat a little work, and exchange nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from wholebatch._exact.graph.layout import Region
from wholebatch._exact.graph.nodes import Graph, Node
from wholebatch._exact.plan.plans import Sweep


class Extents(NamedTuple):
    tile: Region
    nodes: dict[int, Region]
    values: dict[int, Region]  # that are split, whether they are made or loaded


def rows_read(node: Node, which: int, region: Region) -> Region:
    reach = None if node.call is None else node.call.reads[which].reach
    return region if reach is None else Region(reach.rows, *reach.of(region.start, region.stop))


def reads_of(node: Node) -> Iterator[tuple[int, int]]:
    """Each value that it reads, with the number of the read."""
    return ((which, slot) for which, slot in enumerate(node.reads or node.inputs) if slot is not None)


def _hull(first: Region | None, second: Region) -> Region:
    return (
        second if first is None else Region(first.batch, min(first.start, second.start), max(first.stop, second.stop))
    )


def extents_of(graph: Graph, sweep: Sweep) -> list[Extents]:
    """For each tile."""
    nodes, slots = graph.nodes, graph.slots
    made = {slot for index in sweep.nodes for slot in nodes[index].outputs}
    rows: dict[int, int] = {}
    for node in map(nodes.__getitem__, sweep.nodes):
        for slot in (slot for slot in (*node.inputs, *node.outputs) if slots[slot].split):
            layout = slots[slot].layout
            assert layout is not None
            # A sequence that was made at once can be loaded a few tokens at a time.
            finer = node.batch if layout.batch == layout.outer == 1 and slot not in made else 0
            rows[slot] = max(rows.get(slot, 0), layout.batch, finer)
    found = []
    for start in range(0, sweep.batch, sweep.microbatch):
        tile = Region(sweep.batch, start, min(start + sweep.microbatch, sweep.batch))
        cores = {slot: tile.among(rows[slot]) for slot in sweep.stores | sweep.offloads if slot in rows}
        values, extents = {slot: core for slot, core in cores.items() if core.start < core.stop}, {}
        for index in reversed(sweep.nodes):
            node = nodes[index]
            region = tile.among(node.batch) if sweep.sums.intersection(node.outputs) else None
            for slot in (slot for slot in node.outputs if slot in values):
                region = _hull(region, values[slot])
            if region is None:  # it is wanted only for the store, and this tile's share of its few rows is none
                continue
            extents[index] = region
            values.update({slot: region for slot in node.outputs if slots[slot].split})
            for which, slot in reads_of(node):
                if slots[slot].split:
                    values[slot] = _hull(values.get(slot), rows_read(node, which, region).around(rows[slot]))
        found.append(Extents(tile, extents, values))
    return found


def halo_flops(graph: Graph, tiles: list[Extents]) -> int:
    """The arithmetic that neighbouring tiles both do."""
    shares: dict[int, float] = defaultdict(float)
    for index, rows in (item for tile in tiles for item in tile.nodes.items()):
        shares[index] += (rows.stop - rows.start) / rows.batch
    return round(sum(graph.nodes[index].cost.flops_again * max(share - 1, 0) for index, share in shares.items()))
