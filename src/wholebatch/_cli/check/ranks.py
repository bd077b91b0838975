"""`sync="full"` on two processes: through NCCL if there are two GPUs, and otherwise through gloo on the one device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import wholebatch as wb
from wholebatch._cli.check.features import samples
from wholebatch._cli.check.processes import PATIENCE, in_processes
from wholebatch._cli.check.results import Result, attempted, compared, full_precision, oracle, outcome, skipped
from wholebatch._cli.networks import randomised, resnet
from wholebatch._cli.text import first_line

_NAME = "sync='full', 2 ranks"
_SIZES = [5, 3]


def results(device: torch.device, backends: list[str]) -> Iterator[Result]:
    # The host's name may not resolve on a machine with no network.
    interface = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return in_processes(_NAME, 2, functools.partial(_rank, device, backends), OMP_NUM_THREADS="1", **interface)


def _rank(device: torch.device, backends: list[str], rank: int, folder: str) -> Iterator[Result]:
    try:
        device = _join(rank, device, folder)
    except Exception as error:
        yield skipped(_NAME, "", f"stock PyTorch cannot do it here: {first_line(error)}")
        return
    for backend in backends:
        for split in (False, True):
            yield from attempted(_NAME, backend, functools.partial(_run, rank, device, backend, split))
    dist.destroy_process_group()


def _join(rank: int, device: torch.device, folder: str) -> torch.device:
    if nccl := device.type == "cuda" and torch.cuda.device_count() > 1 and dist.is_nccl_available():
        torch.cuda.set_device(device := torch.device("cuda", (device.index + rank) % torch.cuda.device_count()))
    store, timeout = Path(folder, "store").as_uri(), timedelta(seconds=PATIENCE / 3)
    dist.init_process_group("nccl" if nccl else "gloo", store, timeout, 2, rank)
    dist.all_reduce(torch.ones(1, device=device))
    return device


def _run(rank: int, device: torch.device, backend: str, split: bool) -> Iterator[Result]:
    wb.set_backend(backend)
    torch.manual_seed(0)
    model, x = randomised(resnet(8, (1, 1), 10)).to(device), samples((sum(_SIZES), 3, 32, 32)).to(device)

    def ours(model: nn.Module, x: Tensor) -> Any:
        wb.convert(model, sync="full")
        y = (wb.Exact(model, 2) if split else model)(x.split(_SIZES)[rank])
        return torch.cat([y if index == rank else y.new_zeros(size, 10) for index, size in enumerate(_SIZES)])

    with full_precision():
        found, stock = outcome(model, x, ours), outcome(model, x, nn.Module.__call__)
    for key in ("output", "input's gradient", "gradients"):
        dist.all_reduce(total := found[key].to(device))
        found[key] = total.cpu()
    name = f"{_NAME}, {dist.get_backend()}" + ", under Exact" * split
    yield compared(name, backend, torch.float32, found, stock, oracle(model, x, nn.Module.__call__))
