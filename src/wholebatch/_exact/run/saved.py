"""What autograd has saved in a call that began unrecorded, and has outgrown its budget.

Nothing is known of how those tensors were made, so they cannot be recomputed. But they can wait elsewhere.
"""

from __future__ import annotations

import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._exact.graph.layout import View, view_of
from wholebatch._exact.plan.budget import Options
from wholebatch._exact.run.ledger import Ledger
from wholebatch._exact.run.offload import Waiting
from wholebatch._torch import dispatch, nodes, storage

_CROWDS = 1 / 8  # of the budget
_SMALL = 2**12  # bytes


def take_over(ledger: Ledger, options: Options, latest: Tensor, first: int) -> None:
    """Counts or offloads what `latest` and its history hold, as far back as the node of priority `first`."""
    found: dict[int, list[Any]] = {}  # by the id of the storage
    for saved in _saved_since(latest.grad_fn, first):
        if _is_activation(tensor := saved.data) and storage.storage_of(tensor) is not storage.storage_of(latest):
            found.setdefault(id(storage.storage_of(tensor)), []).append((saved, tensor))
    groups = list(found.values())
    crowds = sum(storage.storage_of(x[0][1]).nbytes() for x in groups) > _CROWDS * ledger.allowance.limit(0)
    if ledger.device.type == "cpu" and options.directory is None:
        options = options._replace(directory=tempfile.gettempdir())
    ledger.trains |= latest.requires_grad
    if _is_activation(latest):
        ledger.count(latest, False)
    for group in groups:
        ledger.count(group[0][1], False)  # for as long as anything else holds it
        if crowds:
            _offload(ledger, options, group)


def _saved_since(last: Any, first: int) -> list[Any]:
    found = [last] if last is not None else []
    seen = set(found)
    for node in found:
        for source, _ in node.next_functions:
            if source is not None and source not in seen and first <= nodes.priority(source) < nodes.FIRST:
                seen.add(source)
                found.append(source)
    return [saved for node in found for saved in nodes.saved_by(node) if saved.unpack_hook is None]


def _is_activation(x: Any) -> bool:
    plain = type(x) is Tensor and x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta)
    return plain and x.nbytes > _SMALL and not isinstance(storage.base_of(x), nn.Parameter)


def _offload(ledger: Ledger, options: Options, group: list[Any]) -> None:
    """The saved tensors are all views of one storage."""
    memory, offloader = storage.storage_of(group[0][1]), ledger.offloader_for(options)
    numbers = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
    offloader.reserve(numbers.device, numbers.nbytes)
    waiting = offloader.put(numbers)
    waiting.wait()
    ledger.offloaded += numbers.nbytes
    for saved, tensor in group:
        saved.register_hooks(lambda _: None, partial(_fetch, waiting, len(numbers), numbers.device, view_of(tensor)))


def _fetch(waiting: Waiting, nbytes: int, device: torch.device, view: View, _: None) -> Tensor:
    def fetch() -> Tensor:
        numbers = torch.empty(1, nbytes, dtype=torch.uint8, device=device)
        waiting.copy_to(numbers, nbytes, 0).wait()
        return view.of(numbers)

    tensor: Tensor = dispatch.under(None, fetch)
    return tensor
