"""Finds and replaces the tensors in arguments and results: in containers, dataclasses and other plain objects."""

import copy
import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from wholebatch._torch.internals import tree_map

_DEPTH = 6  # of objects within objects; containers do not count


def map_tensors(change: Callable[[Tensor], Any], tree: Any, _inside: tuple[int, ...] = ()) -> Any:
    """A copy of `tree` with each tensor changed. Objects that hold no tensor are not copied."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if isinstance(leaf, nn.Module | type | ModuleType) or id(leaf) in _inside or len(_inside) >= _DEPTH:
            return leaf
        changes = 0

        def counted(tensor: Tensor) -> Any:
            nonlocal changes
            changes += 1
            return change(tensor)

        # pytree does not open a subclass of a container.
        items = dict(leaf) if isinstance(leaf, dict) else list(leaf) if isinstance(leaf, list | tuple) else None
        new_items, attributes = map_tensors(counted, (items, _attributes(leaf)), (*_inside, id(leaf)))
        if not changes:
            return leaf
        twin: Any = type(leaf)(new_items) if isinstance(leaf, tuple) else copy.copy(leaf)
        if isinstance(leaf, dict):
            for key, item in new_items.items():
                twin[key] = item
        elif isinstance(leaf, list):
            twin[:] = new_items
        for key, value in attributes.items():
            object.__setattr__(twin, key, value)  # a dataclass may be frozen
        return twin

    return tree_map(lambda leaf: leaf if leaf is None or type(leaf) in (int, float, bool, str) else visit(leaf), tree)


def _attributes(leaf: Any) -> dict[str, Any]:
    fields = dataclasses.fields(leaf) if dataclasses.is_dataclass(leaf) else ()
    return {**{f.name: getattr(leaf, f.name) for f in fields if hasattr(leaf, f.name)}, **getattr(leaf, "__dict__", {})}


def tensors_of(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found
