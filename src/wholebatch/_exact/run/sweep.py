"""The inner loop: every micro-batch through the operators of one sweep."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.graph import Op, PerSample, Summed, Value
from wholebatch._exact.layout import Layout, Split, View, narrowed, sliced
from wholebatch._exact.plan.outline import Sweep
from wholebatch._exact.run.pieces import Pieces, flat, window
from wholebatch._exact.run.sums import Sum


class Runner:
    """Runs the sweeps of one plan. `numbers` gives each value's number in the plan."""

    def __init__(self, ops: list[Op], values: list[Value], numbers: dict[Value, int]) -> None:
        self.ops, self.values, self.numbers = ops, values, numbers
        self.joined: dict[Value, Tensor] = {}

    def run(self, sweep: Sweep) -> None:
        steps = [
            _Step(self.ops[i], last, sweep, self.numbers) for i, last in zip(sweep.nodes, sweep.last_uses, strict=True)
        ]
        self._split(sweep, steps) if sweep.batch else self._whole(sweep, steps)
        for number in sweep.frees:
            self.values[number].tensor = self.values[number].pieces = None

    def _whole(self, sweep: Sweep, steps: list[_Step]) -> None:
        for step in steps:
            results = step.call(0, 0, {}, set())
            for number, tensor in zip(step.outputs, results, strict=True):
                if number is not None:
                    self.values[number].tensor, self.values[number].op = tensor, None
            for number in sweep.frees.intersection(step.last_uses):
                self.values[number].tensor = None

    def _split(self, sweep: Sweep, steps: list[_Step]) -> None:
        batch, values = sweep.batch, self.values
        stores = {number: Pieces(values[number].layout) for number in sweep.stores}
        self.joined.update({values[number]: values[number].layout.empty() for number in sweep.joins})
        for start in range(0, batch, sweep.microbatch):
            stop = min(start + sweep.microbatch, batch)
            held: dict[int, Tensor] = {}
            own: set[int] = set()  # those that may be overwritten
            for step in steps:
                for number in step.inputs:
                    if number is not None and number not in held:
                        pieces: Any = values[number].pieces
                        held[number] = pieces.read(batch, start, stop, last=number in sweep.frees)
                self._keep(step, start, stop, held, own, stores, sweep)
                for number in step.last_uses:
                    held.pop(number, None)
        for number, pieces in stores.items():
            values[number].pieces, values[number].op = pieces, None
        for step in steps:
            step.finish(values)
        for spill in {step.op.options.spill for step in steps}:
            spill.end_sweep()

    def _keep(
        self,
        step: _Step,
        start: int,
        stop: int,
        held: dict[int, Tensor],
        own: set[int],
        stores: dict[int, Pieces],
        sweep: Sweep,
    ) -> None:
        """Runs one operator on one micro-batch, and sends each result where it is needed."""
        for index, tensor in enumerate(step.call(start, stop, held, own)):
            number = step.outputs[index]
            if index in step.sums:
                step.sums[index].add(tensor, (stop - start) / sweep.batch)
            elif number is not None and self.values[number].layout.batch:
                value, held[number] = self.values[number], tensor
                if number in stores:
                    stores[number].append(value.options.spill.put(flat(tensor)), tensor.numel())
                else:
                    own.add(number)
                if number in sweep.joins:
                    part = window(self.joined[value], value.layout, sweep.batch, start, stop)
                    part.copy_(flat(tensor).view(part.shape))


