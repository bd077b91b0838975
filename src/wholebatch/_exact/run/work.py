"""Finds the graph of what is to be computed now. A step that repeats an earlier one gets that one's graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.graph.calls import JOIN, TILED, Call, Read
from wholebatch._exact.graph.layout import Layout
from wholebatch._exact.graph.nodes import Graph, Node, Slot
from wholebatch._exact.plan.budget import Options
from wholebatch._exact.run.ledger import Ledger
from wholebatch._exact.run.values import Binding, Value


class _Cut(NamedTuple):
    """How a call is split."""

    most: int  # samples at once
    is_tiled: bool
    halos: list[tuple[int, tuple[float, float]]]  # for each read that has one


class Work:
    """A graph, and this step's binding for each node and value for each slot.

    After the bindings' nodes comes one for each of the `wanted` values that is split, which makes it whole.
    """

    def __init__(self, bindings: list[Binding], wanted: Sequence[Value], options: Options, ledger: Ledger) -> None:
        self.bindings = bindings
        self.numbers: dict[Value, int] = {}
        nodes = self._nodes()
        self.joins = [self.numbers.setdefault(value, len(self.numbers)) for value in wanted if value.layout.batch]
        self.values = list(self.numbers)
        if [value for value in (*self.values, *wanted) if value.maker is None and value.lost]:
            raise WholebatchError(
                "this tensor belongs to a step that failed or was interrupted. Run the forward again."
            )
        makers = (self.values[number].maker for number in self.joins)
        joins = tuple(
            (
                number,
                _most(maker.call, maker.options.microbatch) if maker else options.most,
                bool(maker and maker.backward),
            )
            for number, maker in zip(self.joins, makers, strict=True)
        )
        key = nodes, self._slots(set(wanted), options, ledger), joins
        self.graph = graphs.find(key, lambda: _graph(*key))
        self.held = self.graph.held

    def stored(self) -> dict[int, list[Tensor]]:
        """The micro-batches that are on the device already, by their slots."""
        return {number: value.stored.on_device() for number, value in enumerate(self.values) if value.stored}

    def has_lost_any(self) -> bool:
        """Of the values that the graph takes to be on the device."""
        pairs = zip(self.graph.slots, self.values, strict=False) if self.held else ()
        return any(slot.held and value.stored is None for slot, value in pairs)

    def _nodes(self) -> tuple[Any, ...]:
        """In plain tuples, and in plain loops: this is all that a repeated step spends on its graph."""
        numbers, nodes, weights = self.numbers, [], set[int]()
        for binding in self.bindings:
            reads: list[int | None] = []
            for value in binding.inputs:
                reads.append(numbers.setdefault(value, len(numbers)) if type(value) is Value else None)
            for reference in binding.outputs:
                value = reference()
                reads.append(None if value is None or value.maker is None else numbers.setdefault(value, len(numbers)))
            weight_gradient_bytes = 0
            if binding.weight_gradient_bytes and binding.parameter not in weights:  # a loop may use it again
                weight_gradient_bytes = binding.weight_gradient_bytes
                weights.add(binding.parameter)
            nodes.append(
                (binding.call, binding.options.microbatch, binding.backward, binding.ran, weight_gradient_bytes, *reads)
            )
        return tuple(nodes)

    def _slots(self, asked: set[Value], options: Options, ledger: Ledger) -> tuple[Any, ...]:
        planned, slots = {*self.bindings, None}, []
        for value in self.values:
            layout, maker, is_asked = value.layout, value.maker, value in asked
            outlives = is_asked and not layout.batch
            for holder in () if is_asked else value.holders:
                outlives = outlives or holder() is not None
            # Under a budget, what a call that has run would need again can be made again.
            remade = layout.batch and options.budget is not None
            for reference in value.users:
                if (user := reference()) not in planned:
                    outlives = outlives or not (remade and user.ran)  # type: ignore[union-attr]
            if layout.batch:  # whatever cannot be made again stays, since what follows from it may have to be
                outlives = outlives or (bool(remade) and maker is None)
                slots.append((layout, outlives, value.stored and value.stored.size, value.offloaded is not None, False))
            else:
                gradient = maker is not None and maker.backward and layout.numel in ledger.weights
                slots.append((layout, outlives, None, False, gradient))
        return tuple(slots)


def _graph(nodes: tuple[Any, ...], slots: tuple[Any, ...], joins: tuple[Any, ...]) -> Graph:
    cut_of = functools.cache(_cut_of)  # layers are alike
    found = [_node(cut_of(*node[:2]), *node) for node in nodes]
    values = [_slot(*slot) for slot in slots]
    for number, most, backward in joins:
        layout: Layout = slots[number][0]
        found.append(Node((number,), (len(values),), layout.batch, most, True, backward, False, False, role=JOIN))
        values.append(Slot(layout.nbytes, False, True, layout=layout))
    return Graph(tuple(found), tuple(values))


def _node(
    cut: _Cut, call: Call, _: int | None, backward: bool, ran: bool, weight_gradient_bytes: int, *numbers: int | None
) -> Node:
    reads, made, cost, overwrites = numbers[: len(call.reads)], numbers[len(call.reads) :], call.cost, None
    for how, number in zip(call.made, made, strict=True):
        if number is not None:
            overwrites = overwrites if how.read is None or call.random else reads[how.read]
        elif how.layout.batch:  # nobody wants it, but the kernel makes it
            cost = cost._replace(workspace=cost.workspace + how.layout.nbytes)
    inputs, outputs = tuple([x for x in reads if x is not None]), tuple([x for x in made if x is not None])
    traits = call.cheap, backward, ran, call.ordered, cost, overwrites, call.role, weight_gradient_bytes
    most, is_tiled, reaches = cut
    halos = tuple([(number, *halo) for read, halo in reaches if (number := reads[read]) is not None]) if reaches else ()
    return Node(inputs, outputs, call.batch, most, *traits, None, call, reads, made, is_tiled, halos)


def _cut_of(call: Call, microbatch: int | None) -> _Cut:
    halos = [(which, halo) for which, read in enumerate(call.reads) if (halo := _halo(call, read))]
    is_tiled = call.batch > 0 and (call.grain == TILED or any(read.reach for read in call.reads))
    return _Cut(_most(call, microbatch), is_tiled, halos)


def _halo(call: Call, read: Read) -> tuple[float, float] | None:
    """A value that is made in coarser rows than it is read in is rounded out to those."""
    rows, made = read.reach.rows if read.reach else call.batch, read.layout.batch if read.layout else 0
    rounding = 1 / made if made > 1 and made % rows else 0
    return (read.halo[0] + rounding, read.halo[1] + rounding) if read.reach or rounding else None


def _most(call: Call, microbatch: int | None) -> int:
    """`microbatch` limits samples, and not rows."""
    return Options(None if call.grain == TILED else microbatch, None, None).most


def _slot(layout: Layout, outlives: bool, held: tuple[int, int] | None, offloaded: bool, gradient: bool) -> Slot:
    return Slot(layout.nbytes, layout.batch > 0, outlives, held, offloaded, gradient, layout.outer > 1, layout)
