"""What `Report.plot` shows, as numbers: each sweep's memory and work, and what became of each layer's results."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from wholebatch._exact.graph.calls import JOIN
from wholebatch._exact.plan.timeline import GPU
from wholebatch._exact.run.summary import Computation, Summary

KEPT, RECOMPUTED, SPILLED, WHOLE = FATES = "kept", "recomputed", "spilled", "whole"


class Span(NamedTuple):
    """One sweep."""

    seconds: float  # from its arithmetic and its traffic, so good only for proportions
    repeated: float  # of those
    nbytes: int
    backward: bool


class Picture(NamedTuple):
    spans: list[Span]
    layers: dict[str, Counter[str]]  # in the order of the forward: bytes, for each of the FATES
    budget: int | None
    peak: int
    unsplit: int


def picture_of(summary: Summary, names: Mapping[int, str], budget: int | None) -> Picture:
    """`names` are the layers', by the ids of their parameters."""
    spans: list[Span] = []
    layers: dict[str, Counter[str]] = defaultdict(Counter)
    for computation in summary.computations:
        _add(computation, names, spans, layers)
    for whole in summary.whole:
        layers[whole.layer][WHOLE] += whole.bytes
    return Picture(spans, dict(layers), budget, summary.peak_bytes, summary.unsplit_bytes)


def _layers(computation: Computation, names: Mapping[int, str]) -> dict[int, str]:
    """For each value. One that no layer with parameters has made belongs to the layer of its input."""
    found: dict[int, str] = {}
    for node, parameter in zip(computation.program.graph.nodes, computation.parameters, strict=False):
        name = names.get(parameter, next((found[value] for value in node.inputs if value in found), None))
        found.update(dict.fromkeys(node.outputs, name) if name is not None else {})
    return found


def _add(
    computation: Computation, names: Mapping[int, str], spans: list[Span], layers: dict[str, Counter[str]]
) -> None:
    graph, owners = computation.program.plan.graph, _layers(computation, names)
    ran = {index for index, node in enumerate(graph.nodes) if node.repeated}
    fates: dict[int, str] = {}
    for sweep in computation.program.plan.sweeps:
        nodes = [(index in ran, graph.nodes[index]) for index in sweep.nodes if graph.nodes[index].role != JOIN]
        seconds = [(again, max(x.cost.flops / GPU.flops, x.cost.traffic / GPU.memory)) for again, x in nodes]
        if sweep.batch:
            total, repeated = sum(each for _, each in seconds), sum(each for again, each in seconds if again)
            spans.append(Span(total, repeated, computation.beside + sweep.peak, any(x.backward for _, x in nodes)))
        ran.update(sweep.nodes)
        fates |= {value: KEPT for value in sweep.stores if value not in fates}
        fates |= {value: RECOMPUTED for again, node in nodes if again for value in node.outputs}
        fates |= dict.fromkeys(sweep.offloads, SPILLED)
    for value in (value for node in computation.program.graph.nodes if not node.backward for value in node.outputs):
        if value in owners and graph.slots[value].split:
            layers[owners[value]].update({fates[value]: graph.slots[value].nbytes} if value in fates else {})
