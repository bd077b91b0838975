"""Each feature as a user would call it, beside the stock code that it must agree with."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from wholebatch._cli.check.results import Forward, Result, attempted, compared, full_precision, oracle, outcome, skipped
from wholebatch._cli.networks import Sequences, Tokens, randomised, resnet
from wholebatch._cli.text import first_line
from wholebatch._exact.run.offload.lanes import lanes_of
from wholebatch._kernels import backends
from wholebatch._kernels.channels import widest
from wholebatch._torch.internals import multiply_in_place


def _plain(model: nn.Module, x: Tensor) -> Any:
    return model(x)


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    ours: Forward
    stock: Forward = _plain
    dtype: torch.dtype = torch.float32  # of the activations
    autocast: bool = False
    channels_last: bool = False


def _converted(model: nn.Module, x: Tensor) -> Any:
    return wb.convert(model)(x)


def _by_default(model: nn.Module, x: Tensor) -> Any:
    """A small input on a GPU then takes a path of its own."""
    with backends.kept():
        wb.set_backend("auto")
        return wb.convert(model)(x)


def _accumulated(model: nn.Module, x: Tensor) -> Tensor:
    with wb.accumulate(wb.convert(model)):
        return torch.cat([model(piece) for piece in x.split(3)])


def _in_pieces(layer: Any, x: Tensor) -> Tensor:
    layer(x.detach())
    return torch.cat([F.batch_norm(piece, None, None, layer.weight, layer.bias, True) for piece in x.split(3)])


def _masked(model: nn.Module, x: Tensor) -> Any:
    with wb.masked(wb.convert(model), (torch.arange(x.shape[2], device=x.device) < 9).expand(len(x), -1)):
        return model(x)


def _paused(model: nn.Module, x: Tensor) -> Any:
    with wb.paused(wb.convert(model)):
        model(x + 1)
    return model(x)


def _recalibrated(model: nn.Module, x: Tensor) -> Any:
    model = wb.recalibrate(wb.convert(model), x.detach().split(3), progress=False)
    return model.eval()(x)


def _from_scratch(layer: Any, x: Tensor) -> Any:
    F.batch_norm(x.detach(), layer.running_mean, layer.running_var, training=True, momentum=1.0)
    return layer.eval()(x)


def _eval_then_train(model: nn.Module, x: Tensor) -> Any:
    return model.eval()(x) + model.train()(x)


def _exact(model: nn.Module, x: Tensor, *args: Any, **options: Any) -> Any:
    with wb.exact(model, *args, **options):
        return model(x)


def _no_gradients(forward: Forward) -> Forward:
    return lambda model, x: torch.no_grad()(forward)(model, x).requires_grad_()


def _on_a_side_stream(model: nn.Module, x: Tensor) -> Any:
    if not x.is_cuda or lanes_of(x.device)[0].stream is None:
        return _no_gradients(functools.partial(_exact, microbatch=3))(model, x)
    stream, current = torch.cuda.Stream(x.device), torch.cuda.current_stream(x.device)
    stream.wait_stream(current)
    with wb.exact(model, 3), torch.cuda.stream(stream), torch.no_grad():
        y = model(x)
    current.wait_stream(stream)
    return y.requires_grad_()


def _changing_weights(model: nn.Module, x: Tensor, forward: Forward = _plain) -> Tensor:
    """Backward recomputes the first layer, which must then have its weights as they were."""
    y = forward(model, x)
    multiply_in_place([next(model.parameters()).data], 2)  # as an optimizer would write
    return y


def _cases(folder: str) -> Iterator[Case]:
    layer, images = functools.partial(nn.BatchNorm2d, 37), (8, 37, 9, 11)
    network, pictures = functools.partial(resnet, 8, (1, 1), 10), (8, 3, 32, 32)
    split = functools.partial(_exact, microbatch=3)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for last in (False, True):
            title = str(dtype).removeprefix("torch.") + ", channels last" * last
            yield Case(f"layer, {title}", layer, images, _converted, dtype=dtype, channels_last=last)
            wide = functools.partial(nn.BatchNorm2d, 64)
            yield Case(f"large layer, {title}", wide, (16, 64, 28, 28), _converted, dtype=dtype, channels_last=last)
            mixed = functools.partial(Case, dtype=dtype, autocast=dtype is not torch.float32, channels_last=last)
            yield mixed(f"exact, {title}", functools.partial(network, smooth=True), pictures, split)
            yield mixed(f"exact, no gradients, {title}", network, pictures, _no_gradients(split), _no_gradients(_plain))
    yield Case("exact, a fused ReLU", network, pictures, split)
    yield Case("layer, default back end", functools.partial(nn.BatchNorm2d, 36), (8, 36, 9, 11), _by_default)
    yield Case("layer, float64", layer, images, _converted, dtype=torch.float64)
    yield Case("exact, float64", network, pictures, split, dtype=torch.float64)
    yield Case("accumulate", layer, images, _accumulated, _in_pieces)
    yield Case("masked", lambda: nn.BatchNorm1d(5), (8, 5, 12), _masked, lambda m, x: F.pad(m(x[..., :9]), (0, 3)))
    yield Case("paused", network, pictures, _paused)
    yield Case("recalibrate", layer, images, _recalibrated, _from_scratch)
    yield Case("eval, then training", layer, images, lambda m, x: _eval_then_train(wb.convert(m), x), _eval_then_train)
    for reentrant in (False, True):
        replayed = functools.partial(_checkpointed, reentrant=reentrant)
        yield Case("checkpoint" + ", reentrant" * reentrant, network, pictures, replayed)
    yield Case("exact, converted layers", network, pictures, lambda m, x: split(wb.convert(m), x))
    yield Case("exact, a checkpoint inside", network, pictures, _around_a_checkpoint)
    yield Case("exact, memory='auto'", network, pictures, _exact)
    yield Case("exact, memory=0.5", network, (32, 3, 32, 32), functools.partial(_exact, memory=0.5))
    yield Case("exact, spilling to a directory", network, pictures, functools.partial(split, spill=folder))
    yield Case("exact, a side stream", network, pictures, _on_a_side_stream, _no_gradients(_plain))
    changing = functools.partial(_changing_weights, forward=functools.partial(_exact, memory=0.5))
    yield Case("exact, weights that change", network, (32, 3, 32, 32), changing, _changing_weights)
    yield Case("Exact, micro-batches of 1", network, pictures, lambda m, x: wb.Exact(m, 1)(x))
    for kind in ("attention", "GRU", "LSTM", "grid_sample"):
        yield Case(f"exact, {kind} and RMSNorm", functools.partial(Sequences, kind), (8, 12, 32), split)
    yield Case("exact, tokens", Tokens, (4, 2, 32), split)
    yield Case("exact, tokens, bfloat16", Tokens, (4, 2, 32), split, dtype=torch.bfloat16, autocast=True)
    attention = functools.partial(Sequences, "attention")
    yield Case("exact, attention, bfloat16", attention, (8, 12, 32), split, dtype=torch.bfloat16, autocast=True)


def _checkpointed(model: nn.Module, x: Tensor, reentrant: bool) -> Any:
    return checkpoint(wb.convert(model), x, use_reentrant=reentrant)


def _around_a_checkpoint(model: nn.Module, x: Tensor) -> Any:
    with wb.exact(model, 3):
        return checkpoint(wb.convert(model), x, use_reentrant=False)


def samples(shape: tuple[int, ...]) -> Tensor:
    """Each has a mean and a scale of its own, so that no part of the batch resembles the whole."""
    each = (shape[0], *[1] * (len(shape) - 1))
    return torch.randn(shape) * (1 + torch.rand(each)) + torch.randn(each)


def _run(case: Case, device: torch.device, backend: str) -> Iterator[Result]:
    torch.manual_seed(0)
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    model, x = randomised(case.build()), samples(case.shape).contiguous(memory_format=layout)
    model, x = model.double() if case.dtype is torch.float64 else model, x if case.autocast else x.to(case.dtype)
    if case.dtype is torch.float64 and widest(device) is not torch.float64:
        yield skipped(case.name, backend, f"{device} has no float64")
        return

    def on_device(forward: Forward) -> dict[str, Tensor]:
        cast = torch.autocast(device.type, case.dtype)(forward) if case.autocast else forward
        with full_precision():
            return outcome(model.to(device), x.to(device), cast)

    try:
        stock = on_device(case.stock)
    except Exception as error:
        yield skipped(case.name, backend, f"stock PyTorch cannot do it here: {first_line(error)}")
        return
    yield compared(case.name, backend, case.dtype, on_device(case.ours), stock, oracle(model, x, case.stock))


def _dropout(device: torch.device, backend: str) -> Iterator[Result]:
    """The output shows what was drawn. Backward recomputes the draw, and must get the same."""
    torch.manual_seed(0)
    model = randomised(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Identity())).to(device)
    x = samples((8, 64)).to(device)
    ours = outcome(model, x, functools.partial(_exact, microbatch=3))
    kept = ours["output"].view(x.shape) != 0

    def replayed(model: Any, x: Tensor) -> Any:
        return model[:2](x) * kept.to(x.device) * 2

    name = "exact, dropout"
    if not 0.35 < kept.double().mean() < 0.65 or torch.equal(kept[:3], kept[3:6]):
        yield Result("FAILED", name, backend, note="the draws are not random")
    else:
        yield compared(name, backend, torch.float32, ours, outcome(model, x, replayed), oracle(model, x, replayed))


def results(device: torch.device, backend: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for case in _cases(folder):
            yield from attempted(case.name, backend, functools.partial(_run, case, device, backend))
    yield from attempted("exact, dropout", backend, lambda: _dropout(device, backend))
