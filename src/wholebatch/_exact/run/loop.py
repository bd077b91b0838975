"""Takes micro-batches through one sweep, by the code that `emit` has written for it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain, compress, count, islice
from traceback import walk_tb
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.emit.source import source_of, usual_flags
from wholebatch._exact.graph.layout import Region
from wholebatch._exact.graph.recent import Recent
from wholebatch._exact.lower.program import Code, Number, Program, Total, Whole
from wholebatch._exact.run import helpers
from wholebatch._exact.run.microbatches import Microbatches
from wholebatch._exact.run.sums import Sum
from wholebatch._exact.run.transfers import Transfers
from wholebatch._exact.run.values import Binding
from wholebatch._torch import flags

_FILE = "<wholebatch sweep>"
Running = Generator[None, int, None]


class Body(NamedTuple):
    function: Callable[..., Running]
    operators: dict[int, str]


class Compiled(NamedTuple):
    flags: flags.Flags
    bodies: dict[Region, Body]
    summing: tuple[int, ...]  # the kernels whose sums are wanted


_programs: weakref.WeakKeyDictionary[Program, dict[int, Compiled]] = weakref.WeakKeyDictionary()
_codes: Recent[CodeType] = Recent(2**20, len)  # characters, which take some 4 bytes each


def _code_of(text: str) -> CodeType:
    if (code := _codes.get(text)) is None:
        code = _codes[text] = next(x for x in compile(text, _FILE, "exec").co_consts if isinstance(x, CodeType))
    return code


def _compiled(program: Program, code: Code) -> Compiled:
    usual, bodies = usual_flags(code), {}
    for key, lines in {id(lines): lines for lines in code.bodies.values()}.items():
        text, constants, operators = source_of(code, lines, program.layouts, usual)
        # A copy of the code, in which Python remembers where this function's own names are.
        bodies[key] = Body(FunctionType(_code_of(text).replace(), helpers.NAMES | constants), operators)
    wanted = ([x for total in kernel.totals for x in total.results if x.slot is not None] for kernel in code.kernels)
    summing = tuple(compress(count(), wanted))
    return Compiled(usual, {region: bodies[id(lines)] for region, lines in code.bodies.items()}, summing)


class Slots:
    """Where each value is while a program runs."""

    def __init__(self, program: Program, bindings: Sequence[Binding]) -> None:
        self.bindings, self.compiled = bindings, _programs.setdefault(program, {})
        self.wholes: dict[int, Tensor] = {}
        self.stored: dict[int, Microbatches] = {}
        self.offloaded: dict[int, Microbatches] = {}
        self.flags: flags.Flags = ()  # the present ones


class _Kernels(dict[int, Any]):
    """Each starts at its first line, since it takes memory for its sums."""

    def __init__(self, code: Code, slots: Slots) -> None:
        self._code, self._bindings, self._wholes = code, slots.bindings, slots.wholes

    def __missing__(self, number: int) -> Any:
        kernel = self._code.kernels[number]
        bindings, constants = self._bindings, []
        for operand in kernel.constants:
            if type(operand) is Number:
                constants.append(bindings[operand.node].numbers[operand.which])
            elif type(operand) is not Whole:
                constants.append(operand)
            elif operand.slot is None:
                constants.append(bindings[operand.node].inputs[operand.read])
            else:
                whole = self._wholes[operand.slot]
                constants.append(whole if operand.view is None else operand.view.of(whole))
        running = self[number] = kernel.compiled.start(constants)
        return running


class Loop:
    """What it makes is its own until the sweep has ended."""

    def __init__(
        self, program: Program, index: int, slots: Slots, transfers: Transfers, early: dict[int, Tensor]
    ) -> None:
        code, known = program.sweeps[index], slots.compiled
        self.code = code
        self._compiled = known.get(index) or known.setdefault(index, _compiled(program, code))
        self._slots, self._kernels = slots, _Kernels(code, slots)
        self._leaving: set[int] = set()  # still being copied off the device
        self.stores: dict[int, Microbatches] = {}
        self.offloads: dict[int, Microbatches] = {}
        self.joined: dict[int, Tensor] = {}
        self._begun: Running | None = None  # the first micro-batch, if it has started early
        self._sums = [
            Sum(how, early.pop(result.slot, None) if result.slot is not None else None)
            for total in code.totals
            for how, result in zip(total.hows, total.results, strict=True)
        ]
        # The code is not given the loop, which holds it while it waits: a cycle would keep its tensors.
        self._given = slots.bindings, slots.wholes, slots.stored, self._kernels, self._sums, self.stores
        self._given += transfers, self.offloads, self._leaving, self.joined  # type: ignore[assignment]

    def begin(self, known: int) -> None:
        """Takes the first micro-batch as far as it can go with the first `known` nodes."""
        self._follow(next(iter(self.code.bodies)), known)

    def run(self, region: Region) -> None:
        self._follow(region, sys.maxsize)
        self._begun = None
        self._leaving.clear()

    def _follow(self, region: Region, known: int) -> None:
        usual, body = self._compiled.flags, self._compiled.bodies[region]
        if usual != self._slots.flags[: len(usual)]:
            helpers.under(usual, self._resume, body, region, known)
        else:
            self._resume(body, region, known)

    def _resume(self, body: Body, region: Region, known: int) -> None:
        try:
            if self._begun is None:
                self._begun = body.function(region, known, *self._given)
                next(self._begun, None)
            else:
                self._begun.send(known)
        except StopIteration:
            pass
        except Exception as error:
            line = next((line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE), 0)
            if line in body.operators and not isinstance(error, WholebatchError):
                note = (
                    f"Raised by `{body.operators[line]}`, which wholebatch deferred. Run without it to find the line."
                )
                vars(error).setdefault("__notes__", []).append(note)
            raise

    def totals(self) -> dict[int, Tensor]:
        """The sums, once every micro-batch has been added."""
        found: dict[int, Tensor] = {}
        for number in self._compiled.summing:
            _finish(self.code.kernels[number].totals, chain.from_iterable(self._kernels[number].totals()), found)
        if self._sums:
            _finish(self.code.totals, map(Sum.total, self._sums), found)
        return found


def _finish(totals: Sequence[Total], sums: Iterator[Tensor], found: dict[int, Tensor]) -> None:
    for call, _, results in totals:
        tensors = list(islice(sums, len(results)))
        for result, tensor in zip(results, call.finish(*tensors) if call.finish else tensors, strict=True):
            if result.slot is not None:
                shape = result.view.shape
                is_a_row = len(shape) != 1 and tensor.dim() == 1  # as a row kernel gives all its sums
                found[result.slot] = helpers.conformed(tensor.view(shape) if is_a_row else tensor, result, call.name)
