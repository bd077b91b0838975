"""Keeps a real tensor as it was when an operator read it, for as long as that operator may run or be recomputed.

On the CPU and on CUDA that is a lazy clone, which costs nothing until a write. Elsewhere it would take a copy of every
weight for forward and another for backward. So while the recorder sees every write, weights are only borrowed: they are
copied just before one, or when the recorder leaves.

A lazy clone does not see a write through a raw pointer, and a write that it does see moves the original away from
that pointer. So none is taken of memory that a CUDA graph or a DLPack alias may know.
"""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._exact.record.scope import Scope
from wholebatch._exact.run import room
from wholebatch._exact.run.ledger import Ledger
from wholebatch._torch import cuda, dispatch, storage

# Another view of a weight is nearly always a `state_dict`'s, and no export. Only a small one is worth copying for that.
_SMALL = 2**16  # bytes


def _may_change_unseen(tensor: Tensor) -> bool:
    """NumPy can write to host memory, BatchNorm's kernels to running statistics, and FSDP to its weights' storages."""
    return tensor.is_cpu or (tensor.dim() < 2 and not tensor.requires_grad) or storage.may_be_sharded(tensor)


def _is_a_weight(tensor: Tensor) -> bool:
    return isinstance(storage.base_of(tensor), nn.Parameter)


def _count_copy(ledger: Ledger, copy: Tensor, backward: bool) -> None:
    if ledger.head_start is not None and copy.device == ledger.device:
        ledger.head_start.after_whole(copy)
    ledger.count(copy, False, unsplit=False)
    ledger.copied += copy.nbytes * (not backward and copy.is_cpu and ledger.device.type == "cpu")


class _Shared(NamedTuple):
    tensor: Tensor
    copy: Tensor
    saved: bool
    ledger: Ledger


unchecked: dict[int, list[_Shared]] = {}  # by thread


def check_for_aliases() -> None:
    """A DLPack export leaves no trace but a reference, and those can be counted only once the operator has returned."""
    for tensor, copy, saved, ledger in unchecked.pop(threading.get_ident(), ()):
        with dispatch.without_torch_function(), dispatch.kernels_only():
            if storage.has_other_holders(tensor, saved):
                storage.assign_data(copy, dispatch.under(None, storage.copy, copy))
                _count_copy(ledger, copy, False)


class Snapshots:
    def __init__(self) -> None:
        self.borrowed: dict[int, list[tuple[weakref.ref[Tensor], Scope, bool]]] = {}  # by the id of the storage

    def take(self, tensor: Tensor, scope: Scope, backward: bool, lazily: bool, saved: bool) -> Tensor:
        """Not `lazily` on a side stream: CUDA would make the copy on the default one, unordered with the write.

        It is `saved` if autograd holds it for this operator's backward.
        """
        ledger = scope.ledger
        ledger.adopt(tensor)
        given = not (backward or tensor.requires_grad or ledger.is_counted(tensor) or _is_a_weight(tensor))
        exposed = tensor.is_cuda and cuda.live_graphs() and not ledger.is_counted(tensor)
        fresh = not storage.is_lazy_copy(tensor)  # exporting it would have ended that
        doubtful = given and fresh
        if fresh and not (backward or given) and tensor.nbytes <= _SMALL and _is_a_weight(tensor):
            exposed = exposed or storage.has_other_views(tensor)
        if lazily and not exposed and (copy := storage.lazy_copy(tensor)) is not None:
            ledger.count_shared(tensor, copy)
            if doubtful:
                unchecked.setdefault(threading.get_ident(), []).append(_Shared(tensor, copy, saved, ledger))
        elif (backward or _is_a_weight(tensor)) and not _may_change_unseen(tensor):
            copy = storage.alias(tensor)
            self.borrowed.setdefault(id(storage.storage_of(tensor)), []).append((weakref.ref(copy), scope, backward))
        else:
            copy = storage.copy(tensor)
            if not lazily and copy.is_cuda:  # which is where it will most likely be read
                copy.record_stream(torch.cuda.default_stream(copy.device))
            _count_copy(ledger, copy, backward)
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
