"""Remembers which calls of a model fit in the budget unsplit, so that the next like them need not be recorded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from wholebatch._exact.run.summary import Summary
from wholebatch._exact.run.tally import Token
from wholebatch._torch import internals, nodes
from wholebatch._torch.trees import tensors_of

_MOST_FITS = 256
_SMALL = 2**12  # numbers in a tensor: boxes and labels, whose sizes differ at every step
_SLACK = 2  # times the step that the budget must hold before those sizes are only roughly compared


class Call(NamedTuple):
    """What decides the memory of a call, as far as can be seen from outside it."""

    exact: Hashable
    rough: Hashable


class Fit(NamedTuple):
    summary: Summary
    calls: int  # in the step
    plain: bool  # it can do without the recorder altogether


def _settings(item: Any) -> Hashable:
    """A scale, a size or a mode may set the work. Lists of names or of sizes are each sample's, and always differ."""
    if isinstance(item, int | float | str | None):
        return item
    if isinstance(item, Mapping):
        return tuple((key, _settings(part)) for key, part in item.items())
    if isinstance(item, list | tuple) and all(isinstance(part, int | float | None) for part in item):
        return tuple(item)
    return len(item) if isinstance(item, list | tuple) else id(type(item))


def describe(module: nn.Module, method: Hashable, args: Any, kwargs: dict[str, Any]) -> Call:
    tensors = tensors_of((args, kwargs))
    sizes = [(x.numel() if x.is_nested else x.shape, x.dtype, x.device, x.requires_grad) for x in tensors]
    parts = internals.modules_of([module])
    common = (
        id(module),
        method,
        _settings({**dict(enumerate(args)), **kwargs}),
        torch.is_grad_enabled(),
        tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "xpu", "mps")
        ),
        tuple([part.training for part in parts]),
        tuple([(p.requires_grad, p.dtype, p.is_cpu) for p in internals.members_of(parts, "_parameters")]),
    )
    # Small tensors can be the whole input, as token ids are.
    largest = max((x.numel() for x in tensors), default=0)
    small = [x.numel() < min(_SMALL, largest // 64) for x in tensors]
    large = tuple(size for size, is_small in zip(sizes, small, strict=True) if not is_small)
    total = sum(x.numel() for x, is_small in zip(tensors, small, strict=True) if is_small)
    return Call((common, tuple(sizes)), (common, large, total.bit_length()))


class Fits:
    def __init__(self) -> None:
        self._known: dict[Hashable, Fit] = {}
        self._awaiting: dict[weakref.ref[Token], tuple[Call, int]] = {}  # unrecorded calls, until their backward
        self.calls: list[Call] = []  # of the step being recorded
        self.coming: Call | None = None  # announced, but no operator of it has been seen
        self.plain = True
        self.is_compiled = False  # the model has been called by a compiled function
        self.splits = False  # a random operator drew in micro-batches, which an unsplit step would not repeat

    def begin(self) -> list[tuple[Token, int]]:
        """A recorded step begins. Returns what unrecorded calls still hold, which did not expect this one."""
        self.calls, self.plain, self.splits = [self.coming] if self.coming else [], True, False
        self.coming, held = None, self._held()
        self.calls += (call for call, _ in self._awaiting.values())
        return held

    def _held(self) -> list[tuple[Token, int]]:
        self._awaiting = {reference: entry for reference, entry in self._awaiting.items() if reference()}
        return [(token, nbytes) for reference, (_, nbytes) in self._awaiting.items() if (token := reference())]

    @property
    def is_idle(self) -> bool:
        return not self._held()

    def learn(self, summary: Summary, fitted: bool) -> None:
        unsplit = Summary(summary.unsplit_bytes, summary.unsplit_bytes, 1.0, 0, [])
        for key in (key for call in self.calls for key in call):
            self._known.pop(key, None)
            if fitted and not self.splits:
                self._known[key] = Fit(unsplit, len(self.calls), self.plain)
        self._known = dict(list(self._known.items())[-_MOST_FITS:])

    def find(self, call: Call, holds: Callable[[int], bool]) -> Fit | None:
        for key, slack in zip(call, (1, _SLACK), strict=True):
            if (fit := self._known.get(key)) is not None:
                nbytes, held = fit.summary.unsplit_bytes, self._held()
                needed = max(nbytes, sum(size for _, size in held) + nbytes // fit.calls)
                # An unrecorded call cannot give its memory back, so one that was not expected leaves room for more.
                needed *= 2 if len(held) >= fit.calls else 1
                return fit if holds(slack * needed) else None
        return None

    def forget(self) -> None:
        self._known = {}

    def ran(self, call: Call, fit: Fit, ends: set[Any]) -> None:
        """Counts an unrecorded call until its backward begins, or its results are dropped."""
        token = Token()
        reference, awaiting = weakref.ref(token), weakref.ref(self)
        self._awaiting[reference] = call, fit.summary.unsplit_bytes // fit.calls

        def spent(_: Any) -> None:
            if (fits := awaiting()) is not None and not nodes.keeps_graph():
                fits._awaiting.pop(reference, None)

        for node in ends:
            node.metadata[token] = node.register_prehook(spent)
