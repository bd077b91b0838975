"""The private PyTorch names for joining a backward pass that someone else has started."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from wholebatch._torch.dispatch import InferenceMode

_C: Any = torch._C

_HOOKED = "wholebatch hooked"
FIRST = 2**64 - 1  # the priority that autograd gives to the nodes that write `.grad`

task: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass
running: Callable[[], Any] = _C._current_autograd_node
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph  # `retain_graph`


Leaf = _C._functions.AccumulateGrad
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


def unused_priorities(count: int = 1) -> range:
    """They are above that of every node that this thread has made, and below that of every node that it will."""
    with InferenceMode(False):  # which turns gradients on
        first = priority(torch.empty(0, device="cpu", requires_grad=True).tensor_split(max(count, 1))[0].grad_fn)
    return range(first, first + count)


will_run: Callable[[Any], bool] = _C._will_engine_execute_node


def accumulates(node: Any) -> bool:
    return type(node) is Leaf


def is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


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


def is_unwatched_weight(leaf: Any) -> bool:
    """Whether it writes a parameter's `.grad`, and no Python is told when it has."""
    after = leaf.register_hook(lambda *_: None)  # a node's hooks share one dictionary
    hooks = len(after.hooks_dict_ref())
    after.remove()
    return hooks == 1 and type(leaf.variable) is torch.nn.Parameter and not has_hooks(leaf.variable)
