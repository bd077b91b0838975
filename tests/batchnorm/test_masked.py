"""`masked`. The oracle is stock BatchNorm on the real positions alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from fairscale.nn import Pipe
from torch import nn
from torchgpipe import GPipe

import wholebatch as wb
from batchnorm.test_checkpointing import KINDS, non_reentrant, reentrant
from batchnorm.test_compile import compiled
from support.oracle import (
    READS,
    close,
    loss,
    operators,
    pair,
    same_buffers,
    same_gradients,
    skewed,
    snapshot,
    step,
    unchanged,
)
from support.pool import on_ranks, sum_gradients


def stack(**options):
    norm = partial(nn.BatchNorm1d, 3, **options)
    return nn.Sequential(nn.Identity(), norm(), nn.Tanh(), nn.Conv1d(3, 3, 1), norm())


def padded(lengths, dtype=torch.float64, device="cpu"):
    """Sequences with NaN in their padding, and their mask."""
    x = torch.cat(skewed([1] * len(lengths), 3, 6, dtype=dtype, device=device))
    mask = (torch.arange(6) < torch.tensor(lengths)[:, None]).to(device)
    return x.masked_fill(~mask[:, None], torch.nan), mask


def real(x, mask):
    return x.transpose(1, 2)[mask].T[None]


def check(found, oracle, x, mask):
    for actual, expected in zip(found, step(oracle, real(x, mask).double()), strict=True):
        close(real(actual, mask), expected)
        assert not real(actual, ~mask).any()


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_padding_stays_out(place, dtype, options):
    model, oracle = pair(stack(**options), dtype, place)
    for training in (True, True, False):
        x, mask = padded([6, 2, 0, 3], dtype, place)
        with wb.masked(model.train(training), mask):
            check(step(model, x), oracle.train(training), x, mask)
        same_gradients(model, oracle)
        same_buffers(model, oracle)


def test_images_rows_16_bits_and_a_large_mean(place):
    for shape, dtype, mean in [
        ((9, 3), torch.float32, 0),
        ((4, 3, 30, 30), torch.float32, 1e4),
        ((4, 3, 30, 30), torch.float16, 300),
    ]:
        layer = (wb.BatchNorm1d if len(shape) == 2 else wb.BatchNorm2d)(3, momentum=1.0).to(place)
        x = (torch.randn(shape, device=place) + mean).to(dtype)
        mask = torch.rand_like(x[:, 0]) < 0.6
        with wb.masked(layer, mask):
            assert layer(x).dtype == dtype
        close(layer.running_var, x.double().movedim(1, -1)[mask].var(0))


def test_second_derivatives(device):
    def penalty(model, x):
        return torch.autograd.grad(loss(model(x)), x, create_graph=True)[0].square()

    model, oracle = pair(stack(), device=device)
    x, mask = padded([6, 2, 3], device=device)
    with wb.masked(model, mask):
        check(step(partial(penalty, model), x), partial(penalty, oracle), x, mask)


def test_a_window_a_function_and_nesting():
    model, oracle = pair(nn.ModuleDict({"frames": nn.BatchNorm1d(3), "pooled": nn.BatchNorm1d(3)}))
    pieces, rows = [padded([6, 1]), padded([0, 0]), padded([2, 3, 4])], skewed([2, 3, 2], 3)
    with wb.accumulate(model), wb.masked(model, torch.ones(1, dtype=torch.bool)):
        for (x, mask), row in zip(pieces, rows, strict=True):
            with wb.masked(model, lambda path, x, mask=mask: mask if path == "frames" else None):
                model["frames"](x), model["pooled"](row)
    oracle["frames"](torch.cat([real(*piece) for piece in pieces], 2)), oracle["pooled"](torch.cat(rows))
    same_buffers(model, oracle)


def in_pipeline(engine):
    return lambda model: engine(model, balance=[3, 2], devices=["cpu"] * 2, chunks=1, checkpoint="always")


REPLAYS = {**KINDS, "GPipe": in_pipeline(GPipe), "Pipe": in_pipeline(Pipe)}
del REPLAYS["selective, saving everything"]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", REPLAYS)
def test_each_replay_uses_its_own_first_passs_mask(kind):
    model, oracle = pair(stack())
    forward = REPLAYS[kind](model)
    pieces = [padded(lengths) for lengths in ([6, 6], [6, 2], [6, 6], [1, 4])]
    outputs = []
    for x, mask in pieces:
        with nullcontext() if mask.all() else wb.masked(model, mask):
            outputs.append(forward(x.requires_grad_()))
    with wb.masked(model, ~pieces[1][1]):
        sum(map(loss, outputs)).backward()
    for (x, mask), y in zip(pieces, outputs, strict=True):
        check((y.detach(), x.grad), oracle, x.detach(), mask)
    same_gradients(model, oracle)
    same_buffers(model, oracle)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", [reentrant, non_reentrant])
@pytest.mark.parametrize("inner", [reentrant, non_reentrant, lambda function, x: function(x)])
def test_blocks_inside_and_outside_checkpoints(outer, inner):
    model, eager = pair(stack())
    x, first, second = torch.randn(2, 3, 6).double(), padded([6, 2])[1], padded([3, 5])[1]

    def run(model, outer, inner, x):
        def body(x):
            with wb.masked(model, second):
                x = inner(model, x)
            return model(x)

        with wb.masked(model, first):
            return outer(body, x)

    plainly = [lambda function, x: function(x)] * 2
    close(step(partial(run, model, outer, inner), x)[1], step(partial(run, wb.convert(eager), *plainly), x)[1])
    same_buffers(model, eager)


class WithoutContext(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.inputs = inputs

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.inputs[0](ctx.inputs[1]), ctx.inputs[1], dy)


def test_a_replay_that_cannot_have_its_mask_raises():
    torch.compiler.reset()
    model, _ = pair(stack())
    for forward, spoil in [
        (partial(WithoutContext.apply, model), False),
        (partial(reentrant, model), True),
        (partial(reentrant, compiled(model)), False),
    ]:
        x, mask = padded([6, 2])
        with wb.masked(model, mask):
            y = forward(x.requires_grad_())
        if spoil:
            mask.fill_(True)
        with pytest.raises(wb.WholebatchError, match=r"layer '1'.*first pass's mask"):
            loss(y).backward()


@pytest.mark.parametrize("around", [True, False])
def test_compiled(around):
    torch.compiler.reset()
    model, oracle = pair(stack())
    forward = compiled(lambda x: non_reentrant(model, x)) if around else partial(non_reentrant, compiled(model))
    for stance, lengths in [("default", [6, 2]), ("fail_on_recompile", [3, 4])]:
        x, mask = padded(lengths)
        with wb.masked(model, mask), torch.compiler.set_stance(stance):
            check(step(forward, x), oracle, x, mask)
    same_buffers(model, oracle)


@on_ranks(3)
def test_across_ranks(rank, device):
    model, oracle = pair(stack(), device=device, sync="full")
    x, mask = padded([6, 2, 0, 0, 1, 0], device=device)
    mine = slice(2 * rank, 2 * rank + 2)
    with wb.masked(model, mask[mine]):
        y = non_reentrant(model, x[mine])
    loss(y).backward()
    expected, _ = step(oracle, real(x, mask))
    close(real(y, mask[mine]), expected.split([8, 0, 1], 2)[rank])
    sum_gradients(model)
    same_gradients(model, oracle)
    same_buffers(model, oracle)


def test_nothing_is_read_back():
    wb.set_backend("portable")
    model, _ = pair(stack(momentum=None))
    x, mask = padded([6, 2])
    with wb.masked(model, mask):
        assert not READS & operators(partial(step, model, x)).keys()


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (torch.ones(2, 5, dtype=torch.bool), r"layer '1'.*\(2, 3, 6\).*\(2, 6\).*\(2, 5\)"),
        (lambda path, x: torch.ones(2, 6), "layer '1'.*float32"),
        (torch.ones(2, 6), "bool tensor"),
        (None, "bool tensor"),
        (torch.arange(12).view(2, 6) == 3, "layer '1' saw 1 value per channel outside the padding"),
    ],
)
def test_a_bad_mask(mask, words):
    model = wb.convert(stack())
    before = snapshot(model)
    with pytest.raises(ValueError, match=words), wb.masked(model, mask):
        model(torch.randn(2, 3, 6))
    assert unchanged(model, before)


def test_stock_layers_are_refused():
    _, mask = padded([6, 2], torch.float32)
    with pytest.raises(wb.WholebatchError, match="layer '1' is not converted"), wb.masked(stack(), mask):
        pass


@pytest.mark.parametrize("microbatch", [1, 2])
def test_under_exact(device, microbatch):
    (model, oracle), (x, mask) = pair(nn.BatchNorm1d(3), device=device), padded([6, 2, 4], torch.float64)
    x, mask = x.to(device), mask.to(device)
    with wb.masked(model, mask):
        y, dx = step(wb.Exact(model, microbatch), x)
    for actual, expected in zip((y, dx), step(oracle, x.transpose(1, 2)[mask]), strict=True):
        close(actual.transpose(1, 2)[mask], expected)
        assert not actual.transpose(1, 2)[~mask].any()
    same_gradients(model, oracle)
    same_buffers(model, oracle)


def rows_left(layer):
    return int(layer(torch.ones(6, 4)).any(1).sum())


def test_each_thread_has_its_own_mask_and_none_outlives_its_block():
    layer, both = wb.BatchNorm1d(4).eval(), threading.Barrier(2, timeout=30)

    def other():
        with wb.masked(layer, torch.arange(6) < 4):
            both.wait(), both.wait()  # the first thread's block ends meanwhile
            return rows_left(layer)

    with ThreadPoolExecutor(2) as threads:
        with wb.masked(layer, torch.arange(6) < 2):
            second = threads.submit(other)
            both.wait()
            assert (rows_left(layer), threads.submit(rows_left, layer).result()) == (2, 2)
        assert rows_left(layer) == 6
        both.wait()
        assert (second.result(), rows_left(layer)) == (4, 6)


def test_a_thread_that_works_for_the_models_call_shares_its_mask():
    class Pipeline(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as worker:
                assert worker.submit(self.alone, x).result().all()  # another call of the model, by another method
                return worker.submit(self[0], x).result()

        def alone(self, x):
            return self[0](x)

    with wb.masked(model := Pipeline(wb.BatchNorm1d(4)).eval(), torch.arange(6) < 2):
        assert rows_left(model) == 2
