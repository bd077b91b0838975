"""The Python function that stands for one operator of a known step.

Its constants are not in its text, so the same operator in every layer shares one code object. For a convolution:

    def operator(step, args, kwargs):
        if len(args) != 9 or kwargs: return MISS
        a0, a1, a2, a3, ... = args
        if a0 is not step.tensors[17]() or a2 is not None or a3 != [1, 1] or ...: return MISS
        if not guard(a1) or getattr(storage_of(a1), MARK, None) is not None or flags() != (...): return MISS
        step.given.append(Given(Call(...), (None, step.snapshot(a1, False)), (), 0, 0))
        x2 = step.stand_in({"size": (256, 64, 56, 56), ...}, cuda, 102760448)
        return x2
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from wholebatch._exact.record.known import Given
from wholebatch._exact.record.standins import MARK
from wholebatch._exact.record.steps.known import MISS
from wholebatch._torch import dispatch, storage

_NAMES = {"MISS": MISS, "MARK": MARK, "Given": Given, "storage_of": storage.storage_of}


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

    def function(self) -> Callable[[Any, Any, Any], Any]:
        constants = ", ".join(f"c{number}" for number in range(len(self._constants)))
        body = [f"        {line}" for line in (*self._checks, *self._effects)]
        lines = f"def make({constants}):", "    def operator(step, args, kwargs):", *body, "    return operator"
        return dispatch.never_compiled(_maker_of("\n".join(lines))(*self._constants))  # type: ignore[no-any-return]
