"""Forwards that normalise by batch statistics and record nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._batchnorm import functional, undo
from wholebatch._batchnorm.layer import Layer
from wholebatch._batchnorm.models import TemporaryHook, batch_norms
from wholebatch._torch.internals import bookkeeping, copy_all

_stock_pauses: list[nn.Module] = []


def is_paused(layer: nn.Module) -> bool:
    return layer in _stock_pauses or (isinstance(layer, Layer) and layer._wholebatch.pending.paused > 0)


@contextmanager
def paused(model: nn.Module) -> Iterator[None]:
    """Lets BatchNorm normalise by batch statistics as usual, and record nothing: for a probe, or SAM's second pass.

    It nests, and wins over an accumulation window. It covers stock layers too, by putting their buffers back.

    Args:
        model: Any module, converted or not.

    Returns:
        A context manager.

    Examples:
        >>> layer = nn.BatchNorm1d(4)
        >>> with wb.paused(layer):
        ...     y = layer(torch.randn(8, 4))
        >>> int(layer.num_batches_tracked)
        0
    """
    with ExitStack() as stack:
        for _, layer in batch_norms(model):
            stack.enter_context(layer._wholebatch.pending.pause() if isinstance(layer, Layer) else _undo_updates(layer))
        bare = functional.callers_in(model)
        stack.enter_context(functional.watching(bare, functional.PAUSE, partial(_without_update, model)))
        witness = functional.Witness(bare)
        yield
        witness.name_the_changed()


def _without_update(model: nn.Module, call: functional.Call) -> Any:
    return functional.on_scratch(call)[0] if functional.is_kept_by(model, call) else call.run(call.arguments)


@contextmanager
def _undo_updates(layer: Any) -> Iterator[None]:
    """Lets a stock layer update, and puts its buffers back.

    Turning `track_running_stats` off would change what autograd saves. A checkpoint that is recomputed across the
    block's edge would then mistake the running statistics for the batch's, and give wrong gradients silently.
    """
    saved: dict[str, Tensor] = {}

    def save() -> None:
        for key in ("running_mean", "running_var", "num_batches_tracked"):
            buffer = getattr(layer, key, None)
            if key not in saved and buffer is not None and not nn.parameter.is_lazy(buffer):
                saved[key] = buffer.clone()

    def before() -> None:
        save()  # a lazy layer has just filled in
        undo.in_recomputations(layer)  # which may come after the block

    def save_again() -> None:
        saved.clear()
        save()

    def restore() -> None:
        if saved:
            with bookkeeping():
                copy_all([getattr(layer, key) for key in saved], list(saved.values()))

    save()
    with ExitStack() as stack:
        _stock_pauses.append(layer)
        stack.callback(_stock_pauses.remove, layer)
        stack.callback(restore)  # for compiled and scripted code, which runs no hook
        if not isinstance(layer, torch.jit.ScriptModule):
            stack.enter_context(layer.register_forward_pre_hook(TemporaryHook(before)))
            stack.enter_context(layer.register_forward_hook(TemporaryHook(restore), prepend=True, always_call=True))
            stack.enter_context(layer.register_load_state_dict_post_hook(TemporaryHook(save_again)))
        yield
