"""Checkpointing a synchronised model."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from batchnorm.test_as_stock import Ignored
from batchnorm.test_checkpointing import KINDS, plain_network
from distributed.test_ranks import check_step, collectives
from support.oracle import close, loss, network, pair, same_gradients, skewed, step
from support.pool import on_ranks, sum_gradients
from wholebatch._distributed import ranks


@pytest.mark.parametrize("split", [False, True])
@on_ranks(2)
def test_a_recomputation_sends_nothing(rank, split):
    for kind, wrap in KINDS.items():
        model, oracle = pair(plain_network(), sync="full")
        forward, pieces = wrap(model), skewed([5, 3], 3, 2, 2)
        with wb.exact(model, 2) if split else nullcontext():
            check_step(model, oracle, pieces, rank, forward)
            assert len(collectives(partial(step, forward, pieces[rank]))) == 2 * (3 if kind == "by hand" else 2), kind


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@on_ranks(2)
def test_one_layer_many_times_in_nested_checkpoints_and_two_backward_passes(rank, outer, inner):
    def thrice(layer, x, around=lambda f, x: f(x)):
        return layer(around(lambda x: layer(layer(x).sin()).exp(), x) + x).tanh()

    def twice_backward(y):
        loss(y).backward(retain_graph=True), loss(y).backward()

    (layer, oracle), pieces = pair(nn.BatchNorm1d(3), sync="full"), skewed([5, 3], 3)
    x, whole = pieces[rank].clone().requires_grad_(), torch.cat(pieces).requires_grad_()
    inside = partial(thrice, layer, around=partial(checkpoint, use_reentrant=inner))
    sent = collectives(lambda: twice_backward(checkpoint(inside, x, use_reentrant=outer)))
    twice_backward(thrice(oracle, whole))
    close(x.grad, whole.grad.split([5, 3])[rank])
    assert len(sent) == 3 + 2 * 3


@on_ranks(2)
def test_a_function_that_normalises_something_else_in_backward(rank):
    class Other(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return layer(x)

        @staticmethod
        def backward(ctx, gradient):
            return ctx.layer(gradient), None

    (layer, oracle), pieces = pair(nn.BatchNorm1d(3), sync="full"), skewed([5, 3], 3)
    found = step(lambda x: Other.apply(x, layer), pieces[rank])[1]
    close(found, step(lambda x: Other.apply(x, oracle), torch.cat(pieces))[1].split([5, 3])[rank])


@on_ranks(2)
def test_profiling_a_checkpoints_backward_never_hangs(rank):
    """It once did within a few dozen repeats, when a rank polled the work with the GIL held."""
    model, x = wb.convert(network(), sync="full"), torch.randn(3, 3, 2, 2)
    with mock.patch.object(dist.Work, "is_completed", side_effect=AssertionError), torch.profiler.profile():
        for _ in range(300):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
                step(partial(checkpoint, model, use_reentrant=False), x)
    assert model[1].num_batches_tracked == 300


@pytest.mark.parametrize("ignoring", [(0,), (0, 1)], ids=str)
@on_ranks(2)
def test_an_output_that_a_ranks_loss_ignores(rank, ignoring):
    (model, oracle), pieces = pair(network(), sync="full"), skewed([5, 3], 3, 2, 2)
    y = model(pieces[rank])
    loss(Ignored.apply(torch.zeros_like(y, requires_grad=True), y) if rank in ignoring else y).backward()
    if len(ignoring) == 2:
        assert all(parameter.grad is None for parameter in model.parameters())
    else:
        loss(oracle(torch.cat(pieces))[5:]).backward()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        sum_gradients(model)
        same_gradients(model, oracle)


@on_ranks(2)
def test_a_device_that_the_group_cannot_carry_is_named_and_spoils_nothing(rank):
    group = dist.new_group(backend="cpu:gloo")
    with pytest.raises(wb.WholebatchError, match=r"input on meta, .* no back end for that device, only cpu:gloo"):
        ranks.merge_across(group, torch.empty(3, 4, device="meta"), ("layer 'a'",))
    model, oracle = pair(network(), sync="full", group=group)
    check_step(model, oracle, skewed([5, 3], 3, 2, 2), rank)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("difference", ["spectral norm", "a call left out", None])
@on_ranks(2)
def test_a_recomputation_that_differs_gathers_again(rank, device, difference, reentrant):
    def forward(model, x):
        cache = []

        def inside(x):
            if not cache:
                cache.append(torch.no_grad()(model)(x.detach() ** 2 + 3) if difference == "a call left out" else 1)
            return model(x).sin() * cache[0]

        return checkpoint(inside, x, use_reentrant=reentrant)

    first = nn.utils.spectral_norm(nn.Linear(3, 3)) if difference == "spectral norm" else nn.Linear(3, 3)
    model, oracle = pair(nn.Sequential(first, nn.BatchNorm1d(3)), device=device, sync="full")
    for _ in range(3):
        pieces = skewed([5, 3], 3, device=device)
        expected = step(partial(forward, oracle), torch.cat(pieces))[1].split([5, 3])[rank]
        close(step(partial(forward, model), pieces[rank])[1], expected)
    assert len(collectives(partial(step, partial(forward, model), pieces[rank]))) == {None: 2, "spectral norm": 3}.get(
        difference, 4
    )
