"""Finds the runs of pointwise operators in a sweep, and has one kernel made for each.

Between two convolutions, ResNet normalises, adds and clamps, and its backward masks, adds and sums. Each of those alone
is a pass over memory and a launch. Together they are one pass, and what lies between them is never written.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import Region, Sizes
from wholebatch._exact.graph.nodes import Graph, Node
from wholebatch._exact.lower.operands import call_of, is_part, whole
from wholebatch._exact.lower.pointwise import ABSENT, REORDERED, Input, Pointwise, pointwise_of
from wholebatch._exact.lower.program import Number, Whole
from wholebatch._exact.plan.plans import Sweep
from wholebatch._kernels import fusers
from wholebatch._kernels.formula import ACTIVATION, GATE, NUMBER, SUMS, Formula, Term

_LONGEST = 10  # operators in a run. Longer ones would want more registers than a thread has, and seldom repeat


Regions = Callable[[int], tuple[Region | None, ...]]  # that a node computes


class Group(NamedTuple):
    nodes: tuple[int, ...]
    compiled: Any
    shape: Sizes
    axis: int  # which the micro-batches cut
    operands: tuple[tuple[int, int, bool], ...]  # for each micro-batch: a node, its read, and whether that is a gate
    constants: tuple[Whole | Number | float, ...]
    stored: tuple[int, ...]  # the nodes whose results are written


class Fuser:
    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._forms: dict[Call | None, Pointwise | None] = {None: None}

    def _pointwise(self, index: int) -> Any:
        call = self._nodes[index].call
        if call is not None and call not in self._forms:
            form, backend = pointwise_of(call), fusers.on(call.made[0].layout.device)
            self._forms[call] = form if form and backend and form.name in backend.names else None
        return self._forms[call]

    def fuse(self, sweep: Sweep, copied: Collection[int], regions: Regions) -> Iterator[int | Group]:
        """The sweep's nodes, with groups in place of some. Loading a `copied` value takes room, so none is early."""
        run: list[int] = []
        self._regions = functools.cache(regions)
        seen: set[int] = set()
        for index in (index for index in sweep.nodes if any(self._regions(index))):  # no tile may want its result
            inputs, form = self._nodes[index].inputs, self._pointwise(index)
            if form is None or len(run) == _LONGEST or any(x in copied and x not in seen for x in inputs):
                yield from self._groups(run, sweep)
                run = []
            seen.update(inputs)
            if form is None:
                yield index
            else:
                run.append(index)
        yield from self._groups(run, sweep)

    def _groups(self, run: list[int], sweep: Sweep) -> Iterator[int | Group]:
        """Nodes go together if they share an activation. No open group depends on another, so any order will do."""
        groups: list[list[int]] = []
        for index in run:
            node, form = self._nodes[index], self._pointwise(index)
            shared = {node.reads[read] for kind, read in form.inputs if kind in (ACTIVATION, REORDERED)} - {None}
            viewed = {node.reads[read] for kind, read in form.inputs if kind == GATE}
            linked = [group for group in groups if any(shared & _touched(self._nodes[i]) for i in group)]
            neighbours = [self._pointwise(i) for group in linked for i in group]
            differs = any(x[1:3] != form[1:3] or x.planar not in (None, form.planar) for x in neighbours)
            differs = differs or any(self._regions(i) != self._regions(index) for group in linked for i in group)
            if differs or any(viewed.intersection(self._nodes[i].outputs) for group in groups for i in group):
                yield from (item for group in groups for item in self._longest(group, sweep))
                groups = linked = []
            groups = [group for group in groups if group not in linked]
            groups.append(sorted((i for group in [*linked, [index]] for i in group), key=run.index))
        yield from (item for group in groups for item in self._longest(group, sweep))

    def _longest(self, nodes: Sequence[int], sweep: Sweep) -> Iterator[int | Group]:
        """A back end may take only some formulas. Alone, an operator of PyTorch's is as good as a kernel of ours."""
        while nodes:
            least = 1 if call_of(self._nodes[nodes[0]]).name.startswith("batch_norm_") else 2
            groups = (self._group(nodes[:length], sweep) for length in range(len(nodes), least - 1, -1))
            group = next(filter(None, groups), None)
            yield group or nodes[0]
            nodes = nodes[len(group.nodes) if group else 1 :]

    def _group(self, indices: Sequence[int], sweep: Sweep) -> Group | None:
        needed = (
            {x for i in sweep.nodes if i not in indices for x in self._nodes[i].inputs} | sweep.stores | sweep.offloads
        )
        draft, forms = _Draft(), [self._pointwise(index) for index in indices]
        if not all(draft.add(index, self._nodes[index], form) for index, form in zip(indices, forms, strict=True)):
            return None
        stored = tuple(index for index in draft.results if self._nodes[index].made[0] in needed)
        orders = {form.planar for form in forms} - {None} | {self._pointwise(index).made_planar for index in stored}
        backend, whole_shape = (
            fusers.on(device := call_of(self._nodes[indices[0]]).made[0].layout.device),
            forms[0].shape,
        )
        if backend is None or len(orders) != 1 or not (stored or draft.sums):
            return None
        formula = Formula(tuple(draft.terms), tuple(map(draft.results.__getitem__, stored)), tuple(draft.sums))
        axis, shape = forms[0].axis, list(whole_shape)
        shape[axis] = max(shape[axis] * (x.stop - x.start) // x.batch for x in self._regions(indices[0]) if x)
        if (compiled := backend.prepare(formula, tuple(shape), bool(orders.pop()), device, axis)) is None:
            return None
        return Group(tuple(indices), compiled, whole_shape, axis, tuple(draft.operands), tuple(draft.constants), stored)


def _touched(node: Node) -> set[int]:
    return {*node.inputs, *node.outputs}


class _Draft:
    """A formula that is being written, and where each thing that it is given comes from."""

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self.sums: list[Term] = []
        self.results: dict[int, int] = {}  # the term of each node that is no sum
        self.operands: list[tuple[int, int, bool]] = []
        self.constants: list[Whole | Number | float] = []
        self._known: dict[int | None, int] = {}  # the term of each activation, by its slot

    def add(self, index: int, node: Node, form: Pointwise) -> bool:
        """False if it would have to read an activation in the other layout."""
        if any(kind == REORDERED and node.reads[read] not in self._known for kind, read in form.inputs):
            return False
        inputs = tuple(self._input(index, node, given) for given in form.inputs)
        if form.name in SUMS:
            self.sums.append(Term(form.name, inputs))
            return True
        self.results[index] = len(self.terms)
        if node.made[0] is not None:
            self._known[node.made[0]] = len(self.terms)
        self.terms.append(Term(form.name, inputs, call_of(node).made[0].layout.view.dtype))
        return True

    def _input(self, index: int, node: Node, given: Input) -> int | None:
        (kind, source), call = given, call_of(node)
        if kind == ABSENT:
            return None
        if kind in (ACTIVATION, REORDERED) and node.reads[source] in self._known:
            return self._known[node.reads[source]]
        if kind == NUMBER:
            self.constants.append(Number(index, call.numbers.index(source)) if type(source) is str else source)
        elif kind in (ACTIVATION, GATE):
            self.operands.append((index, source, kind == GATE))
        else:
            self.constants.append(whole(index, node, source))
        if kind == ACTIVATION and is_part(call.reads[source]):
            self._known[node.reads[source]] = len(self.terms)
        self.terms.append(Term(kind) if kind == NUMBER else Term(kind, (), call.reads[source].view.dtype))
        return len(self.terms) - 1
