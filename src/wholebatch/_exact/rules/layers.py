"""The operators behind layers, each of which has its own idea of where the batch is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules.step import UNUSED, Mixes, Placement, Rule, Step, apart, batch_first, never_split, rule
from wholebatch._kernels import dense, products
from wholebatch._torch.schemas import convolution_format


def _trailing(count: int) -> Rule:
    """An operator that works within the last `count` axes of its arguments."""

    def within(step: Step) -> Split:
        rank = step[step.first].ndim
        split = apart(step.same(), range(rank - count, rank))
        if "input_size" in step.arguments:
            step.scale("input_size", split.axis)
        return split

    return within


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


for _n in (2, 3):
    _pools = f"max_pool{_n}d_with_indices avg_pool{_n}d _adaptive_avg_pool{_n}d adaptive_max_pool{_n}d"
    rule(f"{_with_backward(_pools)} max_unpool{_n}d")(_trailing(_n))
for _n, _modes in enumerate(("linear1d", "bilinear2d bicubic2d", "trilinear3d"), 1):
    _names = " ".join(f"upsample_{mode}" for mode in f"nearest{_n}d {_modes}".split())
    rule(_with_backward(f"{_names} _upsample_nearest_exact{_n}d reflection_pad{_n}d replication_pad{_n}d"))(
        _trailing(_n)
    )
rule(_with_backward("_upsample_bilinear2d_aa _upsample_bicubic2d_aa"))(_trailing(2))
rule("tril triu col2im linalg_inv_ex linalg_cholesky_ex linalg_qr linalg_matrix_exp")(_trailing(2))
rule("pixel_shuffle pixel_unshuffle im2col")(_trailing(3))


@rule(
    "grid_sampler_2d grid_sampler_3d channel_shuffle cudnn_grid_sampler cudnn_grid_sampler_backward "
    "grid_sampler_2d_backward grid_sampler_3d_backward"
)
def _all_batch_first(step: Step) -> Split:
    if "output_mask" in step.arguments and not step["output_mask"][0]:
        step.results[0] = None
    return batch_first(step)


@rule("affine_grid_generator")
def _affine_grid(step: Step) -> Split:
    step.scale("size", 0)
    return batch_first(step)


@rule("torchvision::deform_conv2d")
def _deformable_convolution(step: Step) -> Split:
    return batch_first(step, "input", "offset", "mask")


def convolution_results(step: Step) -> None:
    """The meta kernel does not know which device's kernel it stands for."""
    x, weight = step["input"], step["weight"]
    if step.name.endswith("backward"):
        step.masked()
    if x.ndim > 3:
        keys = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
        layout = convolution_format(x.tensor, weight.tensor, [step[key] for key in keys])
        step.results[:2] = [y if y is None else torch.empty_like(y, memory_format=layout) for y in step.results[:2]]


@rule("convolution _convolution convolution_backward")
def _convolution(step: Step) -> list[Placement]:
    x = step["input"]
    convolution_results(step)
    split = step.same("input", "grad_output") if x.split != Split(1) else x.split
    if split.axis == 0:
        return [split, Summed(), Summed()]
    if split != Split(1):
        raise Mixes
    step.scale("groups")  # each sample has groups of its own, and its own weights
    for position, value in step.tensors():
        step.need(position, value, Split(0) if position[0] in ("weight", "bias") else split)
    if step["bias_sizes"]:
        step.scale("bias_sizes", 0)
    return [split, Split(0), Split(0)]


