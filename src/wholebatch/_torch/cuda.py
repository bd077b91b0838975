"""The private PyTorch names for launching a kernel of our own. Only GPU builds have those for devices and streams."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", lambda index: 0)


def _address_of(tensor: Tensor) -> int:
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


# For a reader: `data_ptr` would copy the storage of a lazy clone. Older versions have no `const_data_ptr`.
address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_of)


def borrowed(tensor: Tensor) -> Tensor:
    """A plain tensor on a lazy clone's memory, to be read while the clone is alive and unwritten."""
    nbytes = _C.TensorBase.untyped_storage(tensor).nbytes()
    storage = _C._construct_storage_from_data_pointer(_C._data_address(tensor), tensor.device, nbytes)
    offset, shape, strides = tensor.storage_offset(), tensor.shape, tensor.stride()
    if tensor.is_cuda:  # which dispatches no operator
        layout = {"dtype": tensor.dtype, "size": shape, "stride": strides, "storage_offset": offset}
        alias: Tensor = _C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)
        return alias
    with _C._DisableTorchDispatch():
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, offset, shape, strides)
