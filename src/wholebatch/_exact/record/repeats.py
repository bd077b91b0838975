"""Makes a model's own checkpoints cost nothing.

A checkpoint runs its function again in backward. But a value depends only on its operator and on what that was given,
so a call that repeats one from the first pass gets the very same values. The graph is then the one that the model would
have without the checkpoint, and the planner keeps or recomputes them as the budget allows.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import view_of
from wholebatch._exact.run.ledger import Ledger
from wholebatch._exact.run.values import Binding, Value
from wholebatch._torch import dispatch, internals, storage


def may_be_repeated() -> bool:
    return internals.has_saved_tensor_hooks() or internals.is_inside_autograd_function()


def _key(call: Call, inputs: list[Any], numbers: tuple[Any, ...], seed: int) -> Hashable:
    """A snapshot shares its tensor's address for just as long as the two are equal."""
    return call, numbers, seed, *(id(x) if type(x) is Value else (storage.address_to_read(x),) for x in inputs)


def _key_of(binding: Binding) -> Hashable:
    return _key(binding.call, binding.inputs, binding.numbers, binding.seed)


def note(ledger: Ledger, binding: Binding) -> None:
    if not binding.call.ordered:
        ledger.first_passes[_key_of(binding)] = binding


def values_of(ledger: Ledger, call: Call, inputs: list[Any], numbers: tuple[Any, ...], seed: int) -> list[Value] | None:
    """Those that the same call made in a first pass, if they can still be had."""
    binding = ledger.first_passes.get(key := _key(call, inputs, numbers, seed))
    if binding is None or _key_of(binding) != key or (binding.ran and call.sums):
        return None
    found = [reference() for reference in binding.outputs]
    if any(value is not None and value.maker is None for value in found):
        return None
    made_from_constants = all(value.made_from_constants for value in found if value is not None)
    values = [
        value or Value(made.layout, binding, made_from_constants) for value, made in zip(found, call.made, strict=True)
    ]
    binding.outputs = list(map(weakref.ref, values))
    return values


def once(ledger: Ledger, key: Hashable, source: Tensor | None, make: Callable[[], Tensor], backward: bool) -> Tensor:
    """A whole tensor that follows from `key` and `source`, such as a weight's cast. A recomputation is given the first
    pass's, since with another it would seem to be other work."""
    if source is not None:
        key = key, storage.address_to_read(source), view_of(source)
    if backward:
        _, earlier = ledger.first_wholes.pop(key, (None, None)) if torch.is_grad_enabled() else (None, None)
        return make() if earlier is None else earlier
    made = make()
    if may_be_repeated() and not made.is_inference():
        # The first keeps the source's address from being reused. The second stays as it is, whatever is written to
        # `made`.
        kept, copy = (x if x is None else dispatch.under(None, storage.lazy_copy, x) for x in (source, made))
        if copy is not None and (source is None or kept is not None):
            ledger.count_as_one(made, copy)
            ledger.first_wholes[key] = kept, copy
    return made
