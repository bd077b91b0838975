"""What cannot be split runs whole, and splitting resumes after it. Little is refused."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from exact.test_steps import Net, batch, check, residual, twins
from support.oracle import step
from support.twins import FORMS, Kernels, Small, agree, data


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


WHOLE = {
    "centring": lambda m, y: y - y.mean(0),
    "a global maximum": lambda m, y: y / y.max(),
    "mixing only where the data is large": lambda m, y: torch.where(y > 1e6, y.flip(0), y),
    "the batch's diagonal": lambda m, y: y.diagonal(),
    "roll": lambda m, y: y.roll(1),
    "softmax": lambda m, y: y.softmax(0),
    "cumsum": lambda m, y: y.cumsum(-4),
    "similarities": lambda m, y: y.flatten(1) @ y.flatten(1).T,
    "a covariance": lambda m, y: y.flatten(1).T @ y.flatten(1),
    "a transposed sum": lambda m, y: y + y.transpose(0, 1),
    "an outer difference": lambda m, y: y[:, None] - y[None],
    "a reshape across samples": lambda m, y: y.view(2, 2, -1).sum(1),
    "a reshape that looks like a transpose": lambda m, y: y.view(2, -1),
    "the first sample": lambda m, y: y - y[0],
    "neighbours": lambda m, y: y[1:] - y[:-1],
    "a shuffle": lambda m, y: y[torch.randperm(4, generator=torch.Generator().manual_seed(0))],
    "a reversed index": lambda m, y: y[torch.arange(3, -1, -1)],
    "padding the batch": lambda m, y: F.pad(y, [0] * 7 + [4]),
    "samples as channels": lambda m, y: F.conv2d(y.transpose(0, 1), y.new_ones(4, 4, 1, 1)),
    "samples as filters": lambda m, y: F.conv2d(y, y) / 9,
    "pooling over samples": lambda m, y: F.avg_pool2d(y.permute(1, 2, 3, 0), 2),
    "attention over samples": lambda m, y: F.scaled_dot_product_attention(*[y.transpose(0, 2)] * 3),
    "LayerNorm over samples": lambda m, y: F.layer_norm(y, y.shape),
    "functional BatchNorm": lambda m, y: F.batch_norm(y, None, None, training=True),
    "an unknown operator": lambda m, y: y.as_strided((4, 4), (1, 1)),
    "control flow": lambda m, y: y if y.sum() > 0 else -y,
    "control flow that is caught": caught,
    "a data-dependent shape": lambda m, y: y[y > 0].repeat(4),
    "numpy": lambda m, y: y + torch.from_numpy(y.detach().cpu().numpy()).to(y.device),
    "a custom backward": lambda m, y: Reverse.apply(y),
    "a tensor hook": hooks_a_tensor,
    "an inner backward": lambda m, y: torch.autograd.grad(y.sin().sum(), y, create_graph=True)[0],
    "a write that autograd misses": unseen_write,
    "assigning data": assigns_data,
    "a buffer write": lambda m, y: y + m.total.add_(1),
    "a kept mixture": lambda m, y: m.log.append(y.mean(0)) or y * m.log[-1],
    "another sample's entry written": lambda m, y: y.index_put((torch.tensor([1]),), y.new_ones(())),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", WHOLE)
def test_it_is_right_and_splitting_resumes(device, name):
    def forward(m, x):
        y = m.middle(m.a(m.conv(x)).tanh())
        return m.b(m.conv2(y.flatten().repeat(16)[:256].view(4, 4, 4, 4)))

    exact, oracle = twins(Net(forward, middle=Step(WHOLE[name])), device=device)
    x = batch(4, device=device)  # every axis has the same length, so that sizes give nothing away
    check(exact, oracle, x)
    with Kernels() as kernels:
        exact(x)
    assert kernels.rows["convolution"][-2:] == [2, 2]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: OwnKernel(4),
        lambda: nn.InstanceNorm2d(4, track_running_stats=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    ],
)
def test_layers_that_write_their_own_buffers(device, layer):
    check(*twins(nn.Sequential(nn.BatchNorm2d(4), layer()), device=device), batch(device=device))


def test_a_bare_batch_norm_is_split_like_any_other():
    with Kernels() as kernels:
        step(twins(nn.Sequential(OwnKernel(4), nn.Tanh(), OwnKernel(4)))[0], batch(6))
    assert set(kernels.rows["tanh"] + kernels.rows["tanh_backward"] + kernels.rows["batch_norm_update_stats"]) == {2}


def test_reading_running_statistics_in_forward_and_global_hooks():
    exact, oracle = twins(Net(lambda m, x: m.b(m.a(x) + m.a.running_mean) * m.b.running_var.tolist()[0]))
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: y * 2 if module is not exact else y):
        check(exact, oracle, batch())


def test_a_large_tensor_that_must_be_whole_gives_one_warning():
    model = nn.Sequential(nn.Conv2d(1, 64, 1), Step(lambda m, y: y.flip(0)), nn.Conv2d(64, 1, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (8, 128, 128):
            step(wb.Exact(model, 2), torch.randn(4, 1, size, size))
            assert len(caught) == (size > 8)
    assert "16 MiB" in str(caught[0].message)
    assert f"layer '1' (Step), at test_whole.py:{caught[0].lineno}, because `flip`" in str(caught[0].message)


@pytest.mark.filterwarnings("ignore")
def test_cond_is_refused_and_a_python_branch_works():
    def chooses(cond):
        return twins(nn.Sequential(nn.BatchNorm2d(4), Step(lambda m, y: cond(y.sum() > 1, torch.sin, torch.cos, (y,)))))

    with pytest.raises(wb.WholebatchError, match=r"`cond` in layer '1'.*Python's `if`"):
        chooses(torch.cond)[0](batch())
    check(*chooses(lambda test, first, second, operands: (first if test else second)(*operands)), batch())


def test_data_parallel_is_refused_inside_and_outside():
    exact, oracle = twins(Net(residual))
    with pytest.raises(wb.WholebatchError, match=r"layer '0' is an nn\.DataParallel"):
        wb.Exact(nn.Sequential(nn.DataParallel(nn.Tanh())), 2)(batch())
    with pytest.raises(wb.WholebatchError, match=r"nn\.DataParallel cannot copy"):
        exact._replicate_for_data_parallel()
    check(exact, oracle, batch())


@pytest.mark.parametrize("make", [wb.Exact, wb.exact])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda make, m: make(m, 0), "microbatch"),
        (lambda make, m: make(m, 1.5), "microbatch"),
        (lambda make, m: make([m], 2), "nn.ModuleList"),
        (lambda make, m: make(m, 2, spill=True), "spill"),
    ],
)
def test_bad_arguments(make, call, words):
    with pytest.raises(ValueError, match=words):
        call(make, nn.Bilinear(4, 4, 4))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["in the model", "after it"])
def test_a_gradient_penalty_on_a_thread_whose_nodes_seem_old(device, form, where):
    """A GPU's autograd thread numbers the nodes that it makes by itself."""

    def gradient(y, x):
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

    def loop(model, call):
        x = data().to(device).requires_grad_()
        y = model.to(device) and call(x)
        inner = gradient(y, x) if where == "after it" else y
        (inner.square().sum() + y.sum()).backward()
        return inner

    torch.empty(0, requires_grad=True).tensor_split(50_000)  # as late in a run
    agree(form, Small(lambda m, h: m.z(gradient(m.z(h), h) if where == "in the model" else h)), loop)


SAVED = {
    "LayerNorm's statistics": lambda x: F.layer_norm(x, x.shape[-1:]),
    "pooling's indices": lambda x: F.adaptive_max_pool3d(x.view(4, 4, 2, 2, 2), (1, 2, 2)).flatten(2),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("saved", SAVED)
def test_a_gradient_that_is_split_along_an_inner_axis_of_what_ran_whole(saved, form):
    """Backward's kernels read those as if they had no gaps."""

    class TimeFirst(nn.Linear):
        def forward(self, x, memory):
            return super().forward(x).transpose(0, 1)[..., :1] * SAVED[saved](memory)

    def loop(model, call):
        memory = data(4, 4, 8).sin().requires_grad_()
        call(data(4, 4, 4), memory).sin().sum().backward()
        return memory.grad

    agree(form, TimeFirst(4, 4), loop)
