"""`Exact`: the block around a model's forward, as a module that takes the model's place in the tree."""

from __future__ import annotations

import copyreg
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import nn

from wholebatch._batchnorm.convert import borrowed, obstacle
from wholebatch._batchnorm.models import Wrapper, batch_norms
from wholebatch._distributed import ranks
from wholebatch._errors import WholebatchError
from wholebatch._exact.block import Block, Directory, may_fit, options_for
from wholebatch._exact.plan.budget import Memory, Options
from wholebatch._exact.record import gates, unrecorded
from wholebatch._exact.record.recorder import Recorder, current
from wholebatch._exact.run import fits
from wholebatch._exact.run.ledger import ledger_of
from wholebatch._torch import dispatch, internals
from wholebatch._torch.recomputation import is_recomputing
from wholebatch._torch.trees import map_tensors, tensors_of


class _Forward:
    """`forward`, with the wrapped model's signature: trainers read it to learn which inputs to pass."""

    def __get__(self, wrapper: Exact | None, owner: type[Exact]) -> Any:
        def forward(self: Exact, /, *args: Any, **kwargs: Any) -> Any:
            return self._run(self.module, args, kwargs)

        if wrapper is None:
            return forward
        signature = _signature(wrapper.module)
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return MethodType(forward, wrapper)


class _Method:
    """One of the model's own methods, such as `train_step`, called through the wrapper."""

    def __init__(self, wrapper: Exact, method: MethodType) -> None:
        self._wrapper, self.__wrapped__ = wrapper, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _lent_notes(self._wrapper):
            return self._wrapper._run(self.__wrapped__, args, kwargs, moves=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._wrapper, self.__name__)


@contextmanager
def _lent_notes(wrapper: Exact) -> Iterator[None]:
    """mmengine, for one, leaves a note on each module in the tree and then expects the module's methods to see it."""
    own = vars(wrapper.module)
    notes = {
        key: note
        for key, note in vars(wrapper).items()
        if key.startswith("_") and not hasattr(wrapper.module, key) and not hasattr(Exact, key)
    }
    own.update(notes)
    try:
        yield
    finally:
        for key in notes:
            own.pop(key, None)


