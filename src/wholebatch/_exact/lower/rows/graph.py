"""The graph that is planned: each group is one node, which reads and makes only what passes between it and others.

Nodes and values keep their numbers. A node that has gone into a group leaves an empty one in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from wholebatch._exact.graph.calls import Cost
from wholebatch._exact.graph.nodes import Graph, Node, Slot
from wholebatch._exact.lower.light import light_of
from wholebatch._exact.lower.operands import call_of
from wholebatch._exact.lower.program import Number
from wholebatch._exact.lower.rows.access import Access
from wholebatch._exact.lower.rows.groups import Group, Grouper
from wholebatch._exact.lower.rows.shapes import Rowwise, rowwise
from wholebatch._exact.lower.rows.terms import Given, Terms
from wholebatch._kernels import backends
from wholebatch._kernels.row_formula import RowFormula, parts_for

_NEAR = 16  # nodes, within which a cast that is made twice is made once

Prepare = Callable[[RowFormula, int, int], Any]  # see `_kernels.fused.rows.prepare`


class Stored(NamedTuple):
    node: Node
    which: int  # of the things that it makes
    access: Access


@dataclass(frozen=True, eq=False)
class RowKernel:
    """What a group's node runs."""

    kernel: Any
    accesses: tuple[Access, ...]  # of all its tensors, in the order of the kernel's arguments
    varying: tuple[Given, ...]
    constants: tuple[Given, ...]
    stored: tuple[Stored, ...]
    totals: tuple[tuple[Node, tuple[int, ...]], ...]  # each node that sums over all rows, and which of its results


@functools.lru_cache(maxsize=256)
def fused(graph: Graph, state: Hashable) -> Graph:
    """On the devices that have Triton. The back ends' `state` is only a key."""

    def on(device: torch.device) -> Prepare | None:
        triton = backends.fused_on(device)
        return triton and functools.partial(triton.rows.prepare, device=device)

    return with_row_kernels(graph, on)


@functools.lru_cache(maxsize=256)
def fused_with(graph: Graph, future: Graph, state: Hashable) -> Graph:
    """The same for `future`, which is `graph` and a forecast. One that reads nothing changes no group."""
    forecast = future.nodes[len(graph.nodes) :]
    if any(node.inputs for node in forecast):
        return fused(future, state)
    return future if (found := fused(graph, state)) is graph else Graph(found.nodes + forecast, future.slots)


def with_row_kernels(graph: Graph, on: Callable[[torch.device], Prepare | None]) -> Graph:
    hows = {} if graph.is_tiled else _candidates(graph, on := functools.cache(on))
    if not hows:
        return graph
    once = _without_repeats(graph.nodes, graph.slots, hows)
    hows = {index: how for index, how in hows.items() if once[index].call is not None}
    while True:
        nodes, refused = _condensed(once, graph.slots, hows, on)
        if not refused:
            return Graph(tuple(nodes), graph.slots)
        hows = {index: how for index, how in hows.items() if index not in refused}


def _candidates(graph: Graph, on: Callable[[torch.device], Prepare | None]) -> dict[int, Rowwise]:
    """What leads to or from a BatchNorm is left to its kernels, and so are images that need nothing but those."""
    nodes, hows, norms = graph.nodes, {}, set()
    for index, node in enumerate(nodes):
        if node.call is not None and node.batch and node.outputs and on(node.call.made[0].layout.device):
            if node.call.name.startswith("batch_norm"):
                norms.add(index)
            elif (how := rowwise(node.call)) is not None:
                hows[index] = how
    touching: dict[int, list[int]] = {}
    for index in (*hows, *norms):
        for value in nodes[index].inputs + nodes[index].outputs:
            touching.setdefault(value, []).extend([index] * graph.slots[value].split)
    found: set[int] = set()
    for first in hows:
        linked = [first]
        for index in linked:
            linked += [x for value in nodes[index].inputs + nodes[index].outputs for x in touching.pop(value, ())]
        lights = (light_of(call_of(nodes[index])) for index in linked)
        if linked[1:] and norms.isdisjoint(linked) and any(x is None or len(x.shape) < 4 for x in lights):
            found.update(linked)
    return {index: how for index, how in hows.items() if index in found}


def _emptied(node: Node) -> Node:
    return Node((), (), node.batch, node.microbatch, True, node.backward, node.repeated, False)


