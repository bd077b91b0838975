"""Remembers which calls of a model fit in the budget unsplit, so that the next like them need not be recorded."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from wholebatch._exact.graph.recent import Recent
from wholebatch._exact.run.summary import Summary
from wholebatch._exact.run.tally import Token
from wholebatch._torch import internals, nodes, patches
from wholebatch._torch.trees import tensors_of

_MOST_FITS = 256
_SMALL = 2**12  # numbers in a tensor: boxes and labels, whose sizes differ at every step
_SLACK = 2  # times the step that the budget must hold before those sizes are only roughly compared


class Call(NamedTuple):
    """What decides the memory of a call, as far as can be seen from outside it."""

    exact: Hashable
    rough: Hashable
    is_opaque: bool  # its functions cannot be watched
    kind: Hashable  # all but its arguments
    size: int  # the numbers in its largest one


class Sizes(NamedTuple):
    """The bytes that a call's functions returned."""

    total: float
    largest: float


class Fit(NamedTuple):
    summary: Summary
    calls: int  # in the step
    plain: bool  # it can do without the recorder altogether


def _settings(item: Any, fractions: bool) -> Hashable:
    """A scale, a size or a mode may set the work. Lists of names or of sizes are each sample's, and always differ."""
    if isinstance(item, int | float | str | None):
        return item if fractions or type(item) is not float else float
    if isinstance(item, Mapping):
        return tuple((key, _settings(part, fractions)) for key, part in item.items())
    if isinstance(item, list | tuple) and all(isinstance(part, int | float | None) for part in item):
        return tuple(_settings(part, fractions) for part in item)
    return len(item) if isinstance(item, list | tuple) else id(type(item))


def _has_a_fast_path(module: nn.Module) -> bool:
    """A function mode would turn the encoder from it, and the slow one gives other values where there is padding."""
    return isinstance(module, nn.TransformerEncoder) and not module.training and module.use_nested_tensor


def _has_compiled(modules: list[nn.Module]) -> bool:
    kinds = set(map(type, modules))
    return patches.any_compiled(modules) or any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds)


def _state(module: nn.Module) -> Hashable:
    """What compiled code is specialised on. Other fractions, such as a rate on a schedule, do not set a size."""
    own = vars(module).items()
    return tuple([x for key, x in own if type(x) in (bool, int, str) or (type(x) is float and _is_a_size(key))])


def _is_a_size(key: str) -> bool:
    return "scale" in key or "size" in key or "ratio" in key


def describe(module: nn.Module, method: Hashable, args: Any, kwargs: dict[str, Any], compiled: bool) -> Call:
    tensors = tensors_of((args, kwargs))
    sizes = [(x.numel() if x.is_nested else x.shape, x.dtype, x.device, x.requires_grad) for x in tensors]
    parts = internals.modules_of([module])
    has_encoders = any(issubclass(kind, nn.TransformerEncoder) for kind in set(map(type, parts)))
    opaque = compiled or _has_compiled([module]) or (has_encoders and any(map(_has_a_fast_path, parts)))
    unseen = opaque or _has_compiled(parts)
    common = (
        id(module),
        method,
        torch.is_grad_enabled(),
        tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "xpu", "mps")
        ),
        (internals.has_saved_tensor_hooks(), internals.is_inside_autograd_function()),
        tuple(map(_state, parts)) if unseen else tuple([part.training for part in parts]),
        tuple([(p.requires_grad, p.dtype, p.is_cpu) for p in internals.members_of(parts, "_parameters")]),
    )
    # Small tensors can be the whole input, as token ids are.
    largest = max((x.numel() for x in tensors), default=0)
    small = [x.numel() < min(_SMALL, largest // 64) for x in tensors]
    large = tuple(size for size, is_small in zip(sizes, small, strict=True) if not is_small)
    total = sum(x.numel() for x, is_small in zip(tensors, small, strict=True) if is_small)
    # A fraction may change at every step, as a schedule's does. If it enlarges the call, that is seen as it runs.
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    exact, rough = (_settings(given, True), *sizes), (_settings(given, unseen), large, total.bit_length())
    return Call((common, exact), (common, rough), opaque, common, largest)


class Fits:
    def __init__(self) -> None:
        self._known: dict[Hashable, Fit] = {}
        self._sizes: Recent[Sizes | None] = Recent(_MOST_FITS)
        self._too_large: Recent[bool] = Recent(_MOST_FITS)
        self._least_too_large: Recent[int] = Recent(_MOST_FITS)  # the size, for each kind
        self._awaiting: dict[weakref.ref[Token], tuple[Call, int]] = {}  # unrecorded calls, until their backward
        self.calls: list[Call] = []  # of the step being recorded
        self.coming: Call | None = None  # announced, but no operator of it has been seen
        self.plain = True
        self.is_compiled = False  # the model has been called by a compiled function
        self.has_compiled_parts = False
        self.has_split = False  # some step has not fitted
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
        self.has_split |= not fitted
        for call in self.calls:
            self._too_large[call.rough] = not fitted or self.splits
            least = self._least_too_large.get(call.kind) or sys.maxsize
            self._least_too_large[call.kind] = max(least, call.size + 1) if fitted else min(least, call.size)
            for key in call[:2]:
                self._known.pop(key, None)
                if fitted and not self.splits:
                    self._known[key] = Fit(unsplit, len(self.calls), self.plain)
        self._known = dict(list(self._known.items())[-_MOST_FITS:])

    def find(self, call: Call, holds: Callable[[int], bool]) -> Fit | None:
        if not (call.is_opaque or self.sizes_of(call)):
            return None
        for key, slack in ((call.exact, 1), (call.rough, _SLACK)):
            if (fit := self._known.get(key)) is not None:
                nbytes, held = fit.summary.unsplit_bytes, self._held()
                needed = max(nbytes, sum(size for _, size in held) + nbytes // fit.calls)
                # An unrecorded call cannot give its memory back, so one that was not expected leaves room for more.
                needed *= 2 if len(held) >= fit.calls else 1
                return fit if holds(slack * needed) else None
        return None

    def may_fit(self, call: Call) -> bool:
        if (is_too_large := self._too_large.get(call.rough)) is None:  # as at each new length
            return call.size < (self._least_too_large.get(call.kind) or sys.maxsize)
        return not is_too_large

    def measured(self, call: Call, sizes: Sizes | None) -> None:
        self._sizes[call.rough] = sizes
        if sizes or self._sizes.get(call.exact):
            self._sizes[call.exact] = sizes

    def sizes_of(self, call: Call) -> Sizes | None:
        return self._sizes.get(call.exact) or self._sizes.get(call.rough)

    def forget(self, call: Call | None = None) -> None:
        """That call, or all."""
        self._known = {key: fit for key, fit in self._known.items() if call is not None and key not in call[:2]}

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