class Exact(Wrapper):
    """`model`, with `exact` around each call of its `forward` and of its other methods.

    Call it with the whole batch, and it returns the model's whole output. `state_dict`, `named_parameters` and
    `get_submodule` use the model's own names, so you can wrap just a backbone without changing your checkpoints.

    Attributes are read and set through the wrapper; to index a `Sequential`, use `.module`. Calling a submodule
    directly, as `wrapper.backbone(x)`, is not split: use the block for that. If the model takes labels or has
    `save_pretrained`, `isinstance` sees its class too, as transformers' `Trainer` requires.

    The batch may stay on the CPU while the model is on a GPU. The wrapper then moves every CPU tensor among the
    arguments, a micro-batch at a time, and hands `forward` copies of the containers that held them.

    Args:
        model: Unmodified, converted or not. It is kept as `.module`.
        microbatch: The most samples in an operator, as for `exact`.
        memory: The budget, as for `exact`. It covers all the calls that await one backward pass.
        spill: Where activations may wait off the device, as for `exact`.

    Examples:
        >>> model = wb.Exact(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), microbatch=2)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> int(model.state_dict()["1.num_batches_tracked"])
        1
    """

    forward = _Forward()

    def __init__(
        self, model: nn.Module, microbatch: int | None = None, *, memory: Memory = None, spill: Directory = None
    ) -> None:
        options_for(model, microbatch, memory, spill)
        super().__init__()
        internals.share_members(self, model)
        directory = None if spill is None else os.fspath(spill)
        vars(self).update(module=model, microbatch=microbatch, spill=directory, _wholebatch_memory=memory)

    microbatch: int | None
    _wholebatch_memory: Memory = None  # not `memory`, which must reach the model's own. Old pickles lack it
    spill: str | None

    @internals.breaks_the_graph
    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any, moves: bool = True) -> Any:
        options, call, fit = _admit(self, function, args, kwargs, bool(dispatch.compiler_callback()))
        if fit is None or not fit.plain:
            return _record(self, options, call, fit is not None, function, (args, kwargs), moves)
        args, kwargs = _on_device_of(self.module, (args, kwargs)) if moves else (args, kwargs)
        late = _LateBlock(self.module, options)
        try:
            known = unrecorded.Unrecorded(late.ledger, self.module, call, fit, late.resume)
            result = unrecorded.run_call(known, function, args, kwargs)
        except BaseException as error:
            late.end(type(error))
            raise
        late.end(None)
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """transformers' Trainer asks a model's class whether it takes labels, and whether it can save its config."""
        model = vars(self).get("module")
        if model is None:
            return type(self)
        asked = hasattr(model, "save_pretrained") or any(
            "label" in name or name == "return_loss" for name in _signature(model).parameters
        )
        return model.__class__ if asked else type(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (type(self), object, None), self.__getstate__()  # type: ignore[attr-defined,no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        dropped = "_captured", "shared"  # which older pickles hold
        super().__setstate__({key: item for key, item in state.items() if key not in dropped})  # type: ignore[no-untyped-call]

    def _replicate_for_data_parallel(self) -> Any:
        raise WholebatchError(
            "nn.DataParallel cannot copy an Exact, and its copies would each normalise a part of the batch alone. Use "
            "one GPU (CUDA_VISIBLE_DEVICES=0), or DistributedDataParallel with wholebatch.convert(model, sync='full')."
        )

    # The wrapper takes the model's place in the tree, so whatever the model overrides must still reach it.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(name)
        found = getattr(self.module, name)
        return _Method(self, found) if type(found) is MethodType and found.__self__ is self.module else found

    def _belongs_to_model(self, name: str) -> bool:
        if "module" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            return False
        # Trainers keep private notes on the object that they are given, and take them from its __dict__ again.
        return not name.startswith("_") or hasattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._belongs_to_model(name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._belongs_to_model(name):
            delattr(self.module, name)
        else:
            super().__delattr__(name)

    @property
    def training(self) -> bool:
        return self.module.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "module" in vars(self):  # not from Module.__init__
            self.module.training = mode

    def train(self, mode: bool = True) -> Exact:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Exact:
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Exact:
        self.module._apply(*args, **kwargs)
        return self

    def get_submodule(self, target: str) -> nn.Module:
        return self.module.get_submodule(target) if target else self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def __repr__(self) -> str:
        settings = {"microbatch": self.microbatch, "memory": self._wholebatch_memory}
        given = "".join(f", {key}={value!r}" for key, value in settings.items() if value is not None)
        return f"Exact({self.module!r}{given})"


Exact.__module__ = "wholebatch"


@dispatch.never_compiled
def _admit(
    wrapper: Exact, function: Callable[..., Any], args: Any, kwargs: Any, compiled: bool
) -> tuple[Options, Any, fits.Fit | None]:
    options = options_for(wrapper.module, wrapper.microbatch, wrapper._wholebatch_memory, wrapper.spill)
    joins = current() is not None or gates.is_away()
    if not may_fit(options) or joins or is_recomputing() or dispatch.is_tracing():
        return options, None, None
    call = fits.describe(wrapper.module, getattr(function, "__func__", None), args, kwargs, compiled)
    return options, call, unrecorded.admit(ledger_of(wrapper.module), call, options.budget)


@dispatch.never_compiled
def _record(
    wrapper: Exact, options: Options, call: Any, fits: bool, function: Callable[..., Any], given: Any, moves: bool
) -> Any:
    with ExitStack() as stack:
        if ranks.is_running():  # stock's own synchronisation cannot be split, and refuses the CPU
            for path, layer in batch_norms(wrapper.module):
                if isinstance(layer, nn.SyncBatchNorm) and function is wrapper.module and not obstacle(layer):
                    stack.enter_context(borrowed(layer, path))
        with Block(wrapper.module, options, gated=False) as block:
            if fits and (recorder := current()) is not None:
                recorder.scope.expect(fits=True)
            # No name holds the moved batch, or it would be made whole as the block ends.
            return unrecorded.measure(
                block.ledger, call, function, *(_on_device_of(wrapper.module, given) if moves else given)
            )


class _LateBlock(Block):
    """It is opened only if a call that fitted before outgrows its budget."""

    @dispatch.never_compiled
    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options, gated=False)
        self._highest = dispatch.depth()  # beneath any that the model enters

    def resume(self) -> Recorder:
        self.__enter__()
        assert self._recorder is not None
        return self._recorder

    @dispatch.never_compiled
    def end(self, error: type[BaseException] | None) -> None:
        if self._recorder is not None:
            self.__exit__(error)


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(model.forward)
    except ValueError:  # TorchScript
        return inspect.signature(lambda *args, **kwargs: None)


@dispatch.never_compiled
def _on_device_of(model: nn.Module, call: Any) -> Any:
    """The batch may stay on the CPU: each micro-batch moves to the model's device as it is needed."""
    device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))
    recorder = current()
    if device.type == "cpu":
        return call
    on_host = {id(tensor): tensor for tensor in tensors_of(call) if tensor.is_cpu}
    if not any(tensor.dim() for tensor in on_host.values()):
        return call
    with recorder.moving_a_batch() if recorder is not None else nullcontext():
        moved = {key: tensor.to(device) for key, tensor in on_host.items()}
    return map_tensors(lambda tensor: moved.get(id(tensor), tensor), call)
