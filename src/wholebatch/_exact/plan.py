"""Cuts the body of a graph into stages at its BatchNorm sites, and decides what waits between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from wholebatch._exact import axes, rules
from wholebatch._exact.graph import Graph, Op, Value, needed_for

_MOST_REPEATED = 8  # cheap operators worth running again to save spilling a value


class Instruction(NamedTuple):
    op: Op
    in_place: bool  # it may overwrite its first argument
    loaded: bool  # its result is loaded rather than computed; only its gradient is wanted
    last_uses: list[Value]


@dataclass
class Program:
    """What to do with one piece in one stage."""

    instructions: list[Instruction]
    slices: list[Value]  # of inputs and other whole tensors
    loads: list[Value]
    wholes: list[Value]
    last_loads: set[Value] = field(default_factory=set)  # those that nothing loads after this program


@dataclass
class Stage:
    stores: list[Value]
    outputs: list[Value]
    sites: list[Op]  # those whose input this stage computes
    forward: Program
    backward: Program


class Plan:
    def __init__(self, graph: Graph, batch: int, *, in_one_piece: bool) -> None:
        self.graph, self.batch = graph, batch
        self.head, self._body, self.tail = axes.follow(graph, batch, in_one_piece=in_one_piece)
        wanted = [*graph.outputs, *(value for op in self.tail for value in op.inputs())]
        self.outputs = _distinct(value for value in wanted if value.split and value.whole is None)
        self.numbers = {op: number for number, op in enumerate(self._body) if op.random}

        # A value's stage is the largest number of sites on any path to it.
        self._stage: dict[Value, int] = {}
        for op in self._body:
            stage = max((self._stage.get(value, 0) for value in op.inputs()), default=0) + bool(op.site)
            self._stage.update(dict.fromkeys(op.outputs, stage))
        self._stored = self._choose_stored()
        self.stages = [self._build(index) for index in range(max(self._stage.values(), default=-1) + 1)]

        kept: set[Value] = set()
        for program in [*(stage.backward for stage in self.stages), *(stage.forward for stage in self.stages[::-1])]:
            program.last_loads = set(program.loads) - kept
            kept.update(program.loads)
        used = [
            value.whole or value for stage in self.stages for value in (*stage.forward.slices, *stage.forward.wholes)
        ]
        used += [value for op in self._body if op.site for value in op.inputs() if not value.split]
        self.sources = _distinct(used)

    def _choose_stored(self) -> dict[Value, None]:
        crossing = {
            value
            for op in self._body
            for value in op.inputs()
            if value in self._stage and self._stage[value] < self._stage[op.outputs[0]]
        }
        stored: dict[Value, None] = {}
        for value in (value for op in self._body for value in op.outputs if value in crossing):
            # DenseNet's joined features and U-Net's skips follow cheaply from what is stored anyway.
            steps = needed_for([value], self._body, stored.__contains__)
            sources = {source for op in steps for source in op.inputs() if source in stored or source.whole}
            cheap = len(steps) <= _MOST_REPEATED and all(map(_is_cheap, steps))
            if not cheap or sum(source.nbytes for source in sources) > value.nbytes:
                stored[value] = None
        return stored

    def _build(self, index: int) -> Stage:
        stores = [value for value in self._stored if self._stage[value] == index]
        outputs = [value for value in self.outputs if self._stage[value] == index]
        sites = [op for op in self._body if op.site and self._stage[op.outputs[0]] == index + 1]
        targets = [*stores, *outputs, *(op.arguments["x"] for op in sites)]
        seeds = [*(value for value in (*stores, *outputs) if value.differentiable)]
        seeds += [op.arguments["x"] for op in sites if op.arguments["x"].differentiable and op.grad]
        return Stage(stores, outputs, sites, self._program(index, targets, False), self._program(index, seeds, True))

    def _program(self, index: int, targets: list[Value], backward: bool) -> Program:
        def waiting(value: Value) -> bool:
            return value in self._stored and self._stage[value] < index

        ops = needed_for(targets, self._body, lambda value: waiting(value) or value not in self._stage)
        loaded = {op for op in ops if backward and op.name == "convolution" and op.outputs[0] in self._stored}
        uses = Counter([*targets, *(value for op in ops for value in op.inputs())])
        remaining, instructions = uses.copy(), []
        for op in ops:
            first = next(op.inputs(), None)
            own = (
                first is not None and first.op in ops and not (first.op.aliases or first.op in loaded or waiting(first))
            )
            remaining.subtract(op.inputs())
            done = _distinct(value for value in op.inputs() if not remaining[value])
            in_place = op.writes and own and first is not None and uses[first] == 1
            instructions.append(Instruction(op, in_place, op in loaded, done))
        return Program(
            instructions,
            slices=[value for value in uses if value.whole],
            loads=[*filter(waiting, uses), *(op.outputs[0] for op in ops if op in loaded)],
            wholes=[value for value in uses if not value.split],
        )


def _is_cheap(op: Op) -> bool:
    moves_data = op.aliases or op.name in ("cat", "zeros", "ones", "full", "empty")
    return bool(moves_data or op.site or rules.find(op) is rules.pointwise)


def _distinct(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))
