"""Makes a generator's state give the same numbers each time that it is restored.

A split operator draws otherwise than a whole one. Reversible networks and hand-written recomputation restore the
generator and run a layer again, and the second time its input may be whole where it was split, or the other way round.
So each block remembers how it drew from each state, and draws that way again.
"""

from __future__ import annotations

import ctypes
import hashlib
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import layout_of
from wholebatch._exact.plan.allowance import DRAWN_WHOLE
from wholebatch._exact.record import dropout, finer, noise, repeats, starts
from wholebatch._exact.record.lazy import batch_of, is_split, mark_of, tensors_in
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._exact.run import room
from wholebatch._torch import dispatch, generators, regions, storage

_MOST_DRAWS = 4096  # to remember: far more than a step makes
_CLONE, _COPY = torch.ops.aten.clone.default, torch.ops.aten.copy_.default
_EMPTY_LIKE, _MASK = torch.ops.aten.empty_like.default, torch.ops.aten.native_dropout_backward.default
_ZEROS = torch.ops.aten.zeros.default
_UNIFORM, _NORMAL = torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default
_FROM_A_SHAPE = "_wholebatch_from_a_shape"
_BY_KEYS = "by keys"  # see `dropout`
_BLIND = ("native_dropout", "rand_like", "randn_like")


class _Drawn(NamedTuple):
    call: Call
    scope: weakref.ref[Any] | None  # that it was split for. `remember` takes None for the present one
    folds: bool


