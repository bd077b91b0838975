"""From recorded operators to real tensors: gathers what is needed, plans it and runs the plan."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Sequence
from operator import attrgetter

from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.graph import Op, Value
from wholebatch._exact.plan.outline import Node, Outline, Slot
from wholebatch._exact.plan.sweeps import plan
from wholebatch._exact.run.sweep import Runner


def compute(due: Iterable[Op], wanted: Sequence[Value]) -> list[Tensor]:
    """Runs the `due` operators, and returns the `wanted` values whole. Nothing else will see a write to them."""
    ops = _ancestors([*due, *(value.op for value in wanted if value.op is not None)])
    numbers: dict[Value, int] = {}
    nodes = tuple(_node(op, numbers) for op in ops)
    for value in wanted:
        numbers.setdefault(value, len(numbers))
    values, planned, asked = list(numbers), {*ops, None}, set(wanted)
    outlives = [
        (value not in asked and any(holder() for holder in value.holders))
        or any(user() not in planned for user in value.users)
        for value in values
    ]
    slots = tuple(
        Slot(value.layout.nbytes, value.layout.batch > 0, lasts or (value in asked and not value.layout.batch))
        for value, lasts in zip(values, outlives, strict=True)
    )
    if any(value.lost for value in values):
        raise WholebatchError("this tensor belongs to a step that failed or was interrupted. Run the forward again.")
    runner = Runner(ops, values, numbers)
    try:
        for sweep in plan(Outline(nodes, slots, tuple(numbers[value] for value in wanted if value.layout.batch))):
            runner.run(sweep)
        return [_whole(value, runner, ops) for value in wanted]
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        for value in values:  # some are half freed; and a traceback would hold the rest, with the spill file
            value.op = value.tensor = value.pieces = None
        raise


def spread_loss(values: Iterable[Value]) -> None:
    """After a failure: those of `values` that would need a lost one are lost too."""
    for op in _ancestors([value.op for value in values if value.op is not None]):
        if any(type(value) is Value and value.lost for value in op.inputs):
            for value in filter(None, (reference() for reference in op.outputs)):
                value.op = None


def _whole(value: Value, runner: Runner, ops: list[Op]) -> Tensor:
    if value.tensor is None:
        return runner.joined.pop(value) if value in runner.joined else value.pieces.join()  # type: ignore[union-attr]
    # An operator that has no result left to make will never read it again.
    results = (ref() for user in value.users if (op := user()) is not None for ref in op.outputs)
    return value.tensor.clone() if any(result is not None and result.op for result in results) else value.tensor


def _ancestors(ends: list[Op]) -> list[Op]:
    found = set(ends)
    while ends:
        for value in ends.pop().inputs:
            if type(value) is Value and value.op is not None and value.op not in found:
                found.add(value.op)
                ends.append(value.op)
    return sorted(found, key=attrgetter("serial"))


def _node(op: Op, numbers: dict[Value, int]) -> Node:
    inputs = tuple(numbers.setdefault(value, len(numbers)) for value in op.inputs if type(value) is Value)
    values = (ref() for ref in op.outputs)
    outputs = tuple(numbers.setdefault(value, len(numbers)) for value in values if value is not None and value.op)
    recipe = op.recipe
    return Node(inputs, outputs, recipe.batch, op.options.microbatch, recipe.cheap, op.backward, op.ran, op.ordered)
