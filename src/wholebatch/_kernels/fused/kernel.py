"""A formula's kernel at three lifetimes: compiled for the process, sized for a shape, and running for one sweep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._kernels.formula import ACTIVATION, GATE, Formula
from wholebatch._kernels.fused import launch, sums
from wholebatch._kernels.fused.launch import Launch, pointer, readable
from wholebatch._kernels.fused.source import source_of
from wholebatch._kernels.fused.tiling import ALIGNMENT, PART_ROWS, THREADS, Sizes, Tile, grid_for
from wholebatch._torch import cuda, storage

_TOTAL_CHANNELS = 8  # for each program that adds up parts: the 32 bytes that a GPU reads at the least


@functools.cache
def _totaller(name: str, device: torch.device) -> Launch:
    """It is checked with each formula that has such a sum."""
    function, results = sums.total_moments, {"moments": "*fp64"}
    if name == "gradient_sums":
        function, results = sums.total_gradient_sums, {"sum_dy": "*fp32", "sum_dy_xhat": "*fp32"}
    signature = {"parts": "*fp32", **results, "K": "i32", "C": "i32"}
    return launch.launcher(function, signature, device, LANES=THREADS // _TOTAL_CHANNELS, CHANNELS=_TOTAL_CHANNELS)


@functools.lru_cache(maxsize=1024)
def _other_grid(sizes: Sizes, positions: int, tile: Tile, parts: int, samples: int) -> tuple[int, int, tuple[int, ...]]:
    return grid_for(sizes._replace(positions=positions), tile, parts, samples)


class Compiled:
    """A formula with one tile, for all sizes."""

    def __init__(self, formula: Formula, tile: Tile, device: torch.device, *, later: bool = False) -> None:
        """If it is left for `later`, it can be planned with, but not launched until `compile` has been called."""
        source = source_of(formula, tile, launch.INTERPRETED)
        given = [term.name for term in formula.terms if term.name in (ACTIVATION, GATE)]
        self.formula, self.tile, self.device, self.aligned, self.inputs = (
            formula,
            tile,
            device,
            source.aligned,
            len(given),
        )
        self.name, self.empty = source.name, storage.allocator_on(device)
        self.gates = tuple(place for place, name in enumerate(given) if name == GATE)
        self._source = source
        if not later:
            self.compile()

    def compile(self) -> None:
        source, device = self._source, self.device
        self.launch = launch.launcher(launch.function_of(source), source.signature, device, source.aligned)
        self.totallers = [_totaller(term.name, device) for term in self.formula.sums]


class Kernel:
    """For micro-batches up to one shape. It holds no tensor, and any number of threads may start it.

    Attributes:
        scratch: The bytes of each tensor that `start` allocates.
    """

    def __init__(
        self, compiled: Compiled, sizes: Sizes, parts: int, narrow: Callable[[], Compiled | None], by_rows: bool = False
    ) -> None:
        self.name = compiled.name
        self.by_rows = by_rows  # micro-batches differ in their positions
        self.compiled, self.sizes, self.parts, self.narrow = compiled, sizes, parts, narrow
        self.lengths = [parts * PART_ROWS[term.name] * sizes.channels for term in compiled.formula.sums]
        self.scratch = tuple(4 * length for length in self.lengths)
        self.grid = grid_for(sizes, compiled.tile, parts, sizes.samples)

    def start(self, constants: Sequence[Any]) -> Run:
        """Takes the CHANNEL and MOMENTS tensors and the NUMBER floats, in the order of the terms."""
        return Run(self, constants)

    def once(self, *arguments: Any) -> None:
        """One launch for the whole shape, with no `Run`. It takes the addresses and numbers that one would pass."""
        blocks, parts, rest = self.grid
        self.compiled.launch(blocks, parts, *arguments, *rest, 0)

    def new_parts(self) -> Tensor:
        """For its only sum."""
        return self.compiled.empty((self.lengths[0],), (1,), torch.float32)

    def total(self, which: int, parts: Tensor, written: int) -> tuple[Tensor, ...]:
        """The results of one of its sums."""
        compiled, width = self.compiled, self.sizes.channels
        results: tuple[Tensor, ...]
        if compiled.formula.sums[which].name == "moments":
            results = (compiled.empty((3, width), (width, 1), torch.float64),)
        else:
            results = self.new_row(), self.new_row()
        compiled.totallers[which](
            -(-width // _TOTAL_CHANNELS), 1, pointer(parts), *map(pointer, results), written, width
        )
        return results

    def new_row(self) -> Tensor:
        return self.compiled.empty((self.sizes.channels,), (1,), torch.float32)


class Run:
    """One sweep over micro-batches. Its launches must follow one another, as they do on one stream."""

    __slots__ = ("_arguments", "_constants", "_kernel", "_parts", "_written")

    def __init__(self, kernel: Kernel, constants: Sequence[Any]) -> None:
        self._kernel, self._constants, self._written = kernel, tuple(constants), 0  # an address keeps nothing alive
        self._parts = [kernel.compiled.empty((n,), (1,), torch.float32) for n in kernel.lengths]
        self._arguments = [pointer(x) if isinstance(x, Tensor) else x for x in (*constants, *self._parts)]

    def __call__(self, samples: int, tensors: Sequence[Tensor]) -> None:
        """Takes the ACTIVATION and GATE tensors in the order of the terms, and then one to fill for each result."""
        kernel = self._kernel
        compiled, sizes = kernel.compiled, kernel.sizes
        pointers, addresses = list(map(cuda.address_of, tensors)), 0
        for place in compiled.aligned:
            addresses |= pointers[place]
        if launch.INTERPRETED:
            pointers = [*map(readable, tensors[: compiled.inputs]), *tensors[compiled.inputs :]]  # type: ignore[list-item]
        if addresses % ALIGNMENT:
            if (narrow := kernel.narrow()) is None:
                return self._through_copies(samples, tensors)
            compiled = narrow
        if samples == sizes.samples and compiled is kernel.compiled and not kernel.by_rows:
            blocks, parts, rest = kernel.grid
        elif 0 <= samples <= sizes.samples:
            positions = tensors[-1].numel() // (samples * sizes.channels) if kernel.by_rows else sizes.positions
            blocks, parts, rest = _other_grid(sizes, positions, compiled.tile, kernel.parts, samples)
        else:
            raise WholebatchError(f"a kernel for up to {sizes.samples} samples was given {samples}.")
        if blocks and parts:
            strides: tuple[int, ...] = ()
            for place in compiled.gates:
                strides += tensors[place].stride()[:2]
            compiled.launch(blocks, parts, *pointers, *strides, *self._arguments, *rest, self._written)
            if parts > self._written:
                self._written = parts

    def _through_copies(self, samples: int, tensors: Sequence[Tensor]) -> None:
        """For misaligned tensors, when the kernel with narrow loads is not to be had."""
        compiled = self._kernel.compiled
        odd = [place for place in compiled.aligned if readable(tensors[place]).data_ptr() % ALIGNMENT]
        copies = [x.clone() if place in odd else x for place, x in enumerate(tensors)]
        self(samples, copies)
        for place in odd:
            if place >= compiled.inputs:
                tensors[place].copy_(copies[place])

    def totals(self) -> list[tuple[Tensor, ...]]:
        """The results of each sum."""
        return [self._kernel.total(which, parts, self._written) for which, parts in enumerate(self._parts)]

    def parts(self) -> tuple[Tensor, int, Tensor, Tensor]:
        """In place of `totals`, the four constants of a PARTS term. Its kernel fills the last two with the totals."""
        return self._parts[0], self._written, self._kernel.new_row(), self._kernel.new_row()
