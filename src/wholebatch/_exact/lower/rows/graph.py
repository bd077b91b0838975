"""The graph that is planned: each group is one node, which reads and makes only what passes between it and others.

Nodes and values keep their numbers. A node that has gone into a group leaves an empty one in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from wholebatch._exact.graph.cache import kept_with_its_graph
from wholebatch._exact.graph.nodes import Graph, Node, Slot
from wholebatch._exact.graph.recent import Recent
from wholebatch._exact.lower.operands import call_of
from wholebatch._exact.lower.pointwise import pointwise_of
from wholebatch._exact.lower.rows import patterns
from wholebatch._exact.lower.rows.groups import Group, Grouper
from wholebatch._exact.lower.rows.kernels import Prepare, emptied, node_of
from wholebatch._exact.lower.rows.shapes import Rowwise, rowwise
from wholebatch._exact.lower.rows.terms import Terms
from wholebatch._kernels import backends

_NEAR = 16  # nodes, within which a cast that is made twice is made once
_MOST_PATTERNS = 32
_patterns: Recent[patterns.Pattern] = Recent(_MOST_PATTERNS)


@kept_with_its_graph
def fused(graph: Graph, state: Hashable) -> Graph:
    """On the devices that have Triton. The back ends' `state` is only a key."""

    def on(device: torch.device) -> Prepare | None:
        triton = backends.fused_on(device)
        return triton and functools.partial(triton.rows.prepare, device=device)

    return with_row_kernels(graph, on)


@kept_with_its_graph
def fused_with(graph: Graph, future: Graph, state: Hashable) -> Graph:
    """The same for `future`, which is `graph` and a forecast. One that reads nothing changes no group."""
    forecast = future.nodes[len(graph.nodes) :]
    if any(node.inputs for node in forecast):
        return fused(future, state)
    return future if (found := fused(graph, state)) is graph else future.changed(found.nodes + forecast)


def with_row_kernels(graph: Graph, on: Callable[[torch.device], Prepare | None]) -> Graph:
    hows = {} if graph.is_tiled else _candidates(graph, on := functools.cache(on))
    if not hows:
        return graph
    once = _without_repeats(graph.nodes, graph.slots, hows)
    hows = {index: how for index, how in hows.items() if once[index].call is not None}

    def preparing(index: int) -> Any:
        return on(call_of(once[index]).made[0].layout.device)

    pattern = _patterns.get(structure := patterns.structure_of(once, graph.slots, hows))
    nodes = pattern and patterns.follow(pattern, once, graph.slots, hows, preparing)
    is_complete = True  # every group has had a kernel
    while nodes is None:
        grouper = Grouper(once, graph.slots, hows)
        # Alone, an operator of PyTorch's is as good as our kernel. Its sum over rows is not: that stages 100 MiB.
        groups = [x for x in grouper.groups() if len(x.members) > 1 or x.repeats or any(x.sums.values())]
        nodes, refused = _condensed(once, graph.slots, groups, grouper.terms, preparing)
        if refused:
            nodes, hows, is_complete = None, {index: how for index, how in hows.items() if index not in refused}, False
        elif is_complete:
            _patterns[structure] = patterns.pattern_of(once, nodes, groups, grouper)
    return graph.changed(nodes)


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
        forms = (pointwise_of(call_of(nodes[index])) for index in linked)
        if linked[1:] and norms.isdisjoint(linked) and any(x is None or len(x.shape) < 4 for x in forms):
            found.update(linked)
    return {index: how for index, how in hows.items() if index in found}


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
        if value in joined or slots[value].outlives or slots[value].held or slots[value].offloaded:
            continue
        if index - (first := firsts.get(key, -_NEAR - 1)) > _NEAR:
            firsts[key] = index
        else:
            same[value], found[index] = found[first].outputs[0], emptied(node)
            found[first] = found[first]._replace(covers=(*found[first].covers, index))
    return found


def _condensed(
    nodes: Sequence[Node], slots: Sequence[Slot], chosen: list[Group], terms: Terms, on: Callable[[int], Prepare]
) -> tuple[list[Node], set[int]]:
    """With the nodes of the groups that could get no kernel. If there are any, the rest is void."""
    groups, found, refused = {group.turn: group for group in chosen}, list(nodes), set()
    for index in (index for group in groups.values() for index in group.members):
        found[index] = emptied(nodes[index])
    wanted = {value for value, x in enumerate(slots) if x.outlives or x.held or x.offloaded or not x.split}
    for index in reversed(range(len(nodes))):
        if (group := groups.get(index)) is not None and not wanted.isdisjoint(group.values):
            if (node := node_of(group, nodes, terms, wanted, on(index))) is None:
                refused.update(group.members)
            found[index] = node or found[index]
        if found[index].batch and wanted.isdisjoint(found[index].outputs):
            found[index] = emptied(found[index])
        wanted.update(found[index].inputs)
    return found, refused