def _with_plain_strides(target: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's CPU normalisation kernels misread a lone channels-last sample whose batch stride is unusual."""

    def run(input: Tensor, **rest: Any) -> Any:
        input = dense(input)
        if "grad_out" in rest and rest["grad_out"].stride() != input.stride():
            rest["grad_out"] = torch.empty_like(input, dtype=rest["grad_out"].dtype).copy_(rest["grad_out"])
        return target(input=input, **rest)

    return run


def _statistics(step: Step, wide_on_a_gpu: bool = True) -> None:
    """Of 16-bit input, the CPU's kernels keep their statistics in the parameters' dtype, and a GPU's in float32."""
    dtype = next((value.dtype for _, value in step.tensors("weight", "bias", "running_mean")), step["input"].dtype)
    if step.device.type != "cpu":
        dtype = torch.promote_types(step["input"].dtype, torch.float32) if wide_on_a_gpu else step["input"].dtype
    step.results[1:3] = [result.to(dtype) for result in step.results[1:3]]


@rule("native_layer_norm native_layer_norm_backward")
def _layer_norm(step: Step) -> list[Placement]:
    rank = step["input"].ndim
    split = apart(step.same("input", "grad_out", "mean", "rstd"), range(rank - len(step["normalized_shape"]), rank))
    if "grad_out" in step.arguments:
        step.masked()
        return [split, Summed(), Summed()]
    _statistics(step)
    return [split] * 3


@rule("_fused_rms_norm _fused_rms_norm_backward")
def _rms_norm(step: Step) -> list[Placement]:
    rank = step["input"].ndim
    split = apart(step.same("input", "grad_out", "rstd"), range(rank - len(step["normalized_shape"]), rank))
    if "grad_out" in step.arguments:
        step.masked()
    return [split, Summed() if "grad_out" in step.arguments else split]


@rule("native_group_norm native_group_norm_backward")
def _group_norm(step: Step) -> list[Placement]:
    step.scale("N")
    step.target = _with_plain_strides(step.target)
    split = batch_first(step, "input", "grad_out", "mean", "rstd")
    if "grad_out" in step.arguments:
        step.masked()
        return [split, Summed(), Summed()]
    _statistics(step, wide_on_a_gpu=False)
    return [split] * 3


@rule(" ".join(f"{kind}_batch_norm {kind}_batch_norm_backward" for kind in ("native", "cudnn", "miopen")))
def _batch_norm(step: Step) -> list[Placement]:
    """In eval mode, or as InstanceNorm, whose channels are the samples. See `record.batchnorm` for training mode."""
    backward, native = step.name.endswith("backward"), step.name.startswith("native")
    split = step.same("input", "grad_out", "grad_output")
    if native:
        step.target = _with_plain_strides(step.target)
    if backward and native:
        step.masked()
    if step["train" if backward else "training"] is False:
        apart(split, [1])
        if backward:
            return [split, Summed(), Summed()]
        _statistics(step)
        step.results[1:3] = [result.new_empty(0) for result in step.results[1:3]]  # backward takes the buffers
        return [split, *[UNUSED] * (len(step.results) - 1)]
    if split.axis != 1 or step["running_mean"] is not None:
        raise Mixes
    channels = Split(0, split.outer)
    for position, value in step.tensors("weight", "bias", "save_mean", "save_invstd", "save_var"):
        step.need(position, value, channels)
    if not backward:
        _statistics(step)
    return [split, channels, channels, UNUSED]


@rule("mm addmm bmm baddbmm mv addmv dot")
def _matrix_product(step: Step) -> Placement:
    *added, (left_at, left), (right_at, right) = step.tensors()
    stacked = left.ndim == 3
    has_a_bias = step.name == "addmm" and added[0][1].shape == right.shape[1:]
    is_plain = (step.name == "mm" or has_a_bias) and len(step.arguments) == 2 + len(added)  # with no `out_dtype`, say
    if is_plain and step.device.type == "cuda" and products.copied(left.tensor, right.tensor, step.out):
        step.target = products.addmm if added else products.mm
    inner = left.split if left.split and left.split.axis == left.ndim - 1 else None
    if stacked and any(value.split and value.split.axis == 0 for value in (left, right)):
        split = batch_first(step, left_at[0], right_at[0])
    elif inner := inner or (right.split if right.split and right.split.axis == stacked else None):
        if added:
            raise Mixes
        step.need(left_at, left, Split(left.ndim - 1, inner.outer))  # as in a weight's gradient
        step.need(right_at, right, Split(int(stacked), inner.outer))
        return Summed()
    else:
        split = step.lead(left_at[0] if left.split else right_at[0])
    return step.align(split, added[0][0][0]) if added else split


@rule("_trilinear")
def _bilinear(step: Step) -> Placement:
    """Three tensors, each given new axes, are multiplied and summed over some axes."""
    rank = step["i1"].ndim + len(step["expand1"])
    axes = {f"i{n}": [axis for axis in range(rank) if axis not in step[f"expand{n}"]] for n in (1, 2, 3)}
    (key, _), value = next((position, value) for position, value in step.tensors() if value.split)
    assert value.split is not None
    axis, outer = axes[key][value.split.axis], value.split.outer
    for position, value in step.tensors():
        if axis in axes[position[0]]:
            step.need(position, value, Split(axes[position[0]].index(axis), outer))
    return Summed() if axis in step["sumdim"] else Split(axis - sum(gone < axis for gone in step["sumdim"]), outer)


@rule("_cdist_forward _euclidean_dist")
def _distances(step: Step) -> Split:
    if step["p"] == math.inf:  # its gradient looks for the difference that equals it, which recomputing could move
        raise Mixes
    rank = step.out.ndim
    if step["x1"].split and step["x1"].split.axis == step["x1"].ndim - 2:
        return Split(rank - 2, step.lead().outer)
    return apart(step.common(), [rank - 2, rank - 1])


rule("_weight_norm_interface_backward")(never_split)  # it waits for the weight's gradient, like any work on a sum
