"""Runs the body of a plan: all pieces through one stage, then the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch import _kernels as kernels
from wholebatch._batchnorm import normalise
from wholebatch._errors import WholebatchError
from wholebatch._exact.graph import Op, Value
from wholebatch._exact.plan import Plan, Program
from wholebatch._exact.spill import Spill
from wholebatch._kernels.moments import merge_layers, pile


class _KnownConvolution(torch.autograd.Function):
    """A convolution whose result is at hand. Its backward needs only its input."""

    @staticmethod
    def forward(ctx: Any, known: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.bias_shape, ctx.options = None if bias is None else bias.shape, options
        ctx.set_materialize_grads(False)
        return known[0].detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        found, wanted = (None, None, None), ctx.needs_input_grad[1:4]
        if dy is not None:
            found = torch.ops.aten.convolution_backward(dy, *ctx.saved_tensors, ctx.bias_shape, *ctx.options, wanted)
        return (
            None,
            *(g if needed else None for g, needed in zip(found, wanted, strict=True)),
            *[None] * len(ctx.options),
        )


class Run:
    """The state of one call, from its forward to its backward."""

    def __init__(self, plan: Plan, microbatch: int, spill: Spill) -> None:
        self.plan, self.spill = plan, spill
        self.pieces = [range(i, min(i + microbatch, plan.batch)) for i in range(0, max(plan.batch, 1), microbatch)]
        self.moments: dict[Op, Tensor] = {}
        self._seed = int(torch.randint(2**62, (), device="cpu")) if plan.numbers else 0
        for device in {op.outputs[0].device for op in plan.numbers if op.outputs[0].device.type == "cuda"}:
            self._seed ^= torch.cuda.default_generators[device.index].initial_seed()  # ranks may differ only there
        self._failed = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Keeps the user's random state, and frees the spill on failure, which a traceback would otherwise hold."""
        if self._failed:
            raise WholebatchError("an earlier backward pass through this Exact call failed. Run the forward again.")
        devices = list({op.outputs[0].device for op in self.plan.numbers} - {torch.device("cpu")})
        kind = devices[0].type if devices else "cpu"
        try:
            with torch.random.fork_rng(devices, enabled=bool(self.plan.numbers), device_type=kind):
                yield
        except BaseException:
            self._failed = True
            self.spill.close()
            raise

    def window(self, whole: Tensor, value: Value, piece: range) -> Tensor:
        """The view of `whole` that holds `piece`, with `outer` as an axis of its own if it is not 1."""
        if len(self.pieces) == 1:
            return whole
        assert value.split is not None
        axis, outer = value.split
        inner = whole.shape[axis] // (outer * self.plan.batch)
        if outer > 1:
            whole, axis = whole.unflatten(axis, (outer, -1)), axis + 1
        return whole.narrow(axis, piece.start * inner, len(piece) * inner)

    def slice(self, whole: Tensor, value: Value, piece: range) -> Tensor:
        part = self.window(whole, value, piece)
        if value.split is not None and value.split.outer > 1:
            part = part.flatten(value.split.axis, value.split.axis + 1)
        return part.to(value.device)

    def gather(self, program: Program, piece: range, wholes: dict[Value, Tensor], *, free: bool) -> dict[Value, Tensor]:
        tensors = {value: wholes[value] for value in program.wholes}
        for value in program.slices:
            assert value.whole is not None
            tensors[value] = self.slice(wholes[value.whole].detach(), value, piece)
        for value in program.loads:
            loaded = self.spill.get((value, piece), last=free and value in program.last_loads)
            assert loaded is not None
            tensors[value] = loaded.detach()
        return tensors

    def compute(
        self,
        program: Program,
        piece: range,
        tensors: dict[Value, Tensor],
        site: Callable[[Op, Tensor, Callable[[], Tensor]], Tensor] = lambda op, x, compute: compute(),
    ) -> None:
        for op, in_place, loaded, last_uses in program.instructions:
            if op.site:
                x, weight, bias = op.bind(tensors, 0).values()
                x = kernels.dense(x.detach())
                passes = kernels.passes_for(x, weight, bias)
                tensors[op.outputs[0]] = site(
                    op, x, partial(passes.normalise, x, self.moments[op], weight, bias, op.site.eps)
                )
            elif loaded and op.grad:
                arguments = op.bind(tensors, len(piece)).values()
                tensors[op.outputs[0]] = _KnownConvolution.apply([tensors[op.outputs[0]]], *arguments)
            elif not loaded:
                if op.random:
                    _seed(op.outputs[0].device, hash((self._seed, self.plan.numbers[op], piece.start)))
                op.run(tensors, len(piece), in_place=in_place)
            for value in last_uses:
                del tensors[value]

    def forward(self, sources: Sequence[Tensor]) -> list[Tensor]:
        wholes, joined = dict(zip(self.plan.sources, sources, strict=True)), {}
        for stage in self.plan.stages:
            found: dict[Op, list[Tensor]] = {op: [] for op in stage.sites}
            for piece in self.pieces:
                tensors = self.gather(stage.forward, piece, wholes, free=True)
                self.compute(stage.forward, piece, tensors)
                for op in stage.sites:
                    x = kernels.dense(tensors[op.arguments["x"]])
                    found[op] = pile(found[op], kernels.passes_for(x).moments(x))
                for value in stage.stores:
                    self.spill.put((value, piece), tensors[value])
                for value in stage.outputs:
                    if value not in joined:
                        order = value.order or list(range(value.ndim))
                        joined[value] = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
                    window = self.window(joined[value], value, piece)
                    window.copy_(tensors[value].reshape(window.shape))
                del tensors
            self.spill.end_stage()
            for op, pieces in found.items():
                assert op.site is not None
                source = op.arguments["x"]
                local = merge_layers([pieces], [source.shape[1]], source.device)
                self.moments[op] = normalise.pooled_moments(op.site.tracker, local, source.shape)
        return [joined[value] for value in self.plan.outputs]


def _seed(device: torch.device, seed: int) -> None:
    """Each random operator draws from a seed of its own for each piece, so that backward can draw the same again."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)
