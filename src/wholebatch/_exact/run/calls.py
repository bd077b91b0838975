"""One operator on one micro-batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.graph import Op, PerSample, Summed, Value
from wholebatch._exact.layout import Layout, Split, View, narrowed, sliced
from wholebatch._exact.plan.outline import Sweep
from wholebatch._exact.run.pieces import flat, window
from wholebatch._exact.run.sums import Sum


class Join:
    """Makes a split value whole, a micro-batch at a time."""

    whole: Tensor

    def __init__(self, number: int, last_uses: tuple[int, ...]) -> None:
        self.number, self.last_uses = number, last_uses


class Step:
    """One operator in one sweep. Values go by their numbers in the plan."""

    def __init__(self, op: Op, last_uses: tuple[int, ...], sweep: Sweep, numbers: dict[Value, int]) -> None:
        self.op, self.last_uses, recipe = op, last_uses, op.recipe
        self.inputs = [numbers[x] if type(x) is Value and x.layout.batch else None for x in op.inputs]
        self.loads = [number for number in self.inputs if number is not None]
        self.outputs = [None if value is None else numbers.get(value) for value in (ref() for ref in op.outputs)]
        summed = [i for i, made in enumerate(recipe.made) if type(made.placement) is Summed and sweep.batch]
        due = [i for i in summed if self.outputs[i] in sweep.sums]
        self.sums = {i: Sum(recipe.made[i].placement.how) for i in (summed if due and recipe.finish else due)}  # type: ignore[union-attr]
        # A convolution's backward that is run again for its input's gradient need not take the weight's again.
        self._skipped = summed if not due and recipe.name == "convolution_backward" else []
        self._scale = recipe.batch // sweep.batch if sweep.batch else 0  # its samples in each of the sweep's
        self._calls: dict[int, tuple[dict[str, Any], list[View | None], list[View | None]]] = {}

    def _prepare(self, samples: int) -> tuple[dict[str, Any], list[View | None], list[View | None]]:
        """The arguments that every micro-batch of this size shares, and the views of its inputs and results."""
        op, recipe = self.op, self.op.recipe
        arguments = {key: item for key, item in op.arguments.items() if key not in recipe.dropped}
        for position, item in recipe.changes:
            _place(arguments, position, item.size * samples if type(item) is PerSample else item)
        for index in self._skipped:
            _place(arguments, ("output_mask", recipe.made[index].result), False)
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
        self._calls[samples] = arguments, reads, made
        return arguments, reads, made

    def call(self, start: int, stop: int, held: dict[int, Tensor], own: set[int]) -> list[Tensor]:
        """The values that the operator makes of those samples of the sweep's. It may overwrite those in `own`."""
        start, stop = start * self._scale, stop * self._scale
        if self.op.recipe.random and stop - start > self.op.options.grain:
            return self._draw(start, stop, held)
        return self._call(start, stop, held, own)

    def _draw(self, start: int, stop: int, held: dict[int, Tensor]) -> list[Tensor]:
        """Each sample has a seed of its own, so that it draws the same in whatever micro-batch it is recomputed."""
        op, samples = self.op, stop - start
        layouts = {number: x.layout for number, x in zip(self.inputs, op.inputs, strict=True) if number is not None}
        views = (self._calls.get(samples) or self._prepare(samples))[2]
        results = [made.layout.empty(view) for made, view in zip(op.recipe.made, views, strict=True)]
        for i in range(samples):
            one = {n: window(held[n], layout, samples, i, i + 1).contiguous() for n, layout in layouts.items()}  # type: ignore[arg-type]
            drawn = self._call(start + i, start + i + 1, one, set())
            for result, made, part in zip(results, op.recipe.made, drawn, strict=True):
                place = window(result, made.layout, samples, i, i + 1)
                place.copy_(flat(part).view(place.shape))
        return results

    def _call(self, start: int, stop: int, held: dict[int, Tensor], own: set[int]) -> list[Tensor]:
        op, recipe, samples = self.op, self.op.recipe, stop - start
        shared, reads, views = self._calls.get(samples) or self._prepare(samples)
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
            results = self.run(arguments, held)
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

    def run(self, arguments: dict[str, Any], held: dict[int, Tensor]) -> Any:
        return self.op.recipe.target(**arguments)

    def totals(self) -> dict[int, Tensor]:
        """The sums, once every micro-batch has been added."""
        recipe, found = self.op.recipe, {}
        totals = [total.total() for total in self.sums.values()]
        for index, total in zip(self.sums, recipe.finish(*totals) if totals and recipe.finish else totals, strict=True):
            if (number := self.outputs[index]) is not None:
                layout = recipe.made[index].layout
                found[number] = _conform(total, layout, layout.view, self.op)
        self.sums = {}
        return found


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
