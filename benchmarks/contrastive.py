"""SimCLR on Fashion-MNIST, when only a small part of the batch fits. Judged by nearest neighbours."""

import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from page import publish
from timing import table
from training import arguments, load, over_seeds, scaled, with_range

BATCH, MICROBATCH = 128, 4
METHODS = ["`exact`", "gradient caching", "plain accumulation", "unsplit", "untrained"]


def unit(inputs, outputs, stride):
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def augmented(images):
    """A random crop, flip and contrast for each image."""
    n = len(images)
    zoom, theta = 0.6 + 0.4 * torch.rand(n), torch.zeros(n, 2, 3)
    theta[:, 0, 0], theta[:, 1, 1] = zoom * torch.randn(n).sign(), zoom
    theta[:, :, 2] = (1 - zoom[:, None]) * (2 * torch.rand(n, 2) - 1)
    crops = F.grid_sample(images.float(), F.affine_grid(theta, images.shape, False), align_corners=False)
    return scaled(crops * (0.5 + torch.rand(n, 1, 1, 1)))


def contrast(first, second):
    z = F.normalize(torch.cat([first, second]))
    return F.cross_entropy((z @ z.T / 0.2).fill_diagonal_(-torch.inf), torch.arange(len(z)).roll(len(first)))


def backward(method, model, views):
    parts = [view.split(MICROBATCH) for view in views]
    if method == "plain accumulation":  # a micro-batch's only negatives are its own
        for pair in zip(*parts, strict=True):
            (contrast(*map(model, pair)) * MICROBATCH / BATCH).backward()
    elif method == "gradient caching":  # the whole batch's loss, with each micro-batch normalised alone
        with torch.no_grad(), wb.paused(model):
            outputs = [torch.cat([model(x) for x in part]).requires_grad_() for part in parts]
        gradients = torch.autograd.grad(contrast(*outputs), outputs)
        for part, gradient in zip(parts, gradients, strict=True):
            for x, dy in zip(part, gradient.split(MICROBATCH), strict=True):
                model(x).backward(dy)
    else:
        contrast(*map(wb.Exact(model, MICROBATCH) if method == "`exact`" else model, views)).backward()


def train(method, seed, steps, folder):
    """The test accuracy, in per cent, of a vote among the 20 nearest of 10,000 training images."""
    torch.manual_seed(seed)
    images, labels, test_images, test_labels = load(folder)
    layers = *unit(1, 16, 2), *unit(16, 32, 2), *unit(32, 64, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Sequential(*layers), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps * (method != "untrained")):
        batch = images[torch.randperm(len(images))[:BATCH]]
        backward(method, model, [augmented(batch), augmented(batch)])
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    with torch.no_grad():
        known, asked = (
            F.normalize(torch.cat([model[0].eval()(scaled(x)) for x in part.split(500)]))
            for part in (images[:10_000], test_images)
        )
        guesses = labels[(asked @ known.T).topk(20).indices].mode().values
    return 100 * (guesses == test_labels).float().mean().item()


if __name__ == "__main__":
    options = arguments(__doc__, steps=300)
    found = over_seeds(train, [(method,) for method in METHODS], options)
    rows = [[method, with_range(results)] for (method,), results in reversed(found.items())]
    text = f"{table(['training', 'accuracy, %'], rows)}\n\n{options.steps} steps and {options.seeds} seeds."
    publish("evidence.md", "contrastive", text, torch.device("cpu"))
