"""One way of taking a step, measured in a process of its own: its memory is then its own, and it may run out."""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import wholebatch as wb
from wholebatch._batchnorm.models import batch_norms
from wholebatch._cli import measures, models
from wholebatch._cli.memory import PeakMemory
from wholebatch._cli.text import first_line
from wholebatch._errors import BadValue
from wholebatch._torch.trees import tensors_of

OUT_OF_MEMORY = "does not fit in memory"


class Setup(NamedTuple):
    model: str
    batch: int
    microbatch: int
    input: tuple[int, ...]
    device: str
    spill: str | None
    memory: str | None


def run(setup: Setup, method: str) -> dict[str, Any]:
    """The measurements, or a `note` on why there are none. `fatal` means that no method can do better."""
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("spawn").Process(target=_child, args=(setup, method, folder))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
            process.join()
        if process.exitcode == -getattr(signal, "SIGKILL", 9):  # how Linux reclaims memory
            return {"note": OUT_OF_MEMORY}
        if process.exitcode:
            return {"note": f"its process ended with code {process.exitcode}"}
        result: dict[str, Any] = torch.load(Path(folder, "result"))
        return result


def _child(setup: Setup, method: str, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends this process
    os.dup2(2, 1)  # what the model prints must not spoil --json
    model = None
    try:
        torch.manual_seed(0)
        model = _build(setup.model)
        result = _measure(model.to(setup.device), setup, method, folder)
    except Exception as error:
        full = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            words in str(error) for words in ("can't allocate memory", "out of memory")
        )
        note = OUT_OF_MEMORY if full else str(error) if isinstance(error, wb.WholebatchError) else first_line(error)
        result = {"note": note, "fatal": model is None}
    torch.save(result, Path(folder, "result"))


def _build(spec: str) -> nn.Module:
    model = models.build(spec)
    for module in model.modules():  # different draws would hide the difference that is being measured
        if any(word in type(module).__name__ for word in ("Drop", "StochasticDepth")) and not list(module.children()):
            module.eval()
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    return model


def _loss(result: Any, samples: Tensor, batch: int) -> Tensor:
    """The squared distance from a made-up target, which depends on the sample and not on how the batch is split."""
    outputs = [y for y in tensors_of(result) if y.requires_grad and y.dim() and len(y) % len(samples) == 0]
    if not outputs:
        raise BadValue("the model returns no tensor that has a gradient and the samples on axis 0")
    total = outputs[0].new_zeros(())
    for y in (y.reshape(len(samples), y.shape[1] if y.dim() > 1 else 1, -1) for y in outputs):
        # One value a channel: a target as large as the output would show in the memory and the time.
        target = torch.outer(samples + 1, torch.arange(1.0, y.shape[1] + 1)).square().sin().to(y)
        total = total + (y - target[..., None]).square().mean((1, 2)).sum() / batch
    return total


def _random_state(device: torch.device) -> Tensor:
    state: Tensor = (
        torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    )
    return state


def _measure(model: nn.Module, setup: Setup, method: str, folder: str) -> dict[str, Any]:
    device, dtype = torch.device(setup.device), next(model.parameters(), torch.empty(0)).dtype
    x = torch.randn(setup.batch, *setup.input, dtype=dtype)
    x = x.add_(torch.randn(setup.batch, *[1] * len(setup.input)) / 2).to(device)  # real samples differ in brightness
    if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
        with torch.no_grad(), wb.paused(model):
            model(x[:2])
    size = setup.batch if method in ("unsplit", "Exact") else setup.microbatch
    if method == "Exact" and setup.memory:
        model = wb.Exact(model, memory=setup.memory, spill=setup.spill)
    elif method == "Exact":
        model = wb.Exact(model, setup.microbatch, spill=setup.spill or (folder if device.type == "cpu" else None))
    elif method == "accumulate":
        wb.convert(model)

    def step() -> None:
        model.zero_grad()
        with wb.accumulate(model) if method == "accumulate" else nullcontext():
            for piece, samples in zip(x.split(size), torch.arange(setup.batch).split(size), strict=True):
                _loss(model(piece), samples, setup.batch).backward()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    torch.optim.SGD([torch.zeros(1)])  # it imports the compiler, which any real run has loaded by its first step
    before = _random_state(device)
    with PeakMemory(device) as peak:
        step()
    random = not torch.equal(before, _random_state(device))
    layers = {path: measures.statistics(layer) for path, layer in batch_norms(model) if layer.running_mean is not None}
    result = {"gradients": measures.gradients(model).float(), "layers": layers, "memory": peak.added, "random": random}
    result["spilled"] = wb.explain(model).spilled_bytes if method == "Exact" else 0
    start = time.perf_counter()
    step()
    return {**result, "seconds": time.perf_counter() - start}
