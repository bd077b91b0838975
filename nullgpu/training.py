"""The training step that the command, the tests and the benchmarks measure."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
import torchvision

import wholebatch as wb
from nullgpu.device import preloaded


class Training:
    """A torchvision classifier or segmenter and a batch for it, under bfloat16 autocast.

    It has taken one step already, because cuBLAS keeps a workspace for each thread from its first call.
    """

    def __init__(self, name, batch, size=224, layout=torch.channels_last):
        preloaded()
        self.layout = layout
        self.segments = name in torchvision.models.list_models(torchvision.models.segmentation)
        # It is built on the CPU because some models, such as RegNet, work out their widths with tensors.
        self.model = torchvision.models.get_model(name, **{"weights_backbone": None} if self.segments else {})
        self.model.to("cuda", memory_format=layout)
        self.batch = self.make_batch(batch, size)
        self.step()

    def make_batch(self, samples, size):
        x = torch.empty(samples, 3, size, size, device="cuda", memory_format=self.layout)
        return x, torch.zeros((samples, size, size) if self.segments else samples, dtype=torch.long, device="cuda")

    def loss(self, forward=None, batch=None):
        """`forward` stands in for the model, as a compiled or wrapped one does."""
        x, labels = batch or self.batch
        with torch.autocast("cuda", torch.bfloat16):
            output = (self.model if forward is None else forward)(x)
            return F.cross_entropy(output["out"] if self.segments else output, labels)

    def step(self, memory=None, forward=None, batch=None):
        """Forward and backward: stock's, or under `exact` if there is a budget. It leaves no gradients."""
        try:
            with nullcontext() if memory is None else wb.exact(self.model, memory=memory):
                self.loss(forward, batch).backward()
        finally:
            self.model.zero_grad()
