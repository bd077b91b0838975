"""A LightningModule that a spawned process can import."""

import lightning
import torch
from torch import nn

import wholebatch as wb


def deep():
    return nn.Sequential(*(x for _ in range(6) for x in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh()))).double()


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, x):
        return self.net(x).sin().mean()

    def validation_step(self, x):
        self.log("loss", self.training_step(x))

    def on_train_batch_end(self, *_):
        if any(type(callback).__name__ == "WholeBatchCallback" for callback in self.trainer.callbacks):
            report = wb.explain(self)
            self.log("share", report.peak_bytes / report.unsplit_bytes)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
