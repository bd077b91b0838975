"""The two places where PyTorch has no hook, and one of its classes is changed for as long as a block is open.

Neither shows in any model, and neither changes what another thread does.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from wholebatch._torch import dispatch

_CALL = "_compiled_call_impl"  # where `Module.__call__` looks first


class Patch:
    """Attributes of a class, replaced while anyone holds this."""

    def __init__(self, cls: Any, **replacements: Any) -> None:
        self._cls, self._replacements = cls, replacements
        self._originals = {name: vars(cls)[name] for name in replacements}
        self._holders: set[int] = set()
        self._lock = threading.RLock()

    def hold(self, holder: object) -> None:
        with self._lock:
            if not self._holders:
                self._put(self._replacements)
            self._holders.add(id(holder))

    def release(self, holder: object) -> None:
        with self._lock:
            if self._holders == {id(holder)}:
                self._put(self._originals)
            self._holders.discard(id(holder))

    def _put(self, attributes: dict[str, Any]) -> None:
        for name, item in attributes.items():
            setattr(self._cls, name, item)


class _Calls:
    def __init__(self, divert: Callable[[nn.Module, Any], Any]) -> None:
        self._divert = divert

    @dispatch.never_compiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        own = module.__dict__.get(_CALL)
        return own if torch.compiler.is_compiling() else self._divert(module, own)

    def __set__(self, module: nn.Module, call: Any) -> None:
        module.__dict__[_CALL] = call

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[_CALL]


def on_calls(divert: Callable[[nn.Module, Any], Any]) -> Patch:
    """A module's call goes to `divert(module, own)`, unless that is None. `own` is what `Module.compile` has set."""
    return Patch(nn.Module, **{_CALL: _Calls(divert)})


def plain_call(module: nn.Module) -> Any:
    """A module's hooks and its `forward`."""
    return module._call_impl


def any_compiled(modules: list[nn.Module]) -> bool:
    """By `torch.compile`, in any of the ways that show on a module."""
    for own in map(vars, modules):
        wraps = "forward" in own and hasattr(own["forward"], "_torchdynamo_orig_callable")
        if wraps or "_orig_mod" in own["_modules"] or own.get(_CALL) is not None:
            return True
    return False


_Guard: Any = torch._C._InferenceMode
_enter_guard, _exit_guard = _Guard.__enter__, _Guard.__exit__


@dispatch.never_compiled
def _enter(guard: Any) -> None:
    inference_guards.hold(guard)  # it may outlast the block
    _enter_guard(guard)


@dispatch.never_compiled
def _exit(guard: Any, *error: Any) -> None:
    _exit_guard(guard, *error)
    dispatch.mend_keys()
    inference_guards.release(guard)


# `inference_mode` puts back the dispatch keys that it found. If the recorder has come since, it would then see nothing.
# If it has gone, every later operator on the thread would fail.
inference_guards = Patch(_Guard, __enter__=_enter, __exit__=_exit)
