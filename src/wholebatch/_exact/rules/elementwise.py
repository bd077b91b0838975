"""Operators that treat each element alone, with broadcasting. Those that PyTorch tags as pointwise need no entry."""

import torch

from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules.step import UNUSED, Placement, Step, rule


@rule(
    "copy fill zero where masked_fill hardswish hardswish_backward hardsigmoid_backward hardtanh_backward "
    "hardshrink_backward softshrink_backward elu_backward gelu mish_backward leaky_relu leaky_relu_backward "
    "softplus_backward _prelu_kernel _prelu_kernel_backward floor_divide complex polar rrelu_with_noise_backward "
    "fake_quantize_per_tensor_affine_cachemask"
)
def pointwise(step: Step) -> Split:
    return step.common()


@rule("bucketize")
def _bucketize(step: Step) -> Split:
    return step.common("self")


@rule("_to_copy")
def _to_copy(step: Step) -> Split:
    # CUDA's stream orders a copy to the device. After any other, the next operator could read it too soon.
    step.changes["non_blocking", None] = step.device.type == "cuda"
    return step.common()


@rule("log_sigmoid_forward")
def _log_sigmoid(step: Step) -> list[Placement]:
    if step.device.type != "cpu":  # only the CPU's kernel keeps a buffer
        step.results[1] = torch.empty(0, dtype=step.out.dtype, device="meta")
        return [step.common(), UNUSED]
    return [step.common()] * 2


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(step: Step) -> Split:
    step.dropped.append("buffer")
    step.target = lambda grad_output, self: self.neg().sigmoid_().mul_(grad_output)
    return step.common()
