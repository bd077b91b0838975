"""The private PyTorch names for joining a backward pass that someone else has started."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from wholebatch._torch.dispatch import InferenceMode, Mode, under, within, without_torch_function

_C: Any = torch._C

_HOOKED = "wholebatch hooked"
_DETACH = torch.ops.aten.detach.default
FIRST = 2**64 - 1  # the priority that autograd gives to the nodes that write `.grad`

task: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass
running: Callable[[], Any] = _C._current_autograd_node
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph  # `retain_graph`


Leaf = _C._functions.AccumulateGrad
_COPY_SLICES, _AS_STRIDED = _C._functions.CopySlices, _C._functions.AsStridedBackward0
# Of the nodes that are ready, the one with the highest runs first. It is the order in which they were made.
priority: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def saved_by(node: Any) -> list[Any]:
    """What holds each tensor that it has saved. Reading these unpacks nothing."""
    found = [getattr(node, name) for name in _saved_names(type(node))]  # type: ignore[arg-type]
    return [x for item in found for x in (item if isinstance(item, tuple) else (item,)) if x is not None]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


Place = tuple[str, int | None]  # of a saved tensor: its node's attribute, and an index if that is a list


def wrapped_by(node: Any) -> Any:
    """A write to a view gets a node for all of the view's base, around the operator's own. Any other is its own."""
    return getattr(node, "_wrapped_node", None) or node if type(node) is _COPY_SLICES else node


def places_of(node: Any) -> list[Place]:
    node = wrapped_by(node)
    names = ["saved_tensors"] if is_custom(node) else [name.removeprefix("_raw") for name in _saved_names(type(node))]  # type: ignore[arg-type]
    found = ((name, unpacked(node, (name, None))) for name in names)
    return [(name, index) for name, item in found for index in (range(len(item)) if type(item) is tuple else [None])]


def unpacked(node: Any, place: Place) -> Any:
    """None if it has been freed or overwritten, which the node will say for itself."""
    try:
        item = getattr(wrapped_by(node), place[0])
    except RuntimeError:
        return None
    return item if place[1] is None else item[place[1]]


def unused_priorities(count: int = 1) -> range:
    """They are above that of every node that this thread has made, and below that of every node that it will."""
    with InferenceMode(False):  # which turns gradients on
        first = priority(torch.empty(0, device="cpu", requires_grad=True).tensor_split(max(count, 1))[0].grad_fn)
    return range(first, first + count)


will_run: Callable[[Any], bool] = _C._will_engine_execute_node


accumulates: Callable[[Any], bool] = functools.partial(type.__instancecheck__, Leaf)  # asked of every node


def accumulate(leaf: Any, gradient: torch.Tensor, is_its_own: bool) -> None:
    """Runs a node that writes `.grad`. Called from Python, it cannot tell whether anything else has that memory."""
    variable = leaf.variable
    if variable.grad is not None:
        leaf(gradient)
    elif is_its_own and variable.requires_grad and variable.is_leaf and _is_laid_out_as(variable, gradient):
        variable.grad = gradient.detach()
    else:
        leaf(gradient.clone())


def _is_laid_out_as(x: torch.Tensor, y: torch.Tensor) -> bool:
    if x.shape != y.shape or x.dtype is not y.dtype or x.layout is not y.layout or x.layout is not torch.strided:
        return False
    return x.stride() == y.stride() or all(
        n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), y.stride(), strict=True)
    )


def is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_of(node: Any, function: type[torch.autograd.Function]) -> bool:
    return type(node) is function._backward_cls


def is_built_in(node: Any) -> bool:
    """Whether it is PyTorch's own derivative of an operator, and so follows from that operator's arguments.

    The two nodes that autograd makes for itself when a view is written also hold where the view lies: see `views_in`.
    """
    if type(node) is _AS_STRIDED:  # otherwise nothing shows the strides of its base
        return type(node.next_functions[0][0]) is _COPY_SLICES
    kind = type(wrapped_by(node))
    return getattr(_C._functions, kind.__name__, None) is kind and "Backward" in kind.__name__


def views_in(order: list[Any]) -> list[Any]:
    """What those two show of themselves."""
    if _COPY_SLICES not in map(type, order):
        return []
    places = [(x._saved_size, x._saved_stride, x._saved_storage_offset) for x in order if type(x) is _AS_STRIDED]
    return [*places, *(type(wrapped_by(x)) for x in order if type(x) is _COPY_SLICES)]


def gradient_dtypes(leaves: list[Any]) -> list[torch.dtype | None]:
    """To which autograd casts what it gives them. It cannot be set before PyTorch 2.10."""
    return [getattr(leaf.variable, "grad_dtype", None) for leaf in leaves]


def without_a_gradient(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Answers an operator of a node that was given no gradient. cuDNN's attention would read the missing tensor."""
    if func is _DETACH:  # a saved result is being unpacked
        return func(*args, **kwargs)
    if not args or args[0] is not None:
        raise RuntimeError(f"{func} is called with no gradient")
    results = len(func._schema.returns)
    return None if results == 1 else (None,) * results


