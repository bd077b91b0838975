"""Keeps a real tensor as it was when an operator read it, for as long as that operator may run or be recomputed.

On the CPU and on CUDA that is a lazy clone, which costs nothing until a write. Elsewhere it would take a copy of every
weight for forward and another for backward. So while the recorder sees every write, weights are only borrowed: they are
copied just before one, or when the recorder leaves.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn

from wholebatch._exact.record.scope import Scope
from wholebatch._exact.run import room
from wholebatch._torch import storage


def _may_change_unseen(tensor: Tensor) -> bool:
    """NumPy can write to host memory, BatchNorm's kernels to running statistics, and FSDP to its weights' storages."""
    return tensor.is_cpu or (tensor.dim() < 2 and not tensor.requires_grad) or storage.may_be_sharded(tensor)


class Snapshots:
    def __init__(self) -> None:
        self.borrowed: dict[int, list[tuple[weakref.ref[Tensor], Scope, bool]]] = {}  # by the id of the storage

    def take(self, tensor: Tensor, scope: Scope, backward: bool, lazily: bool) -> Tensor:
        """Not `lazily` on a side stream: CUDA would make the copy on the default one, unordered with the write."""
        ledger = scope.ledger
        ledger.adopt(tensor)
        if lazily and (copy := storage.lazy_copy(tensor)) is not None:
            ledger.count_shared(tensor, copy)
        elif (backward or isinstance(storage.base_of(tensor), nn.Parameter)) and not _may_change_unseen(tensor):
            copy = storage.alias(tensor)
            self.borrowed.setdefault(id(storage.storage_of(tensor)), []).append((weakref.ref(copy), scope, backward))
        else:
            copy = storage.copy(tensor)
            if not lazily and copy.is_cuda:  # which is where it will most likely be read
                copy.record_stream(torch.cuda.default_stream(copy.device))
            ledger.count(copy, False, unsplit=False)
            ledger.copied += copy.nbytes * (not backward and copy.is_cpu and ledger.device.type == "cpu")
        return copy

    def own(self, tensors: list[Tensor] | None = None) -> None:
        """Copies what is borrowed from those tensors, or from any."""
        keys = list(self.borrowed) if tensors is None else [id(storage.storage_of(tensor)) for tensor in tensors]
        for key in keys:
            for reference, scope, backward in self.borrowed.pop(key, ()):
                if (alias := reference()) is not None:
                    ledger = scope.ledger
                    if scope.options.budget is not None and alias.nbytes > ledger.real.allowance_left():
                        room.leave_free(ledger, alias.nbytes, not backward)
                    storage.assign_data(alias, storage.copy(alias))
                    ledger.count(alias, True, unsplit=False)  # a weight's copy takes the place of its gradient
