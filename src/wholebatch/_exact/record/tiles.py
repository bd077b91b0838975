"""What recording does differently once a step is being cut into tiles: see `starts.needs_tiles`."""

from __future__ import annotations

from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.graph.layout import Split, split_of, view_of
from wholebatch._exact.record import crops, groups, starts
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.standins import is_split, mark_of
from wholebatch._exact.rules import making, tiles
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._exact.rules.step import Step


def _copy(self: Tensor) -> Tensor:
    return self.clone()


def _one_part(step: Step) -> Summed:
    return Summed()


_ZEROS = known_operator(torch.ops.aten.zeros.default)
_WHOLE = Operator("clone", _copy, _copy, _one_part, (), cheap=True)


def expand(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """May change `arguments`. Returns the results if it has made the call."""
    if operator.name in ("copy", "clone") and (result := _without_copying(recorder, arguments)) is not NotImplemented:
        return result
    if operator.name == "copy":
        _lay_out_zeros(recorder, arguments["self"], arguments["src"])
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


def _order(x: Tensor) -> list[tuple[int, int]] | None:
    """Its axes in the order of memory, if it is all of a stand-in's."""
    view, layout = view_of(x), mark_of(x).value.layout
    axes = sorted((stride, size) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1)
    is_dense = [stride for stride, _ in axes] == [*accumulate((size for _, size in axes), mul, initial=1)][:-1]
    is_plain = view.dtype is layout.view.dtype and not (view.offset or view.conjugate or view.negative)
    return axes if is_dense and is_plain and x.numel() == layout.numel else None


def _without_copying(recorder: Recording, arguments: dict[str, Any]) -> Any:
    """A copy of all of a value is that value. An activation in place after InstanceNorm makes four in backward."""
    place, source = arguments["self"], arguments.get("src", arguments["self"])
    if not (_batch_of(place) and _batch_of(source) > 1 and _order(place) and _order(source)):
        return NotImplemented
    if (place.shape, place.dtype, place.device) != (source.shape, source.dtype, source.device):
        return NotImplemented
    order, buffer = arguments.get("memory_format"), mark_of(source)
    if not view_of(place).orders(source) or (
        order not in (None, torch.preserve_format) and not source.is_contiguous(memory_format=order)
    ):
        return NotImplemented
    if "src" in arguments:
        mark_of(place).hold(buffer.value)
        return place
    twin = recorder.pending.stand_in(buffer.value, buffer.scope, recorder.pending.backward() is not None)
    return recorder.view(twin, source.shape, source.stride())


def _lay_out_zeros(recorder: Recording, place: Tensor, source: Tensor) -> None:
    """After a write through a view, autograd makes the gradient as flat zeros. Only the view that it copies into shows
    where their rows are."""
    batch = _batch_of(source)
    split = batch > 1 and place.shape == source.shape and split_of(mark_of(source).value.layout, view_of(source), batch)
    if not (split and _batch_of(place)):
        return
    buffer, row = mark_of(place), place.stride(split.axis)
    maker, layout = buffer.value.maker, buffer.value.layout
    if maker is None or maker.call.name != "new_zeros" or len(layout.view.shape) != 1 or not row:
        return
    run = min(
        (stride for size, stride in zip(place.shape, place.stride(), strict=True) if size > 1 and stride > row),
        default=layout.numel,
    )
    if not (run % row or layout.numel % run):
        given = {"size": [layout.numel], "dtype": layout.view.dtype, "device": layout.device}
        zeros = recorder.defer(_ZEROS, given, Start(None, run // row, Split(0, layout.numel // run)))
        if zeros is not NotImplemented:
            buffer.hold(mark_of(zeros).value)


def _batch_of(x: Any) -> int:
    return mark.value.layout.batch if isinstance(x, Tensor) and is_split(mark := mark_of(x)) else 0


def _resume(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> None:
    """Some operators take all their rows at once, as attention does, and an embedding of the time has none. A tile can
    read such a result only if it is whole. It can then never be dropped, so it must be small."""
    batches = {key: _batch_of(x) for key, x in arguments.items()}
    if 1 not in batches.values() or operator.rule is None or operator.name in making.NAMES:
        return
    largest = max((arguments[key].numel() for key, batch in batches.items() if batch > 1), default=0)
    scope, has_halos = recorder.scope, operator.name in tiles.RULES
    for key, x in [
        (key, arguments[key]) for key, batch in batches.items() if batch == 1 and key not in operator.written
    ]:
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
