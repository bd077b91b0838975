"""Cuts finer than a sample what would take much of the budget for one: logits, an MLP's hidden layer, attention's
scores.

The product that makes them takes blocks of tokens, or heads. What follows it on (N, T, V) or (N, H, T, S) is given the
same numbers with the first two axes folded, so that such a block is a range of the first.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.layout import Split, blocks_of, split_of, view_of
from wholebatch._exact.record.lazy import batch_of, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules import pointwise
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator, operator_of
from wholebatch._torch import dispatch

_WIDER, _AS_LOGITS = 2, 8  # times its input. No MLP's hidden layer is as wide as the second
_LOGIT_BYTES = 14  # for each: itself in 16 bits, and in 32 its cast, its logarithm and their gradient
_BYTES = 24  # the same for the others, of which backward holds about six
_CROWDS = 0.5  # of the budget
_ALIKE = "_to_copy", "empty_like"
_CLONE = known_operator(torch.ops.aten.clone.default)


def _crowds(recorder: Recording, shape: tuple[int, ...], numel: int, x: Tensor, *, logits: bool = False) -> bool:
    """Whether a sample's `numel` values do. If so, all that end in that shape are cut, in this step."""
    ledger, budget = recorder.scope.ledger, recorder.scope.options.budget
    if budget is None or shape in ledger.finer or recorder.pending.backward():
        return budget is not None and shape in ledger.finer
    nbytes = numel * (_LOGIT_BYTES if logits else _BYTES) * max(x.itemsize // 4, 1)
    # Early in a forward, a share is of only what has been recorded so far. One that holds a sample unsplit is enough.
    is_roomy = not logits and budget.share * ledger.samples >= 1
    below = ledger.real.total() + nbytes / _CROWDS
    if crowds := not is_roomy and ledger.allowance.limit(ledger.unsplit_peak) <= below:
        ledger.finer[shape] = below
    return crowds


def _is_wide(arguments: dict[str, Any]) -> bool:
    weight: Tensor = arguments["mat2"]
    return weight.dim() == 2 and weight.shape[1] >= _WIDER * weight.shape[0]


def never_cuts(operator: Operator, arguments: dict[str, Any]) -> bool:
    """Whether it is a product that is left as it is, whatever the budget."""
    return operator.name in ("mm", "addmm") and not _is_wide(arguments)


def _by_tokens(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    key, scope = "self" if operator.name == "mm" else "mat1", recorder.scope
    x, weight = arguments[key], arguments["mat2"]
    if scope.options.budget is None or scope.grain not in (0, 1) or x.layout is not torch.strided or x.is_nested:
        return NotImplemented
    if (
        not _is_wide(arguments)
        or x.dim() != 2
        or x.stride(0) not in (0, x.shape[1])
        or any(batch_of(y) for y in arguments.values() if y is not x)
    ):
        return NotImplemented
    if not batch_of(x):  # it is the first layer
        start = recorder.start_at_layer(key, x)
        finer = start and start.split == Split(0) and _in_blocks(recorder, key, x, start.batch, weight)
        start = start._replace(batch=finer.batch) if start and finer else start
        return recorder.call(operator, arguments, start) if start else NotImplemented
    start = (
        x.is_contiguous() and mark_of(x).value.layout.outer == 1 and _in_blocks(recorder, key, x, batch_of(x), weight)
    )
    return recorder.defer(operator, arguments, start) if start else NotImplemented


def _in_blocks(recorder: Recording, key: str, x: Tensor, batch: int, weight: Tensor) -> Start | None:
    scope = recorder.scope
    (tokens, rest), width = divmod(len(x), batch if scope.grain else 1), weight.shape[1]
    if rest or scope.grain not in (0, 1) or (scope.grain and batch > scope.ledger.samples):
        return None
    crowds = _crowds(recorder, (width,), tokens * width, x, logits=width >= _AS_LOGITS * len(weight))
    # One sample's tokens are in blocks already, but its dropout must be told.
    return Start((key, None), batch * blocks_of(tokens), Split(0)) if crowds and scope.grain else None


def _by_heads(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """A product of matrices that makes scores, or reads them. Each head needs its whole sequence."""
    scope, keys = recorder.scope, ("self", "mat2") if operator.name == "bmm" else ("batch1", "batch2")
    left, right = map(arguments.__getitem__, keys)
    heads, samples = len(left) if left.dim() == right.dim() == 3 else 0, max(scope.ledger.samples, 1)
    if scope.grain not in (0, 1) or heads <= samples or heads % samples or not (batch_of(left) or batch_of(right)):
        return NotImplemented
    rows, columns, finer = left.shape[1], right.shape[2], scope.ledger.finer
    are_scores = rows * columns >= _WIDER * (rows + columns) * left.shape[2]
    makes = are_scores and _crowds(recorder, (rows, columns), heads // samples * rows * columns, left)
    reads = any(batch_of(x) == heads and {x.shape[1:], x.shape[:0:-1]} & finer.keys() for x in (left, right))
    if not (makes or reads):
        return NotImplemented
    given = {key: x if _has_heads_apart(x) else _rejoined(recorder, x) for key in keys for x in [arguments[key]]}
    y = recorder.defer(operator, arguments | given, Start((keys[0], None), heads))
    return y if y is NotImplemented or makes else _rejoined(recorder, y)


def _has_heads_apart(x: Tensor) -> bool:
    return not batch_of(x) or split_of(mark_of(x).value.layout, view_of(x), len(x)) == Split(0)


def _rejoined(recorder: Recording, x: Tensor) -> Tensor:
    """One sample goes between tokens and heads as a whole. Several are both their tokens' and their heads' already."""
    if recorder.scope.grain:
        return x
    y = recorder.defer(_CLONE, {"self": x, "memory_format": torch.contiguous_format}, Start(("self", None), 1))
    return x if y is NotImplemented else y


def is_cut(recorder: Recording, x: Any) -> bool:
    """Whether it is such a tensor, with its first two axes apart."""
    is_one = isinstance(x, Tensor) and x.shape[2:] in recorder.scope.ledger.finer and x.is_contiguous()
    return is_one and batch_of(x) > len(x) and mark_of(x).value.layout.outer == 1


def folded(recorder: Recording, x: Tensor) -> Tensor:
    return recorder.view(x, (-1, *x.shape[2:]))


def follow(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """The result of an operator that treats each token or head alone, or `NotImplemented`."""
    lead = next((x for x in arguments.values() if is_cut(recorder, x)), None)
    if lead is None or operator.random:
        return NotImplemented
    along = {}
    if operator.rule in (rules.along.scan, rules.along.reduce) and (axes := arguments.get("dim")) is not None:
        if axes not in (-1, lead.dim() - 1, [-1], [lead.dim() - 1]):
            return NotImplemented
        along = {"dim": -1 if isinstance(axes, int) else [-1]}
    elif not (operator.rule is pointwise or operator.name in _ALIKE):
        return NotImplemented
    if arguments.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    if any(not is_cut(recorder, arguments[key]) for key in operator.written):
        return NotImplemented
    if (given := all_folded(recorder, arguments, lead)) is None:
        return NotImplemented
    if (y := recorder.defer(operator, given | along)) is NotImplemented:
        return y
    if operator.written:
        return arguments[operator.written[0]]
    results = tuple(recorder.view(x, (*lead.shape[:2], *x.shape[1:])) for x in (y if isinstance(y, tuple) else (y,)))
    return results if isinstance(y, tuple) else results[0]


def all_folded(recorder: Recording, arguments: dict[str, Any], lead: Tensor) -> dict[str, Any] | None:
    given = {key: _fold(recorder, x, lead) for key, x in arguments.items() if isinstance(x, Tensor) and x.dim()}
    return None if any(x is None for x in given.values()) else arguments | given


def _fold(recorder: Recording, x: Tensor, lead: Tensor) -> Tensor | None:
    """An operand that is broadcast to `lead`, such as a mask. None if it can be read only by the sample."""
    missing = lead.dim() - x.dim()
    if missing < 0 or any(size not in (1, full) for size, full in zip(x.shape, lead.shape[missing:], strict=True)):
        return None
    if batch_of(x):
        has_its_rows = not missing and x.shape[:2] == lead.shape[:2] and x.stride(0) == x.shape[1] * x.stride(1) > 0
        return (
            folded(recorder, x)
            if has_its_rows or (x.shape == lead.shape and x.is_contiguous())
            else _made_again(recorder, x, lead)
        )
    if missing >= 2:
        return x
    # A view would not do even where there is one: a real tensor that has another is copied for its snapshot.
    rows = recorder.pending.again(
        dispatch.under, None, partial(torch.arange, len(lead) * lead.shape[1], device=x.device)
    )
    once = x
    if is_repeated := not x.stride(-1) and x.shape[-1] > 1:  # along the row, as the gradient of a sum is
        once = recorder.view(x, (*x.shape[:-1], 1), x.stride(), int(x.storage_offset()))
    given = {"self": once, "rows": rows, "axes": list(lead.shape[:2]), "missing": missing}
    if (y := recorder.defer(_SPREAD, given, Start(("rows", None), batch_of(lead)))) is NotImplemented:
        return None
    return recorder.view(y, (*y.shape[:-1], x.shape[-1]), (*y.stride()[:-1], 0)) if is_repeated else y


def _spread(self: Tensor, rows: Tensor, axes: list[int], missing: int) -> Tensor:
    """Those rows of what it would be, if it were broadcast to the first two `axes` and they were folded."""
    x = self[(None,) * missing]
    return x.expand(*axes, *x.shape[2:])[rows // axes[1], rows % axes[1]].contiguous()


_SPREAD = Operator("spread", _spread, _spread, lambda step: step.lead("rows"), (), cheap=True)


def _made_again(recorder: Recording, x: Tensor, lead: Tensor) -> Tensor | None:
    """A boolean mask has been turned into numbers, a sample at a time. That is done again, for each head."""
    value = mark_of(x).value
    if (maker := value.maker) is None or maker.call.name != "where" or view_of(x) != value.layout.view:
        return None
    operator = operator_of(maker.call.target)
    if operator is None or not all(isinstance(given, Tensor) for given in maker.inputs):
        return None
    arguments = {read.position[0]: given for read, given in zip(maker.call.reads, maker.inputs, strict=True)}
    if (given := all_folded(recorder, arguments, lead)) is None:
        return None
    y = recorder.defer(operator, given, Start(("condition", None), batch_of(lead)))
    return None if y is NotImplemented else y


EXPANSIONS = {"mm": _by_tokens, "addmm": _by_tokens, "bmm": _by_heads, "baddbmm": _by_heads}
