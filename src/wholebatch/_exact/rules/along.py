"""Operators that work along named axes: reductions, scans and indexing."""

import math
from typing import Any

import torch

from wholebatch._exact.graph import Split, Value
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
    return _indexed(step, step.lead() if step["self"].split else None)


def _indexed(step: Step, split: Split | None) -> Split:
    """Where `self[indices]` holds the samples, if `self` holds them at `split`."""
    x, indices = step["self"], step["indices"]
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in used):
        raise Mixes
    rank = max(indices[axis].ndim for axis in used)
    start = used[0] if used[-1] - used[0] + 1 == len(used) else 0  # where the indices' own axes go
    if split is None:
        axis, outer = step.common("indices", rank=rank)
        return Split(start + axis, outer)
    axis, outer = split
    if axis not in used:
        return Split(axis if axis < start else axis - sum(gone < axis for gone in used) + rank, outer)

    # x[torch.arange(batch), ...] takes each sample's own entries.
    shape, size = indices[axis].shape, x.shape[axis]
    if not _counts_up(indices[axis], size) or max(shape) != size:
        raise Mixes
    along = rank - len(shape) + shape.index(size)
    step.replace(("indices", axis), None)
    step.align(Split(along, outer), "indices", rank=rank)
    target = step.target

    def own_entries(**arguments: Any) -> Any:
        own = torch.arange(arguments["self"].shape[axis], device=arguments["self"].device)
        arguments["indices"][axis] = own.view([-1 if i == along else 1 for i in range(rank)])
        return target(**arguments)

    step.target = own_entries
    return Split(start + along, outer)


def _counts_up(index: Value, size: int) -> bool:
    while index.op is not None and index.op.name == "reshape":
        index = index.op.arguments["self"]
    if index.op is None or index.op.name != "arange" or index.shape != (size,):
        return False
    return not index.op.arguments.get("start", 0) and index.op.arguments.get("step", 1) == 1


@rule("index_put")
def _index_put(step: Step) -> Split:
    x, indices, values = step["self"], step["indices"], step["values"]
    given = [index for index in indices if index is not None]
    if indices[0] is not None and indices[0].dtype == torch.bool and len(indices) == 1:
        mask = indices[0]
        if math.prod(values.shape[: max(values.ndim - x.ndim + mask.ndim, 0)]) != 1:  # one value for each match
            raise Mixes
        split = x.split or mask.split or step.lead()
        step.need(("self", None), x, split)
        if split.axis < mask.ndim:
            step.need(("indices", 0), mask, split)
        elif math.prod(values.shape) != 1:
            raise Mixes
        return split
    if x.split is None:  # a fresh tensor, to be filled sample by sample
        split = next((value.split for _, value in step.tensors("values", "indices") if value.split), None)
        if split is None or split.axis:
            raise Mixes
        step.need(("self", None), x, split)
    else:
        split = step.lead()
    picked = _indexed(step, split)
    step.align(picked, "values", rank=x.ndim - len(given) + max(index.ndim for index in given))
    return split


@rule("diagonal")
def _diagonal(step: Step) -> Split:
    axes = [step[key] % step["self"].ndim for key in ("dim1", "dim2")]
    axis, outer = apart(step.lead(), axes)
    return Split(axis - sum(gone < axis for gone in axes), outer)


@rule("diag_embed")
def _diag_embed(step: Step) -> Split:
    if [step[key] % step.out.ndim for key in ("dim1", "dim2")] != [step.out.ndim - 2, step.out.ndim - 1]:
        raise Mixes
    return apart(step.lead(), [step.out.ndim - 2])


@rule("linalg_cross")
def _cross(step: Step) -> Split:
    return apart(step.common(), step.axes("dim", step.out.ndim))


@rule("isin searchsorted")
def _lookup(step: Step) -> Split:
    if step.op.name == "searchsorted" and step["sorted_sequence"].ndim > 1:
        return apart(step.common(), [step.out.ndim - 1])
    key = "elements" if step.op.name == "isin" else "self"
    if not step.tensors(key):
        raise Mixes
    return step.lead(key)
