"""A run of pointwise operators, as data: what one fused kernel computes in one pass over its activations.

`relu(batch_norm(x) + skip)` in bfloat16 is these terms, of which the last is stored:

    0 activation    1 moments    2 number (eps)    3 channel (weight)    4 channel (bias)
    5 normalise(0, 1, 2, 3, 4)    6 activation    7 add(5, 6)    8 relu(7)

A formula holds no size and no number, so one compiled kernel serves every layer of its kind. Each term is computed in
float32 and rounded to its own dtype, as PyTorch's kernel for that operator would round it. So a value has the same bits
whichever of its neighbours it is fused with, and a recomputation repeats the forward exactly.
"""

from typing import NamedTuple

import torch

# What a kernel is given for each micro-batch.
ACTIVATION = "activation"  # (N, C, ...), dense, and laid out as the results are
GATE = "gate"  # expanded to (N, C, ...), with any strides on the first two axes and the same value at every position
# What it is given once, for all micro-batches.
CHANNEL = "channel"  # (C,), dense
MOMENTS = "moments"  # (3, C), dense
NUMBER = "number"  # a Python float
# The `Run.parts` of an earlier kernel's gradient sums, as both sums of an `input_gradient`. The kernel adds them up for
# itself and writes the totals, which saves a lone layer a launch.
PARTS = "parts"

# Each operator's inputs, by the names of ATen's arguments. Those in brackets may be None.
OPERATORS = {
    "normalise": "x moments eps [weight] [bias]",
    "input_gradient": "dy x moments eps [weight] sum_dy sum_dy_xhat",
    "cast": "self",
    "add": "self other",
    "sub": "self other",
    "mul": "self other",
    "div": "self other",
    "neg": "self",
    "square": "self",
    "cube": "self",
    "tanh": "self",
    "tanh_backward": "grad_output output",
    "relu": "self",
    "threshold_backward": "grad_output self threshold",
    "hardtanh": "self min_val max_val",
    "hardtanh_backward": "grad_output self min_val max_val",
    "leaky_relu": "self negative_slope",
    "leaky_relu_backward": "grad_output self negative_slope",
    "silu": "self",
    "silu_backward": "grad_output self",
    "hardswish": "self",
    "hardswish_backward": "grad_output self",
    "hardsigmoid": "self",
    "hardsigmoid_backward": "grad_output self",
    "sigmoid": "self",
    "sigmoid_backward": "grad_output output",
    "gelu": "self",
    "gelu_backward": "grad_output self",
    "gelu_tanh": "self",
    "gelu_tanh_backward": "grad_output self",
}
# Sums over everything but the channels, which go on from one micro-batch to the next.
SUMS = {
    "moments": "x",  # gives the (3, C) moments, in float64
    "gradient_sums": "dy x moments eps",  # gives Σdy and Σdy·x̂, each (C,) in float32
}


class Term(NamedTuple):
    """Something that the kernel is given, if it has no inputs, and otherwise an operator on earlier terms."""

    name: str
    inputs: tuple[int | None, ...] = ()
    dtype: torch.dtype = torch.float32


class Formula(NamedTuple):
    terms: tuple[Term, ...]
    stored: tuple[int, ...]  # the terms that are written to memory
    sums: tuple[Term, ...] = ()
