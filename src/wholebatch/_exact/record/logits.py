"""Cuts the logits of a batch of sequences finer than a sample, if one sample's would take much of the budget.

With a large vocabulary they are many times any other activation. The layer that makes them takes blocks of tokens, and
what follows it on (N, T, V) is given the same numbers as (N·T, V), in which such a block is a range of rows.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from wholebatch._exact.graph.layout import Split, blocks_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.standins import is_split, mark_of
from wholebatch._exact.rules import pointwise
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator

_WIDER = 8  # times its input, which no MLP's hidden layer is
_BYTES = 14  # for each logit: itself in 16 bits, and in 32 its cast, its logarithm and their gradient
_CROWDS = 0.5  # of the budget
_SOFTMAXES = "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"


def _product(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    key, scope = "self" if operator.name == "mm" else "mat1", recorder.scope
    x, weight, ledger = arguments[key], arguments["mat2"], scope.ledger
    if weight.dim() != 2 or weight.shape[1] < _WIDER * len(weight) or scope.options.budget is None or scope.grain != 1:
        return NotImplemented
    if not is_split(mark := mark_of(x)) or is_split(mark_of(weight)) or not x.is_contiguous() or x.dim() != 2:
        return NotImplemented
    layout = mark.value.layout
    tokens, rest = divmod(len(x), layout.batch)
    nbytes = tokens * weight.shape[1] * _BYTES * max(x.itemsize // 4, 1)
    if (
        rest
        or layout.outer > 1
        or recorder.pending.backward()
        or nbytes < _CROWDS * ledger.allowance.limit(ledger.unsplit_peak)
    ):
        return NotImplemented
    y = recorder.defer(operator, arguments, Start((key, None), layout.batch * blocks_of(tokens), Split(0)))
    ledger.vocabulary = ledger.vocabulary if y is NotImplemented else weight.shape[1]
    return y


def by_tokens(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """The result of an operator that treats each token's logits alone, or `NotImplemented`."""
    is_softmax = operator.name in _SOFTMAXES and arguments["dim"] in (-1, 2)
    if not (is_softmax or operator.rule is pointwise or operator.name == "_to_copy") or operator.written:
        return NotImplemented
    tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor) and x.dim()}
    shape = next((x.shape for x in tensors.values()), ())
    if len(shape) != 3 or shape[2] != recorder.scope.ledger.vocabulary:
        return NotImplemented
    if not all(x.shape == shape and is_split(mark_of(x)) and x.is_contiguous() for x in tensors.values()):
        return NotImplemented
    folded = {key: recorder.view(x, (-1, shape[2])) for key, x in tensors.items()} | ({"dim": 1} if is_softmax else {})
    y = recorder.defer(operator, arguments | folded)
    return recorder.view(y, shape) if isinstance(y, Tensor) else NotImplemented


EXPANSIONS = dict.fromkeys(("mm", "addmm"), _product)
