"""Fine-tunes a pretrained ResNet-18 in float64, and measures how closely each method follows the unsplit run."""

import copy

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import wholebatch as wb
from page import publish
from timing import table

STEPS, BATCH, MICROBATCH = 20, 16, 2


def train(model, size, images, labels):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        total = 0.0
        for piece, wanted in zip(x.split(size), y.split(size), strict=True):
            loss = F.cross_entropy(model(piece), wanted, reduction="sum") / BATCH
            loss.backward()
            total += loss.item()
        optimizer.step()
        losses.append(total)
    flat = [
        torch.cat([t.detach().flatten() for t in ts if t.is_floating_point()])
        for ts in (model.parameters(), model.buffers())
    ]
    return torch.tensor(losses, dtype=torch.float64), *flat


def main():
    torch.manual_seed(0)
    model, digits = (
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).double().train(),
        load_digits(),
    )
    images = torch.tensor(digits.images[: STEPS * BATCH])[:, None] / 8 - 1
    data = F.interpolate(images, 64, mode="bilinear").repeat(1, 3, 1, 1), torch.tensor(digits.target[: STEPS * BATCH])
    runs = {
        "unsplit": train(copy.deepcopy(model), BATCH, *data),
        "`Exact`": train(wb.Exact(copy.deepcopy(model), MICROBATCH), BATCH, *data),
        "plain accumulation": train(copy.deepcopy(model), MICROBATCH, *data),
    }
    rows = [
        [
            name,
            f"{run[0][0]:.6f}",
            f"{run[0][-1]:.6f}",
            *(f"{(a - b).abs().max():.1g}" for a, b in zip(run, runs["unsplit"], strict=True)),
        ]
        for name, run in runs.items()
    ]
    header = ["run", "first loss", "last loss", "largest difference: loss", "weight", "running statistic"]
    publish("evidence.md", "finetune", table(header, rows), torch.device("cpu"))


if __name__ == "__main__":
    main()
