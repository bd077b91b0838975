"""What belongs to one step: the tensors and numbers that each call was given, and the values that it would make.

A value holds the binding that makes it, and a binding holds its inputs. Nothing points the other way but weak
references, so whatever no tensor can still ask for is freed at once, with no help from the garbage collector. That is
why they are not gathered in one object for the step: of two forwards, one may be dropped and the other kept.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import Layout
from wholebatch._exact.plan.budget import Options
from wholebatch._exact.run.microbatches import Microbatches

_serial = itertools.count()


class Value:
    """One state of one tensor's memory. It is a whole `tensor`, waits in micro-batches, or has yet to be made.

    Under a budget, a value that waits keeps its `maker` too, so that it can be dropped and made again.
    """

    __slots__ = (
        "__weakref__",
        "holders",
        "layout",
        "made_from_constants",
        "maker",
        "offloaded",
        "stored",
        "tensor",
        "users",
    )

    def __init__(self, layout: Layout, maker: Binding | None, made_from_constants: bool) -> None:
        self.layout = layout
        self.maker: Binding | None = maker
        self.made_from_constants = made_from_constants  # such as `torch.zeros(batch, ...)`, and by no layer
        self.tensor: Tensor | None = None
        self.stored: Microbatches | None = None  # on the device
        self.offloaded: Microbatches | None = None
        self.users: list[weakref.ref[Binding]] = []
        self.holders: list[weakref.ref[Any]] = []  # the storages whose contents these now are

    @property
    def lost(self) -> bool:
        """It was freed, or half made, when a plan failed."""
        return self.maker is None and self.tensor is None and self.stored is None and self.offloaded is None

    def lose(self) -> None:
        self.maker = self.tensor = self.stored = self.offloaded = None


class Binding:
    """A call that has been deferred, with what it was given."""

    __slots__ = (
        "__weakref__", "backward", "call", "inputs", "numbers", "options", "outputs", "parameter", "ran", "seed",
        "serial", "weight_gradient_bytes",
    )  # fmt: skip

    def __init__(
        self,
        call: Call,
        inputs: list[Any],
        numbers: tuple[Any, ...],
        options: Options,
        backward: bool,
        seed: int,
        weight_gradient_bytes: int,
        parameter: int,
    ) -> None:
        self.call, self.numbers, self.options, self.backward, self.seed = call, numbers, options, backward, seed
        self.inputs = inputs  # for each read, a Value or the snapshot of a real tensor
        self.outputs: list[weakref.ref[Value]] = []
        self.serial = next(_serial)
        self.weight_gradient_bytes = weight_gradient_bytes
        self.parameter = parameter  # the id of one, by which an error finds the layer
        self.ran = False
        reference = weakref.ref(self)
        for value in inputs:
            if type(value) is Value:
                value.users.append(reference)

    def make(self, made_from_constants: bool) -> list[Value]:
        values = []
        for made in self.call.made:
            values.append(value := Value(made.layout, self, made_from_constants))
            self.outputs.append(weakref.ref(value))
        return values


def made_by(bindings: Iterable[Binding]) -> list[Value]:
    return [value for binding in bindings for reference in binding.outputs if (value := reference()) is not None]


def ancestors(values: Iterable[Value], ends: Iterable[Binding] = (), *, through_stored: bool = False) -> list[Binding]:
    """`ends`, and the calls that it would take to make their inputs and `values`, in the order of the program."""
    found = set(ends)
    waiting = [*values, *[value for binding in found for value in binding.inputs]]
    for value in waiting:
        if type(value) is not Value or (maker := value.maker) is None or maker in found:
            continue
        if through_stored or not (value.stored or value.offloaded):
            found.add(maker)
            waiting += maker.inputs
    return sorted(found, key=attrgetter("serial"))


def spread_loss(values: Iterable[Value]) -> None:
    """After a failure: those of `values` that would need a lost one are lost too."""
    for binding in ancestors(values, through_stored=True):
        if any(type(value) is Value and value.lost for value in binding.inputs):
            for value in made_by([binding]):
                value.maker = None
