"""The stages in reverse, each rebuilt for one piece at a time.

Autograd stops at each site's output, where the gradient waits and the two gradient sums build up. When the preceding
stage runs the sums are complete, and one pass turns the waiting gradient into that of the site's input.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch import _kernels as kernels
from wholebatch._batchnorm import normalise
from wholebatch._exact.forward import Run
from wholebatch._exact.graph import Op, Value
from wholebatch._exact.plan import Stage
from wholebatch._kernels.moments import widest, working_dtype

_GRADIENT, _AT_SITE = "gradient", "gradient at a site"
Sums = tuple[Tensor, Tensor]


class _Normalised(torch.autograd.Function):
    """A site's output, which hands its gradient to `receive` and passes nothing on."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, compute: Callable[[], Tensor], receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        return compute()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[None, None, None]:
        if dy is not None:
            ctx.receive(dy)
        return None, None, None


class Backward:
    """One backward pass through a call."""

    def __init__(self, run: Run, sources: Sequence[Tensor], gradients: Sequence[Tensor | None], keep: bool) -> None:
        self.run, self.spill, self.keep = run, run.spill, keep
        pairs = zip(run.plan.sources, sources, strict=True)
        self.wholes = {value: tensor.detach().requires_grad_(value.differentiable) for value, tensor in pairs}
        self.given = {value: g for value, g in zip(run.plan.outputs, gradients, strict=True) if g is not None}
        self.sums: dict[Op, Tensor] = {}
        self.totals: dict[Value, Tensor] = {}
        self.anchor = torch.empty(0, device="cpu", requires_grad=True)  # what draws autograd to each site

    def results(self) -> list[Tensor | None]:
        """The gradient of each of the plan's sources."""
        for stage in reversed(self.run.plan.stages):
            sites = {op: self._finish_site(op) for op in reversed(stage.sites) if op in self.sums}
            for piece in self.run.pieces:
                self._piece(stage, piece, sites)
            self.spill.end_stage()
        return [self.totals.pop(v).to(v.dtype) if v in self.totals else None for v in self.run.plan.sources]

    def _finish_site(self, op: Op) -> Sums:
        """Delivers a site's parameter gradients, and returns its sums over all pieces and ranks."""
        assert op.site is not None
        sum_dy, sum_dy_xhat = self.sums.pop(op).to(working_dtype(op.arguments["x"]))
        for parameter, gradient in ((op.arguments["weight"], sum_dy_xhat), (op.arguments["bias"], sum_dy)):
            if parameter is not None and parameter.differentiable:
                self._add_whole(parameter, gradient)
        return normalise.pooled_sums(op.site.tracker, (sum_dy, sum_dy_xhat))

    def _piece(self, stage: Stage, piece: range, sites: dict[Op, Sums]) -> None:
        run, program = self.run, stage.backward
        tensors = run.gather(program, piece, self.wholes, free=not self.keep)
        seeds = [(value, self.spill.get((_GRADIENT, value, piece), last=True)) for value in stage.stores]
        seeds += [(value, run.slice(self.given[value], value, piece)) for value in stage.outputs if value in self.given]
        if not sites and all(gradient is None for _, gradient in seeds):
            return
        inputs = (*program.wholes, *program.slices, *program.loads)
        leaves = {value: tensors[value].requires_grad_() for value in inputs if value.differentiable}
        with torch.enable_grad():
            run.compute(program, piece, tensors, partial(self._site, piece))
        seeds += [(op.arguments["x"], self._input_gradient(op, piece, tensors, sums)) for op, sums in sites.items()]
        roots = [(tensors[v], g) for v, g in seeds if g is not None and v in tensors and tensors[v].requires_grad]
        if roots:
            ends, gradients = zip(*roots, strict=True)
            found = torch.autograd.grad(ends, [*leaves.values(), self.anchor], gradients, allow_unused=True)
            for value, gradient in zip(leaves, found, strict=False):
                if gradient is not None:
                    self._add(value, piece, gradient)

    def _site(self, piece: range, op: Op, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        def receive(dy: Tensor) -> None:
            assert op.site is not None
            sums = torch.stack(kernels.passes_for(x).gradient_sums(dy, x, self.run.moments[op], op.site.eps))
            self.sums[op] = self.sums[op].add_(sums) if op in self.sums else sums.to(widest(sums.device))
            if op.arguments["x"].differentiable:
                self._add_waiting((_AT_SITE, op, piece), dy)

        with torch.set_grad_enabled(op.outputs[0].differentiable):
            y: Tensor = _Normalised.apply(self.anchor, compute, receive)
        return y

    def _input_gradient(self, op: Op, piece: range, tensors: dict[Value, Tensor], sums: Sums) -> Tensor | None:
        assert op.site is not None
        dy = self.spill.get((_AT_SITE, op, piece), last=True)
        if dy is None:
            return None
        x, weight = kernels.dense(tensors[op.arguments["x"]].detach()), self.wholes.get(op.arguments["weight"])
        return kernels.passes_for(x, weight).input_gradient(dy, x, self.run.moments[op], weight, *sums, op.site.eps)

    def _add(self, value: Value, piece: range, gradient: Tensor) -> None:
        if value.whole is not None:
            if value.whole not in self.totals:
                self.totals[value.whole] = torch.zeros_like(self.wholes[value.whole])
            window = self.run.window(self.totals[value.whole], value, piece)
            window.add_(gradient.reshape(window.shape).to(window.device))
        elif value.split is None:
            self._add_whole(value, gradient)
        else:
            self._add_waiting((_GRADIENT, value, piece), gradient)

    def _add_whole(self, value: Value, gradient: Tensor) -> None:
        if value in self.totals:
            self.totals[value].add_(gradient)
        else:  # never summed in 16 bits
            wide = torch.promote_types(value.dtype, torch.float32)
            self.totals[value] = torch.empty_like(self.wholes[value], dtype=wide).copy_(gradient)

    def _add_waiting(self, key: Hashable, gradient: Tensor) -> None:
        earlier = self.spill.get(key, last=True)
        self.spill.put(key, gradient if earlier is None else earlier + gradient)
