"""Runs BatchNorm, the residual addition after it and a ReLU as one pass, where nothing else wants what lies between.

The numbers are the same to the bit, so a value may be fused in one sweep and not in the next.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph import Value
from wholebatch._exact.plan.outline import Sweep
from wholebatch._exact.run.calls import Join, Step
from wholebatch._kernels import backends, dense, native, passes_for, portable


def fused(steps: list[Step | Join], sweep: Sweep, values: list[Value]) -> list[Step | Join]:
    found: list[Step | Join] = []
    held: set[int | None] = set()
    for step in steps:
        last = found[-1] if found else None
        if isinstance(last, Step) and isinstance(step, Step) and last.op.recipe.name == "batch_norm_normalise":
            between = last.outputs[0]
            private = between in step.last_uses and between not in sweep.stores and between not in sweep.spills
            if private and (both := _Fused.of(last, step, held, sweep, values)) is not None:
                found[-1] = both
                held.update(step.outputs)
                continue
        found.append(step)
        held.update((*step.loads, *step.outputs) if isinstance(step, Step) else ())
    return found


class _Fused(Step):
    residual: int | None = None
    bounds: tuple[float, float] | None = None

    @staticmethod
    def of(first: Step, second: Step, held: set[int | None], sweep: Sweep, values: list[Value]) -> _Fused | None:
        recipe, arguments, layout = second.op.recipe, second.op.arguments, first.op.recipe.made[0].layout
        operands: list[Any] = second.op.inputs
        alike = all(type(x) is Value and x.layout is layout for x in operands) and recipe.made[0].layout is layout
        if (
            not alike
            or any(read.view for read in recipe.reads)
            or not backends.kernels_on(layout.device, layout.view.dtype)
        ):
            return None
        both = _Fused.__new__(_Fused)
        vars(both).update(vars(first))
        others = [number for number in second.loads if number != first.outputs[0]]
        if both.bounds is None and recipe.name in ("relu", "hardtanh"):
            limits = (
                (0.0, math.inf)
                if recipe.name == "relu"
                else (arguments.get("min_val", -1), arguments.get("max_val", 1))
            )
            both.bounds = limits
            if limits not in ((0, math.inf), (0, 6), (-1, 1)):  # others may round differently in 16 bits
                return None
        elif (both.bounds, both.residual) == (None, None) and recipe.name == "add" and len(others) == 1:
            # In 16 bits the native sum would skip a rounding. And a residual that has to be copied would come too soon.
            rounds = (
                layout.view.dtype is torch.float32
                or backends.kernels_on(layout.device, layout.view.dtype) is not native
            )
            pieces = values[others[0]].pieces
            at_hand = others[0] in held or (pieces is not None and pieces.size == (sweep.microbatch, sweep.batch))
            if arguments.get("alpha", 1) != 1 or not rounds or not at_hand:
                return None
            both.residual, both.loads = others[0], first.loads + others
        else:
            return None
        both.outputs, both.last_uses = second.outputs, first.last_uses + second.last_uses
        return both

    def run(self, arguments: dict[str, Any], held: dict[int, Tensor]) -> Any:
        x, weight, bias = dense(arguments["x"]), arguments["weight"], arguments["bias"]
        residual = None if self.residual is None else held[self.residual].as_strided(x.shape, x.stride())
        passes: Any = passes_for(x, weight, bias, arguments["moments"])
        if passes is not portable and all(p is None or p.dtype is torch.float32 for p in (weight, bias)):
            return passes.normalise(x, arguments["moments"], weight, bias, arguments["eps"], residual, self.bounds)
        y = super().run(arguments, held)
        y = y if residual is None else y.add_(residual)
        return y if self.bounds is None else y.clamp_(*self.bounds)
