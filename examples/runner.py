"""mmengine's Runner, on a segmenter with a pyramid-pooling head whose config names SyncBN."""

import tempfile

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

import wholebatch as wb  # new


def unit(inputs, outputs, size):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding="same"), nn.SyncBatchNorm(outputs), nn.ReLU())


class Segmenter(BaseModel):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(unit(3, 16, 3), *(unit(16, 16, 3) for _ in range(5)))
        self.pyramid = nn.ModuleList(nn.Sequential(nn.AdaptiveAvgPool2d(n), unit(16, 4, 1)) for n in (1, 2, 4))
        self.head = nn.Conv2d(28, 2, 1)

    def forward(self, images, labels, mode):
        x = self.backbone(images)
        x = torch.cat([x, *(F.interpolate(level(x), x.shape[2:], mode="bilinear") for level in self.pyramid)], 1)
        loss = F.cross_entropy(self.head(x), labels)
        print(f"loss {loss.item():.4f}")
        return {"loss": loss}


torch.manual_seed(0)
images = F.interpolate(torch.randn(32, 3, 8, 8), 48, mode="bilinear")
data = list(zip(images, (images[:, 0] > images[:, 1]).long(), strict=True))

# --8<-- [start:recipe]
runner = Runner(
    Segmenter(),  # with no launcher, the Runner makes each SyncBN a plain BatchNorm
    work_dir=tempfile.mkdtemp(dir="."),
    train_dataloader=DataLoader(data, batch_size=8 * 2),  # the recipe's 8 GPUs with 2 images each
    optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.9}},  # and no accumulative_counts
    train_cfg={"by_epoch": True, "max_epochs": 3},
    log_level="ERROR",
)
with wb.exact(runner.model, memory=0.5):  # new
    runner.train()
# --8<-- [end:recipe]

print(wb.explain(runner.model))
