"""What a capture does to Python state: undone if the call fails, and given real tensors if it succeeds."""

from __future__ import annotations

import random
import sys
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from wholebatch._exact.graph import module_name, refusal
from wholebatch._exact.watch import Survey, numpy_state
from wholebatch._torch.trees import tensors_of

_NOTHING = nn.Module()
_RETURN_IT = "Return that tensor from forward instead"


class Journal:
    def __init__(self, model: nn.Module, call: Any, before: Survey) -> None:
        self._model, self._call = model, call
        self._saved = [(container, _contents(container), owner) for container, owner in before.containers]
        self._caches = [(cache, cache.cache_info().misses) for cache in before.caches]
        self._foreseeable, self._random = before.foreseeable, _random_states()
        self._waiting: list[tuple[Any, dict[Any, Any], Any]] = []  # a container, its new contents, and one key

    def __enter__(self) -> Journal:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:  # it may have kept a stand-in
                cache.cache_clear()
        if kind is not None:
            for container, contents, _owner in self._saved:
                _fill(container, contents)

    def is_foreseeable(self) -> bool:
        return self._foreseeable and _random_states() == self._random

    def withdraw(self) -> list[Any]:
        """Takes back whatever the forward kept that holds stand-ins, and returns it, to be computed like any output."""
        for container, old, owner in self._saved:
            new = _contents(container)
            kept = {key: fakes for key in new if new[key] is not old.get(key) and (fakes := _stand_ins(new[key]))}
            for key, fakes in kept.items():
                reachable = set(map(id, tensors_of(new[key])))
                if any(id(fake) not in reachable or isinstance(fake, nn.Parameter) for fake in fakes):
                    raise refusal(self._name(owner), f"it creates {key!r} during forward", "Run the model once first")
                self._waiting.append((container, new, key))
            if kept:
                _fill(container, old)
        for _, owner in Survey(self._model, self._call).fakes:
            raise refusal(self._name(owner), "it keeps a tensor beyond the call", _RETURN_IT)
        return [contents[key] for _, contents, key in self._waiting]

    def deposit(self, items: list[Any]) -> None:
        """Puts back what `withdraw` took, now with real tensors."""
        for (container, contents, key), item in zip(self._waiting, items, strict=True):
            contents[key] = item
            _fill(container, contents)

    def _name(self, owner: nn.Module) -> str:
        return module_name(next((path for path, module in self._model.named_modules() if module is owner), ""), owner)


def _stand_ins(item: Any) -> list[Tensor]:
    return [fake for fake, _ in Survey(_NOTHING, item).fakes]


def _random_states() -> Hashable:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and numpy_state(numpy)


def _contents(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _fill(container: Any, contents: dict[Any, Any]) -> None:
    now = _contents(container)
    if now.keys() != contents.keys() or any(now[key] is not contents[key] for key in now):
        container.clear()
        if isinstance(container, dict):
            container.update(contents)
        else:
            (container.update if isinstance(container, set) else container.extend)(contents.values())
