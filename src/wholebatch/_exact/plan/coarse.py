"""Finds the values on either side of work that is cut finer than a sample, as queries and keys are of each head's
scores.

A sweep can be no finer than its coarsest node. So one that recomputed such a value would take whole samples' scores
too.
"""

from __future__ import annotations

from collections.abc import Collection

from wholebatch._exact.graph.nodes import Graph, Node

Coarse = dict[int, list[int]]  # each value, with itself and the far larger ones that follow from it in finer parts


def coarse_in(graph: Graph) -> Coarse:
    """Empty unless something far larger is at stake."""
    nodes, slots = graph.nodes, graph.slots
    makers = {value: node for node in nodes for value in node.outputs if slots[value].split}
    readers: dict[int, list[Node]] = {value: [] for value in makers}
    for node in nodes:
        for value in makers.keys() & node.inputs if node.batch else ():
            readers[value].append(node)

    def dwarfs(large: int, small: int) -> bool:
        return slots[large].split and slots[large].nbytes >= 2 * slots[small].nbytes

    def finer(value: int, than: int) -> list[Node]:
        return [node for node in readers[value] if makers[than].batch % node.batch]

    def following(value: int) -> list[int]:
        found = [value]
        for source in found:
            found += {x for node in finer(source, value) for x in node.outputs if dwarfs(x, value)}.difference(found)
        return found

    cut = [value for value in makers if finer(value, value)]
    at_stake = (dwarfs(x, value) for value in cut for node in finer(value, value) for x in node.inputs + node.outputs)
    if graph.is_tiled or not any(at_stake):
        return {}
    gathered = [
        value
        for value, maker in makers.items()
        if any(dwarfs(x, value) for x in maker.inputs) and any(node.batch % maker.batch for node in readers[value])
    ]
    return {value: following(value) for value in (*cut, *gathered)}


def by_samples(graph: Graph, shapes: Collection[tuple[int, ...]], samples: int) -> Graph:
    """As it would be if nothing that ends in those shapes were cut finer than a sample. It is only for planning."""

    def is_cut(node: Node) -> bool:
        layouts = (graph.slots[value].layout for value in node.inputs + node.outputs)
        found = [x.view.shape[1:] for x in layouts if x is not None and x.view.shape[1:] in shapes]
        # One sequence is in blocks of tokens in any case, but for its dropout.
        return any(samples > 1 or len(shape) > 1 or (node.call and node.call.random) for shape in found)

    nodes = (node._replace(batch=samples) if node.batch > samples and is_cut(node) else node for node in graph.nodes)
    return graph.changed(nodes)
