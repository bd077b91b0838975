"""Times a few steps on this device, beside what `plan` projects for it, as a block for a bug report."""

from __future__ import annotations

import gc
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import wholebatch as wb
from wholebatch._cli import env, models
from wholebatch._cli.networks import resnet
from wholebatch._cli.plan.steps import step_of
from wholebatch._cli.text import print_table
from wholebatch._errors import BadValue
from wholebatch._exact.plan.budget import free_bytes, size_text
from wholebatch._tools.planning.cards import Card, card_named
from wholebatch._tools.planning.pretence import AsOnAGpu, Untouched
from wholebatch._tools.planning.ways import Way, Ways, blocks_of, checkpointed

_DIVISORS = 2, 4, 8
_SAMPLE = 56 * 2**20  # bytes that ResNet-50 reserves for one image in mixed precision, with some to spare
_WARM, _TIMED = 3, 5  # steps

Block = Callable[[], AbstractContextManager[Any]]


def run(*, device: str | None) -> None:
    place = models.usable(device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    is_gpu, card = place.type == "cuda", _card(place)
    batch = max(min(256, free_bytes(place) // _SAMPLE // 16 * 16), 16) if is_gpu else 16
    build, shape = (resnet, (batch, 3, 224, 224)) if is_gpu else (partial(resnet, 16), (batch, 3, 128, 128))
    with warnings.catch_warnings(), Untouched(), AsOnAGpu():
        warnings.simplefilter("ignore")
        ways = Ways(step_of(build(), shape, torch.bfloat16), card or card_named("T4"), None, float32=False)
        stock = ways.stock()
        projected = [stock, ways.checkpointing(), *(ways.exact(stock.nbytes // n) for n in _DIVISORS)]
    model = build().to(place).to(memory_format=torch.channels_last)
    x = torch.randn(shape, device=place).contiguous(memory_format=torch.channels_last)
    blocks: dict[str, Block] = {"stock": nullcontext, "checkpointing": partial(checkpointed, blocks_of(model))}
    blocks |= {
        f"exact in 1/{n}": partial(wb.exact, model, memory=stock.nbytes // n if is_gpu else 1 / n) for n in _DIVISORS
    }
    measured = [_measured(model, x, block) for block in blocks.values()]
    print("```")
    env.show(env.facts() | env.about(place))
    title = f"ResNet-50{' at a quarter of its width' * (not is_gpu)}, {'x'.join(map(str, shape))}"
    print(f"\n{title}, {'float16 autocast' if is_gpu else 'float32'}, forward and backward\n")
    header = ["", f"measured on {place}", "reserved", f"projected to {card.name if card else 'a T4'}"]
    print_table(
        [header, *(_cells(*row, measured[0][0], stock) for row in zip(blocks, measured, projected, strict=True))]
    )
    print("```" if card else "```\nThis device is not one that times are projected to, so the columns do not compare.")


def _card(device: torch.device) -> Card | None:
    try:
        return card_named(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    except BadValue:
        return None


def _cells(name: str, measured: tuple[float | None, str], way: Way | None, base: float | None, stock: Way) -> list[str]:
    def beside(seconds: float | None, base: float | None) -> str:
        return "" if seconds is None else f"{1000 * seconds:,.1f} ms" + (f", {seconds / base:.2f}x" if base else "")

    return [name, beside(measured[0], base), measured[1], beside(way and way.seconds, stock.seconds)]


def _measured(model: nn.Module, x: Tensor, block: Block) -> tuple[float | None, str]:
    """The median seconds of a step and the memory that it reserves, or None and why not."""
    gc.collect()
    if x.is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(x.device)
    before, times = torch.cuda.memory_reserved(x.device) if x.is_cuda else 0, []
    try:
        for _ in range(_WARM + _TIMED if x.is_cuda else 3):
            start = time.perf_counter()
            with block():
                with torch.autocast(x.device.type, torch.float16, enabled=x.is_cuda):
                    loss = model(x).float().square().mean()
                loss.backward()
            loss.item()  # waits for the device
            times.append(time.perf_counter() - start)
            model.zero_grad()
    except (wb.WholebatchError, torch.OutOfMemoryError) as error:
        model.zero_grad()
        return None, "refused" if isinstance(error, wb.WholebatchError) else "out of memory"
    reserved = size_text(torch.cuda.max_memory_reserved(x.device) - before) if x.is_cuda else ""
    return statistics.median(times[_WARM if x.is_cuda else 1 :]), reserved
