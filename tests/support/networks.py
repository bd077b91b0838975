"""Small networks of the usual shapes, whose activations dwarf their weights."""

import torch
import torch.nn.functional as F
from torch import nn


def images(device="cpu", size=32):
    x = torch.randn(32, 1, size, size, generator=torch.Generator().manual_seed(1))
    return (x + torch.arange(32).view(-1, 1, 1, 1) / 9).to(device)


def unit(inputs, outputs=8, size=3):
    return [nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Chain(nn.Sequential):
    def __init__(self, depth=8, inputs=1, pool=True):
        units = [layer for i in range(depth) for layer in unit(8 if i else inputs)]
        super().__init__(*units, *[nn.AdaptiveAvgPool2d(1)] * pool)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*unit(1, 16))
        self.blocks = nn.ModuleList(nn.Sequential(*unit(16), *unit(8, 16)[:2]) for _ in range(4))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x).add_(x).relu_()
        return x.mean((2, 3))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(4 * i), nn.ReLU(), nn.Conv2d(4 * i, 4, 1)) for i in range(1, 8)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1].mean((2, 3))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(Chain(2, inputs, pool=False) for inputs in (1, 8, 8))
        self.up = nn.ModuleList(Chain(2, 16, pool=False) for _ in range(2))
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)[:, :, ::4, ::4] * 1


class Video(nn.Module):
    """Frames are folded into the batch and out again, so some operators see four times the samples."""

    def __init__(self):
        super().__init__()
        self.spatial = nn.ModuleList(Chain(2, inputs, pool=False) for inputs in (1, 8, 8, 8))

    def forward(self, x):
        for block in self.spatial:
            x = block(x).unflatten(0, (-1, 4)).cumsum(1).flatten(0, 1)
        return x.mean((2, 3))


class Reading(nn.Module):
    """Like a detector, it reads values half way, and goes on with whole tensors."""

    def __init__(self):
        super().__init__()
        self.backbone, self.scores, self.head = Chain(6, pool=False), nn.Conv2d(8, 1, 1), Chain(6, pool=False)

    def forward(self, x):
        scores = self.scores(self.backbone(x))
        best = scores.mean((1, 2, 3)).argsort()
        assert best.max().item() < len(x)
        return self.head(scores[best].tanh()).mean((2, 3))


NETWORKS = {"chain": Chain, "residual": Residual, "dense": Dense, "u-net": UNet, "video": Video, "reading": Reading}
