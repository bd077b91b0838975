"""What the code of a sweep calls, beside operators and kernels: see `emit.source`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact.graph.layout import ALIGNMENT, Layout, Region, Sizes, View, flat, packed, sliced, window
from wholebatch._exact.lower.program import Result
from wholebatch._exact.run.sums import add_parts
from wholebatch._exact.run.values import Binding
from wholebatch._torch import cuda, flags, generators, storage


def viewed(tensor: Tensor, view: View) -> Tensor:
    return tensor if tensor.stride() == view.strides and tensor.shape == view.shape else view.of(tensor)


def unshared(tensor: Tensor) -> Tensor:
    """Some kernels ask to write to what they only read, as attention does to its mask. That would copy a snapshot."""
    return cuda.borrowed(tensor) if storage.is_lazy_copy(tensor) else tensor


def aligned(tensor: Tensor) -> Tensor:
    return storage.copy(tensor) if tensor.storage_offset() * tensor.itemsize % ALIGNMENT else tensor


def spread(gate: Tensor, shape: Sizes) -> Tensor:
    """With more axes than the shape, it has one number for each token."""
    return gate.as_strided(shape, (1, 0)) if gate.dim() > len(shape) else gate.expand(shape)


def cropped(tile: Tensor, layout: Layout, held: Region, wanted: Region) -> Tensor:
    """As (outer, numbers)."""
    run = layout.numel // layout.outer
    first, each = run // held.batch * held.start, run // wanted.batch
    shape, length = (layout.outer, each * (wanted.stop - wanted.start)), tile.numel() // layout.outer
    return storage.restrider_on(layout.device)(tile, shape, (length, 1), each * wanted.start - first)


def results_of(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, (tuple, list)) else (returned,)


def conformed(tensor: Tensor, result: Result, name: str) -> Tensor:
    """`tensor` in the order in memory that its lazy tensor promised. Nearly always it is so already."""
    view, strides = result.view, tensor.stride()
    if tensor.shape != view.shape:
        raise WholebatchError(
            f"`{name}` gave the shape {tuple(tensor.shape)}, where PyTorch predicted {tuple(view.shape)}. "
            "Please report this, and meanwhile split only the part of the model that comes before it."
        )
    if tensor.dtype is view.dtype and not (tensor.is_conj() or tensor.is_neg()):
        if strides == view.strides:
            return tensor
        if view.orders(tensor):
            return view.of(tensor)
    return result.layout.empty(view).copy_(tensor)


def under(switches: flags.Flags, function: Callable[..., Any], *arguments: Any) -> Any:
    with flags.applied(switches):
        return function(*arguments)


def generator_for(binding: Binding, region: Region) -> torch.Generator:
    """Where the draws of those samples begin."""
    call, seed = binding.call, binding.seed
    generator, start = generators.private_on(call.made[0].layout.device), region.among(call.batch).start
    if call.skips:
        return generators.go_to(generator, seed + start * call.skips)
    return generator.manual_seed(hash((seed, start)))


def samples_of(region: Region, batch: int) -> Iterator[tuple[Region, Region]]:
    """Each within the micro-batch, and within the batch."""
    _, start, stop = region.among(batch)
    return ((Region(stop - start, i, i + 1), Region(batch, start + i, start + i + 1)) for i in range(stop - start))


def put(whole: Tensor, layout: Layout, region: Region, part: Tensor) -> None:
    place = window(whole, layout, region)
    place.copy_(flat(part).view(place.shape))


def join(joined: dict[int, Tensor], slot: int, layout: Layout, region: Region, part: Tensor) -> None:
    if not region.start:
        joined[slot] = layout.empty()
    put(joined[slot], layout, region, part)


_FUNCTIONS = viewed, unshared, aligned, spread, cropped, conformed, under, generator_for, samples_of, put, join
NAMES: dict[str, Any] = {
    function.__name__: function for function in (*_FUNCTIONS, results_of, sliced, packed, window, add_parts)
}
NAMES["contiguous_format"] = torch.contiguous_format
