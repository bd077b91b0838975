"""Chooses where to cut a backward pass that has no sums over the batch to cut it.

Values are evicted only between sweeps. With no BatchNorm, all of forward and backward is one sweep, which holds every
activation of its micro-batch. That is the fastest way, but it cannot go below one sample. Cut into several, each part
of backward recomputes what it needs from the few values that wait, as it would between checkpoints.
"""

from __future__ import annotations

from itertools import accumulate

from wholebatch._exact.graph.calls import JOIN
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.plan.recomputed import CheaperToRecompute

_MOST = 96  # cuts: several for each block of a deep network. Planning takes time in proportion
_MOST_IN_FORWARD = 16
_SHORTEST = 3  # nodes between two, on average


def cuts_of(graph: Graph, cheaper_to_recompute: CheaperToRecompute) -> frozenset[int]:
    """The nodes that are to begin a sweep."""
    passes: tuple[list[int], list[int]] = [], []
    for index, node in enumerate(graph.nodes):
        if node.batch and node.outputs and node.role != JOIN:
            passes[node.backward].append(index)
    # One sample loses nothing by cuts in forward, and a GPU can then start on it while the rest is being recorded.
    alone = all(graph.nodes[index].batch == 1 or graph.nodes[index].tiled for index in passes[False])
    most = _MOST // 2 if graph.is_tiled else _MOST_IN_FORWARD  # each layer between two cuts widens the halos
    return _cuts(graph, cheaper_to_recompute, passes[True], _MOST) | _cuts(
        graph, cheaper_to_recompute, passes[False] * alone, most
    )


def _cuts(graph: Graph, cheaper_to_recompute: CheaperToRecompute, among: list[int], most: int) -> frozenset[int]:
    """Each is where the fewest bytes pass, among its neighbours."""
    nodes, slots = graph.nodes, graph.slots
    last = {
        x: index for index in among for value in nodes[index].inputs for x in cheaper_to_recompute.get(value, (value,))
    }
    changes = [0] * (len(nodes) + 1)
    for index in among:
        for value in nodes[index].outputs:
            if slots[value].split and value in last:
                changes[index + 1] += slots[value].nbytes
                changes[last[value] + 1] -= slots[value].nbytes
    passing, width = list(accumulate(changes)), max(-(-len(among) // most), _SHORTEST)
    return frozenset(min(among[at : at + width], key=passing.__getitem__) for at in range(1, len(among), width))
