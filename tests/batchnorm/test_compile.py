"""`torch.compile(fullgraph=True)`, around and inside checkpointing."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import wholebatch as wb
from support.oracle import (
    close,
    network,
    pair,
    same_buffers,
    same_gradients,
    same_step,
    skewed,
    snapshot,
    step,
    unchanged,
)
from wholebatch import compat


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
ORDERS = {
    "plain": lambda model, wrap: wrap(model),
    "around": lambda model, wrap: wrap(lambda x: checkpoint(model, x, use_reentrant=False)),
    "around reentrant": lambda model, wrap: wrap(lambda x: checkpoint(model, x, use_reentrant=True)),
    "around selective": lambda model, wrap: wrap(
        lambda x: checkpoint(model, x, use_reentrant=False, context_fn=SELECTIVE)
    ),
    "inside": lambda model, wrap: partial(checkpoint, wrap(model), use_reentrant=False),
    "inside reentrant": lambda model, wrap: partial(checkpoint, wrap(model), use_reentrant=True),
}


@pytest.mark.parametrize(
    ("order", "backend"), [*((order, "aot_eager") for order in ORDERS), ("around", "inductor"), ("inside", "inductor")]
)
def test_as_in_eager_mode_with_no_recompilation(device, order, backend):
    stock = network(momentum=None)
    stock[2] = nn.Tanh()
    model, oracle = pair(stock, device=device)
    counter = CompileCounterWithBackend(backend)
    forward = ORDERS[order](model, partial(compiled, backend=counter))
    pieces = skewed([4] * 3, 3, 2, 2, device=device)
    same_step(model, oracle, pieces[0], forward)
    compilations = counter.frame_count

    wb.convert(oracle)  # for pooling, eager mode is the reference: the window tests hold that to the oracle
    for _ in range(2):
        with wb.accumulate(model), wb.accumulate(oracle):
            for x in pieces:
                close(step(forward, x)[1], step(oracle, x)[1])
        same_buffers(model, oracle)
    same_gradients(model, oracle)
    before = snapshot(model)
    with wb.paused(model):
        step(forward, x)
    assert unchanged(model, before)
    assert counter.frame_count == compilations


def test_one_compilation_serves_many_blocks():
    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(lambda block, x: block(x), counter)
    blocks, oracles = pair(nn.ModuleList(network() for _ in range(3)))
    for block, oracle, x in zip(blocks, oracles, skewed([4] * 3, 3, 2, 2), strict=True):
        same_step(block, oracle, x, partial(run, block))
    assert counter.frame_count == 1


@pytest.mark.parametrize("sync", ["off", "full"])
def test_dynamic_shapes_and_a_layer_called_twice(device, sync):
    layer = nn.BatchNorm2d(3)
    model, oracle = pair(nn.Sequential(layer, nn.Tanh(), layer), torch.float32, device, sync=sync)
    counter = CompileCounterWithBackend("aot_eager")
    forward = compiled(model, counter, dynamic=True)
    compilations = set()
    for x in skewed([4, 7, 5], 3, 2, 2, dtype=torch.float32, device=device):
        same_step(model, oracle, x, forward)
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


def test_timm_and_eval_mode():
    BatchNormAct2d = pytest.importorskip("timm.layers").BatchNormAct2d
    model, oracle = pair(BatchNormAct2d(3))
    forward, x = compiled(model), torch.randn(4, 3, 2, 2).double()
    same_step(model, oracle, x, forward)
    same_step(model.eval(), oracle.eval(), x, forward)


def test_deferred_chunks_do_not_recompile():
    layer, oracle = compat.DeferredBatchNorm(3, chunks=3).double(), nn.BatchNorm1d(3).double()
    counter = CompileCounterWithBackend("aot_eager")
    forward, pieces = compiled(layer, counter), skewed([4] * 3, 3)
    for x in pieces:
        forward(x)
    oracle(torch.cat(pieces))
    same_buffers(layer, oracle)
    assert counter.frame_count == 1


def test_pausing_a_compiled_stock_model():
    layer, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    forward = compiled(layer)
    with wb.paused(layer):
        forward(x)
    forward(x)
    with wb.paused(layer):
        forward(x)
    assert layer.num_batches_tracked == 1
