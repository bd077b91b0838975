"""What a step records: operators that have not run, and the values that they would give.

A value holds the operator that makes it, and an operator holds its inputs. Nothing points the other way but weak
references, so whatever no tensor can still ask for is freed at once, with no help from the garbage collector.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from wholebatch._exact.budget import Budget
from wholebatch._exact.layout import Layout, Split, View
from wholebatch._exact.plan.outline import Cost

if TYPE_CHECKING:
    from wholebatch._exact.ledger import Ledger
    from wholebatch._exact.run.pieces import Pieces
    from wholebatch._exact.spill import Spill

Position = tuple[str, int | None]  # an argument, and an index if it is a list

_serial = itertools.count()


class Summed(NamedTuple):
    """A result that is combined over the micro-batches: by "add", "mean", "max", "min", or as BatchNorm "moments"."""

    how: str = "add"


class PerSample(NamedTuple):
    """An argument that is proportional to the number of samples in the micro-batch."""

    size: float


class Read(NamedTuple):
    """How an operator takes one tensor argument."""

    position: Position
    view: View | None  # of the input's memory; None for the input as it is
    split: Split | None  # None if every micro-batch takes all of it
    written: bool


class Made(NamedTuple):
    """One value that an operator makes."""

    layout: Layout
    placement: Split | Summed | None  # None if the operator runs whole
    result: int | None  # its index among the operator's results, or
    read: int | None = None  # that of the argument that is overwritten


class Recipe(NamedTuple):
    """How to run an operator on micro-batches. It serves every call with the same shapes, whatever the numbers."""

    name: str
    target: Callable[..., Any]
    batch: int  # 0 if it runs whole, once its inputs exist
    reads: tuple[Read, ...]
    made: tuple[Made, ...]
    results: tuple[Any, ...]  # what the caller gets: an index into `made`, a Position, a Layout of zeros or (constant,)
    is_tuple: bool
    changes: tuple[tuple[Position, Any], ...]
    dropped: tuple[str, ...]
    blank: bool  # the target fills `self`, a new tensor in the result's layout
    finish: Callable[..., Any] | None  # turns the combined sums into the results
    cheap: bool  # it costs about as much as reading its input
    random: bool
    sums: bool
    cost: Cost
    role: str  # what its backward is like
    views: dict[int, Any]  # a memo for the executor, by number of samples


class Options(NamedTuple):
    microbatch: int | None
    budget: Budget | None  # None for `microbatch` alone
    spill: Spill
    ledger: Ledger

    @property
    def most(self) -> int:
        """Samples in an operator."""
        return self.microbatch or sys.maxsize

    @property
    def grain(self) -> int:
        """Samples that no plan divides. A batch of no more is not split."""
        return self.most if self.budget is None else 1


class Value:
    """One state of one tensor's memory. It is a whole `tensor`, waits in pieces, or has yet to be made by `op`.

    Under a budget, a value that waits keeps its `op` too, so that it can be dropped and made again.
    """

    __slots__ = ("__weakref__", "holders", "layout", "loose", "op", "options", "pieces", "spilled", "tensor", "users")

    def __init__(self, layout: Layout, op: Op) -> None:
        self.layout = layout
        self.op: Op | None = op
        self.options = op.options
        self.loose = op.loose
        self.tensor: Tensor | None = None
        self.pieces: Pieces | None = None  # on the device
        self.spilled: Pieces | None = None
        self.users: list[weakref.ref[Op]] = []
        self.holders: list[weakref.ref[Any]] = []  # the storages whose contents these now are

    @property
    def lost(self) -> bool:
        """It was freed, or half made, when a plan failed."""
        return self.op is None and self.tensor is None and self.pieces is None and self.spilled is None


class Op:
    __slots__ = (
        "__weakref__", "arguments", "backward", "inputs", "learns", "loose", "options", "ordered", "outputs",
        "parameter", "ran", "recipe", "seed", "serial",
    )  # fmt: skip

    def __init__(
        self,
        recipe: Recipe,
        arguments: dict[str, Any],
        inputs: list[Value | Tensor],
        options: Options,
        backward: bool,
        loose: bool,
        ordered: bool,
    ) -> None:
        self.recipe, self.arguments, self.options, self.backward = recipe, arguments, options, backward
        self.inputs = inputs  # one for each read. A tensor is a snapshot of a real one
        self.loose = loose  # it descends from no layer, only from the likes of `torch.zeros(batch, ...)`
        self.outputs: list[weakref.ref[Value]] = []
        self.serial = next(_serial)
        self.seed = 0
        self.learns = 0  # bytes of its weights that need a gradient
        self.parameter = 0  # the id of one, by which an error finds the layer
        self.ordered = ordered  # it talks to other ranks, which expect such operators in the order of the program
        self.ran = False
        reference = weakref.ref(self)
        for value in inputs:
            if type(value) is Value:
                value.users.append(reference)

    def make(self) -> list[Value]:
        values = [Value(made.layout, self) for made in self.recipe.made]
        self.outputs = [weakref.ref(value) for value in values]
        return values
