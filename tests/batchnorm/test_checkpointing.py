"""One update per real forward, and the right gradients, under every kind of checkpointing."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import wholebatch as wb
from support.oracle import loss, network, pair, same_buffers, same_gradients, same_step, skewed, step, updates

reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


def fairscale_wrapper(module):
    return pytest.importorskip("fairscale.nn.checkpoint").checkpoint_wrapper(module)


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(dy)
        return None, x.grad


def selective(saves):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(str(op)) else CheckpointPolicy.PREFER_RECOMPUTE

    return lambda model: partial(non_reentrant, model, context_fn=partial(create_selective_checkpoint_contexts, policy))


def nested(outer, inner):
    return lambda model: partial(outer, lambda x: model[3:](inner(model[:3], x)))


KINDS = {
    "reentrant": lambda model: partial(reentrant, model),
    "non-reentrant": lambda model: partial(non_reentrant, model),
    "no early stop": lambda model: partial(non_reentrant, model, early_stop=False),
    "nested": nested(non_reentrant, non_reentrant),
    "nested reentrant": nested(reentrant, reentrant),
    "nested mixed": nested(reentrant, non_reentrant),
    "selective, saving convolutions": selective(lambda op: "convolution" in op),
    "selective, saving BatchNorm": selective(lambda op: "batch_norm" in op or "wholebatch" in op),
    "selective, saving everything": selective(lambda op: True),
    "checkpoint_wrapper": checkpoint_wrapper,
    "fairscale": fairscale_wrapper,
    "timm": lambda model: partial(pytest.importorskip("timm.models").checkpoint_seq, model, every=2),
    "by hand": lambda model: partial(ByHand.apply, model),
}


def plain_network():
    model = network()
    model[2] = nn.Tanh()  # an in-place activation cannot begin a checkpoint, nor write to what one has cached
    return model


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_as_without_checkpointing(place, dtype, kind):
    model, oracle = pair(plain_network(), dtype, place)
    forward = KINDS[kind](model)
    for x in skewed([3, 4], 3, 4, 5, dtype=dtype, device=place):
        same_step(model, oracle, x, forward)


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "nested", "checkpoint_wrapper", "timm", "by hand"])
def test_stock_updates_too_often(kind):
    model = plain_network()
    step(KINDS[kind](model), torch.randn(3, 3, 2, 2))
    assert max(updates(model)) > 1


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "fairscale"])
def test_each_update_is_made_in_the_first_pass(device, kind):
    model, oracle = pair(plain_network(), device=device)
    forward = KINDS[kind](model)
    pieces = [x.requires_grad_() for x in skewed([3, 4], 3, 2, 2, device=device)]
    ours, theirs = sum(loss(forward(x)) for x in pieces), sum(loss(oracle(x)) for x in pieces)
    same_buffers(model, oracle)
    ours.backward()
    theirs.backward()
    same_buffers(model, oracle)
    same_gradients(model, oracle)


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("target", [lambda m: [m], lambda m: [m[1]], lambda m: [m[1], m]], ids=["model", "bn", "both"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_fairscale_before_or_after_convert(wrap_first, target):
    model = plain_network().double()
    oracle = copy.deepcopy(model)
    if not wrap_first:
        wb.convert(model)
    for part in target(model):
        fairscale_wrapper(part)
    wb.convert(model)
    x = torch.randn(3, 3, 2, 2).double()
    same_step(model, oracle, x)
    with torch.no_grad():
        model(x + 1), oracle(x + 1)
    same_buffers(model, oracle)


@pytest.mark.parametrize(("first", "second"), [(fairscale_wrapper, wb.convert), (wb.convert, fairscale_wrapper)])
def test_revert_gives_fairscale_its_patch_back(first, second):
    layer = wb.revert(second(first(nn.Sequential(nn.BatchNorm1d(3)))))
    step(layer, torch.randn(4, 3))
    assert updates(layer) == [1]


def test_a_second_backward_and_a_peek_at_saved_tensors_are_replays():
    model = wb.convert(plain_network())
    y = non_reentrant(lambda x: model(x).sin(), torch.randn(3, 3, 2, 2))
    assert y.grad_fn._saved_self.shape == y.shape
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert updates(model) == [1, 1]


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_replay_after_the_window_or_the_pause_has_ended(kind):
    model = wb.convert(plain_network())
    forward, x = KINDS[kind](model), torch.randn(3, 3, 2, 2, requires_grad=True)
    with wb.accumulate(model):
        y = forward(x) + forward(x)
    with wb.paused(model):
        y = y + forward(x)
    loss(y).backward()
    assert updates(model) == [1, 1]


def test_an_exception_in_a_checkpoint_leaves_no_trace():
    model, oracle = pair(plain_network())
    fairscale_wrapper(model)
    x = torch.randn(3, 3, 2, 2).double()
    with pytest.raises(ValueError, match="1 value per channel"):
        step(model, x[:1, :, :1, :1])
    same_step(model, oracle, x)
