"""Segmentation with a pyramid-pooling head, on scenes composed from Fashion-MNIST, at batch 16."""

import statistics

import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from page import publish
from timing import table
from training import arguments, load, over_seeds, with_range

BATCH, SIZE, CLASSES = 16, 48, 11  # the last class is the background
MICROBATCHES, RATE, GROUP_RATES = (2, 4), 0.2, (0.05, 0.1, 0.2, 0.4)
METHODS = ["`exact`", "frozen after a warm-up", "plain accumulation"]
WARM_UP = 0.25  # of the steps


def scenes(images, labels, count):
    """Three garments each, which may overlap, under a light and on a background that differ from scene to scene."""
    x, y = torch.zeros(count, SIZE, SIZE), torch.full((count, SIZE, SIZE), CLASSES - 1)
    chosen, places = torch.randint(len(images), (count, 3)).tolist(), torch.randint(SIZE - 27, (count, 3, 2)).tolist()
    for scene in range(count):
        for index, (top, left) in zip(chosen[scene], places[scene], strict=True):
            where, garment = (scene, slice(top, top + 28), slice(left, left + 28)), images[index, 0]
            x[where] = torch.where(garment > 20, garment / 255, x[where])
            y[where] = torch.where(garment > 20, labels[index], y[where])
    x = x * (0.5 + torch.rand(count, 1, 1)) + torch.randn(count, 1, 1) / 4 + torch.randn_like(x) / 20
    return 2 * x[:, None] - 0.5, y


class Segmenter(nn.Module):
    def __init__(self, norm):
        def unit(inputs, outputs, size=3, stride=1, dilation=1):
            convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2 * dilation, dilation, bias=False)
            return nn.Sequential(convolution, norm(outputs), nn.ReLU())

        super().__init__()
        self.backbone = nn.Sequential(unit(1, 16, 3, 2), unit(16, 32, 3, 2), unit(32, 32), unit(32, 32, dilation=2))
        self.pyramid = nn.ModuleList(nn.Sequential(nn.AdaptiveAvgPool2d(n), unit(32, 8, 1)) for n in (1, 2, 3))
        self.head = nn.Sequential(unit(56, 32), nn.Conv2d(32, CLASSES, 1))

    def forward(self, x):
        x = self.backbone(x)
        return self.head(torch.cat([x, *(F.interpolate(level(x), x.shape[2:]) for level in self.pyramid)], 1))


def train(method, microbatch, rate, seed, steps, folder):
    """The mean intersection over union on 1,000 scenes of test images, in per cent, at the head's resolution."""
    torch.manual_seed(seed)
    images, labels, *test = load(folder)
    net = Segmenter((lambda width: nn.GroupNorm(width // 8, width)) if method == "GroupNorm" else nn.BatchNorm2d)
    model, size = (wb.Exact(net, microbatch), BATCH) if method == "`exact`" else (net, microbatch)
    optimizer = torch.optim.SGD(net.parameters(), lr=rate, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps, 0.9)
    for step in range(steps):
        net.train(not (method == "frozen after a warm-up" and step >= WARM_UP * steps))
        for x, y in zip(*(part.split(size) for part in scenes(images, labels, BATCH)), strict=True):
            (F.cross_entropy(model(x), y[:, 2::4, 2::4]) * len(x) / BATCH).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 2.0)  # without it, frozen statistics diverge
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    torch.manual_seed(1000)
    x, y = scenes(*test, 1000)
    with torch.no_grad():
        guesses = torch.cat([net.eval()(part).argmax(1) for part in x.split(100)])
    counts = torch.bincount((CLASSES * y[:, 2::4, 2::4] + guesses).flatten(), minlength=CLASSES**2).view(CLASSES, -1)
    return 100 * (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).mean().item()


if __name__ == "__main__":
    options = arguments(__doc__, steps=500)
    settings = [(method, size, RATE) for method in METHODS for size in MICROBATCHES]
    grouped = [("GroupNorm", BATCH, rate) for rate in GROUP_RATES]  # whose gradients no micro-batch changes
    found = over_seeds(train, [*settings, *grouped, ("unsplit", BATCH, RATE)], options)
    best = max(grouped, key=lambda setting: statistics.mean(found[setting]))
    rows = [[method, *(with_range(found[method, size, RATE]) for size in MICROBATCHES)] for method in METHODS[::-1]]
    rows.insert(2, [f"GroupNorm, at its best rate, {best[2]}", *[with_range(found[best])] * 2])
    rows.append(["unsplit", *[with_range(found["unsplit", BATCH, RATE])] * 2])
    text = f"{table(['micro-batch', *MICROBATCHES], rows)}\n\n{options.steps} steps and {options.seeds} seeds."
    publish("evidence.md", "scenes", text, torch.device("cpu"))
