"""The wrapper that users see: its arguments, its cache of plans, and its place in the module tree."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.models import Wrapper
from wholebatch._errors import BadValue, WholebatchError, require_positive
from wholebatch._exact.capture import capture, is_capturing, refuse_unsupported
from wholebatch._exact.journal import Journal
from wholebatch._exact.plan import Plan
from wholebatch._exact.run import execute
from wholebatch._exact.spill import Disk, Host
from wholebatch._exact.watch import Survey
from wholebatch._torch import internals
from wholebatch._torch.trees import map_tensors, tensors_of

_MOST_PLANS = 16


class _Captured(NamedTuple):
    facts: list[Any]
    plan: Plan
    result: Any


class _Forward:
    """`forward`, with the wrapped model's signature: trainers read it to learn which inputs to pass."""

    def __get__(self, wrapper: Exact | None, owner: type[Exact]) -> Any:
        if wrapper is None:
            return owner._run
        forward: Any = partial(wrapper._run)
        forward.__name__, forward.__signature__ = "forward", _signature(wrapper.module)
        return forward


class Exact(Wrapper):
    """Gives the whole batch's outputs, gradients and running statistics in the memory of one micro-batch.

    Call it with the whole batch, and apply any loss to the whole output. What it cannot reproduce, it refuses.

    Args:
        model: Unmodified, converted or not. It is kept as `.module`, and its own names serve for `state_dict`,
            `named_parameters` and `get_submodule`.
        microbatch: The number of samples whose activations the device holds at once.
        spill: Where the other samples' activations wait: None for host memory, or a directory.
        shared: Names of `model.forward`'s arguments that are not split. Other tensors are split on axis 0.
    """

    forward = _Forward()

    def __init__(
        self,
        model: nn.Module,
        microbatch: int,
        *,
        spill: str | os.PathLike[str] | None = None,
        shared: Iterable[str] = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BadValue(f"Exact wraps an nn.Module, not {type(model).__name__}.")
        require_positive(microbatch, "microbatch")
        if not isinstance(spill, str | os.PathLike | None) or spill == "":
            raise BadValue(f"spill must be a directory, or None for host memory, not {spill!r}.")
        names = (shared,) if isinstance(shared, str) or not isinstance(shared, Iterable) else tuple(shared)
        known = _signature(model).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
        for name in names:
            if not isinstance(name, str) or not (name in known or takes_any):
                raise BadValue(f"shared names {name!r}, but the arguments of the model's forward are {list(known)}.")
        super().__init__()
        internals.share_members(self, model)
        directory = None if spill is None else os.fspath(spill)
        vars(self).update(module=model, microbatch=microbatch, spill=directory, shared=names, _captured=[])

    microbatch: int
    spill: str | None
    shared: tuple[str, ...]
    _captured: list[_Captured]

    @internals.uncompiled
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        model, call = self.module, (args, kwargs)
        if is_capturing():  # inside another Exact
            return model(*args, **kwargs)
        if internals.is_transforming():
            raise WholebatchError("Exact does not support torch.func or forward-mode AD. Call `.module` directly.")
        require_positive(self.microbatch, "microbatch")
        refuse_unsupported(model)
        every = tensors_of(call)
        tensors = list({id(tensor): tensor for tensor in every}.values())
        batch, batched = self._find_batch(args, kwargs, tensors)
        in_one_piece = batch <= int(self.microbatch)

        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        context = [in_one_piece, batched, [positions[id(tensor)] for tensor in every], _modes()]
        survey = Survey(model, call)
        facts = [context, survey.facts]
        if found := next((entry for entry in self._captured if entry.facts == facts), None):
            return self._execute(found, tensors)[0]
        with Journal(model, call, survey) as journal:
            graph, template = capture(model, call, tensors, batched, journal)
            found = _Captured(facts, Plan(graph, batch, in_one_piece=in_one_piece), template)
            result, kept = self._execute(found, tensors)
            journal.deposit(kept)
        # A forward that changes Python state, or draws from Python's generators, must really run each time.
        if graph.reusable and not kept and facts == [context, Survey(model, call).facts]:
            self._captured[:] = [found, *self._captured[: _MOST_PLANS - 1]]
        return result

    def _execute(self, captured: _Captured, tensors: list[Tensor]) -> Any:
        spill = Host if self.spill is None else partial(Disk, self.spill)
        plain = [tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor) for tensor in tensors]
        outputs = iter(execute(captured.plan, plain, int(self.microbatch), spill))
        return map_tensors(lambda _: next(outputs), captured.result)

    def _find_batch(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> tuple[int, list[bool]]:
        """The number of samples, and which of `tensors` hold them."""
        signature = _signature(self.module)
        named = dict(signature.bind(*args, **kwargs).arguments)
        for parameter in signature.parameters.values():
            if parameter.kind == parameter.VAR_KEYWORD and parameter.name not in self.shared:
                named.update(named.pop(parameter.name, {}))
        split = [
            (name, x) for name, item in named.items() if name not in self.shared for x in tensors_of(item) if x.dim()
        ]
        if not split:
            raise BadValue(
                "Exact found no tensor argument to split. Pass the batch as a tensor, with samples on axis 0."
            )
        for name, tensor in split:
            if len(tensor) != len(split[0][1]) or tensor.layout != torch.strided:
                raise BadValue(
                    f"Exact splits dense tensors on axis 0, but {split[0][0]!r} has {len(split[0][1])} samples and "
                    f"{name!r} is {tensor.layout} of shape {tuple(tensor.shape)}. If one is not per sample, name it in "
                    f"shared=[...]."
                )
        chosen = {id(tensor) for _, tensor in split}
        return len(split[0][1]), [id(tensor) in chosen for tensor in tensors]

    # The wrapper takes the model's place in the tree, so whatever the model overrides must still reach it.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name)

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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_captured": []}  # type: ignore[no-untyped-call]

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
        self._captured.clear()  # plans hold the tensors that are about to be replaced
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
        return f"Exact({self.module!r}, microbatch={self.microbatch})"


Exact.__module__ = "wholebatch"


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(model.forward)
    except ValueError:  # TorchScript
        return inspect.signature(lambda *args, **kwargs: None)


def _modes() -> list[Any]:
    """The settings of PyTorch that change which operators a model dispatches."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu", *([accelerator.type] if accelerator else [])]
    autocast = [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds]
    return [torch.is_grad_enabled(), torch.get_default_dtype(), torch.backends.cudnn.enabled, *autocast]
