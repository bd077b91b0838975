"""What an audit notes of each BatchNorm during the step. Values stay on the device until the end."""

import hashlib
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._batchnorm.functional import Call
from wholebatch._batchnorm.layer import running_of
from wholebatch._batchnorm.models import TemporaryHook
from wholebatch._torch import dispatch, internals
from wholebatch._torch.recomputation import is_recomputing


class Summary(NamedTuple):
    updates: int
    in_replays: int
    samples: list[int]  # for each real forward that normalised by batch statistics
    finite_outputs: bool
    finite_buffers: bool
    digest: str


class Step:
    """One layer's step."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.ran = layer, False
        self._start = self._before = self._counter()
        self._mean: Tensor | None = None
        self._in_replays: list[Tensor] = []
        self._uncounted: list[Tensor] = []
        self._finite: list[Tensor] = []
        self._samples: list[int] = []

    def _counter(self) -> Tensor:
        counter: Tensor | None = self.layer.num_batches_tracked
        with dispatch.aside():
            return torch.zeros((), dtype=torch.long) if counter is None else counter.clone()

    def _enter(self, layer: Any, args: Any, kwargs: Any) -> None:
        x = next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)
        real = x is not None and x.dim() > 0 and not _is_trial(x)
        running, self.ran = running_of(layer) if real else None, self.ran or real
        with dispatch.aside():
            self._before, self._mean = self._counter(), running.mean.clone() if running else None
        if x is not None and real and not is_recomputing() and (layer.training or layer.running_mean is None):
            self._samples.append(len(x))

    def _leave(self, layer: Any, args: Any, y: Any) -> None:
        with dispatch.aside():
            updates = self._counter() - self._before
            if self._mean is not None:  # whoever calls F.batch_norm itself may leave the counter alone
                still = self._mean.isclose(layer.running_mean, 0, 0, equal_nan=True).all()
                self._uncounted.append(~still & (updates == 0))
                updates = updates + self._uncounted[-1]
            if is_recomputing():
                self._in_replays.append(updates)
            elif isinstance(y, Tensor) and not _is_trial(y):
                self._finite.append(y.detach().isfinite().all())

    def summary(self) -> Summary:
        running = running_of(self.layer)
        buffers = torch.cat(running[:2]).cpu() if running else torch.empty(0)
        return Summary(
            int(self._counter()) - int(self._start) + sum(map(int, self._uncounted)),
            sum(map(int, self._in_replays)),
            self._samples,
            all(self._finite),
            bool(buffers.isfinite().all()),
            hashlib.sha256(repr(buffers.tolist()).encode()).hexdigest(),
        )


class Watcher(Step):
    def attach(self, undo: ExitStack) -> None:
        if not isinstance(self.layer, torch.jit.ScriptModule):
            before, after = TemporaryHook(self._enter, arguments=True), TemporaryHook(self._leave, arguments=True)
            undo.enter_context(self.layer.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(self.layer.register_forward_hook(after, always_call=True))


class BareCalls(Step):
    """The calls of `F.batch_norm` on one pair of buffers, or on none, which are seen as a layer's would be."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(num_batches_tracked=None, running_mean=None, running_var=None))

    def watch(self, call: Call, kept: bool) -> Any:
        given, layer, y = call.arguments, self.layer, None
        if not given.get("training"):
            self.ran = True
            return call.run(given)
        layer.training, layer.momentum = True, given.get("momentum", 0.1)
        if kept:
            layer.running_mean, layer.running_var = given["running_mean"], given["running_var"]
        x = given["input"]
        # AdaIN and weight standardisation fold the samples into the channels, and normalise each alone on purpose.
        self._enter(layer, (x,) if kept or len(x) > 1 else (), {})
        try:
            y = call.run(given)
            return y
        finally:  # a recomputation may be stopped as soon as the kernel has run
            self._leave(layer, (), y[0] if isinstance(y, tuple) else y)


def _is_trial(x: Tensor) -> bool:
    return internals.is_fake(x) or internals.is_inferring_shapes()
