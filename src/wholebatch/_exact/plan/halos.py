"""How much more than its share of each value a tile holds. `lower.extents` works out the same row by row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from wholebatch._exact.graph.nodes import Node, Slot


class Halos(NamedTuple):
    """As shares of all the rows, on both sides together."""

    nodes: dict[int, float]
    values: dict[int, float]
    crops: dict[int, list[tuple[int, float]]]  # for a node, each value of which it copies out fewer rows than are held


def halos_of(nodes: Sequence[Node], slots: Sequence[Slot], order: Sequence[int]) -> Halos:
    sides: dict[int, tuple[float, float]] = {}
    own, asked = {}, []
    for index in reversed(order):
        node = nodes[index]
        made = [sides.get(value, (0.0, 0.0)) for value in node.outputs]
        before, after = (max(side) for side in zip(*made, (0.0, 0.0), strict=True))
        own[index] = before + after
        sides.update(dict.fromkeys(node.outputs, (before, after)))
        margins = {value: sides for value, *sides in node.halos}
        for value in (value for value in node.inputs if slots[value].split):
            (more_before, more_after), had = margins.get(value, (0.0, 0.0)), sides.get(value, (0.0, 0.0))
            sides[value] = max(had[0], before + more_before), max(had[1], after + more_after)
            asked.append((index, value, before + after + more_before + more_after))
    values = {value: sum(both) for value, both in sides.items()}
    crops: dict[int, list[tuple[int, float]]] = {}
    for index, value, halo in asked:
        if slots[value].interleaved and halo < values[value] - 1e-9:
            crops.setdefault(index, []).append((value, halo))
    return Halos(own, values, crops)
