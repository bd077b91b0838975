"""The block that users open: its arguments, and what happens at its two ends."""

from __future__ import annotations

import os
import weakref
from typing import Any

from torch import nn

from wholebatch._errors import BadValue, WholebatchError, require_positive
from wholebatch._exact.graph import Options
from wholebatch._exact.run.spill import Spill
from wholebatch._exact.trace import extensions
from wholebatch._exact.trace.recorder import Recorder, current
from wholebatch._exact.trace.scope import Scope
from wholebatch._torch import dispatch, internals, nodes

Directory = str | os.PathLike[str] | None

_REFUSED = {
    "DataParallel": "is an nn.DataParallel, whose threads would each normalise a part of the batch alone. Use one GPU, "
    "or DistributedDataParallel with wholebatch.convert(model, sync='full')",
    **dict.fromkeys(
        ("FullyShardedDataParallel", "FSDPModule"),
        "is sharded by FSDP, which frees its weights before the micro-batches have used them. Use "
        "DistributedDataParallel instead",
    ),
}


def check_arguments(model: object, microbatch: object, spill: object) -> None:
    if not isinstance(model, nn.Module):
        raise BadValue(f"expected an nn.Module, not {type(model).__name__}. Wrap several in an nn.ModuleList.")
    require_positive(microbatch, "microbatch")
    if not isinstance(spill, str | os.PathLike | None) or spill == "":
        raise BadValue(f"spill must be a directory, or None for host memory, not {spill!r}.")


def _refuse_unsupported(model: nn.Module) -> None:
    for cls, path in {type(module): path for path, module in model.named_modules()}.items():
        for base in cls.__mro__:
            if base.__name__ in _REFUSED and base.__module__.startswith(("torch.", "fairscale.")):
                raise WholebatchError(f"{f'layer {path!r}' if path else 'the model'} {_REFUSED[base.__name__]}.")


class Block:
    """What `exact` returns. Use it in a `with` statement, or call `open` and `close`. It can be opened again."""

    def __init__(self, model: nn.Module, microbatch: int, spill: Directory) -> None:
        check_arguments(model, microbatch, spill)
        self._model, self._microbatch = model, int(microbatch)
        self._directory = None if spill is None else os.fspath(spill)
        self._recorder: Recorder | None = None
        self._joined = False

    @internals.uncompiled
    def open(self) -> Block:
        """Starts splitting whatever runs the model's modules on this thread."""
        if self._recorder is not None:
            raise WholebatchError("this exact() block is already open. Close it first, or make another.")
        _refuse_unsupported(self._model)
        dispatch.remove(lambda mode: isinstance(mode, Recorder) and not mode.is_open())
        recorder = current()
        self._joined = recorder is not None
        if recorder is None:
            extensions.state.calls = ()  # Ctrl-C can have hidden the end of one
            recorder = Recorder(Scope(Options(self._microbatch, Spill(self._directory))), nodes.task())
        recorder.scope.add(self._model)
        self._recorder = recorder
        if not self._joined:
            dispatch.push(recorder)
        return self

    def close(self) -> None:
        """Computes whatever Python still holds, and stops. Closing a closed block does nothing."""
        self._close(interrupted=False)

    def __enter__(self) -> Block:
        try:
            self.open()
            if not self._joined and self._recorder is not None:
                # Ctrl-C can fall before `__exit__` does anything. The block then ends as this object goes.
                self._recorder.is_open = weakref.ref(self)
        except KeyboardInterrupt:
            self._close(interrupted=True)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._close(interrupted=kind is not None and issubclass(kind, KeyboardInterrupt))

    @internals.uncompiled
    def _close(self, interrupted: bool) -> None:
        recorder = self._recorder
        if recorder is None:
            return
        if self._joined:
            self._recorder = None
            recorder.scope.discard(self._model)
            return
        if not interrupted and recorder not in dispatch.modes():
            raise WholebatchError("an exact() block must be closed on the thread that opened it. Close it there.")
        try:
            self._recorder, recorder.is_open = None, bool
            extensions.stop()
            dispatch.remove(lambda mode: mode is recorder)
            recorder.tape.abandon() if interrupted else recorder.tape.settle()
        except KeyboardInterrupt:
            dispatch.remove(lambda mode: mode is recorder)
            recorder.tape.abandon()
            raise
        recorder.hook_results()


def exact(model: nn.Module, microbatch: int, *, spill: Directory = None) -> Block:
    """A context manager in which `model` runs one micro-batch at a time, with the results of the whole batch.

    Outputs, gradients, running statistics, hooks and the effects of the model's Python are those of the unsplit step.
    Whatever cannot be split runs whole, and splitting resumes after it. The model is neither wrapped nor changed. The
    block may hold one forward, a step or a whole training run, and backward may come after it.

    Args:
        model: Any module, converted or not. For several, pass an `nn.ModuleList`.
        microbatch: The number of samples whose activations the device holds at once.
        spill: Where the other samples' activations wait: None for host memory, or a directory.
    """
    return Block(model, microbatch, spill)


def _leave_in_child() -> None:
    """A DataLoader's worker is forked from the thread that is recording."""
    extensions.stop()
    if current() is not None:
        dispatch.remove(lambda mode: isinstance(mode, Recorder))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
