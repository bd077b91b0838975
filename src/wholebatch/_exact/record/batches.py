"""Starts splitting before the first layer, where a model casts, normalises, resizes or pads a large batch.

No layer has shown yet which axis holds the samples. So this is done only for the model's own arguments, and only where
a whole result would take a good part of the budget.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from wholebatch._exact.graph.layout import Split
from wholebatch._exact.record import images, starts
from wholebatch._exact.record.cursor import tensors_by_position
from wholebatch._exact.record.lazy import tensors_in
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.rules import making
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import storage

_FEWEST = 5  # samples. Fewer may need tiles, or be an image's channels
_OF_THE_BUDGET = 1 / 16
_FOR_A_SHARE = 2**20  # bytes. What a share comes to is not yet known
_FLOAT = 4  # bytes, which is what most results take


def among(recorder: Recording, operator: Operator, tensors: list[Tensor]) -> Tensor | None:
    """The batch to start at, if the operator reads one. This is asked of all that run whole, so it is quick."""
    scope, budget = recorder.scope, recorder.scope.options.budget
    if budget is None or operator.rule is None or operator.random or operator.written or operator.is_view:
        return None
    for x in tensors:
        if type(x) is not Tensor or not storage.is_strided(x) or x.dim() < 2 or len(x) < _FEWEST:
            continue
        nbytes = max(x.itemsize, _FLOAT) * x.numel()
        if nbytes < starts.SMALL or (recorder.pending.deferring and len(x) not in scope.batches):
            continue
        limit = budget.nbytes or (scope.ledger.allowance.limit(0) if scope.ledger.is_open else 0)
        is_large = nbytes >= (_FOR_A_SHARE if budget.share else _OF_THE_BUDGET * limit)
        if is_large and operator.name not in making.NAMES and _is_an_argument(x, scope):
            return x
    return None


def _is_an_argument(x: Tensor, scope: Scope) -> bool:
    """Or a view of one, with as many samples as the first. A mask for all pairs of tokens has not."""
    found = scope.arguments()
    if not found or len(found[0]) != len(x) or x.stride(0) != max(x.stride()):
        return False
    if found[0].dim() == 3 and any(getattr(layer, "batch_first", None) is False for layer in scope.members()):
        return False
    return any(storage.storage_of(y) is storage.storage_of(x) and len(y) == len(x) for y in found)


def start_at(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Start | None:
    scope, x = recorder.scope, among(recorder, operator, tensors_in(arguments.values()))
    if x is None or scope.grain != 1 or _is_smaller_whole(x, arguments.get("dtype")):
        return None
    position = next((at for at, y in (tensors_by_position(arguments) or {}).items() if y is x), None)
    memory, modules = storage.storage_of(x), scope.members()
    if position is None:
        return None
    if recorder.pending.deferring and recorder.batch() is memory:  # which is no new call of the model
        return Start(position, len(x))
    if (first := images.first_convolution(modules, x)) is not None and images.needs_tiles(scope, x, first, x.dtype):
        return None
    start, recorder.batch = recorder.start_at_layer("self", x), weakref.ref(memory)
    return start._replace(position=position) if start and start.split == Split(0) else None


def _is_smaller_whole(x: Tensor, dtype: Any) -> bool:
    """If it would have to be copied for its snapshot, and is being cast down."""
    is_cast_down = dtype is not None and dtype.itemsize < x.itemsize
    return is_cast_down and (storage.has_other_views(x) or storage.lazy_copy(x) is None)
