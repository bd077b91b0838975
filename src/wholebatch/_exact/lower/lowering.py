"""Turns a plan into a program, a sweep at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from wholebatch._exact.graph.cache import kept_with_its_graph
from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.lower import program as ir
from wholebatch._exact.lower.alike import Alike
from wholebatch._exact.lower.fusion import Fuser
from wholebatch._exact.lower.lines import Lines
from wholebatch._exact.lower.operands import call_of
from wholebatch._exact.lower.tiles import TileLines
from wholebatch._exact.plan import addresses
from wholebatch._exact.plan.plans import Plan
from wholebatch._torch import allocator


@kept_with_its_graph
def lowered(graph: Graph, plan: Plan, gradients: int, backends: Hashable) -> ir.Program:
    """Up to `gradients` bytes of parameter gradients may be held from the start. `backends` is only a key."""
    layouts: Any = tuple(slot.layout for slot in graph.slots)
    planned = graph.changed(plan.graph.nodes[: len(graph.nodes)])  # with its row kernels, less any forecast
    fuser, casts, alike = Fuser(planned), _casts_of_sums(graph, plan), Alike()
    cuts = {number: slot.held for number, slot in enumerate(graph.slots) if slot.held}
    codes = []
    for sweep in plan.sweeps:
        copied = {x for x, (each, among) in cuts.items() if each * sweep.batch < sweep.microbatch * among}
        lines = (TileLines if sweep.tiled else Lines)(planned, layouts, sweep, casts, alike)
        items = fuser.fuse(sweep, copied.union(sweep.fetches), lines.regions) if sweep.batch else sweep.nodes
        codes.append(lines.lower([x for x in items if x not in casts.values()]))
        cuts = {x: cut for x, cut in cuts.items() if x not in sweep.frees}
        cuts.update(dict.fromkeys(sweep.stores, (sweep.microbatch, sweep.batch)))
    # A gradient outlives the step. Made in mid-sweep, it would be left in the middle of the memory that the next needs.
    early = []
    for total in (total for code in codes for total in code.totals if total.call.finish is None):
        for how, (slot, layout, view, _) in zip(total.hows, total.results, strict=True):
            large = addresses.SMALL < layout.nbytes <= gradients and allocator.is_caching(layout.device)
            if large and how == "add" and slot is not None and graph.slots[slot].gradient and view.dtype.itemsize > 2:
                early.append(slot)
                gradients -= layout.nbytes
    return ir.Program(graph, plan, layouts, tuple(codes), tuple(early))


def _casts_of_sums(graph: Graph, plan: Plan) -> dict[int, int]:
    """Under autocast a weight's gradient is a 16-bit sum, and then cast up. It is summed in 32 bits, so that is done.

    For each such sum, the node that would cast it.
    """
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    summed = {
        number: made.layout
        for node in graph.nodes
        if node.call is not None and node.batch and node.call.finish is None
        for made, number in zip(node.call.made, node.made, strict=True)
        if made.placement == Summed("add") and number is not None and made.layout.view.dtype.itemsize == 2
    }
    found = {}
    for index in (index for sweep in plan.sweeps if not sweep.batch for index in sweep.nodes):
        node = graph.nodes[index]
        call, source = call_of(node), node.inputs[0] if node.inputs else -1
        if call.name == "_to_copy" and source in summed and readers[source] == 1 and not graph.slots[source].outlives:
            before, after = summed[source], call.made[0].layout
            same = call.reads[0].view == before.view and before.device == after.device
            if same and before.view.dtype.is_floating_point and after.view == before.view._replace(dtype=torch.float32):
                found[source] = index
    return found
