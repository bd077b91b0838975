"""Groups a graph's nodes as those of an earlier one were, if the two differ only in their sizes.

A language model gets a new length at each step, and deciding the groups again would take a fifth of such a step. Its
layers are alike, too. So one group of each kind is made anew, which checks that it can be, and the others are that one
with other numbers for their nodes and values.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from wholebatch._exact.graph.nodes import Node, Slot
from wholebatch._exact.lower.program import Number, Part
from wholebatch._exact.lower.rows.groups import Group, Grouper, Joining
from wholebatch._exact.lower.rows.kernels import Prepare, RowKernel, Stored, emptied, node_of
from wholebatch._exact.lower.rows.shapes import Rowwise
from wholebatch._exact.lower.rows.terms import Given
from wholebatch._kernels.row_formula import WIDEST_HELD

_wiring = attrgetter("reads", "made", "inputs", "microbatch", "backward", "repeated", "covers")


class _Twin(NamedTuple):
    """A group, as the first of its kind with other numbers."""

    turn: int
    nodes: dict[int, int]
    values: dict[Any, Any]
    covers: tuple[int, ...]


class _Kind(NamedTuple):
    joinings: tuple[Joining, ...]
    needs: set[int]
    repeats: set[int]
    outputs: set[int]
    twins: list[_Twin]  # the first too


class Pattern(NamedTuple):
    kinds: tuple[_Kind, ...]
    emptied: tuple[int, ...]
    repeatable: set[int]


def structure_of(nodes: Sequence[Node], slots: Sequence[Slot], hows: dict[int, Rowwise]) -> Hashable:
    """All but the sizes, except for which rows are too wide to hold. Calls are numbered, so layers that were alike
    still are."""
    calls: dict[Any, int] = {}
    wiring = [(calls.setdefault(node.call, len(calls)), *_wiring(node)) for node in nodes]
    values = [(x.split, x.outlives, not x.held, x.offloaded) for x in slots]
    kinds = {nodes[index].call: how for index, how in hows.items()}.values()
    widths = tuple(access.width > WIDEST_HELD for how in kinds for access in how.reads)
    return tuple(wiring), tuple(values), tuple(hows), tuple(call and call.name for call in calls), widths


def pattern_of(nodes: Sequence[Node], found: Sequence[Node], groups: Iterable[Group], grouper: Grouper) -> Pattern:
    """`found` are the nodes with those groups in place."""
    kinds: dict[Hashable, tuple[_Kind, list[int], list[Any]]] = {}
    for group in (group for group in groups if found[group.turn].kernel is not None):
        node, joinings = found[group.turn], tuple(map(grouper.joinings.__getitem__, sorted(group.members)))
        indices = [*sorted(group.members), *sorted(group.repeats)]
        values = [value for index in indices for value in nodes[index].reads + nodes[index].made]
        first = {value: place for place, value in reversed(list(enumerate(values)))}
        traits = [(x.call, x.microbatch, x.backward, x.repeated) for x in map(nodes.__getitem__, indices)]
        uses = [(first[x], x is None, x in node.outputs, x in group.needs, x in grouper.repeatable) for x in values]
        key = *traits, *uses, *(joining[1:] for joining in joinings)
        new = _Kind(joinings, group.needs, group.repeats, set(node.outputs), []), indices, values
        kind, its_indices, its_values = kinds.setdefault(key, new)
        numbers = dict(zip(its_indices, indices, strict=True)), dict(zip(its_values, values, strict=True))
        kind.twins.append(_Twin(group.turn, *numbers, node.covers))
    gone = tuple(index for index, node in enumerate(found) if node is not nodes[index] and node.kernel is None)
    return Pattern(tuple(kind for kind, _, _ in kinds.values()), gone, grouper.repeatable)


def follow(
    pattern: Pattern,
    nodes: Sequence[Node],
    slots: Sequence[Slot],
    hows: dict[int, Rowwise],
    on: Callable[[int], Prepare],
) -> list[Node] | None:
    """The nodes with the pattern's groups in place. None if one of those cannot be made at these sizes."""
    grouper, found = Grouper(nodes, slots, hows, pattern.repeatable), list(nodes)
    for index in pattern.emptied:
        found[index] = emptied(nodes[index])
    for kind in pattern.kinds:
        group = grouper.again(kind.joinings)
        if group is None or (group.needs, group.repeats) != (kind.needs, kind.repeats):
            return None
        if (node := node_of(group, nodes, grouper.terms, kind.outputs, on(group.turn))) is None:
            return None
        places = {id(nodes[index]): index for index in kind.twins[0].nodes}
        for twin in kind.twins:
            found[twin.turn] = _renumbered(node, twin, nodes, places)
    return found


def _renumbered(node: Node, twin: _Twin, nodes: Sequence[Node], places: dict[int, int]) -> Node:
    kernel, value, index = node.kernel, twin.values.__getitem__, twin.nodes.__getitem__

    def given(x: Given) -> Given:
        operand: Any = x.operand
        if type(operand) is Part:
            return Given(Part(value(operand.slot), operand.view), x.access)
        if type(operand) is Number:
            return Given(Number(index(operand.node), operand.which))
        return Given(operand._replace(slot=value(operand.slot), node=index(operand.node)), x.access)

    stored = tuple(Stored(nodes[index(places[id(x.node)])], x.which, x.access) for x in kernel.stored)
    totals = tuple((nodes[index(places[id(x)])], sums) for x, sums in kernel.totals)
    operands = tuple(map(given, kernel.varying)), tuple(map(given, kernel.constants))
    return node._replace(
        inputs=tuple(map(value, node.inputs)),
        outputs=tuple(map(value, node.outputs)),
        covers=twin.covers,
        kernel=RowKernel(kernel.kernel, kernel.accesses, *operands, stored, totals),
    )
