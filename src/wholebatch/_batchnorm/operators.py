"""Defines custom operators: single steps to compilers and checkpointing, with ordinary Python inside."""

from collections.abc import Callable
from typing import Any

import torch

from wholebatch._torch.internals import is_watched

_library = torch.library.Library("wholebatch", "DEF")  # a sixth of `custom_op`'s cost per call

# A CUDA graph would replay the launches and skip the Python that chose them.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)


def are_seen() -> bool:
    """With nobody to see an operator, the trip through the dispatcher is a cost and nothing more."""
    return torch.compiler.is_compiling() or is_watched()


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"wholebatch::{name}", fake, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.wholebatch, name).default

    def call(*args: Any) -> Any:
        return operator(*args) if are_seen() else run(*args)

    return call