class _Step:
    """One operator in one sweep."""

    def __init__(self, op: Op, last_uses: tuple[int, ...], sweep: Sweep, numbers: dict[Value, int]) -> None:
        self.op, self.last_uses, recipe = op, last_uses, op.recipe
        op.ran = True
        self.inputs = [numbers[x] if type(x) is Value and x.layout.batch else None for x in op.inputs]
        self.outputs = [None if value is None else numbers.get(value) for value in (ref() for ref in op.outputs)]
        summed = [i for i, made in enumerate(recipe.made) if type(made.placement) is Summed and sweep.batch]
        due = [i for i in summed if self.outputs[i] in sweep.sums]
        self.sums = {i: Sum(recipe.made[i].placement.how) for i in (summed if due and recipe.finish else due)}  # type: ignore[union-attr]
        self._calls: dict[int, tuple[dict[str, Any], list[View | None], list[View | None]]] = {}

    def _prepare(self, samples: int) -> tuple[dict[str, Any], list[View | None], list[View | None]]:
        """The arguments that every micro-batch of this size shares, and the views of its inputs and results."""
        op, recipe = self.op, self.op.recipe
        arguments = {key: item for key, item in op.arguments.items() if key not in recipe.dropped}
        for position, item in recipe.changes:
            _place(arguments, position, item.size * samples if type(item) is PerSample else item)
        for read, source, number in zip(recipe.reads, op.inputs, self.inputs, strict=True):
            if number is None:
                whole: Any = source.tensor if type(source) is Value else source
                _place(arguments, read.position, whole if read.view is None else read.view.of(whole))
        if recipe.random:
            arguments["generator"] = _private_generator(recipe.made[0].layout.device)
        if samples not in recipe.views:
            reads = [
                _narrow(x.layout, read.view, read.split, recipe.batch, samples)
                if type(x) is Value and x.layout.batch
                else None
                for read, x in zip(recipe.reads, op.inputs, strict=True)
            ]
            made = [_narrow(made.layout, None, made.placement, recipe.batch, samples) for made in recipe.made]
            recipe.views[samples] = reads, made
        reads, made = recipe.views[samples]
        return arguments, reads, made

    def call(self, start: int, stop: int, held: dict[int, Tensor], own: set[int]) -> list[Tensor]:
        """The values that the operator makes of those samples."""
        op, recipe, samples = self.op, self.op.recipe, stop - start
        if samples not in self._calls:
            self._calls[samples] = self._prepare(samples)
        shared, reads, views = self._calls[samples]
        arguments, overwritten = shared.copy(), {}
        for index, (read, number, view) in enumerate(zip(recipe.reads, self.inputs, reads, strict=True)):
            if number is not None and view is not None:
                memory = held[number]
                if read.written:
                    reusable = number in own and number in self.last_uses
                    memory = overwritten[index] = memory if reusable else flat(memory).clone()
                _place(arguments, read.position, view.of(memory))
            elif read.split is not None:
                key, at = read.position
                whole = shared[key] if at is None else shared[key][at]
                _place(arguments, read.position, sliced(whole, read.split, recipe.batch, start, stop))
            elif read.written:
                source: Any = op.inputs[index]
                memory = overwritten[index] = source.tensor.clone()
                _place(arguments, read.position, (read.view or source.layout.view).of(memory))
        if recipe.blank:
            arguments["self"] = recipe.made[0].layout.empty(views[0])
        if recipe.random:
            arguments["generator"] = shared["generator"].manual_seed(hash((op.seed, start)))
        try:
            results = recipe.target(**arguments)
        except Exception as error:
            if not isinstance(error, WholebatchError):
                note = f"Raised by `{recipe.name}`, which wholebatch put off. Run without it to find the line."
                vars(error).setdefault("__notes__", []).append(note)
            raise
        results = results if isinstance(results, tuple | list) else (results,)
        return [
            overwritten[made.read] if made.result is None else _conform(results[made.result], made.layout, view, op)  # type: ignore[index]
            for made, view in zip(recipe.made, views, strict=True)
        ]

    def finish(self, values: list[Value]) -> None:
        recipe = self.op.recipe
        totals = [total.total() for total in self.sums.values()]
        for index, total in zip(self.sums, recipe.finish(*totals) if totals and recipe.finish else totals, strict=True):
            if (number := self.outputs[index]) is not None:
                layout = recipe.made[index].layout
                values[number].tensor, values[number].op = _conform(total, layout, layout.view, self.op), None


def _private_generator(device: torch.device) -> torch.Generator:
    return (
        torch.cuda.default_generators[device.index].clone_state() if device.type == "cuda" else torch.Generator(device)
    )


def _place(arguments: dict[str, Any], position: tuple[str, int | None], item: Any) -> None:
    key, index = position
    if index is not None:
        items = list(arguments[key])
        items[index], item = item, items
    arguments[key] = item


def _narrow(layout: Layout, view: View | None, split: Any, batch: int, samples: int) -> View | None:
    """None for a part of a sum, which may come in any layout and in a wider dtype."""
    view = view or layout.view
    return narrowed(layout, view, split, batch, samples) if type(split) is Split else None if split else view


def _conform(result: Tensor, layout: Layout, view: View | None, op: Op) -> Tensor:
    """`result` in the order in memory that its stand-in promised. Nearly always it is so already."""
    if view is None:
        return result
    if result.shape != view.shape:
        raise WholebatchError(
            f"`{op.recipe.name}` gave the shape {tuple(result.shape)}, where PyTorch predicted {tuple(view.shape)}. "
            "Please report this, and meanwhile split only the part of the model that comes before it."
        )
    strides = result.stride()
    in_order = strides == view.strides or all(
        size == 1 or a == b for size, a, b in zip(view.shape, strides, view.strides, strict=True)
    )
    if in_order and result.dtype is view.dtype and not (result.is_conj() or result.is_neg()):
        return result
    return layout.empty(view).copy_(result)
