"""Many forwards, one update of the running statistics."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from wholebatch._batchnorm import functional
from wholebatch._batchnorm.convert import call_to_convert
from wholebatch._batchnorm.layer import Layer, running_of
from wholebatch._batchnorm.models import SKIPPED, TemporaryHook, batch_norms, refuse_in_window
from wholebatch._batchnorm.pending import Opening
from wholebatch._batchnorm.tracker import commit
from wholebatch._errors import WholebatchError, name

_one_at_a_time = threading.Lock()


class Window:
    """What `accumulate` returns. Use it in a `with` block, or call `open` and `close`. It can be opened again."""

    def __init__(self, model: nn.Module, abandoned: Callable[[], bool] | None = None) -> None:
        self._model, self._abandoned = model, abandoned
        self._layers: list[Layer] = []
        self._opening = Opening()
        self._hooks = ExitStack()
        self._bare = functional.Pool(model)

    def open(self) -> Window:
        """Starts pooling."""
        layers = batch_norms(self._model)
        stock = [(path, x) for path, x in layers if not isinstance(x, Layer) and SKIPPED not in vars(x)]
        for path, layer in stock:
            _refuse_training(self._model, path, layer)
        with _one_at_a_time:
            refuse_in_window(layers, "open a second window")
            if self._opening.is_open:
                raise WholebatchError("this window is already open. Call commit() to begin the next batch.")
            functional.refuse_if_watched(self._model, (functional.POOL,), "open a second window")
            opening = self._opening = Opening(check=self._close_if_abandoned if self._abandoned else None)
            self._layers = [layer for _, layer in layers if isinstance(layer, Layer)]
            try:
                opening.is_open = True
                for path, layer in layers:
                    if isinstance(layer, Layer):
                        layer._wholebatch.pending.join(opening, layer.running_mean)
                        if path and layer._wholebatch.path is None:
                            layer._wholebatch.configure(path=path)
                for path, layer in stock:  # frozen now, but it could be switched to training in mid-window
                    hook = TemporaryHook(partial(_refuse_training, self._model, path, layer, weakref.ref(opening)))
                    self._hooks.enter_context(layer.register_forward_pre_hook(hook))
                self._bare = functional.Pool(self._model)
                self._hooks.enter_context(self._bare.watching(partial(_is_open, weakref.ref(opening))))
            except BaseException:
                self.close(commit=False)
                raise
        return self

    def commit(self) -> None:
        """Makes each layer's one update, and begins the next batch. With sync="running", every rank must call it."""
        layers = [(layer._wholebatch, running_of(layer)) for layer in self._require_open("commit")]
        self._bare.witness.name_the_changed()
        commit((tracker, running) for tracker, running in (*layers, *self._bare.layers()) if running is not None)
        self._bare.witness.look()

    def discard(self) -> None:
        """Forgets what is pending, and begins the next batch. It communicates nothing."""
        for layer in self._require_open("discard"):
            layer._wholebatch.pending.take()
        for tracker, _ in self._bare.layers():
            tracker.pending.take()

    def close(self, *, commit: bool = True) -> None:
        """Commits (or, with `commit=False`, discards) and stops pooling. Closing a closed window does nothing."""
        try:
            if commit and self._opening.is_open:
                self.commit()
        finally:
            self._opening.is_open, self._opening.check = False, None
            self._hooks.close()

    def __enter__(self) -> Window:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close(commit=kind is None)

    def _close_if_abandoned(self) -> None:
        if self._abandoned is not None and self._abandoned():
            self.close(commit=False)

    def _close_if_empty(self) -> bool:
        trackers = [layer._wholebatch for layer in self._layers] + [tracker for tracker, _ in self._bare.layers()]
        if empty := not any(tracker.pending.forwards() for tracker in trackers):
            self.close(commit=False)
        return empty

    def _require_open(self, action: str) -> list[Layer]:
        if not self._opening.is_open:
            raise WholebatchError(f"cannot {action}: the window is not open. Use it in a `with` block, or call open().")
        return self._layers


def _is_open(opening: weakref.ref[Opening]) -> bool:
    found = opening()
    if found is not None and found.check is not None:
        found.check()
    return found is not None and found.is_open


def _refuse_training(
    model: nn.Module, path: str, layer: nn.Module, opening: weakref.ref[Opening] | None = None
) -> None:
    if layer.training and (opening is None or getattr(opening(), "is_open", False)):
        raise WholebatchError(
            f"{name(path)} ({type(layer).__name__}) is in training mode but is not converted, so it would update on "
            f"every forward. Call {call_to_convert(model)} first; to leave this layer as it is, add skip=[{path!r}]."
        )


def accumulate(model: nn.Module) -> Window:
    """Makes one update of the running statistics from many forwards, as gradient accumulation needs.

    Inside this accumulation window the statistics stay still. On leaving, each layer makes one update from the mean and
    unbiased variance of everything that it saw, with its momentum at that moment, whatever its mode is by then. A layer
    that saw nothing makes none, and an exception discards what is pending. Each forward is still normalised alone, so
    the gradients do not change: `exact` does that.

    Every thread sees the window. Copies and `state_dict` leave out what is pending; `load_state_dict` and
    `reset_running_stats` discard it. Refused: a training layer that was neither converted nor skipped, a second window
    on a layer, and `convert`, `revert` or a forward on swapped buffers (`functional_call`) in mid-window.

    Args:
        model: A converted model.

    Returns:
        A context manager. Its `commit()` updates now and begins the next batch, and `discard()` forgets what is
            pending. For callbacks it has `open()` and `close(commit=True)`.

    Examples:
        >>> layer = wb.BatchNorm1d(1, momentum=1.0)
        >>> with wb.accumulate(layer):
        ...     for x in torch.arange(6.0).view(6, 1).split(2):
        ...         layer(x).sum().backward()
        >>> float(layer.running_mean), float(layer.running_var), int(layer.num_batches_tracked)
        (2.5, 3.5, 1)
    """
    batch_norms(model)
    return Window(model)
