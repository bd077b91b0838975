"""Fused losses. A mean over the batch is a sum over micro-batches, so their inputs never have to be whole."""

from typing import Any

from torch import Tensor

from wholebatch._exact.graph.calls import PerSample, Summed
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules.step import UNUSED, Mixes, Placement, Step, batch_first, rule

_NONE, _MEAN, _SUM = range(3)  # PyTorch's numbers for `reduction`
_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss"


def _common(step: Step) -> Split:
    return step.common(rank=max(value.ndim for _, value in step.tensors()))


@rule(f"{_LOSSES} binary_cross_entropy_with_logits")
def _loss(step: Step) -> Placement:
    split = _common(step)
    return split if step["reduction"] == _NONE else Summed("mean" if step["reduction"] == _MEAN else "add")


@rule(" ".join(f"{name}_backward" for name in _LOSSES.split()))
def _loss_backward(step: Step) -> Split:
    if step["reduction"] == _MEAN:
        target, split = step.target, _common(step)
        if ("self", None) not in step.needs:  # the kernel divides by that argument's size
            raise Mixes

        def of_a_part(grad_output: Tensor, share: float, **rest: Any) -> Any:
            return target(grad_output=grad_output * share, **rest)

        step.target, step.changes["share", None] = of_a_part, PerSample(1 / step.batch)
        return split
    return _common(step)


def _labelled(step: Step, *more: str) -> Split:
    """Where the labels hold the samples, or an image's rows. The scores have the classes on axis 1."""
    scores = step["self"].split
    if step["self"].ndim < 2:
        raise Mixes
    if scores is None or scores.axis < 2:
        return batch_first(step, "self", "target", *more)
    step.lead("self")
    for position, value in step.tensors("target", *more):
        step.need(position, value, labels := Split(scores.axis - 1, scores.outer))
    return labels


@rule("nll_loss_forward nll_loss2d_forward")
def _class_loss(step: Step) -> list[Placement]:
    split = _labelled(step)
    if step["reduction"] == _NONE:
        return [split, UNUSED]
    if step["reduction"] == _MEAN:
        step.changes["reduction", None] = _SUM
        step.finish = lambda total, weight: (total / weight, weight)
    return [Summed(), Summed()]


@rule("nll_loss_backward nll_loss2d_backward")
def _class_loss_backward(step: Step) -> Split:
    _labelled(step, *["grad_output"] * (step["reduction"] == _NONE))
    return step.needs["self", None]
