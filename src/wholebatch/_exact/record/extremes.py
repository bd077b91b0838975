"""A tensor that meets one of its own values again, as in `x == x.max()` or `(x - x.min()).sqrt()`.

Under a budget the extreme may be kept while `x` is recomputed in other micro-batches, which moves its last bits. Then
nothing equals the maximum, and the root is of a negative number. The planner mostly prevents that (`plan.tied`), but
not in these two cases:

- An extreme of the batch, or of an image in tiles, is known only after a sweep. So if an operator follows in which the
  last bits matter, `x` is computed in that sweep and never again.
- The gradients of `amax` and its kin compare in backward, when the first `x` may be long gone. There the mask is of the
  values that are nearest to the maximum. It is computed just once, and kept at one bit each.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.calls import COMPARISONS, NEAREST, picks
from wholebatch._exact.graph.layout import Split, coarser_batches, split_of, view_of
from wholebatch._exact.record import finer
from wholebatch._exact.record.lazy import Buffer, batch_of, is_split, mark_of
from wholebatch._exact.record.pending import Pending
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.run.microbatches import Microbatches
from wholebatch._exact.run.values import Value
from wholebatch._torch import dispatch, nodes
from wholebatch._torch.recomputation import is_called_by_a_node

_NODES = re.compile(r"(Amax|Amin|Aminmax|Max|Min|LinalgVectorNorm|Norm|Dist|Renorm)Backward\d")
_FURTHEST = 256  # values to look back through. A residual stream is pointwise all the way
_BOUNDS = 0, 1, 6  # of activations. As an extreme such a number is exact, and as an operand it is a coincidence
_WHY = "it meets one of its own values again"
_JUMPS = "floor ceil trunc frac sign sgn signbit heaviside remainder fmod floor_divide logical_not bucketize"
_EDGES = "sqrt rsqrt pow reciprocal log log2 log10 log1p xlogy logit acos asin acosh atanh binary_cross_entropy"
SENSITIVE = frozenset((*COMPARISONS, *_JUMPS.split(), *_EDGES.split(), "_to_copy"))


def before(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """For one of the `SENSITIVE` operators. Returns its result, or `NotImplemented` to record it as usual."""
    tensors = [x for x in arguments.values() if isinstance(x, Tensor) and x.is_floating_point()]
    buffers = [mark for mark in map(mark_of, tensors) if type(mark) is Buffer and mark.value is not None]
    if not any(is_split(mark) and mark.scope.options.budget is not None for mark in buffers):
        return NotImplemented
    is_a_gradients = operator.name == "eq" and _NODES.fullmatch(type(nodes.running()).__name__)
    if is_a_gradients and len(tensors) == 2 and is_called_by_a_node():
        own, x = sorted(tensors, key=lambda x: (x.numel(), batch_of(x)))
        return _nearest_once(recorder, x, own) if batch_of(x) else NotImplemented
    if recorder.pending.has_extremes and not _is_smooth(operator, arguments):
        for value in _met_again([buffer.value for buffer in buffers], arguments.values(), recorder.pending):
            _compute_once(recorder, value, buffers[0].scope)
    return NotImplemented


def _is_smooth(operator: Operator, arguments: dict[str, Any]) -> bool:
    if operator.name == "_to_copy":
        return bool((arguments.get("dtype") or torch.float32).is_floating_point)
    exponent = arguments.get("exponent")
    return isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0


def _sources(values: list[Any]) -> set[Value]:
    """Those values, and the ones that they follow from pointwise or by picking some numbers in each sample."""
    waiting = [x for x in values if type(x) is Value]
    found = set(waiting)
    for value in waiting:
        maker = value.maker
        if maker and (maker.call.cheap or (value.layout.batch and picks(maker.call.name))) and len(found) < _FURTHEST:
            waiting += (new := [x for x in maker.inputs if type(x) is Value and x not in found])
            found.update(new)
    return found


def _met_again(values: list[Any], given: Iterable[Any], pending: Pending) -> list[Value]:
    """The split values that those follow from twice: directly, and through an extreme of the batch. That may be
    among the numbers that are `given` with them."""
    sources = _sources(values)
    makers = [value.maker for value in sources if value.maker and pending.picked]
    inputs = [x for maker in makers for x in maker.inputs]
    numbers = [x for x in chain(given, *(maker.numbers for maker in makers)) if type(x) is float]
    numbers = [x for x in numbers if abs(x) not in _BOUNDS]
    found = {x for x in sources for each in pending.picked.get(x, ()) if x.maker and each.is_in(inputs, numbers)}
    for maker in (value.maker for value in sources if not value.layout.batch):
        if maker is not None and picks(maker.call.name) and maker.call.arguments.get("ord", math.inf) == math.inf:
            both = [x for x in _sources([maker.inputs[0]]) & sources if x.layout.batch and x.maker]
            found.update(sorted(both, key=_turn)[-1:])
    return sorted(found, key=_turn)


def _turn(value: Value) -> int:
    return value.maker.serial if value.maker else 0


def _compute_once(recorder: Recording, value: Value, scope: Scope) -> None:
    """It stays split. With no maker it may be offloaded, but never dropped."""
    pending, batch = recorder.pending, value.layout.batch
    whole = dispatch.under(None, pending.lazy_tensor, value, scope, False)
    earlier = pending.picked.pop(value, [])
    pending.read([whole], _WHY)
    for each in earlier:
        pending.unseen(each.restore, whole)
    value.maker, value.stored, value.offloaded = None, Microbatches(value.layout, (batch, batch)), None
    value.stored.append(whole)
    scope.ledger.count_as_stored(whole, value)


def _nearest(x: Tensor, own: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The mask along those axes, and how near that is. As with `==`, infinities match and NaN matches nothing."""
    distance = (x - own).abs_().masked_fill_(x == own, 0).nan_to_num_(math.inf, math.inf)
    least = distance.amin(axes, keepdim=True) if axes else distance
    return (distance == least).logical_and_(least < math.inf), least


