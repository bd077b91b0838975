"""An operator at given shapes: what it reads and makes, where the samples lie in each, and what it costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from wholebatch._exact.graph.layout import Layout, Split, View

Position = tuple[str, int | None]  # an argument, and an index if it is a list

# A role says what an operator's backward reads. With no role, that is its saved inputs and its results but the first.
JOIN = "join"  # makes a value whole
PASSES = "passes"  # nothing: it hands its gradient on as it is
BLIND = "blind"  # nothing
RESULT = "result"  # its result alone
MOMENTS, NORMALISE = "moments", "normalise"  # BatchNorm's two passes


class Summed(NamedTuple):
    """A result that is combined over the micro-batches: by "add", "mean", "max", "min", or as BatchNorm "moments"."""

    how: str = "add"


class PerSample(NamedTuple):
    """An argument that is proportional to the number of samples in the micro-batch."""

    size: float


class Read(NamedTuple):
    """How an operator takes one tensor argument."""

    position: Position
    view: View  # as the caller gave it
    device: torch.device
    layout: Layout | None  # of the memory that it views, if that is yet to be computed. None for a real tensor
    split: Split | None  # None if every micro-batch takes all of it
    written: bool


class Made(NamedTuple):
    """One value that an operator makes."""

    layout: Layout
    placement: Split | Summed | None  # None if the operator runs whole
    result: int | None  # its index among the operator's results, or
    read: int | None = None  # that of the argument that is overwritten


class Cost(NamedTuple):
    """What an operator takes, for the whole batch. All but the first two are in bytes."""

    flops: int = 0
    flops_again: int = 0  # when it is recomputed, which leaves out its sums
    traffic: int = 0  # read and written a micro-batch at a time
    shared: int = 0  # read or written anew for each micro-batch, as weights are
    workspace: int = 0  # held while it runs, in proportion to the micro-batch
    fixed: int = 0  # the same, whatever the micro-batch
    parts: int = 0  # and this too unless the batch is whole: its part of each sum
    alone: int = 0  # and this too for a micro-batch of 1, which may take another kernel
    spare: int = 0  # room to leave for a library that chooses its own workspace, in proportion to the micro-batch


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """It serves every call of the operator with the same shapes, whatever the numbers. Equal calls are one object."""

    name: str
    target: Callable[..., Any]
    arguments: Mapping[str, Any]  # with None in place of each tensor and each of `numbers`
    defaults: Mapping[str, Any]
    numbers: tuple[str, ...]  # arguments that may differ at every step, such as a slope or a rate
    examples: tuple[Any, ...]  # values that those have had, for a trial
    changes: tuple[tuple[Position, Any], ...]  # to the arguments, for a micro-batch
    flags: tuple[Any, ...]  # the switches that it was called under, such as TF32
    batch: int  # 0 if it runs whole, once its inputs exist
    grain: int  # the most samples that share a seed, if it is random
    reads: tuple[Read, ...]
    made: tuple[Made, ...]
    results: tuple[Any, ...]  # what the caller gets: an index into `made`, a Position, a Layout of zeros or (constant,)
    is_tuple: bool
    blank: bool  # the target fills `self`, a new tensor in the result's layout
    finish: Callable[..., Any] | None  # turns the combined sums into the results
    cheap: bool  # it costs about as much as reading its input
    random: bool
    sums: bool
    ordered: bool  # it talks to other ranks, which expect such operators in the order of the program
    cost: Cost
    role: str
