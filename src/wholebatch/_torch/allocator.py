"""The private PyTorch names for looking into CUDA's caching allocator."""

from typing import Any

import torch

_C: Any = torch._C


def is_caching(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"


def state(device: torch.device) -> tuple[int, ...]:
    """The bytes reserved and allocated, and more figures that change when the free blocks do."""
    stats = _C._cuda_memoryStats(device.index)
    keys = "reserved_bytes", "allocated_bytes", "inactive_split_bytes", "inactive_split"
    return tuple(stats[key]["all"]["current"] for key in keys)


def blocks(device: torch.device) -> list[tuple[int, int, int, bool, bool]] | None:
    """For each block of the current stream: its segment, address and size, and whether it is small and free.

    None under `expandable_segments`, which joins all gaps by itself.
    """
    place = device.index, torch.cuda.current_stream(device).cuda_stream, (0, 0)
    segments = [x for x in torch.cuda.memory_snapshot() if (x["device"], x["stream"], x["segment_pool_id"]) == place]
    if any(segment["is_expandable"] for segment in segments):
        return None
    return [
        (number, block["address"], block["size"], segment["segment_type"] == "small", block["state"] == "inactive")
        for number, segment in enumerate(segments)
        for block in segment["blocks"]
    ]


def freed(device: torch.device) -> tuple[int, int]:
    """The bytes and the number of all the large blocks so far. Reading a peak would mean resetting the user's."""
    stats = _C._cuda_memoryStats(device.index)
    return stats["allocated_bytes"]["large_pool"]["freed"], stats["allocation"]["large_pool"]["freed"]


def on_default_stream(device: torch.device) -> bool:
    """A hundredth of the cost of comparing `torch.cuda.current_stream`."""
    return not _C._cuda_getCurrentRawStream(device.index)
