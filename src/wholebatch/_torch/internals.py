"""The private PyTorch names behind the layer."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_fwd_grad_enabled,
)
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._functorch import (
    get_unwrapped,
    is_batchedtensor,
    is_functorch_wrapped_tensor,
    is_legacy_batchedtensor,
)
from torch._compile import _disable_dynamo
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import fake_tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

StockBatchNorm = _BatchNorm
_CALL = nn.Module._call_impl.__code__
_Function = TypeVar("_Function", bound=Callable[..., Any])


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calls() -> Iterator[tuple[nn.Module, tuple[Any, ...]]]:
    """The modules that this thread is in a call of, innermost first, with their arguments, the named ones last."""
    found = (frame.f_locals for frame in callers() if frame.f_code is _CALL)
    return ((names["self"], (*names["args"], *names["kwargs"].values())) for names in found)


def selves() -> Iterator[nn.Module]:
    """The modules that this thread is in any method of, innermost first."""
    found = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in callers() if frame.f_code.co_argcount)
    return (item for item in found if isinstance(item, nn.Module))


def is_a_call(frame: FrameType) -> bool:
    """Whether it is that of a call of a module."""
    return frame.f_code is _CALL


def has_saved_tensor_hooks() -> bool:
    return _top_saved_tensors_default_hooks(True) is not None


def is_inferring_shapes() -> bool:
    """Whether `torch.distributed.pipelining` is making its trial forward, on uninitialised memory."""
    stage = sys.modules.get("torch.distributed.pipelining.stage")
    if stage is None:
        return False
    names = vars(stage)
    return any(frame.f_globals is names and "inference" in frame.f_code.co_name for frame in callers())


def is_inside_autograd_function() -> bool:
    """Tells a reentrant checkpoint's first pass from a user's `no_grad`: only the first turns forward-mode AD off."""
    return not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode AD is active. Both need operators that they know."""
    return bool(_are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def is_transforming_otherwise() -> bool:
    """Whether any transform but `jvp` is active. Forward-mode derivatives are only more operators."""
    stack = torch._C._functorch.get_interpreter_stack() if _are_functorch_transforms_active() else ()
    return any(level.key() != torch._C._functorch.TransformType.Jvp for level in stack or ())


is_wrapping: Callable[[], bool] = _are_functorch_transforms_active


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `vmap` has made it stand for many, beneath whatever other transforms."""
    while is_functorch_wrapped_tensor(tensor) and not is_batchedtensor(tensor):
        tensor = get_unwrapped(tensor)
    return bool(is_batchedtensor(tensor))


def is_exporting() -> bool:
    """In PyTorch 2.9 the public function is true under `torch.compile` too."""
    return bool(torch.compiler._is_exporting_flag)


def is_watched() -> bool:
    """Whether anything is looking at the operators as they are dispatched."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or _are_functorch_transforms_active())


def is_plain_eager() -> bool:
    """Neither `is_watched` nor `is_transforming`, and no function mode, which would hear of every call on a tensor."""
    C = torch._C
    seen = C._len_torch_dispatch_stack() or C._len_torch_function_stack() or C._is_tracing()
    return not (seen or _are_functorch_transforms_active()) and torch.autograd.forward_ad._current_level < 0


uses_cudnn: Callable[[], bool] = torch._C._get_cudnn_enabled  # `torch.backends.cudnn.enabled`, with no Python


def guard_of(*tensors: Tensor) -> Callable[..., bool]:
    """The compiler's test of whether tensors have these ones' types, devices, dtypes, shapes and strides."""
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def is_batched(gradient: Tensor) -> bool:
    """Whether `gradient` stands for many, as under `is_grads_batched` or a vectorised Jacobian."""
    return is_transforming() or is_legacy_batchedtensor(gradient)


ABOVE_KERNELS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(key)
        for name, key in torch._C.DispatchKey.__members__.items()
        if name.startswith("Autocast") or name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
    ),
)


def bookkeeping() -> Any:
    """Turns autocast off, and writes without raising version counters, as stock BatchNorm's kernel does.

    The context manager is C++, so Ctrl-C cannot fall inside its exit and leave autograd off.
    """
    return torch._C._ExcludeDispatchKeyGuard(ABOVE_KERNELS)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`copy_` for many tensors, in one launch on a GPU. Through `.data`, since CUDA's kernel raises versions itself."""
    torch._foreach_copy_([target.data for target in targets], list(sources))


def add_all(targets: Sequence[Tensor], amounts: Sequence[int]) -> None:
    torch._foreach_add_([target.data for target in targets], list(amounts))


multiply_all, multiply_in_place = torch._foreach_mul, torch._foreach_mul_
accumulate_all = torch._foreach_add_


def empty_host_cache() -> None:
    """Older versions of PyTorch have no public name for this."""
    getattr(torch._C, "_host_emptyCache")()  # noqa: B009 (only GPU builds have it)


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message.encode()[:254].decode(errors="ignore"))  # CUDA refuses a longer one


