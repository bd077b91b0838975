"""Follows the batch axis through a graph, and sorts its operators into three parts.

The *head* does not depend on the batch, and runs once. The *body* runs piece by piece. The *tail* mixes samples on the
way to a scalar, as a loss does, and runs once on the joined pieces.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from wholebatch._errors import WholebatchError
from wholebatch._exact import rules
from wholebatch._exact.graph import Graph, Op, Split, Value, refusal
from wholebatch._exact.recorder import OUTSIDE

_FACTORIES = {"zeros", "ones", "full", "empty", "rand", "randn", "randint"}


class Parts(NamedTuple):
    head: list[Op]
    body: list[Op]
    tail: list[Op]


def follow(graph: Graph, batch: int, *, in_one_piece: bool) -> Parts:
    """Sets each value's `split`, and rewrites the body's operators to take pieces."""
    for op in graph.ops:
        if op.arguments.get("training") and op.arguments.get("running_mean") is not None:
            remedy = "Use a BatchNorm layer, and InstanceNorm without running statistics"
            raise refusal(op.place, f"`{op.name}` writes running statistics that belong to no BatchNorm layer", remedy)
    for value in graph.inputs:
        if value.batched:
            value.split, value.whole = Split(0), value
    follower = _Follower(batch)
    for op in graph.ops:
        follower.sort(op, in_one_piece)
    for value in graph.outputs:
        if value.op in follower.mixed and set(value.shape) - {1}:
            raise follower.mixed[value.op]
    follower.push_slices_down(graph)
    head = [op for op in graph.ops if op not in follower.body and op not in follower.mixed]
    return Parts(head, [op for op in graph.ops if op in follower.body], list(follower.mixed))


class _Follower:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.body: set[Op] = set()
        self.mixed: dict[Op, WholebatchError] = {}  # the tail, each with the error to give if it cannot be one
        self.slices: dict[Value, dict[Split, Value]] = {}

    def sort(self, op: Op, in_one_piece: bool) -> None:
        if not op.outputs[0].batched:
            return
        if op.random and op.arguments.get("generator") is not None:
            raise refusal(op.place, "it draws from a torch.Generator of its own", "Use the default generator")
        error = next((self.mixed[value.op] for value in op.inputs() if value.op in self.mixed), None)
        if in_one_piece:
            self._accept(rules.Step(op, self.batch), Split(0))
        elif error := error or self._try(op):
            if op.site:
                raise error
            self.mixed[op] = error

    def _try(self, op: Op) -> WholebatchError | None:
        rule, step = rules.find(op), rules.Step(op, self.batch)
        if rule is None:
            return refusal(op.place, f"it has no rule to tell whether `{op.name}` keeps samples apart", OUTSIDE)
        try:
            splits = rule(step)
            if any(value.split and position not in step.needs for position, value in step.tensors()):
                raise rules.Mixes
        except rules.Mixes:
            held = [f"axis {value.split.axis} of {value.shape}" for value in op.inputs() if value.split]
            what = f"`{op.name}` mixes samples outside BatchNorm (they lie on {' and '.join(held[:3])})"
            return refusal(op.place, what, OUTSIDE)
        self._accept(step, splits)
        return None

    def _accept(self, step: rules.Step, splits: Split | list[Split]) -> None:
        for position, value in step.tensors():
            if value.split is None and position in step.needs:
                step.replace(position, self._slice(value, step.needs[position]))
        op = step.op
        op.arguments, op.target = step.arguments, step.target
        for i, value in enumerate(op.outputs):
            value.split = splits[i] if isinstance(splits, list) else splits
        self.body.add(op)

    def _slice(self, whole: Value, split: Split) -> Value:
        taken = self.slices.setdefault(whole, {})
        if split not in taken:
            taken[split] = Value(whole.shape, whole.dtype, whole.device, None, True, whole.differentiable, split, whole)
        return taken[split]

    def push_slices_down(self, graph: Graph) -> None:
        """Makes a tensor such as `torch.zeros(batch, ...)` piece by piece, if it is only ever sliced."""
        uses = Counter([*graph.outputs, *(value for op in graph.ops for value in op.inputs())])
        for op in reversed(graph.ops):
            whole = op.outputs[0]
            taken = self.slices.get(whole, {})
            if len(op.outputs) > 1 or len(taken) != 1 or uses[whole] or op.arguments.get("generator") is not None:
                continue
            ((split, piece),) = taken.items()
            step = rules.Step(op, self.batch)
            if op.name in _FACTORIES or op.name == "expand":
                step.scale("size", split.axis)
            elif rules.find(op) is not rules.pointwise or op.name == "bucketize":
                continue
            step.align(split)
            uses.subtract(op.inputs())
            piece.op, piece.whole, op.outputs = op, None, [piece]
            self._accept(step, split)
            uses.update(op.inputs())
