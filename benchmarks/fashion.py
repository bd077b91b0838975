"""Test error against micro-batch size on Fashion-MNIST, after the Group Normalization paper's experiment."""

import itertools
import statistics
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import wholebatch as wb
from page import DOCS, publish
from timing import table
from training import arguments, load, over_seeds, scaled, with_range

BATCH, MICROBATCHES = 64, [1, 2, 4, 8, 64]
METHODS = ["plain accumulation", "accumulate", "accumulate, recalibrate", "GroupNorm", "Exact"]


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride, norm):
        super().__init__()
        self.entry = nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), norm(outputs))

    def forward(self, x):
        x = self.entry(x)
        return F.relu(x + self.body(x))


def train(method, microbatch, seed, steps, folder):
    """The test error in per cent: by method, since recalibration continues from `accumulate`."""
    torch.manual_seed(seed)
    images, labels, test_images, test_labels = load(folder)
    norm = (lambda width: nn.GroupNorm(4, width)) if method == "GroupNorm" else nn.BatchNorm2d
    net = nn.Sequential(
        Block(1, 16, 2, norm), Block(16, 32, 2, norm), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    )
    model = wb.Exact(net, microbatch) if method == "Exact" else wb.convert(net) if method == "accumulate" else net
    size = BATCH if method == "Exact" else microbatch
    optimizer = torch.optim.SGD(net.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    order = torch.cat([torch.randperm(len(labels)) for _ in range(steps * BATCH // len(labels) + 1)])
    for chosen in order[: steps * BATCH].split(BATCH):
        with wb.accumulate(net) if method == "accumulate" else nullcontext():
            for piece in chosen.split(size):
                (F.cross_entropy(model(scaled(images[piece])), labels[piece], reduction="sum") / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    @torch.no_grad()
    def error():
        guesses = torch.cat([net.eval()(scaled(x)).argmax(1) for x in test_images.split(250)])
        return 100 * (guesses != test_labels).float().mean().item()

    found = {method: error()}
    if method == "accumulate":  # in the same micro-batches: a user who could run larger ones would not be here
        wb.recalibrate(net, scaled(images[order[:2048]]).split(microbatch), progress=False)
        found["accumulate, recalibrate"] = error()
    return found


def plot(errors):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for offset, method in enumerate(METHODS):
        runs = [errors[method, size] for size in MICROBATCHES]
        means = [statistics.mean(run) for run in runs]
        spread = [[mean - min(run), max(run) - mean] for mean, run in zip(means, runs, strict=True)]
        places = [i + (offset - 2) / 40 for i in range(len(runs))]
        axes.errorbar(places, means, torch.tensor(spread).clamp(min=0).T, marker="o", ms=4, capsize=3, label=method)
    axes.set_xticks(range(len(MICROBATCHES)), MICROBATCHES)
    axes.set(xlabel=f"micro-batch (the batch is {BATCH})", ylabel="test error, %")
    axes.legend()
    figure.savefig(DOCS / "fashion.png", dpi=110)


def main():
    options = arguments(__doc__, steps=250)
    settings = itertools.product([method for method in METHODS if "recalibrate" not in method], MICROBATCHES)
    errors = {key: [] for key in itertools.product(METHODS, MICROBATCHES)}
    for (_, size), runs in over_seeds(train, settings, options).items():
        for method, error in (item for run in runs for item in run.items()):
            errors[method, size].append(error)
    rows = [[method, *(with_range(errors[method, size]) for size in MICROBATCHES)] for method in METHODS]
    text = f"{table(['micro-batch', *MICROBATCHES], rows)}\n\n{options.steps} steps and {options.seeds} seeds."
    publish("evidence.md", "fashion", text, torch.device("cpu"))
    plot(errors)


if __name__ == "__main__":
    main()
