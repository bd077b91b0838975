"""The operators behind layers, each of which has its own idea of where the batch is."""

from collections.abc import Callable
from typing import Any

import torch

from wholebatch._exact.graph import Split
from wholebatch._exact.rules.step import Mixes, Rule, Step, apart, batch_first, rule
from wholebatch._kernels import dense


def _trailing(count: int) -> Rule:
    """An operator that works within its first argument's last `count` axes."""
    return lambda step: apart(step.lead(), range(step[step.first].ndim - count, step[step.first].ndim))


for _n in (1, 2, 3):
    rule(
        f"max_pool{_n}d_with_indices avg_pool{_n}d _adaptive_avg_pool{_n}d adaptive_max_pool{_n}d reflection_pad{_n}d "
        f"replication_pad{_n}d upsample_nearest{_n}d _upsample_nearest_exact{_n}d"
    )(_trailing(_n))
rule("upsample_linear1d multinomial")(_trailing(1))
rule(
    "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa tril triu col2im "
    "linalg_inv_ex linalg_cholesky_ex _linalg_det _linalg_eigh _linalg_svd linalg_qr linalg_matrix_exp _linalg_slogdet"
)(_trailing(2))
rule("upsample_trilinear3d pixel_shuffle pixel_unshuffle im2col")(_trailing(3))


@rule("native_layer_norm _fused_rms_norm")
def _layer_norm(step: Step) -> Split | list[Split]:
    return _trailing(len(step["normalized_shape"]))(step)


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler channel_shuffle max_unpool2d max_unpool3d")
def _all_batch_first(step: Step) -> Split:
    if step.op.name.startswith("max_unpool") and step.out.ndim < 3:
        raise Mixes
    return batch_first(step)


@rule("affine_grid_generator cudnn_affine_grid_generator")
def _affine_grid(step: Step) -> Split:
    step.scale("size", 0) if "size" in step.arguments else step.scale("N")
    return batch_first(step)


def _with_plain_strides(target: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's CPU normalisation kernels misread a lone channels-last sample whose batch stride is unusual."""

    def run(input: torch.Tensor, **rest: Any) -> Any:
        results = target(dense(input), **rest)
        if results[0].requires_grad:
            results[0].register_hook(lambda gradient: None if gradient is None else dense(gradient))
        return results

    return run


@rule("native_group_norm")
def _group_norm(step: Step) -> Split:
    step.scale("N")
    step.target = _with_plain_strides(step.target)
    return batch_first(step, "input")


@rule("torchvision::deform_conv2d")
def _deformable_convolution(step: Step) -> Split:
    return batch_first(step, "input", "offset", "mask")


@rule("convolution")
def _convolution(step: Step) -> Split:
    if step["input"].split != Split(1):
        return batch_first(step, "input")
    step.scale("groups")  # each sample has groups of its own, and its own weights
    for position, value in step.tensors("weight", "bias"):
        step.need(position, value, Split(0))
    return step.lead()


@rule("native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm")
def _plain_batch_norm(step: Step) -> Split:
    step.target = _with_plain_strides(step.target)
    split = step.lead()
    if split.axis != 1 and not step["training"]:
        return split
    if split.axis != 1:
        raise Mixes
    for position, value in step.tensors("weight", "bias", "running_mean", "running_var"):  # InstanceNorm
        step.need(position, value, Split(0, split.outer))
    return split


@rule("batch_norm")
def _site(step: Step) -> Split:
    return apart(step.lead(), [1])


@rule("mm addmm bmm baddbmm mv addmv")
def _matrix_product(step: Step) -> Split:
    *added, (left_at, left), (right_at, right) = step.tensors()
    stacked = left.ndim == 3
    if stacked and any(value.split and value.split.axis == 0 for value in (left, right)):
        split = batch_first(step, left_at[0], right_at[0])
    elif left.split:
        split = apart(step.lead(left_at[0]), [left.ndim - 1])
    elif right.split:
        split = apart(step.lead(right_at[0]), [int(stacked)])
    else:
        raise Mixes
    return step.align(split, added[0][0][0]) if added else split


@rule("_trilinear")
def _bilinear(step: Step) -> Split:
    if [step[key] for key in ("expand1", "expand2", "expand3", "sumdim")] != [[1, 3], [0], [1, 2], [2, 3]]:
        raise Mixes
    return batch_first(step, "i1", "i3")


@rule("_cdist_forward _euclidean_dist")
def _distances(step: Step) -> Split:
    rank = step.out.ndim
    if step["x1"].split and step["x1"].split.axis == step["x1"].ndim - 2:
        return Split(rank - 2, step.lead().outer)
    return apart(step.common(), [rank - 2, rank - 1])


def attention(step: Step) -> Split:
    if step["attn_bias"] is not None and step.out.device.type == "cuda":
        target = step.target

        def aligned(attn_bias: torch.Tensor, **rest: Any) -> Any:
            """The fused kernels want each row of the bias on a boundary, and spilling has packed them."""
            length = attn_bias.shape[-1]
            return target(attn_bias=torch.nn.functional.pad(attn_bias, (0, -length % 16))[..., :length], **rest)

        step.target = aligned
    return apart(step.common(), [step.out.ndim - 2, step.out.ndim - 1])


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _cell(step: Step) -> Split:
    return batch_first(step, "input_gates", "hidden_gates", "cx", "hx")


@rule("rnn")
def _rnn(step: Step) -> list[Split]:
    outer = next((value.split.outer for _, value in step.tensors("input", "hx") if value.split), 1)
    sequence, state = Split(0 if step["batch_first"] else 1, outer), Split(1, outer)
    for position, value in step.tensors("input", "hx"):
        step.need(position, value, sequence if position[0] == "input" else state)
    return [sequence, *[state] * (len(step.op.outputs) - 1)]
