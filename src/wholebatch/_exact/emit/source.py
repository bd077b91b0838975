"""One micro-batch of a sweep as a Python function, with every view, copy and free written in.

Sizes and operators are its constants, and not part of its text. So sequences of any length, and all tiles away from the
borders, share one compiled function. With its constants written out, conv, BatchNorm, ReLU, conv, moments is:

    v3 = viewed(stored[3].read(region, 0), View(...))
    v6 = empty((32, 64, 56, 56), (200704, 1, 3584, 64), bfloat16)
    kernels[0](32, [v3, v6])
    del v3
    v7 = conformed(convolution(v6, bindings[4].inputs[1], None, [1, 1], ...), Result(...), 'convolution')
    stores[7].append(v7)
    del v6
    kernels[1](32, [v7])
    del v7

It is a generator, which waits whenever it needs a call that has yet to be recorded: see `run.ahead`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from wholebatch._exact.graph.layout import ALIGNMENT, Layout, View
from wholebatch._exact.lower import program as ir
from wholebatch._torch import flags, storage

# What the function is given. Its other names are those of `run.helpers`.
ARGUMENTS = "region, known, bindings, wholes, stored, kernels, sums, stores, transfers, offloads, leaving, joined"
_BETWEEN_WAITS = 4  # lines
_GIVE_ROWS = "mm", "addmm", "bmm"  # these always return a contiguous tensor, of the shape and dtype that was foreseen


class Source(NamedTuple):
    text: str
    constants: dict[str, Any]  # by their names, which end in _c0, _c1 and so on
    operators: dict[int, str]  # the one that each line of the text calls, by its number


def usual_flags(code: ir.Code) -> flags.Flags:
    """Those that the sweep is to run under. A line that was called under others sets them for itself."""
    runs = (line.instruction for line in next(iter(code.bodies.values())))
    calls = {(run.each if isinstance(run, ir.Draw) else run).call for run in runs if isinstance(run, ir.Run | ir.Draw)}
    found = Counter(call.flags for call in calls)
    return max(found, key=lambda each: (len(each), found[each]), default=())


def source_of(code: ir.Code, body: Sequence[ir.Line], layouts: Sequence[Layout], usual: flags.Flags) -> Source:
    writer, waited = _Writer(code, layouts, usual), -1
    for number, line in enumerate(body):
        if code.sweep.batch and not code.sweep.tiled and not number % _BETWEEN_WAITS:
            needs = max(line.last_node for line in body[number : number + _BETWEEN_WAITS])
            if needs > waited:
                writer.add(f"while known <= {(waited := needs)}: known = yield")
        writer.line(line)
    lines = f"def microbatch({ARGUMENTS}):", *writer.lines, "    return", "    yield", ""
    return Source("\n".join(lines), writer.constants, writer.operators)


class _Writer:
    def __init__(self, code: ir.Code, layouts: Sequence[Layout], usual: flags.Flags) -> None:
        self._sweep, self._layouts, self._usual = code.sweep, layouts, usual
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.operators: dict[int, str] = {}
        self._held: set[int] = set()
        self._new: set[str] = set()  # names of tensors that begin where their memory does
        self._spent: list[str] = []  # names that are of no use after this line
        self._indent, self._prefix, self._region = "    ", "v", "region"

    def add(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def _constant(self, item: Any, title: str = "") -> str:
        if item is None or item is True or item is False:
            return str(item)
        self.constants[name := f"{title}_c{len(self.constants)}"] = item
        return name

    def _name(self, slot: int) -> str:
        return f"{self._prefix}{slot}" if self._sweep.batch else f"wholes[{slot}]"

    def _set(self, slot: int | None, value: str, *, is_new: bool = False) -> str:
        name = f"unwanted{len(self._spent)}" if slot is None else self._name(slot)
        self._new.add(name) if is_new else self._new.discard(name)
        self._spent.append(name) if slot is None else self._held.add(slot)
        self.add(f"{name} = {value}")
        return name

    def line(self, line: ir.Line) -> None:
        getattr(self, f"_{type(line.instruction).__name__.lower()}")(line.instruction)
        for slot in line.keeps:
            self._keep(slot, self._name(slot))
        names, self._spent = self._spent, []
        if self._sweep.batch:
            names += [self._name(slot) for slot in line.frees if slot in self._held]
        else:
            self.lines += [f"    wholes.pop({slot}, None)" for slot in line.frees]
        self._held.difference_update(line.frees)
        if names:
            self.add(f"del {', '.join(names)}")

    def _keep(self, slot: int, name: str) -> None:
        if slot in self._sweep.stores:
            self.add(f"stores[{slot}].append({name})")
        if slot in self._sweep.offloads:
            self.add(f"if transfers.send(offloads[{slot}], {name}): leaving.add({slot})")

    def _viewed(self, name: str, slot: int, view: View | None) -> str:
        if view is None:
            return name
        layout, constant = self._layouts[slot % len(self._layouts)], self._constant
        if view.dtype is not layout.view.dtype or view.conjugate or view.negative:
            return f"{constant(view)}.of({name})"
        place = ", ".join(map(constant, (tuple(view.shape), tuple(view.strides), view.offset)))
        return f"{constant(storage.restrider_on(layout.device), 'restrided')}({name}, {place})"

    def _empty(self, result: ir.Result) -> str:
        shape, strides, _, dtype, *_ = result.view
        like = ", ".join(map(self._constant, (tuple(shape), tuple(strides), dtype)))
        return f"{self._constant(storage.allocator_on(result.layout.device), 'empty')}({like})"

    def _operand(self, operand: ir.Part | ir.Whole | ir.Number) -> str:
        if isinstance(operand, ir.Part):
            return self._viewed(self._name(operand.slot), *operand)
        if isinstance(operand, ir.Number):
            return f"bindings[{operand.node}].numbers[{operand.which}]"
        slot, node, read, view, split, region = operand
        name = f"bindings[{node}].inputs[{read}]" if slot is None else self._viewed(f"wholes[{slot}]", slot, view)
        if split is None:
            return name
        rows = self._constant(region) if region else f"{self._region}.among(bindings[{node}].call.batch)"
        return f"sliced({f'unshared({name})' if slot is None else name}, {self._constant(split)}, {rows})"

    def _load(self, load: ir.Load) -> None:
        slot, view, fetches, last, region, spent = load
        if fetches:
            tensor = f"transfers.take({slot}, region.start)"
        elif region is None:
            tensor = f"stored[{slot}].read(region, {'region.stop' if last else 0})"
        else:
            tensor = f"stored[{slot}].read({self._constant(region)}, {self._constant(spent if last else 0)})"
        self._set(slot, tensor if view is None else f"viewed({tensor}, {self._constant(view)})")

    def _at(self, at: ir.At) -> None:
        self._region = self._constant(at.region)

    def _crop(self, crop: ir.Crop) -> None:
        rows = f"cropped({self._name(crop.slot)}, {', '.join(map(self._constant, crop[2:]))})"
        if crop.into is None:  # a view would keep the halo too
            self._keep(crop.slot, self._set(None, f"{rows}.clone(memory_format=contiguous_format)"))
        else:
            self._set(crop.into, f"{rows}.contiguous()")

    def _fused(self, fused: ir.Fused) -> None:
        operands = [
            f"spread({self._operand(operand)}, {self._constant(fused.shape)})" if is_gate else self._operand(operand)
            for operand, is_gate in fused.operands
        ]
        self._launch(fused.kernel, fused.shape[0], operands, fused.results)

    def _rows(self, rows: ir.Rows) -> None:
        self._launch(rows.kernel, rows.sizes, list(map(self._operand, rows.operands)), rows.results)

    def _launch(self, kernel: int, sizes: Any, operands: list[str], results: Sequence[ir.Result]) -> None:
        operands += [self._set(result.slot, self._empty(result), is_new=True) for result in results]
        self.add(f"kernels[{kernel}]({self._constant(sizes)}, [{', '.join(operands)}])")

    def _is_aligned(self, operand: ir.Part | ir.Whole | ir.Number) -> bool:
        if type(operand) is not ir.Part or self._name(operand.slot) not in self._new:
            return False
        return operand.view is None or not operand.view.offset * operand.view.dtype.itemsize % ALIGNMENT

    def _arguments(self, run: ir.Run) -> str:
        given = {place: self._operand(operand) for place, operand in run.operands}
        given |= {place: f"packed({given[place]}, {self._constant(order)})" for place, order in run.packed}
        doubtful = (place for place, operand in run.operands if place in run.aligned and not self._is_aligned(operand))
        given |= {place: f"aligned({given[place]})" for place in doubtful}
        for place, source, _, copies in run.overwrites:
            slot: Any = source.slot
            memory = self._name(slot) if isinstance(source, ir.Part) else f"wholes[{slot}]"
            if copies or slot in self._sweep.offloads:
                memory = f"{memory}.clone()" + ("" if copies else f" if {slot} in leaving else {memory}")
            self.add(f"written{place} = {memory}")
            given[place] = self._viewed(f"written{place}", slot, source.view)
        if run.blank is not None:
            given[run.blank[0]] = self._empty(run.blank[1])
        if run.generator is not None:
            given[run.generator] = f"generator_for(bindings[{run.node}], {self._region})"
        return ", ".join(given.get(place) or self._constant(item) for place, item in enumerate(run.arguments))

    def _run(self, run: ir.Run) -> None:
        call, arguments = run.call, self._arguments(run)
        is_usual = call.flags == self._usual[: len(call.flags)]
        self.operators[len(self.lines) + 2] = call.name  # lines count from 1, and the first is the `def`
        if run.adds and is_usual:
            return self.add(f"sums[{run.sums[0][0]}].add_product({arguments})")
        function = self._constant(run.function, call.name.rpartition(":")[2].lstrip("_"))
        value = f"{function}(" if is_usual else f"under({self._constant(call.flags)}, {function}, "
        value += f"{arguments})"
        wanted = [result for result in run.results if result.slot is not None]
        if len(wanted) == 1 and not (call.is_tuple or run.sums or run.overwrites):
            self._set(wanted[0].slot, self._conformed(value, wanted[0], call.name), is_new=call.name in _GIVE_ROWS)
            return
        self.add(f"returned = results_of({value})")
        for place, _, slot, _ in run.overwrites:
            self._set(slot, f"written{place}")
        for result in wanted:
            self._set(result.slot, self._conformed(f"returned[{result.which}]", result, call.name))
        if run.sums:
            parts = ", ".join(f"(sums[{number}], returned[{which}])" for number, which in run.sums)
            self.add(f"add_parts([{parts}], {self._region})")
        self._spent += ["returned", *(f"written{x.place}" for x in run.overwrites)]

    def _conformed(self, value: str, result: ir.Result, name: str) -> str:
        if name in _GIVE_ROWS and result.view == result.view.contiguous():
            return value
        return f"conformed({value}, {self._constant(result)}, {name!r})"

    def _draw(self, draw: ir.Draw) -> None:
        """Each sample has names of its own."""
        names = [self._set(result.slot, self._empty(result)) for result in draw.results]
        inputs = [(slot, self._name(slot), layout) for slot, layout in draw.inputs]
        self.add(f"for one, sample in samples_of({self._region}, {self._constant(draw.each.call.batch)}):")
        outer = self._indent, self._prefix, self._region, self._held
        self._indent, self._prefix, self._region, self._held = "        ", "s", "sample", set()
        for slot, name, layout in inputs:
            self._set(slot, f"window({name}, {self._constant(layout)}, one).contiguous()")
        self._run(draw.each)
        for name, result in zip(names, draw.results, strict=True):
            self.add(f"put({name}, {self._constant(result.layout)}, one, s{result.slot})")
        self.add(f"del {', '.join([*self._spent, *map(self._name, sorted(self._held))])}")
        self._spent = []
        self._indent, self._prefix, self._region, self._held = outer

    def _join(self, join: ir.Join) -> None:
        slot, source, layout, takes = join
        name, whole = self._name(source), self._constant(layout)
        copy = f"join(joined, {slot}, {whole}, {self._region}, {name})"
        if takes and slot in self._sweep.offloads:
            self.add(f"if {slot} in leaving: {copy}")
            self.add(f"else: joined[{slot}] = {name}")
        else:
            self.add(f"joined[{slot}] = {name}" if takes else copy)
