"""Whether an operator whose arguments are all whole is where splitting starts: see `starts` and `images` for how."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._exact.graph.calls import TILED
from wholebatch._exact.record import batches, images, starts
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator


def start_at(recorder: Recording, operator: Operator, arguments: dict[str, Any], in_backward: bool) -> Start | None:
    scope = recorder.scope
    if operator.name == "_to_copy" and not (in_backward or scope.unsplit):
        x = arguments["self"]
        if _is_a_large_image(recorder, x, arguments.get("dtype") or x.dtype):
            return images.at_image("self", x.shape, scope) or images.by_tiles("self", x)
        if recorder.is_moving and x.dim():
            scope.note_batch(len(x))
            return Start(("self", None), len(x))
    if (key := starts.LAYERS.get(operator.name)) is not None:
        if recorder.pending.deferring and not in_backward and _is_the_same_for_all(key, arguments, scope):
            return None
        return recorder.start_at_layer(key, arguments[key])
    if not in_backward and (early := batches.start_at(recorder, operator, arguments)):
        return early
    start = operator.rule and scope.grain == TILED and images.at_growth(operator, arguments, scope, in_backward)
    start = start or (operator.rule and starts.at_growth(operator, arguments, scope, in_backward))
    if not start or not recorder.is_open() or not starts.is_allowed(arguments.get("device") or torch.device("cpu")):
        return None
    return start if recorder.is_the_models() else None


def _is_the_same_for_all(key: str, arguments: dict[str, Any], scope: Scope) -> bool:
    if key == "indices":
        return starts.looks_up_positions(arguments["weight"], arguments[key], scope)
    return starts.is_a_table(arguments.get("mat2"), arguments[key], scope)


def _is_a_large_image(recorder: Recording, x: Tensor, dtype: torch.dtype) -> bool:
    """Moving the model's input to its device, or casting it, would make all of it again."""
    scope = recorder.scope
    if type(x) is nn.Parameter or x.dim() < 3 or not scope.ledger.is_open or scope.options.budget is None:
        return False
    if x.layout is not torch.strided or x.is_nested or not (recorder.is_open() and starts.is_allowed(x.device)):
        return False
    if scope.ledger.is_tiled:
        return not scope.is_minor(16 * x.nbytes) and (recorder.is_moving or scope.is_in_forward())
    first = not scope.ledger.samples and not (recorder.pending.deferring and not recorder.is_moving)
    layer = first and (recorder.is_moving or scope.is_in_forward()) and images.first_convolution(scope.members(), x)
    return bool(layer) and recorder.consider_tiles(x, layer or None, dtype)
