"""One call: the head, the body as a single autograd node, the tail, and then the running statistics."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch._batchnorm import normalise
from wholebatch._batchnorm.layer import running_of
from wholebatch._batchnorm.pause import is_paused
from wholebatch._batchnorm.running import Running
from wholebatch._batchnorm.tracker import note
from wholebatch._errors import WholebatchError
from wholebatch._exact.backward import Backward
from wholebatch._exact.forward import Run
from wholebatch._exact.plan import Plan
from wholebatch._exact.spill import Spill
from wholebatch._torch import internals


def execute(plan: Plan, inputs: list[Tensor], microbatch: int, spill: Callable[[], Spill]) -> list[Tensor]:
    """The graph's outputs. The running statistics are touched last, so a failure leaves them as they were."""
    graph, moments = plan.graph, {}
    tensors = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    with internals.without_autocast():  # the graph holds its casts
        for value in graph.inputs:
            if not value.batched or value in graph.outputs or any(value in op.inputs() for op in plan.tail):
                tensors[value] = tensors[value].to(value.device)
        for op in plan.head:
            if op.site is None:
                op.run(tensors)
                continue
            with torch.set_grad_enabled(op.grad):
                x, weight, bias = op.bind(tensors, 0).values()
                tensors[op.outputs[0]], moments[op] = normalise.batch_norm(
                    x, weight, bias, op.site.eps, op.site.tracker
                )
        run = Run(plan, microbatch, spill())
        joined = _Staged.apply(run, *(tensors[value] for value in plan.sources))
        tensors.update(zip(plan.outputs, joined, strict=True))
        for op in plan.tail:
            op.run(tensors)
    moments.update(run.moments)
    for op in graph.ops:
        if op.site and op.site.records and not is_paused(op.site.layer) and (running := running_of(op.site.layer)):
            note(op.site.tracker, moments[op], partial(Running, *running), op.grad)
    return [tensors[value] for value in graph.outputs]


class _Staged(torch.autograd.Function):
    """The whole body as one node, so that each gradient is delivered once."""

    @staticmethod
    def forward(ctx: Any, run: Run, *sources: Tensor) -> tuple[Tensor, ...]:
        with run.guarded():
            outputs = run.forward(sources)
        ctx.run = run
        ctx.save_for_backward(*sources)  # autograd then notices if one changes before backward
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, v in zip(outputs, run.plan.outputs, strict=True) if not v.differentiable)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        run: Run = ctx.run
        with run.guarded(), internals.without_autocast():
            if torch.is_grad_enabled() or any(g is not None and internals.is_batched(g) for g in gradients):
                raise WholebatchError(
                    "Exact cannot reproduce create_graph=True or batched gradients. For a gradient penalty, call the "
                    "wrapped model, `.module`, directly."
                )
            keep = internals.keeps_graph()
            results = Backward(run, ctx.saved_tensors, gradients, keep).results()
        if not keep:
            run.spill.close()
        return None, *results
