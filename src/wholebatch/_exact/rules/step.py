"""What a rule is, and what it is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from wholebatch._exact.graph import Op, PerSample, Split, Value

Position = tuple[str, int | None]  # an argument, and an index if it is a list


class Mixes(Exception):
    """The operator cannot be run one piece at a time."""


class Step:
    """One operator as a rule sees it. What the rule asks for takes effect only if it succeeds."""

    def __init__(self, op: Op, batch: int) -> None:
        self.op, self.batch, self.out = op, batch, op.outputs[0]
        self.arguments = {key: list(item) if isinstance(item, list) else item for key, item in op.arguments.items()}
        self.target = op.target
        self.first = next(iter(self.arguments), "")
        self.needs: dict[Position, Split] = {}

    def __getitem__(self, key: str) -> Any:
        return self.arguments.get(key, self.op.defaults.get(key))

    def tensors(self, *keys: str) -> list[tuple[Position, Value]]:
        """The tensors among the arguments `keys` (by default, all), each with its position."""
        found: list[tuple[Position, Any]] = []
        for key in keys or self.arguments:
            item = self[key]
            found += (
                [((key, i), part) for i, part in enumerate(item)] if isinstance(item, list) else [((key, None), item)]
            )
        return [(position, value) for position, value in found if isinstance(value, Value)]

    def need(self, position: Position, value: Value, split: Split) -> None:
        """That argument must hold the samples at `split`. If it does not depend on the batch, it is sliced there."""
        if value.split not in (None, split) or value.shape[split.axis] % (split.outer * self.batch):
            raise Mixes
        self.needs[position] = split

    def lead(self, key: str | None = None) -> Split:
        """Where one argument, by default the first, holds the samples."""
        position, value = self.tensors(key or self.first)[0]
        if value.split is None:
            raise Mixes
        self.need(position, value, value.split)
        return value.split

    def align(self, split: Split, *keys: str, rank: int | None = None) -> Split:
        """The arguments `keys` broadcast to a result of `rank` axes that holds the samples at `split`."""
        for position, value in self.tensors(*keys):
            axis = split.axis - (self.out.ndim if rank is None else rank) + value.ndim
            if axis >= 0 and value.shape[axis] != 1:
                self.need(position, value, Split(axis, split.outer))
        return split

    def common(self, *keys: str, rank: int | None = None) -> Split:
        """`align`, at wherever the first of those arguments to hold samples has them."""
        rank = self.out.ndim if rank is None else rank
        for _, value in self.tensors(*keys):
            if value.split:
                return self.align(Split(value.split.axis + rank - value.ndim, value.split.outer), *keys, rank=rank)
        raise Mixes

    def scale(self, key: str, index: int | None = None) -> None:
        """That size, or that entry of a list of sizes, is proportional to the number of samples."""
        size = self[key] if index is None else self[key][index]
        if size % self.batch:
            raise Mixes
        self.replace((key, index), PerSample(size // self.batch))

    def replace(self, position: Position, item: Any) -> None:
        key, index = position
        if index is None:
            self.arguments[key] = item
        else:
            self.arguments[key][index] = item

    def axes(self, key: str, rank: int) -> list[int]:
        """The axes that an argument names. None, or an empty list, means all."""
        named = self[key]
        return [axis % rank for axis in ([named] if isinstance(named, int) else named or range(rank))]


Rule = Callable[[Step], "Split | list[Split]"]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def apart(split: Split, axes: Any) -> Split:
    if split.axis in axes:
        raise Mixes
    return split


def batch_first(step: Step, *keys: str) -> Split:
    parts = step.tensors(*keys)
    split = next((value.split for _, value in parts if value.split), None)
    if split is None or split.axis != 0:
        raise Mixes
    for position, value in parts:
        step.need(position, value, split)
    return split
