"""Turns recorded operators into the numbers that the planner sees."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

from wholebatch._errors import WholebatchError
from wholebatch._exact.graph import Op, Options, Value
from wholebatch._exact.plan.forecast import JOIN
from wholebatch._exact.plan.outline import Node, Outline, Slot


def ancestors(values: Iterable[Value], ends: Iterable[Op] = (), *, through_stored: bool = False) -> list[Op]:
    """`ends`, and the operators that it would take to make their inputs and `values`, in the order of the program."""
    found = set(ends)
    waiting = [*values, *(value for op in found for value in op.inputs)]
    while waiting:
        value = waiting.pop()
        if type(value) is not Value or (op := value.op) is None or op in found:
            continue
        if through_stored or not (value.pieces or value.spilled):
            found.add(op)
            waiting += op.inputs
    return sorted(found, key=attrgetter("serial"))


class Outlined:
    """The nodes are `ops`, and then one for each of `joins`, which are the numbers of split values to be made whole."""

    def __init__(self, ops: list[Op], wanted: Sequence[Value], options: Options) -> None:
        self.ops, self.options, self._planned, self._asked = ops, options, {*ops, None}, set(wanted)
        self.numbers: dict[Value, int] = {}
        nodes = [self._node(op) for op in ops]
        self.joins = [self.numbers.setdefault(value, len(self.numbers)) for value in wanted if value.layout.batch]
        self.values = list(self.numbers)
        if any(value.lost for value in (*self.values, *wanted)):
            raise WholebatchError(
                "this tensor belongs to a step that failed or was interrupted. Run the forward again."
            )
        slots = [self._slot(value) for value in self.values]
        for number in self.joins:
            value = self.values[number]
            backward, most = value.op is not None and value.op.backward, value.options.most
            nodes.append(
                Node((number,), (len(slots),), value.layout.batch, most, True, backward, False, False, role=JOIN)
            )
            slots.append(Slot(value.layout.nbytes, False, True))
        self.outline = Outline(tuple(nodes), tuple(slots))
        self.held = sum(slot.nbytes for slot in slots if slot.held)

    def _node(self, op: Op) -> Node:
        numbers, recipe, cost = self.numbers, op.recipe, op.recipe.cost
        inputs = tuple(numbers.setdefault(value, len(numbers)) for value in op.inputs if type(value) is Value)
        outputs, overwrites = [], None
        for made, reference in zip(recipe.made, op.outputs, strict=True):
            if (value := reference()) is not None and value.op is not None:
                outputs.append(numbers.setdefault(value, len(numbers)))
                overwrites = overwrites if made.read is None or recipe.random else numbers[op.inputs[made.read]]  # type: ignore[index]
            elif made.layout.batch:  # nobody wants it, but the kernel makes it
                cost = cost._replace(workspace=cost.workspace + made.layout.nbytes)
        traits = recipe.cheap, op.backward, op.ran, op.ordered, cost, overwrites, recipe.role, op.learns
        return Node(inputs, tuple(outputs), recipe.batch, op.options.most, *traits)

    def _slot(self, value: Value) -> Slot:
        layout, asked = value.layout, value in self._asked
        users = [user for reference in value.users if (user := reference()) not in self._planned]
        outlives = not asked and any(holder() for holder in value.holders)
        if not layout.batch:
            backward = value.op is not None and value.op.backward
            gradient = self.options.ledger.is_gradient(math.prod(layout.view.shape), backward)
            return Slot(layout.nbytes, False, outlives or asked or bool(users), gradient=gradient)
        if self.options.budget is None:
            outlives = outlives or bool(users)
        else:  # whatever cannot be made again stays, since what follows from it may have to be
            outlives = outlives or value.op is None or any(user is not None and not user.ran for user in users)
        held = None if value.pieces is None else value.pieces.size
        return Slot(layout.nbytes, True, outlives, held, value.spilled is not None, interleaved=layout.outer > 1)
