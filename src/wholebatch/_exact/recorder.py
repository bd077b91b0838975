"""Turns the operators that a forward pass dispatches into a graph.

Recording happens below autograd and autocast, so composite functions arrive in parts and casts are explicit. Writes
become new values: a write through a view is carried back to its base, and the base's other views are taken again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact import views
from wholebatch._exact.graph import Op, Value, needed_for, refusal, tensors_in
from wholebatch._torch import internals

_aten = torch.ops.aten
_READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_NEW = {
    "new_empty": "zeros",
    "new_empty_strided": "zeros",
    "new_zeros": "zeros",
    "new_ones": "ones",
    "new_full": "full",
}
OUTSIDE = "Move that step out of the wrapped model, or wrap only the part before it"


@dataclass(eq=False)
class _Slot:
    """What a tensor object holds at present."""

    tensor: Tensor  # kept alive, so that its id is not reused
    value: Value
    parent: _Slot | None = None
    view: views.View | None = None
    grad: bool = True
    version: int = 0  # of a base: its writes so far; of a view: the base's version when `value` was taken
    below_autograd: bool = False  # PyTorch made it on the way down, so its `requires_grad` means nothing

    @property
    def base(self) -> _Slot:
        return self if self.parent is None else self.parent.base


class Recorder(internals.DispatchMode):
    def __init__(self, locate: Callable[[], str], names: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.locate, self._names = locate, names
        self.ops: list[Op] = []
        self.constants: dict[Value, Tensor] = {}
        self.reusable = True
        self.error: WholebatchError | None = None  # kept, in case the model catches it
        self.function_place: str | None = None  # where an autograd.Function first ran
        self._slots: dict[int, _Slot] = {}
        self._literals: set[Value] = set()
        self._muted = False
        self.fake_mode = internals.fake_tensors()
        self.overlapping: set[int] = set()  # arguments that share memory
        with internals.real_tensors():
            self._generator = torch.get_rng_state()
        self._outer_backward = internals.backward_id()  # a checkpoint may be replaying the whole call

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.error = self.error or refusal(self.locate(), what, remedy)
        raise self.error

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def declare(self, tensor: Tensor, *, batched: bool = False) -> Value:
        """Makes known a tensor that comes from outside."""
        with self.muted():
            value = Value(tuple(tensor.shape), tensor.dtype, tensor.device, None, batched, tensor.requires_grad)
        self._slots[id(tensor)] = _Slot(tensor, value)
        return value

    def read(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._slots:
            if internals.is_fake(tensor):
                self.refuse("it uses a tensor kept from an earlier call", "Remove the cache that holds it")
            self.constants[self.declare(tensor)] = tensor
        value = self._current(self._slots[id(tensor)])
        if value.differentiable and not tensor.requires_grad and not self._slots[id(tensor)].below_autograd:
            return self._apply(views.DETACH, value, value)
        return value

    def add(self, op: Op, arguments: dict[str, Any], results: list[Tensor]) -> None:
        """Records `op`, whose `results` are new tensors."""
        op.arguments = self._values(arguments)
        for result, value in zip(results, self._emit(op, results), strict=True):
            self._slots[id(result)] = _Slot(result, value)

    def _values(self, arguments: dict[str, Any]) -> dict[str, Any]:
        def convert(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [convert(part) for part in item]
            return self.read(item) if isinstance(item, Tensor) else item

        return {key: convert(argument) for key, argument in arguments.items()}

    def _emit(self, op: Op, likes: list[Any]) -> list[Value]:
        inputs = list(op.inputs())
        batched = any(value.batched for value in inputs)
        flows = (
            op.grad
            and op.name != "detach"
            and not op.name.endswith("_like")
            and any(value.differentiable for value in inputs)
        )
        for like in likes:
            inexact = like.dtype.is_floating_point or like.dtype.is_complex
            op.outputs.append(Value(tuple(like.shape), like.dtype, like.device, op, batched, flows and inexact))
        self.ops.append(op)
        return op.outputs

    def _apply(self, view: views.View, base: Value, like: Any, grad: bool = True) -> Value:
        op = Op(view.name, view.target, {"self": base, **view.arguments}, self.locate(), grad=grad, aliases=True)
        return self._emit(op, [like])[0]

    def _current(self, slot: _Slot) -> Value:
        if slot.parent is not None and slot.view is not None and slot.version != slot.base.version:
            slot.value = self._apply(slot.view, self._current(slot.parent), slot.value, slot.grad)
            slot.version = slot.base.version
        return slot.value

    def _write(self, slot: _Slot, new: Value) -> None:
        if slot.parent is None or slot.view is None:
            slot.version += 1
        else:
            old = self._current(slot.parent)
            back = views.write_through(slot.view, old, new)
            if back is None:
                self.refuse(f"it writes in place through `{slot.view.name}`", "Use the out-of-place form")
            self._write(slot.parent, self._apply(back, old, old))
            slot.version = slot.base.version
        slot.value = new

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._muted or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if internals.is_composite(func):  # autograd would have opened it, had any argument been an ordinary tensor
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace in ("c10d", "_c10d_functional"):
            self.refuse("it communicates with other ranks", OUTSIDE)
        if internals.backward_id() != self._outer_backward:
            self.refuse("it runs a backward pass inside forward", OUTSIDE)
        if self.function_place is None and internals.is_inside_autograd_function():
            self.function_place = self.locate()
        try:
            return self._record(func, args, kwargs)
        except internals.NeedsValues:
            self.refuse(f"the result of `{func}` has a shape that depends on the data, or cannot be traced", OUTSIDE)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = internals.schema_of(func)
        name, arguments = schema.name, {**dict(zip(schema.arguments, args, strict=False)), **kwargs}
        if name in _READS:
            values = [self.compute(item) if isinstance(item, Tensor) else item for item in args]
            with internals.real_tensors():
                return func(*values, **kwargs)
        if name == "rrelu_with_noise":  # its second argument is scratch space, which must be fresh for each piece
            op = Op("rrelu", _rrelu, {}, self.locate(), grad=torch.is_grad_enabled(), random=True, pointwise=True)
            del arguments["noise"]
        else:
            op = Op(name, func, {}, self.locate(), [], schema.defaults, torch.is_grad_enabled())
            op.random, op.pointwise = torch.Tag.nondeterministic_seeded in func.tags, _is_pointwise(func, name)
            if set(schema.written) - set(schema.arguments[:1]):
                self.refuse(
                    f"`{func}` writes to its `{schema.written[-1]}` argument", "Use the form that returns a tensor"
                )
        if op.random:
            self._check_seed(arguments)
        if torch.Tag.inplace_view in func.tags:
            return self._record_new_shape(func, name, args, kwargs, arguments)
        if schema.arguments[:1] == schema.written[:1] != ():
            return self._record_write(op, func, args, kwargs, arguments)

        result = func(*args, **kwargs)
        results = tensors_in(result)
        if name in ("lift_fresh", "lift_fresh_copy"):  # torch.tensor(...)
            op.name, op.target, op.pointwise = "clone", _aten.clone.default, True
            with internals.real_tensors():
                literal = args[0].clone()  # from_numpy shares memory that may change
            self._literals.add(self.read(literal))
            self.add(op, {"self": literal}, results)
        elif name in _NEW:  # its tensor argument only lends a dtype and a device
            op.name, op.target = _NEW[name], getattr(_aten, _NEW[name]).default
            kept: dict[str, Any] = {key: arguments[key] for key in ("size", "fill_value") if key in arguments}
            self.add(op, {**kept, "dtype": result.dtype, "device": result.device}, results)
        elif results and (schema.returns_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")):
            self._record_views(func, name, arguments, results)
        elif results:
            self.add(op, arguments, results)
            if name == "clone" and (args[0].is_conj() or args[0].is_neg()):  # how a lazy conjugate is resolved
                self._slots[id(result)].below_autograd = True
        return result

    def _record_views(self, func: Any, name: str, arguments: dict[str, Any], results: list[Tensor]) -> None:
        (key, base), *rest = arguments.items()
        value, grad = self.read(base), torch.is_grad_enabled()
        parent = self._slots[id(base)]
        if name == "detach":  # PyTorch detaches new tensors for reasons of its own, and those may yet gain a gradient
            found = [views.DETACH if parent.value.differentiable else views.reshape(value.shape)]
        else:
            others = {**internals.schema_of(func).defaults, **dict(rest)}
            found = views.simplify(name, arguments, base, results) or [views.View(name, func, others)]
        if key != "self" or len(found) != len(results):
            self.refuse(f"it has no rule for the view `{func}`", OUTSIDE)
        for view, result in zip(found, results, strict=True):
            taken = self._apply(view, value, result, grad)
            self._slots[id(result)] = _Slot(result, taken, parent, view, grad, parent.base.version)

    def _record_new_shape(self, func: Any, name: str, args: Any, kwargs: Any, arguments: dict[str, Any]) -> Any:
        """`squeeze_` and its kin: the tensor becomes a view of what it was."""
        tensor = args[0]
        self._require_own(tensor)
        if name in ("resize", "resize_as", "set"):
            self.refuse(f"it calls `{func}`", "Use the out-of-place form")
        view = (
            _aten.transpose.int if name == "transpose" else getattr(getattr(_aten, name), str(func).rpartition(".")[2])
        )
        twin = view(*args, **kwargs)
        self._record_views(view, name, arguments, [twin])
        self._slots[id(tensor)] = self._slots[id(twin)]
        return func(*args, **kwargs)

    def _record_write(self, op: Op, func: Any, args: Any, kwargs: Any, arguments: dict[str, Any]) -> Any:
        if not isinstance(args[0], Tensor):
            self.refuse(f"`{func}` writes to several tensors", "Use the out-of-place form")
        slot = self._require_own(args[0])
        unseen = not op.grad and self._current(slot.base).differentiable
        if unseen and (slot.parent is not None or internals.is_inside_autograd_function()):
            self.refuse(
                "it changes a tensor in place where autograd does not see it (.data, a view under no_grad, or an "
                "autograd.Function)",
                "Write it as x + (new - x).detach()",
            )
        if id(slot.base.tensor) in self.overlapping:
            self.refuse("it writes to an argument that shares memory with another", "Pass a clone")
        op.arguments, op.writes = self._values(arguments), op.name != "rrelu"
        result = func(*args, **kwargs)
        (new,) = self._emit(op, [args[0]])
        if unseen:
            through = Op("overwrite", _overwrite, {"old": slot.value, "new": new}, op.place, pointwise=True)
            (new,) = self._emit(through, [new])
        self._write(slot, new)
        return result

    def _require_own(self, tensor: Tensor) -> _Slot:
        self.read(tensor)
        slot = self._slots[id(tensor)]
        if not internals.is_fake(slot.base.tensor):
            self.refuse(
                f"it writes to {self._names.get(id(slot.base.tensor), 'a tensor that outlives the call')}",
                "Put that layer in eval mode, or make the write outside the wrapped model",
            )
        return slot

    def compute(self, tensor: Tensor) -> Tensor:
        """The real value of a tensor that Python wants to see. It can be had now, unless it depends on the batch."""
        value = self.read(tensor)
        steps = needed_for([value], self.ops)
        if value.batched or any(step.site for step in steps):
            self.refuse("it reads a value that depends on the data, as in data-dependent control flow", OUTSIDE)
        used = {source for source in (value, *(v for step in steps for v in step.inputs())) if source.op is None}
        if not used <= self.constants.keys():
            self.refuse("it reads the value of a shared tensor argument", "Pass it as a Python number")
        self.reusable &= used <= self._literals and not any(step.random for step in steps)
        tensors = dict(self.constants)
        with internals.real_tensors(), internals.without_autocast(), torch.no_grad():
            for step in steps:
                step.run(tensors)
                if step.random:  # the graph must use the draw that Python saw
                    drawn = [tensors[output] for output in step.outputs]
                    step.name, step.target, step.arguments = "drawn", drawn.copy, {}
                    step.random = step.writes = step.pointwise = False
            self._generator = torch.get_rng_state()
            return tensors[value].detach()

    def to_python(self, real: Tensor) -> Any:
        with internals.real_tensors():
            return real.tolist()

    def _check_seed(self, arguments: dict[str, Any]) -> None:
        """The draws are made after the capture, from whatever state the generators then have."""
        self.reusable &= arguments.get("generator") is None
        with internals.real_tensors():
            if not torch.equal(torch.get_rng_state(), self._generator):
                self.refuse("it seeds PyTorch's generator during forward", "Draw that tensor once, in __init__")


def _overwrite(old: Tensor, new: Tensor) -> Tensor:
    """A write under `no_grad`: the values of `new`, with the gradient going to `old` unchanged."""
    result = old.clone()
    result.detach().copy_(new)
    return result


def _rrelu(**arguments: Any) -> Any:
    return _aten.rrelu.default(**arguments)


@functools.cache
def _is_pointwise(func: Any, name: str) -> bool:
    """In-place forms often lack the tag that their out-of-place twins carry."""
    twin = getattr(getattr(_aten, name, None), str(func).rpartition(".")[2], func) if func.namespace == "aten" else func
    return torch.Tag.pointwise in (*func.tags, *twin.tags)