class _Trial(Mode):
    has_called = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_called |= func is not _DETACH
        return without_a_gradient(func, args, kwargs or {})


def calls_without_a_gradient(node: Any) -> bool | None:
    """Whether a built-in node then calls an operator. None if it passes anything on, such as zeros."""
    trial = _Trial()  # type: ignore[no-untyped-call]
    try:
        with without_torch_function():
            result = under(None, within, trial, lambda: node(*[None] * len(node._input_metadata)))
    except RuntimeError:
        return None
    return trial.has_called if all(x is None for x in (result if isinstance(result, tuple) else [result])) else None


def is_compiled(node: Any) -> bool:
    """Whether the node may run kernels that no dispatch mode sees."""
    name = node.name()
    return ("CppNode" in name and "vision::ops" not in name) or "CompiledFunction" in name or "Differentiable" in name


def note_hook(node: Any) -> None:
    """PyTorch does not show which nodes have hooks."""
    if node is not None:
        node.metadata[_HOOKED] = True


def is_hooked(node: Any) -> bool:
    """Whether a tensor's hook, or a module's, is known to run there."""
    return _HOOKED in node.metadata or (is_custom(node) and node.name() == "BackwardHookFunctionBackward")


def has_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def early_hook(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """Returns a function that makes a node call `hook` before it serves `retain_grad`, which a pre-hook would not."""
    carrier = torch.empty(0, device="cpu")
    carrier._backward_hooks = {0: hook}
    return lambda node: node._register_hook_dict(carrier)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_registered() -> int:
    """How many have ever been, from Python, on any tensor, node or module."""
    return RemovableHandle.next_id


def _has_others(register: Callable[[Any], Any]) -> bool:
    handle = register(lambda *_: None)  # a node's hooks of one kind share one dictionary
    hooks = len(handle.hooks_dict_ref())
    handle.remove()
    return hooks > 1


def has_python_hooks(node: Any) -> bool:
    return _has_others(node.register_hook) or _has_others(node.register_prehook)


def is_unwatched_weight(leaf: Any) -> bool:
    """Whether it writes a parameter's `.grad`, and no Python is told when it has."""
    is_a_weight = type(leaf.variable) is torch.nn.Parameter
    return is_a_weight and not (_has_others(leaf.register_hook) or has_hooks(leaf.variable))


def execution_order(root: Any) -> list[Any] | None:
    """This pass's nodes, from a hook of `root`. None if it has another root, or has begun already."""
    with torch.autograd.set_multithreading_enabled(False):  # it would refuse, since two devices have no one order
        try:
            order: list[Any] = _C._current_graph_task_execution_order()
        except RuntimeError:  # its count of some node's inputs has been used up
            return None
    return order if order[0] is root else None


def will_all_run(leaves: list[Any]) -> bool:
    """False under `autograd.grad`, which takes gradients and writes no `.grad`."""
    try:
        return all(map(will_run, leaves))
    except RuntimeError:
        return False
