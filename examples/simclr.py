"""SimCLR in Lightning. Every other image in the batch is a negative, which accumulation cannot give."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models import resnet18

import wholebatch as wb
from wholebatch.integrations.lightning import WholeBatchCallback  # new


class SimCLR(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(resnet18(num_classes=128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 32))

    def training_step(self, images):
        views = [images + torch.randn_like(images) / 4 for _ in range(2)]
        z = F.normalize(torch.cat([self.encoder(view) for view in views]))
        similarity = (z @ z.T / 0.2).fill_diagonal_(-torch.inf)
        loss = F.cross_entropy(similarity, torch.arange(len(z), device=z.device).roll(len(images)))
        print(f"loss {loss.item():.4f}")
        return loss

    def validation_step(self, images):
        self.log("spread", self.encoder(images).std())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


torch.manual_seed(0)
images = F.interpolate(torch.randn(32, 3, 4, 4), 96, mode="bilinear")

# --8<-- [start:recipe]
model = SimCLR()
callbacks = [WholeBatchCallback(memory=0.6)]  # new
trainer = L.Trainer(devices=1, max_epochs=3, callbacks=callbacks, logger=False, enable_progress_bar=False)
trainer.fit(model, DataLoader(images, batch_size=32))  # the whole batch, and no accumulate_grad_batches
# --8<-- [end:recipe]

print(wb.explain(model))
