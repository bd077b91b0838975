"""The minima and maxima of a batch that a step has computed, while the tensors that they came from are still deferred.

Such a tensor will be computed again, with other last bits. If that turns out to matter (see `extremes`), it is then
corrected to have the very extreme that it had.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Call, Summed
from wholebatch._exact.run.values import Binding, Value, made_by
from wholebatch._torch import dispatch, storage

_NAMES = "min", "max", "amin", "amax"


class Picked(NamedTuple):
    call: Call
    result: weakref.ref[Value]
    tensor: Tensor  # which Python may be given, and may write to
    numbers: Tensor

    def is_in(self, inputs: Iterable[Any], numbers: Collection[float]) -> bool:
        """The `inputs` are values, and snapshots, which share their tensors' addresses. `numbers` are Python's."""
        address = storage.address_to_read(self.tensor)
        if any(x is self.result() if type(x) is Value else storage.address_to_read(x) == address for x in inputs):
            return True
        return (
            bool(numbers)
            and self.numbers.numel() == 1
            and abs(dispatch.under(None, self.numbers.item)) in map(abs, numbers)
        )

    def restore(self, whole: Tensor) -> None:
        """Moves the numbers that are now at or beyond it."""
        x, is_least = self.call.reads[0].view.of(whole), self.call.made[0].placement == Summed("min")
        now = (x.amin if is_least else x.amax)(self.call.arguments.get("dim") or (), keepdim=True)
        before = self.numbers.reshape(now.shape)
        if 0 not in x.stride():
            torch.where((x < before if is_least else x > before).logical_or_(x == now), before, x, out=x)


Coming = list[tuple[weakref.ref[Value], Call, Value]]


def coming(due: list[Binding]) -> Coming:
    found = (x for x in due if x.call.made[0].placement in (Summed("min"), Summed("max")) and x.call.name in _NAMES)
    return [(weakref.ref(x.inputs[0]), x.call, y) for x in found if type(x.inputs[0]) is Value for y in made_by([x])]


def note(computed: Coming, table: weakref.WeakKeyDictionary[Value, list[Picked]]) -> None:
    for reference, call, result in computed:
        if (source := reference()) is not None and result.tensor is not None:
            table.setdefault(source, []).append(Picked(call, weakref.ref(result), result.tensor, result.tensor.clone()))
