"""The private PyTorch names for joining a backward pass that someone else has started."""

import operator
from collections.abc import Callable
from typing import Any

import torch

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


def unused_priority() -> int:
    """A priority above that of every node that this thread has made, and below that of every node that it will."""
    with torch.inference_mode(False), torch.enable_grad():
        return priority(torch.empty(0, device="cpu", requires_grad=True).view(0).grad_fn)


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


def early_hook(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """Returns a function that makes a node call `hook` before it serves `retain_grad`, which a pre-hook would not."""
    carrier = torch.empty(0, device="cpu")
    carrier._backward_hooks = {0: hook}
    return lambda node: node._register_hook_dict(carrier)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
