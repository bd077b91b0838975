"""Whose work is split. It is read from the call stack, since hooks would show in the model's copies and pickles."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from wholebatch._exact.graph import Options
from wholebatch._torch import dispatch, nodes

_PACKAGE = str(Path(__file__).parents[2])
_LARGE = 16 * 2**20  # bytes. A smaller tensor will not decide whether a step fits on any GPU
_MOST_BATCHES = 8  # a detector splits by image and by region, and the number of regions changes at every step
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


def running_locals(*, through_functions: bool = False) -> dict[str, Any]:
    """Those of the innermost method of a module. There are none within an autograd.Function, which may be in C++."""
    for frame in _frames():
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] in ("self", "ctx"):
            found = frame.f_locals
            if isinstance(found.get("self"), nn.Module):
                return found
            if nodes.is_custom(found.get("ctx")) and not through_functions:
                break
    return {}


def running_module() -> nn.Module | None:
    return running_locals().get("self")


class Scope:
    """One outermost block. Autograd's graph holds this until backward, so it must hold no model or tensor."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.models: list[weakref.ref[nn.Module]] = []
        self.floor = dispatch.under(None, nodes.unused_priority)  # older autograd nodes are not this block's
        self.batches: dict[int, None] = {}  # the latest numbers of samples at which splitting started
        self.buffers: list[weakref.ref[Any]] = []  # behind the stand-ins
        self.draws: dict[Any, Any] = {}  # how each state of a generator was drawn from
        self.synchronised = False
        self._members: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._first, self._calls = 0, 0

    def add(self, model: nn.Module) -> None:
        self.models.append(weakref.ref(model))
        self._members.clear()

    def discard(self, model: nn.Module) -> None:
        self.models.remove(weakref.ref(model))
        self._members.clear()

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        for reference in self.models:
            if (model := reference()) is not None:
                for path, module in model.named_modules():
                    yield path, module
                    while type(module).__module__ == "wholebatch" and "module" in vars(module):  # an `Exact`
                        module = module.module
                        yield path, module

    def owns(self, module: nn.Module | None) -> bool:
        if module is None:
            return False
        if module not in self._members:  # it may have been added since the block opened
            self._members.update({module: False} | {member: True for _, member in self.modules()})
        return self._members[module]

    def note_batch(self, batch: int) -> None:
        self.batches = dict.fromkeys([*self.batches, batch][-_MOST_BATCHES:])

    def started(self, module: nn.Module, batch: int) -> int:
        """Notes where splitting has started. Returns how often the model has been called again since `settled`."""
        self.note_batch(batch)
        if not self._first:
            self._first = id(module)
        elif self._first == id(module):
            self._calls += 1
        return self._calls

    def settled(self) -> None:
        self._first, self._calls = 0, 0

    def warn_if_large(self, sizes: list[int], why: str) -> None:
        model = next((reference() for reference in self.models), None)
        if max(sizes, default=0) < _LARGE or model is None or model in _warned:
            return
        _warned.add(model)
        frame: Any = next((f for f in _frames() if f.f_globals.get("__name__", "").partition(".")[0] != "torch"), None)
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else (__file__, 0)
        message = (
            f"a tensor of {max(sizes) / 2**20:,.0f} MiB is held for the whole batch {self.place()}, at "
            f"{Path(file).name}:{line}, because {why}. The results are right, but this memory grows with the batch."
        )
        warnings.warn_explicit(message, UserWarning, file, line)

    def place(self) -> str:
        module = running_locals(through_functions=True).get("self")
        path = next((path for path, member in self.modules() if member is module), None)
        if path is not None:
            return f"in {f'layer {path!r}' if path else 'the model'} ({type(module).__name__})"
        return "outside the model" if nodes.running() is None else f"in the backward pass ({nodes.running().name()})"
