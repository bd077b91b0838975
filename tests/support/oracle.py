"""The oracle is stock BatchNorm, in float64, on the unsplit batch. These helpers build it and compare with it."""

import copy
from collections import Counter
from contextlib import contextmanager

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import wholebatch as wb
from support.twins import microbatches

# Relative to the largest expected value. Fixed per dtype: a few roundings of the result.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
STOCK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def skewed(sizes, *shape, dtype=torch.float64, device="cpu"):
    """Pieces of a batch, each with a mean and scale of its own."""
    return [(torch.randn(n, *shape) * (1 + i % 3) + 2 * (i % 5) - 1).to(device, dtype) for i, n in enumerate(sizes)]


def randomised(model):
    """`model` with its BatchNorm parameters and buffers moved off their forgiving initial values."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
    return model


def network(**options):
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4, **options),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 5, 1, bias=False),
        nn.BatchNorm2d(5, **options),
    )


def pair(model, dtype=torch.float64, device="cpu", **options):
    """A converted model, and its oracle."""
    model = randomised(model).to(device, dtype)
    oracle = copy.deepcopy(model).double()
    return wb.convert(model, **options), oracle


def close(actual, expected, dtype=None, scale=1.0):
    """Within the tolerance of `dtype`, which by default is that of `actual`."""
    assert actual.shape == expected.shape
    if not expected.is_floating_point():
        assert torch.equal(actual.cpu(), expected.cpu())
    elif expected.numel():
        bound = TOLERANCE[dtype or actual.dtype] * max(expected.abs().max().item(), scale)
        assert (actual.double().cpu() - expected.double().cpu()).abs().max().item() <= bound


def same_buffers(model, oracle, dtype=None):
    ours, theirs = list(model.buffers()), list(oracle.buffers())
    for actual, expected in zip(ours, theirs, strict=True):
        close(actual, expected, dtype)


def same_gradients(model, oracle, dtype=None):
    largest = max([p.grad.abs().max().item() for p in oracle.parameters() if p.grad is not None], default=1.0)
    for actual, expected in zip(model.parameters(), oracle.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            close(actual.grad, expected.grad, dtype, scale=largest)


def loss(y):
    """A loss that BatchNorm does not cancel, as it would a plain sum."""
    return (y.double() + 0.5).sin().sum()


def step(forward, x):
    """Forward and backward. Returns the output and the input's gradient."""
    x = x.detach().clone().requires_grad_()
    y = forward(x)
    loss(y).backward()
    return y.detach(), x.grad


def same_step(model, oracle, x, forward=None, dtype=None):
    """Compares outputs, every gradient and every buffer."""
    forward = model if forward is None else forward
    with microbatches() as parts:
        found = step(forward, x)
    if type(forward) is wb.Exact and forward.microbatch is not None:
        assert parts or len(x) <= forward.microbatch, "nothing was split"
    for actual, expected in zip(found, step(oracle, x.double()), strict=True):
        close(actual, expected, dtype)
    same_gradients(model, oracle, dtype)
    same_buffers(model, oracle, dtype)


@contextmanager
def unrecorded(oracle):
    """Its stock layers leave their buffers alone, by stock's own switch."""
    layers = [layer for layer in oracle.modules() if getattr(layer, "track_running_stats", False)]
    for layer in layers:
        layer.track_running_stats = False
    yield
    for layer in layers:
        layer.track_running_stats = True


def snapshot(model):
    return [buffer.clone() for buffer in model.buffers()]


def unchanged(model, before):
    return all(torch.equal(a, b) for a, b in zip(model.buffers(), before, strict=True))


def updates(model):
    return [int(buffer) for key, buffer in model.named_buffers() if key.endswith("num_batches_tracked")]


READS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"}
VIEWS = {"select", "view", "unbind", "slice", "split_with_sizes", "detach", "transpose", "t", "narrow", "alias", "to"}
VIEWS |= {"resolve_conj", "resolve_neg", "promote_types"}


def operators(run):
    """Counts the ATen operators that `run` calls, inside our own operators too, leaving out views."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        run()
    found = Counter()
    for event in recording.events():
        parent = event.cpu_parent
        while parent is not None and not parent.name.startswith("aten::"):
            parent = parent.cpu_parent
        copies = any(child.name == "aten::_to_copy" for child in event.cpu_children)
        if event.name.startswith("aten::") and parent is None and (event.name[6:] not in VIEWS or copies):
            found[event.name[6:]] += 1
    return found
