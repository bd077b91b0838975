"""A captured forward pass: ATen operators on immutable values, with the shapes of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.tracker import Tracker
from wholebatch._errors import WholebatchError


class Split(NamedTuple):
    """Where a tensor keeps its samples: along `axis`, read as (outer, batch, inner).

    Frames folded into the batch axis make `inner`; time-major folding, or batches joined end to end, make `outer`.
    """

    axis: int
    outer: int = 1


class PerSample(NamedTuple):
    """A size argument that is proportional to the number of samples."""

    size: int


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    op: Op | None = None  # None for a tensor that comes from outside
    batched: bool = False  # it depends on the batch
    differentiable: bool = False
    split: Split | None = None  # None if it is only ever computed whole
    whole: Value | None = None  # what it is sliced from, if it is not computed piece by piece
    order: list[int] | None = None  # for an output: its axes in memory, outermost first

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Site(NamedTuple):
    """One call of a BatchNorm layer that normalises by batch statistics."""

    layer: Any
    tracker: Tracker
    eps: float
    records: bool


@dataclass(eq=False, slots=True)
class Op:
    name: str  # without the underscore of an in-place form
    target: Callable[..., Any]
    arguments: dict[str, Any]
    place: str
    outputs: list[Value] = field(default_factory=list)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    grad: bool = True  # autograd was on
    random: bool = False
    pointwise: bool = False
    writes: bool = False  # the target overwrites its first argument, so it must be given a copy or the only use
    aliases: bool = False  # the result may share its first argument's memory
    site: Site | None = None

    def inputs(self) -> Iterator[Value]:
        for argument in self.arguments.values():
            for item in argument if isinstance(argument, list) else (argument,):
                if isinstance(item, Value):
                    yield item

    def bind(self, tensors: Mapping[Value, Tensor], samples: int) -> dict[str, Any]:
        return {key: _fill(argument, tensors, samples) for key, argument in self.arguments.items()}

    def run(self, tensors: dict[Value, Tensor], samples: int = 0, *, in_place: bool = False) -> None:
        """Adds this operator's results to `tensors`."""
        arguments = self.bind(tensors, samples)
        if self.writes and not in_place:
            first = next(iter(arguments))
            arguments[first] = arguments[first].clone()
        if self.grad or not torch.is_grad_enabled():
            results = tensors_in(self.target(**arguments))
        else:
            with torch.no_grad():
                results = [result.detach() for result in tensors_in(self.target(**arguments))]
        tensors.update(zip(self.outputs, results, strict=True))


def _fill(item: Any, tensors: Mapping[Value, Tensor], samples: int) -> Any:
    kind = type(item)
    if kind is Value:
        return tensors[item]
    if kind is list:
        return [_fill(part, tensors, samples) for part in item]
    return item.size * samples if kind is PerSample else item


def tensors_in(result: Any) -> list[Tensor]:
    return [item for item in (result if isinstance(result, tuple | list) else (result,)) if isinstance(item, Tensor)]


def needed_for(values: Iterable[Value], ops: list[Op], known: Callable[[Value], bool] = lambda _: False) -> list[Op]:
    """Those of `ops` that it takes to compute `values`, given the `known` ones, in order."""
    found, waiting = set(), list(values)
    while waiting:
        value = waiting.pop()
        if value.op is not None and value.op not in found and not known(value):
            found.add(value.op)
            waiting += value.op.inputs()
    return [op for op in ops if op in found]


@dataclass
class Graph:
    ops: list[Op]
    inputs: list[Value]  # one for each distinct tensor argument
    constants: dict[Value, Tensor]  # parameters, buffers and any other tensors that the model holds
    outputs: list[Value]
    reusable: bool  # false if the same arguments might give another graph next time


def module_name(path: str, module: nn.Module) -> str:
    return f"{f'layer {path!r}' if path else 'the model'} ({type(module).__name__})"


def refusal(place: str, what: str, remedy: str) -> WholebatchError:
    return WholebatchError(f"Exact cannot reproduce {place}: {what}. {remedy}.")
