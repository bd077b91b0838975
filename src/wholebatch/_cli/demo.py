"""Fits one step in a budget. Then trains a small network several ways, with the same start and batches."""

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
from wholebatch._cli.measures import cosine, distance, gradients, statistics
from wholebatch._cli.networks import resnet
from wholebatch._kernels.backends import describe_backend

BATCH, WIDTH, HELD_OUT = 32, 16, 450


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


def _backward(model: nn.Module, x: Tensor, y: Tensor, method: str, microbatch: int) -> None:
    if method in ("unsplit", "Exact"):
        F.cross_entropy(model(x), y).backward()
        return
    with wb.accumulate(model) if method == "accumulate" else nullcontext():
        for piece, labels in zip(x.split(microbatch), y.split(microbatch), strict=True):
            output = checkpoint(model, piece, use_reentrant=False)
            (F.cross_entropy(output, labels, reduction="sum") / len(x)).backward()


def _train(
    method: str, microbatch: int, steps: int, train: Digits, test: Digits, advance: Callable[[], None]
) -> list[str]:
    """One row of the table."""
    model = _network()
    oracle = copy.deepcopy(model).double()  # follows the weights, and sees each batch once and whole
    if method == "accumulate":
        wb.convert(model)
    elif method == "Exact":
        model = wb.Exact(model, microbatch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    draws, seconds, agreement = torch.Generator().manual_seed(0), 0.0, 0.0
    for _ in range(steps):
        chosen = torch.randperm(len(train.labels), generator=draws)[:BATCH]
        x, y = train.images[chosen], train.labels[chosen]
        oracle.load_state_dict(dict(model.named_parameters()), strict=False)
        oracle.zero_grad()
        _backward(oracle, x.double(), y, "unsplit", BATCH)
        start = time.perf_counter()
        optimizer.zero_grad()
        _backward(model, x, y, method, microbatch)
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        agreement += cosine(gradients(model), gradients(oracle)) / steps
        advance()

    with torch.no_grad():
        wrong = (model.eval()(test.images).argmax(1) != test.labels).float().mean()
    return [
        method,
        str(microbatch),
        f"{int(model.get_buffer('1.num_batches_tracked')) / steps:g}",
        f"{agreement:.3f}",
        f"{distance(statistics(model), statistics(oracle)):.1%}",
        f"{wrong:.1%}",
        f"{seconds:.1f} s",
        "PyTorch" if method in ("unsplit", "stock") else describe_backend(),
    ]


def _show_a_budget(console: Console) -> None:
    """In float64, since rounding alone moves the float32 gradients of so deep a network by a per cent."""
    torch.manual_seed(0)
    x = F.interpolate(_digits()[0].images[:BATCH], 96).expand(-1, 3, -1, -1).double().contiguous()
    stock = resnet(WIDTH, classes=10).double()
    split, accumulated = copy.deepcopy(stock), copy.deepcopy(stock)
    stock(x).square().mean().backward()
    for part in x.chunk(4):
        (accumulated(part).square().mean() / 4).backward()
    with wb.exact(split, memory=0.25):
        split(x).square().mean().backward()
    console.print(f"One step of a narrow ResNet-50 on {BATCH} images, under wholebatch.exact(model, memory=0.25):\n")
    console.print(str(wb.explain(split)), end="\n\n")
    ours, plain = (distance(gradients(model), gradients(stock)) for model in (split, accumulated))
    console.print(f"Its gradients differ from the unsplit step's by {ours:.0e} of their size.")
    console.print(f"Those of plain accumulation in 4 parts differ by {plain:.0%}.\n")


def run(steps: int) -> None:
    console = Console(markup=False, highlight=False)
    _show_a_budget(console)
    console.print(f"A small residual network on handwritten digits: {steps} steps of {BATCH} images.")
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    table.add_column("BatchNorm")
    for title in ("micro-\nbatch", "updates\nper step", "gradient\nagreement", "stats\nerror", "test\nerror", "time"):
        table.add_column(title, justify="right")
    table.add_column("back end", no_wrap=True)
    train, test = _digits()
    runs = [("unsplit", BATCH), *((method, size) for size in (2, 1) for method in ("stock", "accumulate", "Exact"))]
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("training", total=steps * len(runs))
        for method, size in runs:
            row = _train(method, size, steps, train, test, lambda: progress.advance(task))
            table.add_row(*row, end_section=method in ("unsplit", "Exact") and size > 1)
    console.print(table)
    console.print(
        "Gradient agreement (the mean cosine) and the error of the running statistics are against stock BatchNorm in "
        "float64 on the unsplit batch. 'stock' and 'accumulate' run checkpointed micro-batches. wholebatch.accumulate "
        "pools the statistics of what each layer saw, but every micro-batch is still normalised alone, so the "
        "gradients are stock's. wholebatch.Exact gives the unsplit batch's."
    )
