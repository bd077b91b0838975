"""Finds the values that are never worth keeping where pointwise operators are fused.

Under autocast, GroupNorm reads a float32 copy of a 16-bit convolution, and ReLU saves a float32 result. Whichever
kernel wants either can compute it from the convolution's output, in less time than it would take to load.
"""

from __future__ import annotations

from collections.abc import Collection

from wholebatch._exact.graph.nodes import Graph, Node
from wholebatch._kernels import formula

_LONGEST = 5  # operators, so that they and their readers are still one kernel
_FUSED = {*formula.OPERATORS, *formula.SUMS, "_to_copy"}

CheaperToRecompute = dict[int, frozenset[int]]  # each value, with those that are kept in its place


def _is_fused(node: Node) -> bool:
    return node.batch > 0 and node.call is not None and node.call.name.removeprefix("batch_norm_") in _FUSED


def cheaper_to_recompute_in(graph: Graph, tied: Collection[int], fuses: bool) -> CheaperToRecompute:
    """`tied` are never kept either, whatever that costs."""
    if not (fuses or tied):
        return {}
    nodes, slots = graph.nodes, graph.slots
    batches = {value: node.batch for node in nodes for value in node.outputs}
    loaded = {x for node in nodes for x in node.inputs if not _is_fused(node) or node.batch != batches.get(x)}
    found: CheaperToRecompute = {}
    steps: dict[int, set[int]] = {}
    for node in nodes:
        is_fused = fuses and _is_fused(node)
        if not (is_fused or any(value in tied for value in node.outputs)):
            continue
        inputs = [value for value in node.inputs if slots[value].split]
        sources = frozenset(source for value in inputs for source in found.get(value, (value,)))
        for value in node.outputs:
            slot, behind = slots[value], {value}.union(*(steps.get(x, ()) for x in inputs))
            pays = 0 < sum(slots[source].nbytes for source in sources) <= slot.nbytes and len(behind) <= _LONGEST
            is_free = slot.split and not (value in loaded or slot.outlives or slot.held or slot.offloaded)
            if value in tied or (is_fused and pays and is_free):
                found[value], steps[value] = sources, behind
    return found
