"""What the native and the Triton kernels ask of a tensor, since they see only its address."""

import torch
from torch import Tensor, nn

from wholebatch._torch.storage import Ordinary

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # with the native kernel's number for each
PLAIN = (Tensor, nn.Parameter)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(x: Tensor) -> torch.memory_format | None:
    if x.is_contiguous():
        return torch.contiguous_format
    layout = _CHANNELS_LAST.get(x.dim())
    return layout if layout is not None and x.is_contiguous(memory_format=layout) else None


def are_dense(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    return (
        (type(x) in PLAIN or isinstance(x, Ordinary))
        and x.dtype in DTYPES
        and x.layout == torch.strided
        and x.numel() > 0
        and not x.is_neg()
        and layout_of(x) is not None
        and (weight is None or (type(weight) in PLAIN and weight.is_contiguous() and not weight.is_neg()))
        and (bias is None or (type(bias) in PLAIN and bias.is_contiguous() and not bias.is_neg()))
    )


def is_row(values: Tensor, x: Tensor) -> bool:
    """One float32 for each of its channels."""
    return (values.shape, values.dtype, values.device) == (x.shape[1:2], torch.float32, x.device)


def is_allocated(tensor: Tensor) -> bool:
    """Sharding and offloading free a tensor's storage and keep its shape."""
    return bool(tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes)
