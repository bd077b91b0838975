"""What `Exact` cannot reproduce gets an error that names the place, and changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from exact.test_steps import Net, batch, between, check, residual, twins
from support.oracle import loss, snapshot, unchanged


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class OwnKernel(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.log = function, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, y):
        return self.function(self, y)


def caught(m, y):
    try:
        return y * y.sum().item()
    except RuntimeError:
        return y


def unseen_write(m, y):
    y = y * 1
    y.data.clamp_(min=0)
    return y


def assigns_data(m, y):
    y.data = y.data.round()
    return y


def hooks_a_tensor(m, y):
    y.register_hook(lambda gradient: -gradient)
    return y


MIXES = "mixes samples"
REFUSED = {
    "centring": (lambda m, y: y - y.mean(0), MIXES),
    "a global maximum": (lambda m, y: y / y.max(), MIXES),
    "mixing only where the data is large": (lambda m, y: torch.where(y > 1e6, y.flip(0), y), MIXES),
    "the batch's diagonal": (lambda m, y: y.diagonal(), MIXES),
    "roll": (lambda m, y: y.roll(1), MIXES),
    "softmax": (lambda m, y: y.softmax(0), MIXES),
    "cumsum": (lambda m, y: y.cumsum(-4), MIXES),
    "similarities": (lambda m, y: y.flatten(1) @ y.flatten(1).T, MIXES),
    "a covariance": (lambda m, y: y.flatten(1).T @ y.flatten(1), MIXES),
    "a transposed sum": (lambda m, y: y + y.transpose(0, 1), MIXES),
    "an outer difference": (lambda m, y: y[:, None] - y[None], MIXES),
    "a reshape across samples": (lambda m, y: y.view(2, 2, -1).sum(1), MIXES),
    "a reshape that looks like a transpose": (lambda m, y: y.view(2, -1), MIXES),
    "the first sample": (lambda m, y: y - y[0], MIXES),
    "neighbours": (lambda m, y: y[1:] - y[:-1], MIXES),
    "a shuffle": (lambda m, y: y[torch.randperm(4)], MIXES),
    "a reversed index": (lambda m, y: y[torch.arange(3, -1, -1)], MIXES),
    "padding the batch": (lambda m, y: F.pad(y, [0] * 7 + [4]), MIXES),
    "samples as channels": (lambda m, y: F.conv2d(y.transpose(0, 1), y.new_ones(4, 4, 1, 1)), MIXES),
    "samples as filters": (lambda m, y: F.conv2d(y, y), MIXES),
    "pooling over samples": (lambda m, y: F.avg_pool2d(y.permute(1, 2, 3, 0), 2), MIXES),
    "attention over samples": (lambda m, y: F.scaled_dot_product_attention(*[y.transpose(0, 2)] * 3), MIXES),
    "LayerNorm over samples": (lambda m, y: F.layer_norm(y, y.shape), MIXES),
    "functional BatchNorm": (lambda m, y: F.batch_norm(y, None, None, training=True), MIXES),
    "an unknown operator": (lambda m, y: y.as_strided((4, 4), (1, 1)), "no rule"),
    "control flow": (lambda m, y: y if y.sum() > 0 else -y, "depends on the data"),
    "control flow that is caught": (caught, "depends on the data"),
    "a data-dependent shape": (lambda m, y: y[y > 0], "depends on the data"),
    "numpy": (lambda m, y: y + torch.from_numpy(y.detach().numpy()), "depends on the data"),
    "a custom backward": (lambda m, y: Reverse.apply(y), "Reverse is an autograd.Function"),
    "a tensor hook": (hooks_a_tensor, "register_hook"),
    "an inner backward": (lambda m, y: torch.autograd.grad(y.sin().sum(), y)[0], "backward pass"),
    "a write that autograd misses": (unseen_write, "in place"),
    "assigning data": (assigns_data, r"\.data"),
    "a buffer write": (lambda m, y: y + m.total.add_(1), "writes to 'middle.total'"),
    "a kept mixture": (lambda m, y: m.log.append(y.mean(0)) or y, MIXES),
    "a new parameter": (lambda m, y: setattr(m, "late", nn.Parameter(torch.ones(1))) or y * m.late, "creates 'late'"),
    "a new layer": (lambda m, y: m.log.append(nn.PReLU()) or y, "creates"),
    "seeding": (lambda m, y: torch.manual_seed(int(torch.initial_seed()) + 1) and y * torch.rand(4), "seeds"),
    "another sample's entry written": (lambda m, y: y.index_put((torch.tensor([1]),), y.new_ones(())), MIXES),
    "values for each match": (lambda m, y: y.index_put((y[:, 0, 0, 0] > 0,), y.new_ones(2, 1, 1, 1)), MIXES),
    "its own generator": (lambda m, y: y.bernoulli(0.5, generator=torch.Generator()), "Generator"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    function, words = REFUSED[name]
    exact, _ = twins(between(lambda m, y: m.middle(y), middle=Step(function)))
    before, attributes = snapshot(exact), set(vars(exact.middle))
    for _ in range(2):
        with pytest.raises(wb.WholebatchError, match=rf"layer 'middle' \(Step\).*{words}"):
            exact(batch(4))  # every axis has the same length, so that sizes give nothing away
    assert unchanged(exact, before)
    assert (set(vars(exact.middle)), exact.middle.log, type(exact.a)) == (attributes, [], nn.BatchNorm2d)


def test_mixing_at_the_very_end():
    with pytest.raises(wb.WholebatchError, match=r"at test_refusals.py:\d+: `mean` mixes"):
        twins(Net(lambda m, x: m.a(x) - x.mean(0)))[0](batch())


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda: OwnKernel(4), "batch_norm"),
        (lambda: nn.InstanceNorm2d(4, track_running_stats=True), "writes"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)), "writes"),
        (lambda: nn.LazyConv2d(4, 1), "lazy"),
        (lambda: nn.DataParallel(nn.Tanh()), "DataParallel"),
    ],
)
def test_refused_layers(layer, words):
    with pytest.raises(wb.WholebatchError, match=f"layer '1.*{words}"):
        wb.Exact(nn.Sequential(nn.BatchNorm2d(4), layer()).double(), 2)(batch())


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_hook_is_refused_whenever_it_is_added(kind):
    exact, oracle = twins(Net(residual))
    check(exact, oracle, batch())
    with getattr(exact.conv, f"register_{kind}")(lambda *_: None), pytest.raises(wb.WholebatchError, match="'conv'"):
        exact(batch())
    with getattr(exact, f"register_{kind}")(lambda *_: None):
        check(exact, oracle, batch())


def test_global_hooks_reading_statistics_and_second_derivatives():
    exact, _ = twins(Net(residual))
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(wb.WholebatchError, match="hooks"),
    ):
        exact(batch())
    with pytest.raises(wb.WholebatchError, match="create_graph"):
        torch.autograd.grad(loss(exact(batch())), exact.conv.weight, create_graph=True)
    with pytest.raises(wb.WholebatchError, match=r"layer 'a'.*reads its running statistics"):
        twins(Net(lambda m, x: m.a(x) + m.a.running_mean))[0](batch())


def test_effects_on_arguments_and_on_a_layers_settings():
    def swaps(m, x):
        m.a.momentum = 0.5
        return m.a(x)

    x = batch()
    for function, args, words in [
        (lambda m, x, found: found.append(x * 2) or x, (x, []), "stores a tensor"),
        (lambda m, x, y: x.relu_() + y, (x, x[:]), "shares memory"),
        (swaps, (x,), "momentum"),
    ]:
        exact, _ = twins(Net(function))
        with pytest.raises(wb.WholebatchError, match=words):
            exact(*args)
        assert exact.a.momentum == 0.1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: wb.Exact(m, 0), "microbatch"),
        (lambda m: wb.Exact(m, 1.5), "microbatch"),
        (lambda m: wb.Exact(len, 2), "nn.Module"),
        (lambda m: wb.Exact(m, 2, spill=True), "spill"),
        (lambda m: wb.Exact(m, 2, shared=["tabel"]), "'tabel'"),
        (lambda m: wb.Exact(m, 2)([1, 2], None), "no tensor"),
        (lambda m: wb.Exact(m, 2)(torch.ones(5, 4), torch.ones(3, 4)), "'input1' has 5 samples and 'input2'.*shared"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call(nn.Bilinear(4, 4, 4))
