"""Finds the BatchNorm layers of a model, and watches stock ones."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from wholebatch._batchnorm.layer import Layer
from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._torch.internals import StockBatchNorm

SKIPPED = "_wholebatch_skipped"  # an attribute, so that copies and pickles keep it


class Wrapper(nn.Module):
    """A module that stands in another's place in the tree, as `Exact` does."""

    module: nn.Module


def unwrapped(module: nn.Module) -> nn.Module:
    return unwrapped(module.module) if isinstance(module, Wrapper) else module


def is_batch_norm(module: nn.Module | None) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return all(hasattr(module, key) for key in ("running_mean", "num_batches_tracked")) and (
            "BatchNorm" in getattr(module, "original_name", "")
        )
    # Quantised layers share the base class, and never train.
    return isinstance(module, StockBatchNorm) and not any(
        base.__module__.startswith("torch.ao.nn.quantized") for base in type(module).__mro__
    )


def paths_in(model: nn.Module) -> dict[nn.Module, str]:
    """Every module under `model`, itself included, with its first path. A wrapper gives way to what it wraps."""
    if not isinstance(model, nn.Module):
        raise BadValue(f"expected an nn.Module, not {type(model).__name__}. Wrap several in an nn.ModuleList.")
    paths: dict[nn.Module, str] = {}
    for path, module in model.named_modules():
        paths.setdefault(unwrapped(module), path)
    return paths


def batch_norms(model: nn.Module) -> list[tuple[str, Any]]:
    """Every BatchNorm under `model`, itself included, with its path. A shared layer is listed once."""
    return [(path, module) for module, path in paths_in(model).items() if is_batch_norm(module)]


def refuse_in_window(layers: Iterable[tuple[str, Any]], action: str) -> None:
    for path, layer in layers:
        if isinstance(layer, Layer) and layer._wholebatch.pending.in_window():
            raise WholebatchError(f"cannot {action}: {name(path)} is in an open accumulate() window. Close that first.")


class TemporaryHook:
    """A hook that lasts for one block. A copy of the model made meanwhile gets an inert one; compiled code omits it."""

    def __init__(self, action: Callable[..., None] | None = None, *, arguments: bool = False) -> None:
        self.action, self.arguments = action, arguments

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self.action is not None:
            self.action(*args if self.arguments else ())

    def __reduce__(self) -> tuple[Any, ...]:
        return TemporaryHook, ()
