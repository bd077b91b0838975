"""Message passing: rows are gathered from a graph's nodes for each of its edges, and added back into them.

Both mix the nodes, so those are whole. But there are many more edges, and each is a sample: a micro-batch of them
gathers its own rows, and what it adds back is one part of a sum.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.record import starts
from wholebatch._exact.record.lazy import is_split, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.scope import running_module
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._exact.rules.step import batch_first

_MORE = 2  # edges for each node, from which it pays
_aten = torch.ops.aten


def _rows(arguments: dict[str, Any]) -> Tensor | None:
    """The index, if it picks along the first axis alone."""
    indices = arguments.get("indices", [arguments.get("index")])
    index = indices[0] if len(indices) == 1 and arguments.get("dim", 0) in (0, -arguments["self"].dim()) else None
    usual = isinstance(index, Tensor) and index.dtype is torch.long and index.device == arguments["self"].device
    return index if usual and index.dim() and arguments["self"].dim() > 1 else None  # type: ignore[union-attr]


def _gather(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    x, index, scope = arguments["self"], _rows(arguments), recorder.scope
    if (
        index is None
        or (index.dim() > 1 and operator.name != "gather")
        or mark_of(index) is not None
        or len(index) < _MORE * len(x)
        or not len(x)
    ):
        return NotImplemented
    ours = recorder.is_the_models() or (scope.ledger.is_open and scope.owns(running_module()))
    if scope.options.budget is None or scope.unsplit or not (ours and starts.is_allowed(x.device)):
        return NotImplemented
    is_a_table = mark_of(x) is None and operator.name != "gather"
    if is_a_table and recorder.pending.deferring and starts.looks_up_positions(x, index, scope):
        return NotImplemented
    recorder.pending.read([x], f"`{operator.name}` gathers from all of it")
    scope.note_batch(len(index))
    position = ("indices", 0) if "indices" in arguments else ("index", None)
    return recorder.defer(operator, arguments, Start(position, len(index)))


def _added_up(source: Tensor, index: Tensor, rows: int, name: str) -> Tensor:
    """By the caller's own kernel, which says what is wrong with an index, and may take negative ones."""
    total = source.new_zeros(rows, *source.shape[index.dim() if name == "index_put" else 1 :])
    if name == "index_put":
        return total.index_put_((index,), source, accumulate=True)
    return total.index_add_(0, index, source) if name == "index_add" else total.scatter_add_(0, index, source)


def _summed(step: rules.Step) -> Summed:
    batch_first(step)
    return Summed()


_ADDED_UP = Operator("messages_added_up", _added_up, _added_up, _summed, (), has_flags=True)


def _scatter(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    x, index = arguments["self"], _rows(arguments)
    source: Any = arguments.get("source", arguments.get("src", arguments.get("values")))
    adds = arguments.get("alpha", 1) == 1 and arguments.get("accumulate", operator.name != "index_put")
    if index is None or not (adds and "out" not in arguments and is_split(mark_of(source))):
        return NotImplemented
    axes = index.dim() if operator.name == "index_put" else 1
    spans = source.shape if operator.name == "scatter_add" else source.shape[:axes]
    alike = index.shape == spans and (source.shape[axes:], source.dtype) == (x.shape[1:], x.dtype)
    pays = spans[:axes].numel() >= _MORE * len(x) and recorder.scope.options.budget is not None
    if not (alike and x.is_floating_point() and pays):
        return NotImplemented
    given = {"source": source, "index": index, "rows": len(x), "name": operator.name}
    total = recorder.defer(_ADDED_UP, given)
    if total is NotImplemented:
        return total
    return recorder.call(_ADD_IN_PLACE if operator.written else _ADD, {"self": x, "other": total})


_ADD, _ADD_IN_PLACE = map(known_operator, (_aten.add.Tensor, _aten.add_.Tensor))
EXPANSIONS = {
    **dict.fromkeys(("index", "index_select", "gather"), _gather),
    **dict.fromkeys(("index_add", "scatter_add", "index_put"), _scatter),
}
