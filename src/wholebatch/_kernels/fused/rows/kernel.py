"""A row formula's kernel at three lifetimes: compiled for the process, sized for a shape, and running for one sweep."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._kernels.fused import launch
from wholebatch._kernels.fused.rows.source import Tile, source_of, walked
from wholebatch._kernels.fused.tiling import ALIGNMENT
from wholebatch._kernels.row_formula import DENSE, RowFormula, Walk
from wholebatch._torch import cuda, storage


class Compiled:
    """A formula with one tile, for all sizes."""

    def __init__(self, formula: RowFormula, tile: Tile, device: torch.device, *, later: bool = False) -> None:
        """If it is left for `later`, it can be planned with, but not launched until `compile` has been called."""
        source = source_of(formula, tile, launch.INTERPRETED)
        self.formula, self.tile, self.device, self.aligned = formula, tile, device, frozenset(source.aligned)
        self.name, self.empty = source.name, storage.allocator_on(device)
        self._source = source
        if not later:
            self.compile()

    def compile(self) -> None:
        source, asserts = self._source, any(term.name == "label" for term in self.formula.terms)
        given = source.signature, self.device, source.aligned, launch.Options(self.tile.threads, asserts)
        self.launch = launch.launcher(launch.function_of(source), *given)


class Sizes(NamedTuple):
    """A micro-batch, as the launcher takes it."""

    programs: int
    blocks: int
    arguments: tuple[int, ...]


class Kernel:
    """For rows of one width. It holds no tensor, and any number of threads may start it.

    Attributes:
        scratch: The bytes of each tensor that `start` allocates.
    """

    def __init__(self, compiled: Compiled, width: int, parts: int) -> None:
        formula = compiled.formula
        self.compiled, self.name, self.width, self.parts = compiled, compiled.name, width, parts
        self.lengths = [formula.terms[index].width or width for index in formula.totals]
        self.scratch = tuple(4 * parts * length for length in self.lengths)

    def sized(self, rows: int, walks: Sequence[Walk]) -> Sizes:
        """There is a walk for each micro-batch's load, then for each result, and then for each constant load."""
        formula, tile, arguments = self.compiled.formula, self.compiled.tile, list[int]()
        for (_, index, depth), (offset, axes) in zip(walked(formula), walks, strict=True):
            if depth != DENSE:
                unit, axes = 1 if formula.terms[index].width == 1 else formula.vector, (*axes, *[(1, 0)] * depth)
                assert not any(stride % unit for _, stride in ((0, offset), *axes))
                assert all(size == 1 for size, _ in axes[depth:])
                arguments += offset // unit, *(n for n, _ in axes[1:depth]), *(x // unit for _, x in axes[:depth])
        tiles, blocks = -(-rows // tile.rows), 1 if tile.loops else -(-self.width // tile.columns)
        programs = min(tiles, self.parts) if formula.totals else tiles
        return Sizes(programs, blocks, (*arguments, rows, self.width // formula.vector))

    def start(self, constants: Sequence[Any]) -> Run:
        """Takes the constant loads' tensors and then the numbers, each in the order of the terms."""
        return Run(self, constants)


class Run:
    """One sweep over micro-batches. Its launches must follow one another, as they do on one stream."""

    __slots__ = ("_arguments", "_compiled", "_constants", "_parts", "_written")

    def __init__(self, kernel: Kernel, constants: Sequence[Any]) -> None:
        compiled = self._compiled = kernel.compiled
        self._constants, self._written = constants, 0  # what is borrowed from a lazy clone keeps nothing alive
        self._parts = [compiled.empty((kernel.parts, length), (length, 1), torch.float32) for length in kernel.lengths]
        self._arguments = *map(_constant, constants), *map(launch.pointer, self._parts)

    def __call__(self, sizes: Sizes, tensors: Sequence[Tensor]) -> None:
        """Takes the other loads' tensors in the order of the terms, and then a new one to fill for each result."""
        compiled, addresses = self._compiled, list(map(cuda.address_of, tensors))
        if launch.INTERPRETED or math.gcd(*addresses) % ALIGNMENT:
            addresses = [_readable(x, place in compiled.aligned) for place, x in enumerate(tensors)]  # type: ignore[misc]
        compiled.launch(sizes.programs, sizes.blocks, *addresses, *self._arguments, *sizes.arguments, self._written)
        if sizes.programs > self._written:
            self._written = sizes.programs

    def totals(self) -> list[tuple[Tensor]]:
        """In float32, each as one row."""
        return [(parts[: self._written].sum(0),) for parts in self._parts]


def _constant(item: Tensor | float) -> Any:
    if not isinstance(item, Tensor):
        return float(item)
    return _readable(item, True) if cuda.address_of(item) % ALIGNMENT else launch.pointer(item)


def _readable(tensor: Tensor, aligned: bool) -> Tensor:
    """The kernel has the strides already, so a copy takes any gaps along."""
    if not (aligned and cuda.address_of(tensor) % ALIGNMENT):
        return launch.readable(tensor)
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1,), (1,)).clone()
