"""A backward pass that starts after the block has no recorder, so the block's nodes get a hook that resumes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from wholebatch._exact.record.scope import Scope
from wholebatch._torch import dispatch, nodes

RESUMES = "wholebatch resumes"  # in a node's metadata, so that a graph that is kept is not hooked twice


class Hooks:
    """Makes autograd nodes resume recording under `scope` before they run."""

    def __init__(self, scope: Scope, resume: Callable[[Scope, Any], None]) -> None:
        self._hook = partial(resume, scope)
        self._register: Callable[[Any], None] | None = None

    def on_node(self, node: Any) -> None:
        if RESUMES in node.metadata:
            return
        if node is nodes.running():  # autograd may be going through its hooks, and would crash if they moved
            nodes.at_end_of_backward(partial(self.on_node, node))
        else:
            self._register = self._register or dispatch.under(None, nodes.early_hook, self._hook)
            node.metadata[RESUMES] = True
            self._register(node)

    def on_tensor(self, tensor: Tensor) -> None:
        try:
            node = tensor.grad_fn
        except RuntimeError:  # a view that autograd has disowned, and would refuse to use
            return
        if node is not None:
            self.on_node(node)
