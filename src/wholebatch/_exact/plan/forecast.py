"""Guesses the backward pass of a forward that must run before it is recorded.

What forward keeps depends on when backward will need it, and on how much room the gradients will take meanwhile. Both
follow well enough from the forward: its mirror image, in which each node reads the values that autograd has saved. The
guess is planned together with the forward, and only the forward is run. A wrong guess costs time, never a wrong number.
"""

from __future__ import annotations

from wholebatch._exact.graph.cache import kept_with_its_graph
from wholebatch._exact.graph.calls import BLIND, JOIN, MOMENTS, NORMALISE, PASSES, RESULT, Cost
from wholebatch._exact.graph.nodes import Graph, Node, Slot

_LOSS = 4  # a loss on a whole result holds up to this many more of its size: two that it saves, and their gradients


@kept_with_its_graph
def with_future(graph: Graph, reserve: int, lasting: int, backward: bool) -> Graph:
    """`graph`, a pause in which Python takes `reserve` bytes, and a backward that holds `lasting` throughout."""
    return graph.changed(*_Mirror(graph).build(reserve, lasting, backward))


class _Mirror:
    def __init__(self, graph: Graph) -> None:
        self._real, self._nodes, self._slots = graph.nodes, list(graph.nodes), list(graph.slots)
        self._gradients: dict[int, int] = {}
        self._made: set[int] = set()  # the values that need a gradient

    def build(self, reserve: int, lasting: int, backward: bool) -> tuple[list[Node], list[Slot]]:
        awaiting = self._awaiting() if backward else []
        joined = sum(self._slots[node.outputs[0]].nbytes for node in awaiting if node.role == JOIN)
        # The gradient of a whole result is whole, and stays for as long as it may be needed for a recomputation.
        whole = self._slot(Slot(joined + lasting * bool(awaiting), False, True))
        pause = Cost(fixed=max(reserve - joined, (_LOSS - 1) * joined))
        self._nodes.append(Node((), (whole,), 0, 0, True, True, False, False, pause))
        places = {id(node): index for index, node in enumerate(self._real)}
        for node in reversed(awaiting):
            self._mirror(node._replace(mirrors=places[id(node)]))
        return self._nodes, self._slots

    def _is_saved(self, value: int) -> bool:
        return self._slots[value].split and self._slots[value].outlives

    def _awaiting(self) -> list[Node]:
        """The forward nodes from the first that has saved something. Once backward has begun, only up to the last."""
        found, reached = [], self._made
        for node in self._real:
            touched = node.inputs + node.outputs
            if not node.backward and any(self._is_saved(value) or value in reached for value in touched):
                found.append(node)
                reached.update(node.outputs)
        if not any(node.backward for node in self._real):
            return found
        left, wanted = [], set[int]()
        for node in reversed(found):
            if any(self._is_saved(value) or value in wanted for value in node.outputs):
                left.append(node)
                wanted.update(node.inputs)
        return left[::-1]

    def _slot(self, slot: Slot) -> int:
        self._slots.append(slot)
        return len(self._slots) - 1

    def _like(self, value: int) -> int:
        slot = self._slots[value]
        return self._slot(Slot(slot.nbytes, slot.split, False, interleaved=slot.interleaved))

    def _add(self, like: Node, inputs: list[int], outputs: list[int], cost: Cost | None = None) -> None:
        traffic = sum(self._slots[value].nbytes for value in (*inputs, *outputs))
        cost = (cost or Cost())._replace(traffic=traffic)
        batch, cheap = like.batch, not cost.flops
        halos = tuple(
            (value, *halo[1:]) for halo in like.halos[:1] for value in inputs if cost.shared or cost.workspace
        )
        traits = batch, like.microbatch, cheap, True, False, False, cost
        self._nodes.append(
            Node(
                tuple(inputs),
                tuple(outputs),
                *traits,
                mirrors=like.mirrors,
                tiled=like.tiled and batch > 0,
                halos=halos,
            )
        )

    def _send(self, like: Node, value: int, gradient: int) -> None:
        if value in self._gradients:
            self._add(like, [self._gradients[value], gradient], [gradient := self._like(value)])
        self._gradients[value] = gradient

    def _mirror(self, node: Node) -> None:
        slots, gradients = self._slots, self._gradients
        inputs = [value for value in dict.fromkeys(node.inputs) if value in self._made]
        given = [gradients[value] for value in node.outputs if value in gradients]
        if node.role == MOMENTS or not node.outputs or not (node.batch or given):
            return
        if node.role == NORMALISE:
            given = given or self._seed(node)
            x = [value for value in node.inputs if slots[value].split]
            self._add(node, given + x, [sums := self._slot(Slot(0, False, False))])
            for value in set(x) & self._made:
                self._add(node, [*given, *x, sums], [gradient := self._like(value)])
                self._send(node, value, gradient)
            return
        if node.role == PASSES and node.batch:
            given = given or self._seed(node)
            alike = [v for v in inputs if slots[v].split and slots[v].nbytes == slots[node.outputs[0]].nbytes]
            for value in alike:
                self._send(node, value, given[0])
            inputs = [value for value in inputs if value not in alike]
        read = {JOIN: (), PASSES: (), BLIND: (), RESULT: node.outputs}.get(node.role, node.inputs + node.outputs[1:])
        made = [self._like(value) for value in inputs]
        weights = (
            [self._slot(Slot(node.weight_gradient_bytes, False, True, gradient=True))]
            if node.weight_gradient_bytes and node.batch
            else []
        )
        if made or weights:
            cost = node.cost
            cost = cost._replace(
                flops=cost.flops * (bool(made) + bool(weights)),
                workspace=2 * cost.workspace,
                fixed=2 * cost.fixed,
                parts=node.weight_gradient_bytes,
                tiled=cost.tiled and (2 * cost.tiled[0], 2 * cost.tiled[1]),
                shared=2 * cost.shared,
            )
            given = given or (self._seed(node) if slots[node.outputs[0]].split else [])
            self._add(node, given + [value for value in read if self._is_saved(value)], made + weights, cost)
        for value, gradient in zip(inputs, made, strict=True):
            self._send(node if slots[value].split else node._replace(batch=0), value, gradient)

    def _seed(self, node: Node) -> list[int]:
        """The gradient of a value whose readers are yet to come."""
        self._add(node, [], [gradient := self._like(node.outputs[0])])
        return [gradient]
