"""The ways of taking one training step that the benchmarks compare."""

from contextlib import nullcontext

import torchvision
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import wholebatch as wb


def stepper(model, x, method, microbatch=4, spill=None, memory=None):
    """A function that runs forward and backward on `model`, which it may change."""
    if method == "Exact":
        model = wb.Exact(model, microbatch, memory=memory, spill=spill)
    elif method == "accumulate":
        wb.convert(model)
    elif method == "every block checkpointed":
        apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, torchvision.models.resnet.Bottleneck))
    pieces = x.split(microbatch) if method in ("plain accumulation", "accumulate") else [x]

    def step():
        model.zero_grad()
        with wb.accumulate(model) if method == "accumulate" else nullcontext():
            for piece in pieces:
                model(piece).square().mean().backward()

    return step
