"""Many forwards, one update of the running statistics."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from wholebatch._batchnorm.layer import Layer, running_of
from wholebatch._batchnorm.models import SKIPPED, TemporaryHook, batch_norms, refuse_in_window
from wholebatch._batchnorm.tracker import commit
from wholebatch._errors import WholebatchError, name

_opening = threading.Lock()


class Window:
    """What `accumulate` returns. Use it in a `with` block, or call `open` and `close`. It can be opened again."""

    def __init__(self, model: nn.Module, abandoned: Callable[[], bool] | None = None) -> None:
        self._model, self._abandoned = model, abandoned
        self._layers: list[Layer] | None = None
        self._undo = ExitStack()

    def open(self) -> Window:
        """Starts pooling."""
        layers = batch_norms(self._model)
        stock = [(path, x) for path, x in layers if not isinstance(x, Layer) and SKIPPED not in vars(x)]
        for path, layer in stock:
            _refuse_training(path, layer)
        with _opening:
            refuse_in_window(layers, "open a second window")
            if self._layers is not None:
                raise WholebatchError("this window is already open. Call commit() to begin the next batch.")
            self._layers = []
            for path, layer in layers:
                if isinstance(layer, Layer):
                    self._layers.append(layer)
                    layer._wholebatch.in_window, layer._wholebatch.target = True, layer.running_mean
                    if self._abandoned is not None:
                        layer._wholebatch.check_window = self._close_if_abandoned
                        self._undo.callback(setattr, layer._wholebatch, "check_window", None)
                    if layer._wholebatch.path is None:
                        layer._wholebatch.path = path or None
        for path, layer in stock:  # frozen now, but it could be switched to training in mid-window
            hook = TemporaryHook(partial(_refuse_training, path, layer))
            self._undo.enter_context(layer.register_forward_pre_hook(hook))
        return self

    def commit(self) -> None:
        """Makes each layer's one update, and begins the next batch. With sync="running", every rank must call it."""
        layers = [(layer._wholebatch, running_of(layer)) for layer in self._require_open("commit")]
        commit((tracker, running) for tracker, running in layers if running is not None)

    def discard(self) -> None:
        """Forgets what is pending, and begins the next batch. It communicates nothing."""
        for layer in self._require_open("discard"):
            layer._wholebatch.take()

    def close(self, *, commit: bool = True) -> None:
        """Commits (or, with `commit=False`, discards) and stops pooling. Closing a closed window does nothing."""
        if self._layers is None:
            return
        try:
            if commit:
                self.commit()
        finally:
            self.discard()
            for layer in self._layers:
                layer._wholebatch.in_window, layer._wholebatch.target = False, None
            self._layers = None
            self._undo.close()

    def __enter__(self) -> Window:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close(commit=kind is None)

    def _close_if_abandoned(self) -> None:
        if self._abandoned is not None and self._abandoned():
            self.close(commit=False)

    def _close_if_empty(self) -> bool:
        if empty := not any(layer._wholebatch.forwards for layer in self._layers or ()):
            self.close(commit=False)
        return empty

    def _require_open(self, action: str) -> list[Layer]:
        if self._layers is None:
            raise WholebatchError(f"cannot {action}: the window is not open. Use it in a `with` block, or call open().")
        return self._layers


def _refuse_training(path: str, layer: nn.Module) -> None:
    if layer.training:
        raise WholebatchError(
            f"{name(path)} ({type(layer).__name__}) is in training mode but is not converted, so it would update on "
            f"every forward. Call wholebatch.convert(model) first; to leave this layer as it is, add skip=[{path!r}]."
        )


def accumulate(model: nn.Module) -> Window:
    """A context manager in which the running statistics of the converted `model` stay still.

    On leaving, each layer makes one update from the mean and unbiased variance of everything that it saw. A layer that
    saw nothing makes none, and an exception discards what is pending. Each forward is still normalised alone.
    """
    batch_norms(model)
    return Window(model)
