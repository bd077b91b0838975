"""Test error against micro-batch size on Fashion-MNIST, after the Group Normalization paper's experiment."""

import argparse
import gzip
import itertools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import wholebatch as wb
from page import DOCS, publish
from timing import table

BATCH, MICROBATCHES = 64, [1, 2, 4, 8, 64]
METHODS = ["plain accumulation", "accumulate", "accumulate, recalibrate", "GroupNorm", "Exact"]
FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def load(folder):
    """Training images and labels, then test images and labels."""
    for file in FILES:
        data = torch.frombuffer(bytearray(gzip.decompress((folder / file).read_bytes())), dtype=torch.uint8)
        yield data[16:].view(-1, 1, 28, 28) if "images" in file else data[8:].long()


def scaled(images):
    return (images / 255 - 0.286) / 0.353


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
    torch.set_num_threads(1)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if missing := [file for file in FILES if not (options.data / file).exists()]:
        sys.exit(
            f"{options.data} lacks {missing[0]}. Install Debian's dataset-fashion-mnist, or name a folder with --data."
        )
    runs = list(itertools.product(MICROBATCHES, [m for m in METHODS if "recalibrate" not in m], range(options.seeds)))
    errors = {key: [] for key in itertools.product(METHODS, MICROBATCHES)}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(train, method, size, seed, options.steps, options.data) for size, method, seed in runs]
        for (size, _, _), job in zip(runs, tqdm(jobs), strict=True):
            for method, error in job.result().items():
                errors[method, size].append(error)
    cells = {key: f"{statistics.mean(run):.1f} ({min(run):.1f} to {max(run):.1f})" for key, run in errors.items()}
    rows = [[method, *(cells[method, size] for size in MICROBATCHES)] for method in METHODS]
    text = f"{table(['micro-batch', *MICROBATCHES], rows)}\n\n{options.steps} steps and {options.seeds} seeds."
    publish("evidence.md", "fashion", text, torch.device("cpu"))
    plot(errors)


if __name__ == "__main__":
    main()
