"""What recording does differently once a step is being cut into tiles: see `images.needs_tiles`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.record import copies, crops, groups, images
from wholebatch._exact.record.lazy import batch_of, is_split, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules import making, tiles
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.step import Step


def _copy(self: Tensor) -> Tensor:
    return self.clone()


def _one_part(step: Step) -> Summed:
    return Summed()


_WHOLE = Operator("clone", _copy, _copy, _one_part, (), cheap=True)


def expand(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """May change `arguments`. Returns the results if it has made the call."""
    if (
        operator.name in ("copy", "clone")
        and (result := copies.without_copying(recorder, arguments)) is not NotImplemented
    ):
        return result
    if operator.name == "copy":
        copies.lay_out_zeros(recorder, arguments["self"], arguments["src"])
    if (result := crops.with_crops(recorder, operator, arguments)) is not NotImplemented:
        return result
    if operator.name in groups.EXPANSIONS:
        return groups.EXPANSIONS[operator.name](recorder, operator, arguments)
    _resume(recorder, operator, arguments)
    if operator.name == "convolution_backward":
        return _gradients(recorder, operator, arguments)
    if operator.name in ("convolution", "_convolution"):
        y = recorder.call(operator, arguments, recorder.start_at_layer("input", arguments["input"]))
        recorder.scope.note_image(arguments["input"], y)
        return y
    return NotImplemented


def _resume(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> None:
    """Some operators take all their rows at once, as attention does, and an embedding of the time has none. A tile can
    read such a result only if it is whole. It can then never be dropped, so it must be small."""
    batches = {key: batch_of(x) for key, x in arguments.items()}
    if 1 not in batches.values() or operator.rule is None or operator.name in making.NAMES:
        return
    largest = max((arguments[key].numel() for key, batch in batches.items() if batch > 1), default=0)
    scope, has_halos = recorder.scope, operator.name in tiles.RULES
    for key in (key for key, batch in batches.items() if batch == 1 and key not in operator.written):
        x = arguments[key]
        nbytes = mark_of(x).value.layout.nbytes
        is_spread = 2 * nbytes <= largest * x.itemsize
        is_first = has_halos and key in ("input", "self", "grad_output") and x.dim() > 2 and scope.may_pin(x.nbytes)
        if (is_first or (is_spread and scope.is_minor(nbytes))) and x.is_floating_point():
            arguments[key] = _whole(recorder, x)


def _whole(recorder: Recording, x: Tensor) -> Tensor:
    """An axis that is only broadcast stays so."""
    once = recorder.view(
        x,
        [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)],
        x.stride(),
        int(x.storage_offset()),
    )
    whole = recorder.defer(_WHOLE, {"self": once})
    if whole is NotImplemented:
        return x
    return recorder.view(
        whole, x.shape, [mine * bool(stride) for mine, stride in zip(whole.stride(), x.stride(), strict=True)]
    )


def _gradients(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """Each is computed by its own rows. A transposed convolution's weight goes by its input's, unlike its bias."""
    wanted, results = arguments["output_mask"], [None] * 3
    start = None
    if not any(is_split(mark_of(arguments[key])) for key in ("grad_output", "input")) and recorder.is_the_models():
        start = images.at_image("grad_output", arguments["grad_output"].shape, recorder.scope)
    for part in [(1,), (2,), (0,)] if arguments["transposed"] else [(1, 2), (0,)]:
        if any(mask := [is_wanted and index in part for index, is_wanted in enumerate(wanted)]):
            found = recorder.call(operator, arguments | {"output_mask": mask}, start)
            results = [new if asked else old for old, new, asked in zip(results, found, mask, strict=True)]
    return tuple(results)
