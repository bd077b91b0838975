"""pytorchvideo's synchronised BatchNorm."""

import os
from typing import Any

import torch.distributed as dist

from wholebatch._batchnorm.layer import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer
from wholebatch._distributed import ranks
from wholebatch._errors import BadValue


def _machine_size() -> int:
    """How many ranks run on this machine."""
    size = os.environ.get("LOCAL_WORLD_SIZE", "")
    if size.isdecimal() and int(size) > 0:
        return int(size)
    if ranks.is_running() and dist.get_world_size() > 1:
        raise BadValue(
            "global_sync=False needs the number of ranks on each machine, which cannot be known: LOCAL_WORLD_SIZE is "
            f"{size or 'not set'}. Launch with torchrun, set that variable, or use stock layers with "
            "wholebatch.convert(model, sync='full', group=...)."
        )
    return 1


class _NaiveSync(Layer):
    def __init__(self, *args: Any, num_sync_devices: int | None = None, global_sync: bool = True, **stock: Any) -> None:
        if global_sync and num_sync_devices is not None:
            raise BadValue(f"global_sync=True spans all ranks, so num_sync_devices={num_sync_devices} must be None.")
        groups = 1
        if not global_sync:
            if not isinstance(num_sync_devices, int) or num_sync_devices < 0:
                raise BadValue(
                    f"global_sync=False needs num_sync_devices, a count or 0 for the machine, not {num_sync_devices}."
                )
            machine = _machine_size()
            num_sync_devices = num_sync_devices or machine
            if machine % num_sync_devices:
                raise BadValue(
                    f"num_sync_devices={num_sync_devices} does not divide the {machine} ranks on this machine "
                    "(torchrun's LOCAL_WORLD_SIZE, or 1 without it). Choose a count that does."
                )
            groups = machine // num_sync_devices
        super().__init__(*args, sync="full", group=num_sync_devices, **stock)
        self.global_sync, self.num_sync_devices, self.num_groups = global_sync, num_sync_devices, groups


class NaiveSyncBatchNorm1d(_NaiveSync, BatchNorm1d):
    """Stands in for pytorchvideo's. It is `BatchNorm1d(sync="full")`.

    Args:
        global_sync: As for `NaiveSyncBatchNorm2d`.
        num_sync_devices: As for `NaiveSyncBatchNorm2d`.

    Examples:
        >>> wb.compat.NaiveSyncBatchNorm1d(4).sync
        'full'
    """

    __module__ = "wholebatch.compat"


class NaiveSyncBatchNorm2d(_NaiveSync, BatchNorm2d):
    """Stands in for pytorchvideo's. It is `BatchNorm2d(sync="full")`, and takes the stock arguments too.

    Args:
        global_sync: Whether to normalise over all ranks.
        num_sync_devices: Otherwise, over groups of that many consecutive ranks on one machine, or with 0 over the whole
            machine, whose size is torchrun's `LOCAL_WORLD_SIZE`. `num_groups` then counts a machine's groups.

    Examples:
        >>> wb.compat.NaiveSyncBatchNorm2d(4).sync
        'full'
    """

    __module__ = "wholebatch.compat"


class NaiveSyncBatchNorm3d(_NaiveSync, BatchNorm3d):
    """Stands in for pytorchvideo's. It is `BatchNorm3d(sync="full")`.

    Args:
        global_sync: As for `NaiveSyncBatchNorm2d`.
        num_sync_devices: As for `NaiveSyncBatchNorm2d`.

    Examples:
        >>> wb.compat.NaiveSyncBatchNorm3d(4).sync
        'full'
    """

    __module__ = "wholebatch.compat"
