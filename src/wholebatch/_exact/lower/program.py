"""The code that a plan is lowered to. It refers to values by their slots, so it serves every step of its graph.

One sweep of conv, BatchNorm, ReLU, conv, BatchNorm is these lines, which run once for each micro-batch:

    Load   3             the first convolution's output, which was stored
    Fused  3 -> 6        normalise and ReLU in one kernel                    free 3
    Run    6 -> 7        the second convolution                              keep 7, free 6
    Fused  7 -> sum 8    its moments                                         free 7
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import Layout, Region, Sizes, Split, View
from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.plan.plans import Plan, Sweep


class Part(NamedTuple):
    """An operand that is the micro-batch of a split value."""

    slot: int
    view: View | None  # None if it is held in that view already


class Whole(NamedTuple):
    """An operand that exists whole: a value, or with no `slot` the real tensor that a node was given."""

    slot: int | None
    node: int
    read: int
    view: View | None
    split: Split | None  # where the micro-batch is to be sliced out of it
    region: Region | None = None  # if that is not the node's own


class Number(NamedTuple):
    """An operand that is one of the numbers that a node was given."""

    node: int
    which: int


class Result(NamedTuple):
    slot: int | None  # None if nobody wants it
    layout: Layout
    view: View  # of the micro-batch
    which: int = 0  # among the operator's results


class Overwrite(NamedTuple):
    """An argument that is written in place, and so is a result too."""

    place: int
    source: Part | Whole
    slot: int | None
    copies: bool  # something else needs it as it was


class Load(NamedTuple):
    slot: int
    view: View | None
    fetches: bool  # from where it was offloaded to
    last: bool
    region: Region | None = None  # of a tile, with its halo
    spent: int = 0  # the first of its rows that a later tile will load


class At(NamedTuple):
    """In a tile, the lines that follow compute these rows."""

    region: Region


class Crop(NamedTuple):
    """Takes some of the rows that a tile holds: into a slot of their own, or with None to be stored or offloaded."""

    slot: int
    into: int | None
    layout: Layout
    held: Region
    wanted: Region


class Run(NamedTuple):
    """One of PyTorch's operators, or one of BatchNorm's passes."""

    node: int
    call: Call
    samples: int
    function: Callable[..., Any]  # takes `arguments` by position
    arguments: tuple[Any, ...]
    operands: tuple[tuple[int, Part | Whole | Number], ...]  # each with its place in `arguments`
    overwrites: tuple[Overwrite, ...]
    blank: tuple[int, Result] | None  # the place of a new tensor that the operator fills
    generator: int | None  # and that of its generator
    results: tuple[Result, ...]
    sums: tuple[tuple[int, int], ...]  # for each part of a sum: which of the sweep's sums, and which result
    tile: Region | None = None
    adds: bool = False  # it is a matrix product that its own kernel can add to the sum
    aligned: tuple[int, ...] = ()  # the places of operands that must be copied if they begin at an odd address
    packed: tuple[tuple[int, Sizes], ...] = ()  # of those that must have no gaps, with the order of their axes


class Draw(NamedTuple):
    """A random operator, run for each sample alone, so that it draws the same in whatever micro-batch."""

    each: Run
    inputs: tuple[tuple[int, Layout], ...]
    results: tuple[Result, ...]


class Total(NamedTuple):
    """The sums of one operator."""

    call: Call
    hows: tuple[str, ...]
    results: tuple[Result, ...]


class Kernel(NamedTuple):
    """A run of pointwise operators, as one kernel."""

    compiled: Any  # see `_kernels.formula` and `_kernels.row_formula`
    constants: tuple[Whole | Number | float, ...]
    totals: tuple[Total, ...]  # for each of its nodes that sums


class Fused(NamedTuple):
    kernel: int  # which of the sweep's
    shape: tuple[int, ...]
    operands: tuple[tuple[Part | Whole, bool], ...]  # each with whether it is a gate, to be expanded
    results: tuple[Result, ...]


class Rows(NamedTuple):
    """A row kernel. It has the offsets and strides in `sizes`, so its operands need no views."""

    kernel: int
    sizes: Any
    operands: tuple[Part | Whole, ...]
    results: tuple[Result, ...]


class Join(NamedTuple):
    """Makes a split value whole."""

    slot: int
    source: int  # which holds the micro-batch: the same, unless it had to be cropped
    layout: Layout
    takes: bool  # the micro-batch is the whole batch, and nothing else has it


Instruction = Load | Run | Draw | Fused | Rows | Join | At | Crop


class Line(NamedTuple):
    instruction: Instruction
    keeps: tuple[int, ...]  # what is then stored or offloaded
    frees: tuple[int, ...]
    last_node: int = -1  # that it needs the binding of


class Code(NamedTuple):
    sweep: Sweep
    bodies: Mapping[Region, tuple[Line, ...]]  # for each micro-batch. Those of one size share theirs, but tiles do not
    kernels: tuple[Kernel, ...]
    totals: tuple[Total, ...]  # those that no kernel takes
    nodes: tuple[int, ...]  # that have run when it ends
    wholes: tuple[int, ...]  # and the whole values that they have made
    halo_flops: int = 0

    @property
    def is_empty(self) -> bool:
        """As one is that would only cast sums, which are taken in 32 bits anyway."""
        return not (self.sweep.batch or any(self.bodies.values()))


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    plan: Plan
    layouts: tuple[Layout, ...]  # for each slot
    sweeps: tuple[Code, ...]
    gradients: tuple[int, ...]  # the slots of sums that get their memory before the first sweep

    @functools.cached_property
    def calls_cudnn(self) -> bool:
        """Or may, and so may take a workspace of any size."""
        return any(node.call and node.cost.flops and "mm" not in node.call.name for node in self.graph.nodes)

    @functools.cached_property
    def convolves(self) -> bool:
        """Trying a convolution makes cuDNN choose a kernel for that shape, which is slow, and lasts."""
        return any(node.call and "convolution" in node.call.name for node in self.graph.nodes)
