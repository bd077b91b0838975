"""Trains one small residual network several ways, from the same weights and on the same batches."""

import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from wholebatch._base.kernels import describe_backend

BATCH, MICROBATCH, WIDTH, HELD_OUT = 32, 4, 16, 450


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(*_convolution(WIDTH), nn.ReLU(), *_convolution(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def _convolution(inputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH)]


def _network() -> nn.Module:
    torch.manual_seed(0)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)]
    return nn.Sequential(*_convolution(1), nn.ReLU(), Block(), nn.MaxPool2d(2), Block(), *head)


def _digits() -> tuple[Digits, Digits]:
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(data.images).float()[order, None] / 16, torch.tensor(data.target).long()[order]
    return Digits(images[HELD_OUT:], labels[HELD_OUT:]), Digits(images[:HELD_OUT], labels[:HELD_OUT])


def _backward(model: nn.Module, x: Tensor, y: Tensor, method: str) -> None:
    if method == "unsplit":
        F.cross_entropy(model(x), y).backward()
        return
    with wb.accumulate(model) if method == "wholebatch" else nullcontext():
        for piece, labels in zip(x.split(MICROBATCH), y.split(MICROBATCH), strict=True):
            output = checkpoint(model, piece, use_reentrant=False)
            (F.cross_entropy(output, labels, reduction="sum") / len(x)).backward()


def _statistics(model: nn.Module) -> Tensor:
    return torch.cat([buffer.double() for buffer in model.buffers() if buffer.is_floating_point()])


def _train(method: str, steps: int, train: Digits, test: Digits, advance: Callable[[], None]) -> list[str]:
    """One row of the table."""
    model = _network()
    oracle = copy.deepcopy(model).double()  # follows the weights, and sees each batch once and whole
    if method == "wholebatch":
        wb.convert(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    draws, seconds = torch.Generator().manual_seed(0), 0.0
    for _ in range(steps):
        chosen = torch.randperm(len(train.labels), generator=draws)[:BATCH]
        x, y = train.images[chosen], train.labels[chosen]
        with torch.no_grad():
            oracle.load_state_dict(dict(model.named_parameters()), strict=False)
            oracle(x.double())
        start = time.perf_counter()
        optimizer.zero_grad()
        _backward(model, x, y, method)
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        advance()

    with torch.no_grad():
        wrong = (model.eval()(test.images).argmax(1) != test.labels).float().mean()
    first, expected = model.get_submodule("1"), oracle.get_submodule("1")
    errors = [
        (_statistics(a) - _statistics(b)).norm() / _statistics(b).norm()
        for a, b in ((first, expected), (model, oracle))
    ]
    return [
        method,
        f"{int(first.get_buffer('num_batches_tracked')) / steps:g}",
        *(f"{error:.2%}" for error in errors),
        f"{wrong:.1%}",
        f"{seconds:.1f} s",
        describe_backend() if method == "wholebatch" else "PyTorch",
    ]


def run(steps: int) -> None:
    console, methods = Console(markup=False, highlight=False), ["unsplit", "stock", "wholebatch"]
    console.print(
        f"Handwritten digits: {steps} steps of {BATCH} images, in checkpointed micro-batches of {MICROBATCH}."
    )
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    table.add_column("BatchNorm")
    for title in ("updates\nper step", "stats error,\nfirst layer", "stats error,\nall layers", "test\nerror", "time"):
        table.add_column(title, justify="right")
    table.add_column("back end", no_wrap=True)
    train, test = _digits()
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("training", total=steps * len(methods))
        for method in methods:
            table.add_row(*_train(method, steps, train, test, lambda: progress.advance(task)))
    console.print(table)
    console.print(
        "Stats error is the running statistics' distance from those of stock BatchNorm in float64 on the unsplit "
        "batch. Pooling corrects them for what each layer saw. It does not change the gradients, so it barely moves "
        "accuracy: each micro-batch is still normalised alone, which also alters what deeper layers see."
    )