def _bit_values(like: Tensor) -> Tensor:
    return like.new_ones((), dtype=torch.uint8) << torch.arange(8, dtype=torch.uint8, device=like.device)


def _packed(x: Tensor, own: Tensor, axes: list[int], along: int) -> tuple[Tensor, Tensor]:
    mask, least = _nearest(x, own, axes)
    bits = torch.constant_pad_nd(mask.movedim(along, -1).view(torch.uint8), (0, -x.shape[along] % 8))
    bits = (bits.unflatten(-1, (-1, 8)) * _bit_values(x)).sum(-1, dtype=torch.uint8)
    return bits.movedim(-1, along).contiguous(), least.contiguous()


def _unpacked(bits: Tensor, wins: Tensor, along: int, size: int) -> Tensor:
    mask = ((bits * wins).movedim(along, -1).unsqueeze(-1) & _bit_values(bits)).flatten(-2)[..., :size]
    return mask.movedim(-1, along).bool().contiguous()


def _both(step: rules.Step) -> Any:
    return [step.align(step.lead("x"), "own")] * 2


_PACKED = Operator(NEAREST, _packed, _packed, _both, ())
_UNPACKED = Operator("unpacked", _unpacked, _unpacked, lambda step: step.align(step.lead("bits"), "wins"), ())


def _nearest_once(recorder: Recording, x: Tensor, own: Tensor) -> Any:
    """Backward also counts the mask, in another sweep. Were it made twice, a tie could be counted and not found."""
    reduced = [axis for axis, size in enumerate((1,) * (x.dim() - own.dim()) + tuple(own.shape)) if size == 1]
    for given, is_folded in _forms(recorder, x, own):
        rows, layout = given["x"], mark_of(x).value.layout
        within = [axis - is_folded for axis in reduced if axis >= 2 * is_folded and x.shape[axis] > 1]
        for batch in (layout.batch, *sorted(coarser_batches(layout, view_of(rows)), reverse=True)):
            split = split_of(layout, view_of(rows), batch) if batch > 1 else Split(0)
            if split is None or not (axes := [axis for axis in within if axis != split.axis]):
                continue
            along, start = max(axes, key=rows.size), Start(("x", None), batch, split)
            if (found := recorder.defer(_PACKED, given | {"axes": axes, "along": along}, start)) is NotImplemented:
                continue
            recorder.pending.read(found)
            wins = dispatch.under(None, _winners, found[1], x.shape[:2] if is_folded else found[1].shape[:1], reduced)
            bits = {"bits": found[0], "wins": wins, "along": along, "size": rows.shape[along]}
            return recorder.view(recorder.call(_UNPACKED, bits, Start(("bits", None), batch, split)), x.shape)
    recorder.pending.read([x, own], _WHY)
    return dispatch.under(None, _nearest, x, own, reduced)[0]


def _forms(recorder: Recording, x: Tensor, own: Tensor) -> Iterator[tuple[dict[str, Any], bool]]:
    """The two, and whether their first two axes are folded, as those of logits that are cut by tokens must be."""
    given = {"x": x, "own": own}
    if finer.is_cut(recorder, x) and (folded := finer.all_folded(recorder, given, x)) is not None:
        yield folded, True
    yield given, False


def _winners(least: Tensor, first: torch.Size, reduced: list[int]) -> Tensor:
    """Where the maximum is over samples or rows too, only some of them hold it. `first` unfolds the first axis."""
    least = least.unflatten(0, first)
    return (least == (least.amin(reduced, keepdim=True) if reduced else least)).flatten(0, len(first) - 1)