def draw(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """The results of a random operator that has a rule."""
    tensors = tensors_in(arguments.values())
    if not tensors or tensors[0].is_meta or tensors[0].is_nested or not starts.is_allowed(tensors[0].device):
        return recorder.run_whole(operator, arguments)
    device, generator = arguments.get("device") or tensors[0].device, arguments.get("generator")
    key = begin(recorder, operator, tensors, device, generator)
    if generator is not None or _is_made_from_a_shape(tensors[0]):
        return _as_stock_does(recorder, operator, arguments, key)
    known = recalled(recorder, key)
    whole = known[0] is None if known else not any(map(_descends_from_a_layer, tensors)) or _may_escape(recorder)
    if not known and not whole and _is_affordable(recorder, tensors if operator.is_compute_bound else tensors[:1]):
        whole = True
    if whole and _is_blind(operator, arguments):
        remember(recorder, None)
        return _beside(recorder, operator, arguments, key)
    if known[0] is _BY_KEYS if known else not whole and dropout.suits(operator, arguments):
        remember(recorder, _BY_KEYS)
        recorder.scope.ledger.fits.splits = True
        return dropout.by_keys(recorder, arguments, key)
    # Whether it is drawn by tokens or heads is remembered too, since a recomputation may meet other tensors.
    can_fold = not whole and all(x.shape == tensors[0].shape and x.is_contiguous() for x in tensors)
    folds = can_fold and (known[0].folds if known else all(finer.is_cut(recorder, x) for x in tensors))
    first, names = arguments, [name for name, item in arguments.items() if folds and isinstance(item, Tensor)]
    arguments = arguments | {name: finer.folded(recorder, arguments[name]) for name in names}
    given = arguments if whole or not known else _split_again(recorder, arguments, known[0].call, known[0].scope)
    start = Start((names[0], None), known[0].call.batch if known else batch_of(tensors[0])) if folds else None
    recorder.pending.again(_take_the_seed, recorder)
    if whole or (result := recorder.defer(operator, given, start)) is NotImplemented:
        result = recorder.run_whole(operator, first)
        remember(recorder, None)
        return result
    mark = mark_of(tensors_in([result])[0])
    other = None if mark.scope is recorder.scope else weakref.ref(mark.scope)
    remember(recorder, _Drawn(mark.value.maker.call, other, folds))
    recorder.scope.ledger.fits.splits = True
    recorder.pending.again(dispatch.under, None, _move_on, device)
    for name in operator.written:
        if given[name] is not arguments[name]:
            recorder.call(known_operator(_COPY), {"self": arguments[name], "src": given[name]})
        if result is given[name]:
            return first[name]
    if not folds:
        return result
    results = tuple(recorder.view(y, tensors[0].shape) for y in tensors_in([result]))
    return results if isinstance(result, tuple) else results[0]


def _take_the_seed(recorder: Recording) -> None:
    recorder.pending.seed = recorder.draw[0]


def _move_on(device: torch.device) -> None:
    torch.empty(1, device=device).uniform_()


def _is_made_from_a_shape(x: Tensor) -> bool:
    """As by `new_empty`. Not by `empty_like`, which is how dropout begins on a CPU."""
    maker = mark.value.maker if is_split(mark := mark_of(x)) else None
    if maker is not None and maker.call.blank and not maker.call.name.endswith("_like"):
        setattr(storage.storage_of(x), _FROM_A_SHAPE, True)  # it may be filled again
    return maker is not None and hasattr(storage.storage_of(x), _FROM_A_SHAPE)


def _as_stock_does(recorder: Recording, operator: Operator, arguments: dict[str, Any], key: Any) -> Any:
    """Such noise may be a fixed projection, or be compared with another program's, so its numbers matter."""
    recorder.pending.stop_notes()
    has_gaps = operator.written and layout_of(x := arguments["self"], x.device) is None  # it may take another kernel
    if has_gaps or not _is_blind(operator, arguments):
        why = " to give stock's numbers, which it does because of `generator=`" * (
            arguments.get("generator") is not None
        )
        recorder.pending.read(tensors_in(arguments.values()), f"`{operator.name}` takes the whole batch{why}")
        return recorder.run_whole(operator, arguments)
    x, scope, how = arguments["self"], recorder.scope, (key, "is kept")  # a recomputation must choose the same
    known = recalled(recorder, how)
    is_kept = known[0] if known else _is_affordable(recorder, [x]) or x.nbytes < starts.SMALL
    _remember(recorder, is_kept, how)
    if scope.options.budget is not None:
        room.leave_free(scope.ledger, x.nbytes, recorder.pending.backward() is None)
    if is_kept or (drawn := noise.drawn_again(recorder, operator, arguments, key[0])) is NotImplemented:
        return _beside(recorder, operator, arguments, key)
    _drawn_whole(recorder, operator, arguments)  # and dropped: the generator moves on, just as far as stock's does
    return recorder.call(known_operator(_COPY), {"self": x, "src": drawn}) if operator.written else drawn


def _from_a_shape(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """`torch.randn(x.shape)` fills a new tensor, just as `normal_` does. If that has the batch's size, it need not be
    kept whole."""
    size, scope = arguments["size"], recorder.scope
    if len(size) < 2 or size[0] not in scope.batches or arguments.keys() & {"names", "out"}:
        return NotImplemented
    if scope.options.budget is None or not recorder.is_the_models():
        return NotImplemented
    given = {key: item for key, item in arguments.items() if key != "generator"}
    if (blank := recorder.defer(known_operator(_ZEROS), given, Start(None, size[0]))) is NotImplemented:
        return blank
    fill = known_operator(_UNIFORM if operator.name == "rand" else _NORMAL)
    return draw(recorder, fill, {"self": blank, "generator": arguments.get("generator")})


EXPANSIONS = dict.fromkeys(("rand", "randn"), _from_a_shape)


def _may_escape(recorder: Recording) -> bool:
    """A checkpoint around the block is recomputed under another block, or under none. Only whole draws then agree."""
    enclosing, replaying = regions.position()
    inside = recorder.scope.options.budget is not None and not recorder.scope.is_in_a_checkpoint
    return replaying is not None or not all(inside and regions.repeats_faithfully(region) for region in enclosing)


def begin(
    recorder: Recording, operator: Operator, tensors: list[Tensor], device: torch.device, generator: Any = None
) -> Any:
    """The key for the draw that it would make now. It begins with a number that stands for the generator's state."""
    recorder.pending.requires(_is_new, recorder, operator, tensors, device, generator)
    return recorder.draw


def _is_new(recorder: Recording, operator: Operator, tensors: list[Tensor], *source: Any) -> bool:
    recorder.draw = dispatch.under(None, _fingerprint, *source), operator, *[x.shape for x in tensors]
    return not recalled(recorder, recorder.draw)


def recalled(recorder: Recording, key: Any) -> list[Any]:
    """How that draw was made, if it has been. None stands for stock's numbers."""
    return [scope.draws[key] for scope in recorder.pending.scopes if key in scope.draws]


def remember(recorder: Recording, how: Any) -> None:
    """For the draw that has begun."""
    recorder.pending.again(_remember, recorder, how)


def _remember(recorder: Recording, how: Any, key: Any = None) -> None:
    draws, is_its_own = recorder.scope.draws, type(how) is _Drawn and how.scope is None
    draws[key or recorder.draw] = how._replace(scope=weakref.ref(recorder.scope)) if is_its_own else how
    if len(draws) > _MOST_DRAWS:
        del draws[next(iter(draws))]


def _is_affordable(recorder: Recording, like: list[Tensor]) -> bool:
    """A step that fits draws just what stock does, and that is not yet known. So draws are whole while they are cheap.

    Nothing that earlier steps have taught counts here, or one seed would give two different steps.
    """
    options, ledger = recorder.scope.options, recorder.scope.ledger
    if options.budget is None or options.microbatch is not None:
        return False
    ledger.drawn += sum(x.nbytes for x in like)
    ledger.first_drawn = ledger.first_drawn or ledger.drawn
    return ledger.drawn <= DRAWN_WHOLE * ledger.allowance.limit(ledger.unsplit_peak)


def _is_blind(operator: Operator, arguments: dict[str, Any]) -> bool:
    """Whether its only tensor is split, and the draw does not depend on that one's values."""
    key, *_ = arguments
    x, tensors = arguments[key], tensors_in(arguments.values())
    blind = operator.name in _BLIND or (operator.written == (key,) and operator.name != "rrelu_with_noise")
    is_alone = len(tensors) == 1 and x is tensors[0]
    return blind and is_alone and is_split(mark_of(x)) and arguments.get("train") is not False


def _drawn_whole(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    key, *_ = arguments
    blank = recorder.run_whole(known_operator(_EMPTY_LIKE), {"self": arguments[key]})
    return recorder.run_whole(operator, arguments | {key: blank})


def _beside(recorder: Recording, operator: Operator, arguments: dict[str, Any], draw: Hashable) -> Any:
    """Makes a blind draw whole, but leaves its argument split."""
    key, *_ = arguments
    x, drawn = arguments[key], _drawn_whole(recorder, operator, arguments)
    numbers = drawn[1] if operator.name == "native_dropout" else drawn
    if recorder.scope.options.budget is not None:
        draw = draw, numbers.dtype, numbers.stride(), *(item for name, item in arguments.items() if name != key)
        drawn = repeats.once(
            recorder.scope.ledger, draw, None, lambda: numbers, recorder.pending.backward() is not None
        )
    else:
        drawn = numbers
    if operator.name == "native_dropout":
        scale = 1 / (1 - arguments["p"]) if arguments["p"] < 1 else 0.0
        return recorder.call(known_operator(_MASK), {"grad_output": x, "mask": drawn, "scale": scale}), drawn
    return recorder.call(known_operator(_COPY), {"self": x, "src": drawn}) if operator.written else drawn


def _descends_from_a_layer(tensor: Tensor) -> bool:
    return is_split(mark := mark_of(tensor)) and not mark.value.made_from_constants


def _split_again(recorder: Recording, arguments: dict[str, Any], call: Any, owner: Any) -> dict[str, Any]:
    """The arguments, with each tensor that is not split as it was the first time replaced by a copy that is."""
    splits = {read.position[0]: read.split for read in call.reads if read.split}
    given, scope = dict(arguments), owner() or recorder.scope
    for name, split in (splits or {"self": call.made[0].placement}).items():
        mark = mark_of(arguments[name])
        # One sequence draws at once, however its tokens are cut.
        batch = is_split(mark) and (
            1 if mark.scope.grain == call.grain == 0 and call.batch == 1 else mark.value.layout.batch
        )
        if not (batch and (batch, mark.scope.options) == (call.batch, scope.options)):
            recorder.pending.read([arguments[name]])
            start = Start(("self", None), call.batch, split)
            given[name] = recorder.defer(known_operator(_CLONE), {"self": arguments[name]}, start, scope)
            given[name] = arguments[name] if given[name] is NotImplemented else given[name]
    return given


def _fingerprint(device: torch.device, generator: torch.Generator | None) -> int:
    """A number that stands for the generator's state. That is on the host for every device, so nothing waits."""
    if generator is None and device.type == "cuda" and generators.counts(default := generators.default_on(device)):
        return generators.place_of(default)
    if generator is not None:
        state = generator.get_state()
    else:
        state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return int.from_bytes(
        hashlib.blake2b(ctypes.string_at(state.data_ptr(), state.nbytes), digest_size=7).digest(), "little"
    )
