"""Starts splitting before the first layer, where a model casts, normalises, resizes or pads a large batch.

No layer has shown yet which axis holds the samples. So this is done only for the model's own arguments, and only where
a whole result would take a good part of the budget. It is still a guess: if the first layer would have started
otherwise, its input is made whole, and it does.
"""

from __future__ import annotations

import re
import weakref
from typing import Any

from torch import Tensor

from wholebatch._exact.graph.layout import Split, split_of, view_of
from wholebatch._exact.record import images, starts
from wholebatch._exact.record.cursor import tensors_by_position
from wholebatch._exact.record.lazy import batch_of, is_split, mark_of, tensors_in
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.scope import Scope, running_module
from wholebatch._exact.rules import making
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.run.values import Value
from wholebatch._torch import storage

LAYERS = starts.LAYERS | {"wholebatch::forward": "x", "_cudnn_rnn": "input", "mkldnn_rnn_layer": "input"}
SPLIT_OTHERWISE = "the first layer has its samples elsewhere than the model's argument"
_A_LAYERS = re.compile(r"convolution|mm$|embedding|batch_norm|rnn|deform_conv")  # in the name of a call
_FURTHEST = 64  # values to look back through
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
    module = running_module()
    if position is None or module is None or not (scope.owns(module) and starts.is_allowed(x.device)):
        return None
    if images.may_need_tiles(scope, x):
        return None
    if not (recorder.pending.deferring and recorder.batch() is storage.storage_of(x)):  # or it is the same call still
        recorder.note_start(module, x)
    recorder.pending.again(_note, recorder, x)
    scope.note_batch(len(x))
    return Start(position, len(x))


def _note(recorder: Recording, x: Tensor) -> None:
    recorder.batch = weakref.ref(storage.storage_of(x))


def settle_guesses(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> bool:
    """Before one of the `LAYERS`. Returns whether it is the first to read what has been split on a guess."""
    guessed = [x for x in tensors_in(arguments.values()) if is_split(mark := mark_of(x)) and _is_a_guess(mark.value)]
    x, ledger = arguments[LAYERS[operator.name]], recorder.scope.ledger
    if any(y is x for y in guessed) and "rnn" not in operator.name and _has_its_samples(recorder, x, operator):
        ledger.samples = ledger.samples or batch_of(x)
        wrong = [y for y in guessed if y is not x]
    else:
        wrong = guessed
    if wrong:
        _make_whole(recorder, wrong)
    return bool(guessed)


def _make_whole(recorder: Recording, tensors: list[Tensor]) -> None:
    """They follow from no layer, so a backward pass that was forecast from them would be nothing like the step's."""
    ledger = recorder.scope.ledger
    trains, ledger.trains = ledger.trains, False
    try:
        recorder.pending.read(tensors, SPLIT_OTHERWISE)
    finally:
        ledger.trains = trains


def _is_a_guess(value: Value) -> bool:
    """Whether it follows from no layer."""
    found = [value]
    for each in found:
        maker = each.maker
        if maker is None or len(found) > _FURTHEST or _A_LAYERS.search(maker.call.name):
            return False
        found += [x for x in maker.inputs if type(x) is Value and x.layout.batch and x not in found]
    return True


def _has_its_samples(recorder: Recording, x: Tensor, operator: Operator) -> bool:
    layout = mark_of(x).value.layout
    if split_of(layout, view_of(x), layout.batch) != Split(0):
        return False
    if "mm" in operator.name:  # whose rows may be the samples' tokens
        return True
    return len(x) == layout.batch and not images.needs_tiles(recorder.scope, x, running_module(), x.dtype)


def _is_smaller_whole(x: Tensor, dtype: Any) -> bool:
    """If it would have to be copied for its snapshot, and is being cast down."""
    is_cast_down = dtype is not None and dtype.itemsize < x.itemsize
    return is_cast_down and (storage.has_other_views(x) or storage.lazy_copy(x) is None)
