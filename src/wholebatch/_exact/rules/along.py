"""Operators that work along named axes: reductions, scans and indexing."""

import math
from typing import Any

import torch

from wholebatch._exact.graph import Split
from wholebatch._exact.rules.elementwise import pointwise
from wholebatch._exact.rules.step import Mixes, Step, apart, rule


@rule(
    "_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp cummax cummin sort topk glu flip roll "
    "_fft_r2c _fft_c2c _fft_c2r index_fill"
)
def _along(step: Step) -> Split:
    return apart(step.lead(), step.axes("dims" if step.op.name in ("flip", "roll") else "dim", step.out.ndim))


@rule(
    "sum nansum mean prod amax amin aminmax argmax argmin any all var std var_mean std_mean norm linalg_vector_norm "
    "logsumexp median nanmedian kthvalue mode count_nonzero"
)
def _reduce(step: Step) -> Split:
    axes = step.axes("dim", step[step.first].ndim)
    axis, outer = apart(step.lead(), axes)
    return Split(axis if step["keepdim"] else axis - sum(gone < axis for gone in axes), outer)


@rule("max min")
def _extreme(step: Step) -> Split | list[Split]:
    return pointwise(step) if "other" in step.arguments else _reduce(step)


@rule("gather scatter scatter_add scatter_reduce")
def _gather(step: Step) -> Split:
    split = apart(step.common(), step.axes("dim", step.out.ndim))
    if len({value.shape[split.axis] for _, value in step.tensors()}) > 1:  # these do not broadcast
        raise Mixes
    return split


@rule("index_add index_copy")
def _index_add(step: Step) -> Split:
    return apart(step.common("self", "source"), step.axes("dim", step.out.ndim))


@rule("index_select")
def _index_select(step: Step) -> Split:
    (dim,) = step.axes("dim", step.out.ndim)
    return apart(step.lead(), [dim]) if step["self"].split else Split(dim, step.lead("index").outer)


@rule("embedding")
def _embedding(step: Step) -> Split:
    if step["scale_grad_by_freq"] or step["sparse"]:
        raise Mixes
    return step.lead("indices")


@rule("index _unsafe_index")
def _index(step: Step) -> Split:
    x, indices = step["self"], step["indices"]
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in used):
        raise Mixes
    rank = max(indices[axis].ndim for axis in used)
    start = used[0] if used[-1] - used[0] + 1 == len(used) else 0  # where the indices' own axes go
    if x.split is None:
        axis, outer = step.common("indices", rank=rank)
        return Split(start + axis, outer)
    axis, outer = step.lead()
    if axis not in used:
        return Split(axis if axis < start else axis - sum(gone < axis for gone in used) + rank, outer)
    # x[torch.arange(batch), ...] takes each sample's own entries.
    index = indices[axis]
    while index.op is not None and index.op.name == "reshape":
        index = index.op.arguments["self"]
    counts = index.op is not None and index.op.name == "arange" and index.shape == (x.shape[axis],)
    shape = indices[axis].shape
    if (
        not counts
        or index.op.arguments.get("start", 0)
        or index.op.arguments.get("step", 1) != 1
        or max(shape) != x.shape[axis]
    ):
        raise Mixes
    along = rank - len(shape) + shape.index(x.shape[axis])
    step.arguments["indices"][axis] = None
    step.align(Split(along, outer), "indices", rank=rank)
    target = step.op.target

    def take_own(**arguments: Any) -> Any:
        own = torch.arange(arguments["self"].shape[axis], device=arguments["self"].device)
        arguments["indices"][axis] = own.view(-1, *[1] * (rank - along - 1))[(None,) * along]
        return target(**arguments)

    step.target = take_own
    return Split(start + along, outer)


@rule("index_put")
def _index_put(step: Step) -> Split:
    x, (mask, *others), values = step["self"], step["indices"], step["values"]
    if math.prod(values.shape) != 1:
        raise Mixes
    if mask is not None and mask.dtype == torch.bool and not others:  # x[mask] = constant
        split = x.split or mask.split or step.lead()
        step.need(("self", None), x, split)
        if split.axis < mask.ndim:
            step.need(("indices", 0), mask, split)
        return split
    if mask is not None or step.lead().axis != 0:
        raise Mixes
    return step.lead()