def batch_norm_sums(
    dy: Tensor, x: Tensor, mean: Tensor, variance: Tensor, invstd: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Σdy and Σdy·x̂ per channel, from the fused backward kernel. The weight gives them its dtype and nothing else.

    In eval mode, because in training mode Apple's kernel has taken `invstd` for a variance.
    """
    _, sum_dy_xhat, sum_dy = torch.ops.aten.native_batch_norm_backward.default(
        dy, x, invstd, mean, variance, mean, invstd, False, eps, [False, True, True]
    )
    return sum_dy, sum_dy_xhat


def forward_hook_tables(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def set_hooks(module: nn.Module, before: Any, after: Any) -> None:
    """One pair of hooks right around `forward`, or none. Their key never changes, which would recompile the model."""
    key = -1  # PyTorch counts up from 0
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called]
    for table, item in zip(tables, (before, after, True), strict=True):
        if before is None:
            table.pop(key, None)
        else:
            table[key] = item


def original_of(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` was given, if it returned this one."""
    return module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None


def modules_of(models: Sequence[nn.Module]) -> list[nn.Module]:
    """Each module in the models, once, in no set order. `modules()` takes ten times as long, building their names."""
    found, seen = list(models), set(map(id, models))
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def members_of(modules: Sequence[nn.Module], table: str) -> list[Tensor]:
    """Each of their own "_parameters" or "_buffers", once."""
    tables = filter(None, map(operator.attrgetter(table), modules))
    return list({id(x): x for table in tables for x in table.values() if x is not None}.values())


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Everywhere that an instance keeps attributes of its own."""
    own = vars(module)
    return [own, *(own.get(table, {}) for table in ("_parameters", "_buffers", "_modules"))]


def is_replica(module: nn.Module) -> bool:
    """Whether this is one of the copies that nn.DataParallel makes for each forward."""
    return bool(vars(module).get("_is_replica"))


def replace_child(parent: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for key, child in parent._modules.items():
        if child is old:
            parent._modules[key] = new


def has_backend(group: Any, device: torch.device) -> bool:
    """A group made with only NCCL has none for the CPU. A third-party group does not say."""
    return not group._device_types or device.type in {known.type for known in group._device_types}


_AFFINE, _RUNNING = ("weight", "bias"), ("running_mean", "running_var", "num_batches_tracked")
_affine, _running = operator.itemgetter(*_AFFINE), operator.itemgetter(*_RUNNING)
_looked_up = operator.attrgetter(*_AFFINE, *_RUNNING)
_MEMBERS = frozenset(_AFFINE + _RUNNING)


@functools.lru_cache(maxsize=256)
def _tables_of(kind: Any) -> list[Any]:
    return [vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__]


@functools.lru_cache(maxsize=256)
def _hides_nothing(kind: Any, names: int) -> bool:
    """It is asked again if the number of `names` in its classes changes, as when one is given a property."""
    is_usual = (kind.__getattr__, kind.__getattribute__) == (nn.Module.__getattr__, nn.Module.__getattribute__)
    return is_usual and _MEMBERS.isdisjoint(dir(kind))


def tensors_of_a_layer(layer: Any) -> tuple[Any, ...]:
    """Its weight, bias and three buffers. As attributes, each is found only after a failure and a Python call."""
    own, kind = layer.__dict__, layer.__class__
    if _hides_nothing(kind, sum(map(len, _tables_of(kind)))) and own.keys().isdisjoint(_MEMBERS):
        try:
            return (*_affine(own["_parameters"]), *_running(own["_buffers"]))
        except KeyError:
            pass
    return _looked_up(layer)


def check_rank(layer: _BatchNorm, x: Tensor) -> None:
    layer._check_input_dim(x)


def library_file() -> str:
    """The extension that links all of PyTorch's libraries."""
    return str(torch._C.__file__)


def group_timeout(group: Any, device: torch.device) -> timedelta:
    try:
        timeout: timedelta = group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):  # a third-party back end
        return torch.distributed.constants.default_pg_timeout
    return timeout


def is_under_ddp_join() -> bool:
    """Whether this forward belongs to a DDP model whose ranks may finish early and merely shadow the others."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


def uncompiled(function: _Function) -> _Function:
    """It imports the compiler at the first call."""
    return cast(_Function, _disable_dynamo(function))


def breaks_the_graph(function: _Function) -> _Function:
    """Like `uncompiled`, but what the function calls may be compiled."""
    return cast(_Function, _disable_dynamo(function, recursive=False))


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


_MACHINERY = frozenset(vars(nn.Module()))


def share_members(wrapper: nn.Module, module: nn.Module) -> None:
    """Makes `module`'s parameters, buffers, children and state_dict hooks those of `wrapper` too."""
    tables = ["_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"]
    tables += [key for key in _MACHINERY if "state_dict" in key]
    vars(wrapper).update({key: getattr(module, key) for key in tables})


def flatten_all(tensors: list[Tensor]) -> Tensor:
    """A copy of their numbers, end to end."""
    joined: Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    return joined if len(tensors) > 1 else joined.clone()


def statistics_of(layer: nn.Module) -> list[Tensor | None]:
    """A BatchNorm layer's three buffers, in a tenth of the time that asking it takes."""
    return [layer._buffers.get(key) for key in ("running_mean", "running_var", "num_batches_tracked")]
