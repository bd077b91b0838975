"""What recording does differently once a step is being cut into tiles: see `starts.needs_tiles`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.record import crops, groups, starts
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.standins import is_split, mark_of
from wholebatch._exact.rules import tiles
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.step import Step


def _copy(self: Tensor) -> Tensor:
    return self.clone()


def _one_part(step: Step) -> Summed:
    return Summed()


_WHOLE = Operator("clone", _copy, _copy, _one_part, (), cheap=True)


def expand(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """May change `arguments`. Returns the results if it has made the call."""
    if (result := crops.with_crops(recorder, operator, arguments)) is not NotImplemented:
        return result
    if operator.name in groups.EXPANSIONS:
        return groups.EXPANSIONS[operator.name](recorder, operator, arguments)
    if operator.name in tiles.RULES and operator.name not in starts.NAMES - starts.LAYERS.keys():
        _resume(recorder, arguments)
    if operator.name == "convolution_backward":
        return _gradients(recorder, operator, arguments)
    if operator.name in ("convolution", "_convolution"):
        y = recorder.call(operator, arguments, recorder.start_at_layer("input", arguments["input"]))
        recorder.scope.note_image(arguments["input"], y)
        return y
    return NotImplemented


def _resume(recorder: Recording, arguments: dict[str, Any]) -> None:
    """After an operator that takes all its rows at once, as attention does, tiles resume only from a whole tensor.

    That can never be dropped, so it must be small.
    """
    for key in arguments.keys() & {"input", "self", "grad_output"}:
        uncut = (
            isinstance(x := arguments[key], Tensor) and is_split(mark := mark_of(x)) and mark.value.layout.batch == 1
        )
        small = uncut and x.is_floating_point() and recorder.scope.is_minor(x.nbytes)
        if small and (whole := recorder.defer(_WHOLE, {"self": x})) is not NotImplemented:
            arguments[key] = whole


def _gradients(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """Each is computed by its own rows. A transposed convolution's weight goes by its input's, unlike its bias."""
    wanted, results = arguments["output_mask"], [None] * 3
    if not any(is_split(mark_of(arguments[key])) for key in ("grad_output", "input")):
        start = starts.at_image("grad_output", arguments["grad_output"].shape, recorder.scope)
        start = start if recorder.is_the_models() else None
    else:
        start = None
    for part in [(1,), (2,), (0,)] if arguments["transposed"] else [(1, 2), (0,)]:
        if any(mask := [is_wanted and index in part for index, is_wanted in enumerate(wanted)]):
            found = recorder.call(operator, arguments | {"output_mask": mask}, start)
            results = [new if asked else old for old, new, asked in zip(results, found, mask, strict=True)]
    return tuple(results)
