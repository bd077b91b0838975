"""What an operator costs in arithmetic, traffic and workspace, from its arguments' shapes.

The CPU's workspaces were measured as resident memory, on PyTorch 2.14. `tests/exact/test_costs.py` holds them to that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import BLIND, DROPOUT_MASK, MOMENTS, NEAREST, NORMALISE, PASSES, RESULT, Cost
from wholebatch._exact.rules import slowness
from wholebatch._torch import allocator, schemas

_LEFT = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1", "mv": "self", "addmv": "mat"}
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_BLIND = "cat stack mean sum _to_copy constant_pad_nd flip roll slice_backward select_backward pixel_shuffle"
_ROLES = {
    **dict.fromkeys(("add", "sub", "clone", "copy"), PASSES),
    **dict.fromkeys(_BLIND.split(), BLIND),
    **dict.fromkeys(("relu", "sigmoid", "tanh", "exp", "sqrt", "_softmax", "_log_softmax"), RESULT),
    "batch_norm_moments": MOMENTS,
    "batch_norm_normalise": NORMALISE,
}
DRAWN_AGAIN = "drawn_again"  # see `record.noise`
_WIDEST_PADDING = 12  # beyond about this, as in a dilated head, oneDNN unfolds a sample at a time
_LANES = 16  # oneDNN pads channels to whole AVX-512 vectors


def role_of(name: str) -> str:
    return BLIND if "upsample" in name else _ROLES.get(name, "")


def _flops_of(name: str, arguments: Mapping[str, Any], result: Any) -> tuple[int, int]:
    """Two for each multiply-add of a convolution, a matrix product or attention. Also without weight gradients."""
    if name in _LEFT:
        return (2 * result.numel() * arguments[_LEFT[name]].shape[-1],) * 2
    if name in _CONVOLUTIONS:
        x, weight = arguments["input"], arguments["weight"]
        dense = x if arguments["transposed"] else arguments.get("grad_output", result)
        once = 2 * dense.numel() * math.prod(weight.shape[1:])
        wanted = arguments.get("output_mask", (True, False))
        return once * sum(wanted[:2]), once * wanted[0]
    if "rnn" in name:
        once = 2 * _time_steps(arguments) * sum(weight.numel() for weight in _recurrent_weights(arguments))
        return (once * (1 + ("backward" in name)),) * 2
    if "scaled_dot_product" in name:
        query, key, value = (arguments[part].shape for part in ("query", "key", "value"))
        once = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        return (once * 5 // 2 if "backward" in name else once,) * 2
    return 0, 0


def is_compute_bound(name: str) -> bool:
    """Whether its arithmetic or its workspace is worth counting when it runs whole."""
    return name in _LEFT or name in _CONVOLUTIONS or any(x in name for x in ("scaled_dot_product", "loss", "entropy"))


def cost_of(
    name: str,
    cheap: bool,
    arguments: Mapping[str, Any],
    results: Sequence[Any],
    device: torch.device,
    split: Sequence[Tensor],
) -> Cost:
    """`split` are the tensors that it reads or makes a micro-batch at a time."""
    first = next((result for result in results if isinstance(result, Tensor)), None)
    cost = Cost(*_flops_of(name, arguments, first), sum(x.nbytes for x in split))
    if device.type == "cpu":  # where steps are rehearsed. A GPU's own step has no use for it
        cost = cost._replace(slow=_slowness_of(name, arguments, cost))
    inputs = [x for x in split if not any(x is result for result in results)]
    if name in _CONVOLUTIONS and first is not None:
        copied = sum(x.nbytes for x in inputs if not _is_dense(x))
        if allocator.is_caching(device):  # there, the workspace is measured
            return cost._replace(workspace=copied)
        if device.type != "cpu":  # the library may transpose both to channels-last
            return cost._replace(
                workspace=copied, spare=arguments["input"].nbytes + arguments.get("grad_output", first).nbytes
            )
        x, y = arguments["input"], arguments.get("grad_output", first)
        workspace, fixed, alone = _convolution_on_cpu(arguments, y)
        relaid = (x.nbytes + y.nbytes) * slowness.is_relaid(x.stride(), arguments["weight"].shape)
        return cost._replace(workspace=workspace + copied, fixed=fixed, alone=alone, relaid=relaid)
    if name == DRAWN_AGAIN and first is not None:
        return cost._replace(fixed=first.nbytes, workspace=first.nbytes * (not first.is_contiguous()))
    if name == DROPOUT_MASK and first is not None:  # the products of its keys, unless it is fused
        return cost._replace(workspace=first.numel() * torch.long.itemsize, is_extra=True)
    if name == NEAREST:  # the distances, and up to three masks
        return cost._replace(workspace=arguments["x"].nbytes + 3 * arguments["x"].numel(), is_extra=True)
    if "rnn" in name:  # backward runs the forward again, for its reserve
        size, weights = 2 * reserve_of(arguments), sum(weight.nbytes for weight in _recurrent_weights(arguments))
        return cost._replace(
            fixed=3 * weights, workspace=size * (device.type == "cpu"), spare=size * (device.type != "cpu")
        )
    if name == "logsumexp":  # it makes all the exponentials first
        return cost._replace(workspace=sum(x.nbytes for x in inputs))
    largest = max((x.numel() for x in split), default=0)
    if "loss" in name or "entropy" in name or (name == "batch_norm_moments" and arguments["mask"] is not None):
        return cost._replace(workspace=0 if "nll" in name else 2 * max((x.nbytes for x in split), default=0))
    if name in ("sum", "mean") and device.type == "cpu" and first is not None:  # it widens all its input first
        narrow = arguments["self"].dtype != first.dtype or (name == "mean" and first.itemsize == 2)
        return cost._replace(workspace=narrow * largest * max(first.itemsize, 4))
    if cheap and "batch_norm" not in name:  # the CPU casts each operand to the result's dtype first
        if device.type != "cpu" or first is None or name in ("_to_copy", "copy", "where", "masked_fill"):
            return cost
        cast = [x.numel() for x in inputs if x.dtype != first.dtype and first.dtype is not torch.bool]
        return cost._replace(workspace=sum(cast) * first.itemsize)
    keeps_strides = name in ("mm", "addmm", "bmm", "baddbmm", "sum", "mean", "amax", "amin")
    laid_out = _is_matrix if keeps_strides else Tensor.is_contiguous if "layer_norm" in name else _is_dense
    return cost._replace(workspace=sum(x.nbytes for x in inputs if not laid_out(x)))


def tile_workspace(
    name: str, cost: Cost, arguments: Mapping[str, Any], read: int, split: Sequence[Tensor], on_cpu: bool
) -> tuple[int, int]:
    """For all the rows, and whatever the tile. One at a border copies the bytes that it has `read`."""
    if name in _CONVOLUTIONS:  # what one sample would take is in proportion to the tile
        weight = arguments["weight"]
        fixed, widened = (
            min(cost.fixed, 2 * weight.nbytes),
            2 * read * (on_cpu and weight.itemsize == 2 and name.endswith("backward")),
        )
        unfolded = 0
        if (
            on_cpu and weight.dtype is torch.float64
        ):  # a transposed convolution unfolds all its samples, whatever its kernel
            narrow = arguments["input"] if arguments["transposed"] else arguments.get("grad_output", split[-1])
            unfolded = narrow.nbytes // narrow.shape[1] * math.prod(weight.shape[1:])
        return max(cost.workspace + cost.fixed - fixed + cost.alone, unfolded) + max(read, widened), fixed
    if "max_pool" in name or name in ("constant_pad_nd", "crop", "paste", "cat", "slice_backward"):
        return cost.workspace + read + cost.traffic * ("backward" in name), cost.fixed
    # Rows are mixed in 32 bits: a total, a part and their 16-bit source.
    return max(x.numel() * 3 * max(x.itemsize, 4) for x in split), cost.fixed


def _time_steps(arguments: Mapping[str, Any]) -> int:
    """Over all the samples."""
    return math.prod(arguments["input"].shape[:2])


def _recurrent_weights(arguments: Mapping[str, Any]) -> list[Tensor]:
    return list(arguments.get("weight") or [x for key, x in arguments.items() if key.startswith("weight")])


def reserve_of(arguments: Mapping[str, Any]) -> int:
    """What a fused recurrent kernel keeps for its backward. cuDNN takes all layers at once, and is assumed alike."""
    hidden, width = arguments["hidden_size"], arguments["input"].shape[-1]
    layers = len(arguments["hx"]) if "hx" in arguments else 1
    return int(4 * _time_steps(arguments) * layers * (9 * hidden + 7 * max(hidden, width)))


def _slowness_of(name: str, arguments: Mapping[str, Any], cost: Cost) -> float:
    operands = [slowness.Operand(x.shape, x.stride()) for x in arguments.values() if _is_strided(x)]
    done = cost.flops / (2 if arguments.get("is_causal") else 1)
    return slowness.seconds(name, operands, done, cost.traffic, groups=arguments.get("group", 1))


def _is_strided(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def _is_matrix(x: Tensor) -> bool:
    return x.dim() not in (2, 3) or (1 in x.stride()[-2:] and 0 not in x.stride())


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.movedim(1, -1).is_contiguous() if x.dim() > 1 else x.is_contiguous()


def _convolution_on_cpu(arguments: Mapping[str, Any], y: Tensor) -> tuple[int, int, int]:
    """The workspace for the whole batch, that for any micro-batch, and what a micro-batch of 1 adds."""
    x, weight, groups, transposed = (arguments[key] for key in ("input", "weight", "groups", "transposed"))
    if not x.numel() or not y.numel():
        return 0, 0, 0
    wanted = arguments.get("output_mask")
    backward, strided, batch = wanted is not None, max(arguments["stride"]) > 1, len(x)
    options = [arguments[key] for key in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    # PyTorch's own kernels unfold the input, to one column for each position of the kernel.
    window = math.prod(weight.shape[2:])
    columns = (x if transposed else y).nbytes // (x if transposed else y).shape[1] * weight.shape[1] * window
    columns *= window > 1 or strided or any(arguments["padding"])
    if not schemas.convolves_by_onednn(x.shape, weight, options):
        joined = max(x.nbytes, y.nbytes) * (groups > 1)
        if transposed or max(arguments["dilation"]) > 1:  # these take a sample at a time
            return max(joined, y.nbytes * (not backward)), columns // batch, 0
        return max(columns, joined, x.nbytes * backward), 0, 0
    if max(arguments["padding"]) > _WIDEST_PADDING:
        return (x.nbytes + y.nbytes) * backward, columns // batch + weight.nbytes, 0
    alone = 0 if schemas.convolves_by_onednn((1, *x.shape[1:]), weight, options) else columns // batch
    if x.dim() > 3 and not (x.is_contiguous() and weight.is_contiguous()) and _is_dense(x):
        return 0, weight.nbytes * (1 + backward), alone
    # oneDNN copies each tensor to its own blocked layout, and each result back.
    wide_x, wide_y = (t.nbytes // t.shape[1] * math.ceil(t.shape[1] / _LANES) * _LANES for t in (x, y))
    read_x = x.nbytes if x.shape[1] <= 3 else wide_x
    if wanted is None:
        return max(read_x + wide_y - y.nbytes, wide_y) + y.nbytes * transposed, weight.nbytes, alone
    for_x = max(wide_x + wide_y - x.nbytes, wide_x + x.nbytes * (strided and not transposed)) * wanted[0]
    return max(for_x, (read_x + wide_y) * wanted[1]), weight.nbytes * (1 + (x.itemsize == 2)), alone
