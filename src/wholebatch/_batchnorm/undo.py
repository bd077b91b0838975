"""Undoes a recomputation's update, for a module that makes its own and so cannot be told to leave it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from wholebatch._batchnorm import operators
from wholebatch._torch import dispatch, internals, regions


def in_recomputations(module: nn.Module | None, statistics: Iterable[Tensor | None] = ()) -> bool:
    """Each checkpoint that encloses this forward will leave those, and the module's own buffers, as it finds them.

    Returns whether any does.
    """
    if not (internals.has_saved_tensor_hooks() or internals.is_inside_autograd_function()):
        return False
    tensors, enclosing = [x for x in statistics if x is not None], regions.position().enclosing
    for region in enclosing:
        regions.around_recomputation(region, lambda: _saved(module, tensors))
    return bool(enclosing)


def _saved(module: nn.Module | None, statistics: list[Tensor]) -> Callable[[], None]:
    """Returns what puts them back."""
    named = {} if module is None else dict(module.named_buffers(recurse=False))
    tensors = list({id(x): x for x in (*statistics, *named.values())}.values())
    with dispatch.aside():
        copies = [x.detach().clone() for x in tensors]

    def restore() -> None:
        for key, buffer in named.items():  # it may have been replaced, and not written
            setattr(module, key, buffer)
        with dispatch.aside():
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.data.copy_(copy)

    return restore


def _from_compiled_code(buffers: list[Tensor], token: Tensor) -> None:
    in_recomputations(None, buffers)


in_compiled_recomputations = operators.define(
    "undo(Tensor[] buffers, Tensor(a!) token) -> ()", _from_compiled_code, lambda *args: None
)
with dispatch.InferenceMode(False):
    TOKEN = torch.zeros(1, device="cpu")  # an operator that writes to nothing would be compiled away
