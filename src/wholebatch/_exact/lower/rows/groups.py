"""Decides which nodes share a row kernel.

Nodes are taken in the order of the program. Each joins the groups that make its inputs, or that load the same, if its
rows can be gone through in their order. A group has its turn at its last node. Once another node has needed one of its
results, that turn is fixed, and later nodes may join only if all that they read exists by then.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wholebatch._exact.graph.layout import Sizes
from wholebatch._exact.graph.nodes import Node, Slot
from wholebatch._exact.lower.operands import call_of
from wholebatch._exact.lower.rows.access import Access
from wholebatch._exact.lower.rows.shapes import Rowwise
from wholebatch._exact.lower.rows.terms import Terms
from wholebatch._kernels.row_formula import LOAD, REDUCTIONS, WIDEST_HELD

_NEAR = 24  # nodes. A group that waited for one further off would hold its inputs for longer than stock does
_MOST_TERMS, _MOST_LOADS = 96, 14  # more would want more registers than a thread has
_MOST_REPEATED = 12  # forward operators that backward computes again, to save one load
_NEGLIGIBLE = 16  # times smaller than a value, as a row's statistics are

Axes = tuple[tuple[int, int], ...]


class Joining(NamedTuple):
    """How a node came into its group."""

    node: int
    order: Sizes
    repeats: bool


@dataclass(eq=False)
class Group:
    turn: int
    is_fixed: bool = False
    members: list[int] = field(default_factory=list)
    repeats: set[int] = field(default_factory=set)  # forward nodes whose terms it has too
    values: dict[int, tuple[int, Access | None]] = field(default_factory=dict)  # each term, and where it would go
    sums: dict[int, dict[int, int]] = field(default_factory=dict)  # for a node, the summand of each of its results
    loads: dict[int, Axes] = field(default_factory=dict)  # the split values that it reads, and how
    needs: set[int] = field(default_factory=set)  # all the values that it reads


@functools.lru_cache(maxsize=2**12)
def _start_in(made: Access, read: Access) -> int | None:
    """If the two have the same rows in the same order: the column at which `read` begins."""
    (_, axes), (offset, wanted), width = made.walk(), read.walk(), read.width if read.view.strides[-1] else 1
    same = axes == wanted and made.rows(made.batch) == read.rows(read.batch)
    return offset if same and offset + width <= made.width and (width > 1 or made.width == 1) else None


class Grouper:
    def __init__(
        self, nodes: Sequence[Node], slots: Sequence[Slot], hows: dict[int, Rowwise], repeatable: set[int] | None = None
    ) -> None:
        self._nodes, self._slots, self._hows = nodes, slots, hows
        self.terms = Terms()
        self._makers = {value: index for index, node in enumerate(nodes) for value in node.outputs}
        self._groups: dict[int, Group] = {}  # of each node
        self._loaders: dict[int, int] = {}  # the latest node to load each value
        self.repeatable = self._find_repeatable() if repeatable is None else repeatable
        self.joinings: dict[int, Joining] = {}

    def groups(self) -> list[Group]:
        for index, node in enumerate(self._nodes):
            if index in self._hows:
                self._place(index)
            else:
                self._fix(node.inputs)
        return list(dict.fromkeys(self._groups.values()))

    def again(self, joinings: Sequence[Joining]) -> Group | None:
        """The group that those nodes made in another graph, if they can in this one."""
        self._groups, chosen = {}, list[Group]()
        nodes, hows = [self._nodes[x.node] for x in joinings], [self._hows[x.node] for x in joinings]
        if len({(x.batch, how.reads[0].rows(x.batch)) for x, how in zip(nodes, hows, strict=True)}) > 1:
            return None
        for (index, order, repeats), how in zip(joinings, hows, strict=True):
            if order not in how.orders or not self._join(index, order, chosen, repeats):
                return None
            chosen = [self._groups[index]]
        return chosen[0]

    def _find_repeatable(self) -> set[int]:
        """The forward values that follow from no more bytes than their own, and that nothing else would keep."""
        nodes, slots = self._nodes, self._slots
        kept = {x for index, node in enumerate(nodes) if node.backward and index not in self._hows for x in node.inputs}
        found: dict[int, tuple[set[int], int]] = {}  # what each follows from, and in how many steps
        for index in self._hows:
            node = nodes[index]
            behind = [found.get(value, ({value}, 0)) for value in set(node.inputs) if slots[value].split]
            sources, steps = {x for values, _ in behind for x in values}, 1 + sum(steps for _, steps in behind)
            for value in () if node.backward or steps > _MOST_REPEATED else node.outputs:
                slot, sizes = slots[value], (slots[source].nbytes for source in sources)
                pays = sum(size for size in sizes if _NEGLIGIBLE * size > slot.nbytes) <= slot.nbytes
                if pays and slot.split and not (value in kept or slot.outlives or slot.held or slot.offloaded):
                    found[value] = sources, steps
        return set(found)

    def _fix(self, values: Collection[int], but: Collection[Group] = ()) -> None:
        for value in values:
            if (group := self._groups.get(self._makers.get(value, -1))) is not None and group not in but:
                group.is_fixed = True

    def _turn_of(self, value: int) -> int:
        maker = self._makers.get(value, -1)
        return self._groups[maker].turn if maker in self._groups else maker

    def _near(self, index: int) -> list[Group]:
        """The groups that it might join, those that make its inputs first."""
        node, nodes = self._nodes[index], self._nodes
        others = [side.get(value, -1) for side in (self._makers, self._loaders) for value in node.inputs]
        found = dict.fromkeys(self._groups[other] for other in others if other in self._groups)
        return [
            group
            for group in found
            if index - (last := max(group.members)) <= _NEAR
            and (nodes[last].batch, nodes[last].microbatch) == (node.batch, node.microbatch)
        ]

    def _suits(self, index: int, order: Sizes, group: Group) -> bool:
        """Whether, in that order, it can take all that it reads of the group's results straight from their terms."""
        node, how, is_linked = self._nodes[index], self._hows[index], False
        rows = {access.rows(access.batch) for access in (how.reads[0], self._hows[group.members[0]].reads[0])}
        for value, access in zip(node.reads, how.reads, strict=True):
            if value in group.values:
                made, slot = group.values[value][1], self._slots[value]
                if made is None or slot.held or slot.offloaded or _start_in(made, access.ordered(order)) is None:
                    return False
            is_linked |= value in group.values or (
                value in group.loads and group.loads[value] == access.ordered(order).walk().axes
            )
        return is_linked and len(rows) == 1

    def _place(self, index: int) -> None:
        near, orders = self._near(index), self._hows[index].orders
        suited = {order: [group for group in near if self._suits(index, order, group)] for order in orders[:1]}
        if len(suited[orders[0]]) < len(near):
            suited |= {order: [group for group in near if self._suits(index, order, group)] for order in orders[1:]}
        order = max(suited, key=lambda order: [group in suited[order] for group in near])
        best = suited[order]
        for chosen in (best, *([group] for group in best if len(best) > 1)):
            if chosen and self._join(index, order, chosen):
                return
        for repeats in (True, False):
            if self._join(index, orders[0], [], repeats):
                return

    def _join(self, index: int, order: Sizes, chosen: list[Group], repeats: bool = True) -> bool:
        """Makes one group of the node and the `chosen`, if that is allowed. With neither those nor `repeats` it is."""
        node, how, fixed = self._nodes[index], self._hows[index], [group.turn for group in chosen if group.is_fixed]
        new = Group(fixed[0] if fixed else index, bool(fixed))
        for group in chosen:
            new.members += group.members
            new.repeats |= group.repeats
            new.values |= group.values
            new.sums |= group.sums
            new.loads |= group.loads
            new.needs |= group.needs
        repeats = repeats and node.backward
        terms = self.terms.of(index, node, how, order, functools.partial(self._read, new, index, repeats))
        for value, term, access in zip(node.made, terms, how.made, strict=True):
            if value is not None:
                new.values[value] = term, access and access.ordered(order)
        is_taken = [
            not x and (value is not None or call_of(node).finish) for x, value in zip(how.made, node.made, strict=True)
        ]
        new.sums[index] = {which: term for which, term in enumerate(terms) if is_taken[which]}
        is_late = fixed and any(self._turn_of(value) >= new.turn for value in new.needs)
        if (chosen or repeats) and (len(fixed) > 1 or is_late or new.needs & new.values.keys() or not self._fits(new)):
            return False
        new.members.append(index)
        self.joinings[index] = Joining(index, order, repeats)
        self._fix([*new.needs, *(x for other in new.repeats for x in self._nodes[other].outputs)], chosen)
        self._groups.update(dict.fromkeys(new.members, new))
        self._loaders.update(dict.fromkeys(new.loads, index))
        return True

    def _fits(self, group: Group) -> bool:
        terms = [self.terms.all[i] for i in self.terms.behind(term for term, _ in group.values.values())]
        loops = any(x.name in REDUCTIONS for x in terms) and max(x.width for x in terms) > WIDEST_HELD
        sums_rows = any(access is None and self.terms.all[term].width > 1 for term, access in group.values.values())
        is_small = len(terms) <= _MOST_TERMS and sum(x.name == LOAD for x in terms) <= _MOST_LOADS
        return is_small and not (loops and sums_rows)

    def _read(self, group: Group, index: int, repeats: bool, which: int, access: Access) -> int:
        """The term for one of a node's reads: the group's own, that of its maker over again, or a load."""
        node = self._nodes[index]
        value = node.reads[which]
        found = group.values.get(value) if value is not None else None
        if found is None and repeats and value in self.repeatable:
            found = self._repeated(group, value, access)
        if found is not None and found[1] is not None and (start := _start_in(found[1], access)) is not None:
            term, width = found[0], access.width if access.view.strides[-1] else 1
            if width == found[1].width:
                return term
            return self.terms.add("slice", term, dtype=access.view.dtype, width=width, setting=start)
        if value is not None:
            group.needs.add(value)
            group.loads |= {value: access.walk().axes} if self._slots[value].split else {}
        return self.terms.load(index, node, which, access)

    def _repeated(self, group: Group, value: int, access: Access) -> tuple[int, Access] | None:
        index = self._makers[value]
        node, how = self._nodes[index], self._hows[index]
        made = how.made[which := node.made.index(value)]
        assert made is not None
        order = next((x for x in how.orders if _start_in(made.ordered(x), access) is not None), None)
        if order is None or node.batch != access.batch:
            return None
        group.repeats.add(index)
        terms = self.terms.of(index, node, how, order, functools.partial(self._read, group, index, True))
        return terms[which], made.ordered(order)
