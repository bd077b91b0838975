"""`sync="full"` on two ranks, against the other synchronised layers."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from pytorchvideo.layers.batch_norm import NaiveSyncBatchNorm2d
from torch import nn

import wholebatch as wb
from layer import RESNET, runner
from timing import interleaved, speed, table, with_spread


def on_rank(rank, device, folder):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if device.type == "cuda" else device
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", f"file://{folder}/store", rank=rank, world_size=2
    )
    kinds = {
        "naive": NaiveSyncBatchNorm2d,
        "wholebatch": partial(wb.BatchNorm2d, sync="full"),
        "stock, unsynchronised": nn.BatchNorm2d,
    }
    if device.type == "cuda":
        torch.cuda.set_device(device)
        kinds["`nn.SyncBatchNorm`"] = nn.SyncBatchNorm
    names, rows, medians = list(kinds)[1:], [], []
    for shape in RESNET[2:]:
        x, dy = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
        layers = {name: kind(shape[1]).to(device) for name, kind in kinds.items()}
        with wb.accumulate(layers["wholebatch"]):
            times = interleaved({name: runner(layer, layer, x, dy) for name, layer in layers.items()}, device, calls=5)
        speeds = [speed(times, name, "naive") for name in names]
        medians.append([quartiles[1] for quartiles in speeds])
        rows.append([shape, f"{statistics.median(times['naive']) * 1e3:.1f}", *map(with_spread, speeds)])
    rows.append(
        ["**geometric mean**", "", *(f"**{statistics.geometric_mean(c):.2f}**" for c in zip(*medians, strict=True))]
    )
    if rank == 0:
        Path(folder, "table").write_text(table(["shape", "naive, ms", *names], rows))
    dist.destroy_process_group()


def report(device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        return "This needs two GPUs."
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (device, folder), nprocs=2)
        return Path(folder, "table").read_text()
