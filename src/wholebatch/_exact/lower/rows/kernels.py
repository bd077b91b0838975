"""The node that takes a group's place in the graph, and the row kernel that it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from wholebatch._exact.graph.calls import Cost
from wholebatch._exact.graph.nodes import Node
from wholebatch._exact.lower.operands import call_of
from wholebatch._exact.lower.program import Number
from wholebatch._exact.lower.rows.access import Access
from wholebatch._exact.lower.rows.groups import Group
from wholebatch._exact.lower.rows.shapes import rowwise
from wholebatch._exact.lower.rows.terms import Given, Terms
from wholebatch._kernels.row_formula import RowFormula, parts_for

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


def emptied(node: Node) -> Node:
    return Node((), (), node.batch, node.microbatch, True, node.backward, node.repeated, False)


def node_of(group: Group, nodes: Sequence[Node], terms: Terms, wanted: set[int], prepare: Prepare) -> Node | None:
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
    return emptied(members[0])._replace(
        inputs=tuple(value for value in inputs if value is not None),
        outputs=tuple(value for value in outputs if value is not None),
        backward=any(node.backward for node in members),
        repeated=all(node.repeated for node in members),
        cost=Cost(traffic=traffic, shared=2 * scratch, scratch=scratch),
        covers=tuple(sorted(covers.union(*(nodes[index].covers for index in covers)))),
        kernel=RowKernel(kernel, accesses, varying, constants, tuple(stored), tuple(totals)),
    )