def _without_repeats(nodes: Sequence[Node], slots: Sequence[Slot], hows: dict[int, Rowwise]) -> list[Node]:
    """Autocast casts a layer's input anew for each of the query, the key and the value, and autograd saves all
    three."""
    found: list[Node] = []
    firsts: dict[Hashable, int] = {}
    same: dict[Any, Any] = {}
    joined = {value for node in nodes if node.call is None for value in node.inputs}
    for index, node in enumerate(nodes):
        if not same.keys().isdisjoint(node.inputs):
            reads = tuple(same.get(value, value) for value in node.reads)
            inputs = tuple(same.get(value, value) for value in node.inputs)
            node = node._replace(inputs=inputs, reads=reads, overwrites=same.get(node.overwrites, node.overwrites))
        found.append(node)
        if index not in hows or call_of(node).name != "_to_copy" or not node.inputs:
            continue
        (value,), key = node.outputs, (node.call, node.inputs, node.microbatch, node.backward)
        if value in joined or slots[value].outlives or slots[value].held or slots[value].spilled:
            continue
        if index - (first := firsts.get(key, -_NEAR - 1)) > _NEAR:
            firsts[key] = index
        else:
            same[value], found[index] = found[first].outputs[0], _emptied(node)
            found[first] = found[first]._replace(covers=(*found[first].covers, index))
    return found


def _condensed(
    nodes: Sequence[Node], slots: Sequence[Slot], hows: dict[int, Rowwise], on: Callable[[torch.device], Any]
) -> tuple[list[Node], set[int]]:
    """With the nodes of the groups that could get no kernel. If there are any, the rest is void."""
    grouper, found, refused = Grouper(nodes, slots, hows), list(nodes), set()
    # Alone, an operator of PyTorch's is as good as a kernel of ours. Its sum over rows is not: that stages 100 MiB.
    groups = {
        group.turn: group
        for group in grouper.groups()
        if len(group.members) > 1 or group.repeats or any(group.sums.values())
    }
    for index in (index for group in groups.values() for index in group.members):
        found[index] = _emptied(nodes[index])
    wanted = {value for value, x in enumerate(slots) if x.outlives or x.held or x.spilled or not x.split}
    for index in reversed(range(len(nodes))):
        if (group := groups.get(index)) is not None and not wanted.isdisjoint(group.values):
            prepare = on(call_of(nodes[index]).made[0].layout.device)
            if (node := _node_of(group, nodes, grouper.terms, wanted, prepare)) is None:
                refused.update(group.members)
            found[index] = node or found[index]
        if found[index].batch and wanted.isdisjoint(found[index].outputs):
            found[index] = _emptied(found[index])
        wanted.update(found[index].inputs)
    return found, refused


def _node_of(group: Group, nodes: Sequence[Node], terms: Terms, wanted: set[int], prepare: Prepare) -> Node | None:
    members = [nodes[index] for index in sorted(group.members)]
    stored, ends, totals = [], [], []
    for node in members:
        for which, value in enumerate(node.made):
            if value is not None and value in wanted and (access := group.values[value][1]) is not None:
                stored.append(Stored(node, which, access))
                ends.append((group.values[value][0], access))
    for index, summands in sorted(group.sums.items()):
        totals += [(nodes[index], tuple(summands))] * bool(summands)
    formula, width, varying, constants = terms.written(
        ends, [x for found in sorted(group.sums.items()) for x in found[1].values()]
    )
    first = rowwise(call_of(members[0]))
    assert first is not None
    if (kernel := prepare(formula, rows := first.reads[0].rows(members[0].batch), width)) is None:
        return None
    inputs = dict.fromkeys(x.operand.slot for x in (*varying, *constants) if not isinstance(x.operand, Number))
    outputs = [x.node.made[x.which] for x in stored] + [node.made[which] for node, sums in totals for which in sums]
    passed = [x.access for x in varying if x.access] + [x.access for x in stored]
    accesses = *passed, *(x.access for x in constants if x.access)
    traffic = sum(rows * access.width * access.view.dtype.itemsize for access in passed)
    scratch = 4 * parts_for(rows) * sum(formula.terms[index].width or width for index in formula.totals)
    covers = {*group.members, *group.repeats}
    return _emptied(members[0])._replace(
        inputs=tuple(value for value in inputs if value is not None),
        outputs=tuple(value for value in outputs if value is not None),
        backward=any(node.backward for node in members),
        repeated=all(node.repeated for node in members),
        cost=Cost(traffic=traffic, shared=2 * scratch, scratch=scratch),
        covers=tuple(sorted(covers.union(*(nodes[index].covers for index in covers)))),
        kernel=RowKernel(kernel, accesses, varying, constants, tuple(stored), tuple(totals)),
    )
