"""The Python function that stands for one operator of a known step.

Lazy tensors are counted back from the latest, so the same operator in every layer is one function, which stays in the
processor's cache. With its constants written out, a convolution's is:

    def operator(step, args, kwargs):
        if len(args) != 9 or kwargs: return MISS
        a0, a1, a2, a3, ... = args
        if a0 is None or a0 is not step.tensors[-1]() or a2 is not None or a3 != [1, 1] or ...: return MISS
        if not guard(a1) or getattr(storage_of(a1), MARK, None) is not None or flags() != (...): return MISS
        step.given.append(Given(Call(...), [None, step.snapshot(a1, ...)], (), 0, 0))
        step.tensors.append(reference(x2 := step.coming.pop()))
        return x2
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from wholebatch._exact.record.known import Given
from wholebatch._exact.record.lazy import MARK
from wholebatch._exact.record.steps.known import MISS
from wholebatch._torch import dispatch, storage

Function = Callable[[Any, Any, Any], Any]

_NAMES = {"MISS": MISS, "MARK": MARK, "Given": Given, "storage_of": storage.storage_of, "reference": weakref.ref}


@functools.lru_cache(maxsize=2048)
def _maker_of(text: str) -> Callable[..., Any]:
    names: dict[str, Any] = dict(_NAMES)
    exec(compile(text, "<wholebatch step>", "exec"), names)
    return names["make"]  # type: ignore[no-any-return]


class Source:
    def __init__(self) -> None:
        self._checks: list[str] = []
        self._effects: list[str] = []
        self._constants: list[Any] = []

    def constant(self, item: Any) -> str:
        if item is None or item is True or item is False:
            return str(item)
        self._constants.append(item)
        return f"c{len(self._constants) - 1}"

    def unpack(self, names: list[str], sequence: str) -> None:
        self.misses_if(f"len({sequence}) != {len(names)}")
        if names:
            self._checks.append(f"{', '.join(names)}, = {sequence}")

    def misses_if(self, condition: str) -> None:
        """All the checks come before all the effects."""
        self._checks.append(f"if {condition}: return MISS")

    def add(self, effect: str) -> None:
        self._effects.append(effect)

    def function(self, known: dict[Hashable, Function]) -> Function:
        """One of those that are `known`, if it is the same."""
        constants = ", ".join(f"c{number}" for number in range(len(self._constants)))
        body = [f"        {line}" for line in (*self._checks, *self._effects)]
        text = "\n".join(
            [f"def make({constants}):", "    def operator(step, args, kwargs):", *body, "    return operator"]
        )
        if (key := (text, _key_of(self._constants))) not in known:
            known[key] = dispatch.never_compiled(_maker_of(text)(*self._constants))
        return known[key]


def _key_of(item: Any) -> Hashable:
    """Equal only if either would do. The function keeps alive whatever is told by its identity."""
    if isinstance(item, list | tuple):
        return type(item), *map(_key_of, item)
    if type(item) is dict:
        return tuple((key, _key_of(part)) for key, part in item.items())
    return repr(item) if isinstance(item, int | float | complex | str | torch.device) else id(item)
