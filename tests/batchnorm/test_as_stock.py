"""Whatever a stock layer does, a converted one does."""

import copy
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import wholebatch as wb
from support.oracle import STOCK, close, loss, pair, same_gradients, skewed, snapshot, unchanged


@st.composite
def strided(draw, values):
    """The same values, with their axes in any order in memory, with gaps, and any stride on an axis of size 1."""
    order, gaps = draw(st.permutations(range(values.dim()))), draw(st.sampled_from([0, 0, 1]))
    room = torch.empty_permuted([size + gaps for size in values.shape], order, dtype=values.dtype)
    return room[tuple(map(slice, values.shape))].copy_(values)


@settings(max_examples=600)
@given(
    shape=st.lists(st.sampled_from([1, 1, 3, 4]), min_size=2, max_size=5).filter(lambda s: max(s[:1] + s[2:]) > 1),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    backend=st.sampled_from(["native", "portable"]),
    data=st.data(),
)
def test_any_strides_of_the_input_and_of_the_gradient(shape, dtype, backend, data):
    torch.manual_seed(0)
    wb.set_backend(backend)
    layer, oracle = pair(STOCK[len(shape)](shape[1]), dtype)
    x, dy = (data.draw(strided(torch.randn(shape, dtype=dtype) * 3)) for _ in range(2))
    plain = [torch.empty(shape, dtype=torch.float64).copy_(tensor) for tensor in (x, dy)]
    layer(x.requires_grad_()).backward(dy), oracle(plain[0].requires_grad_()).backward(plain[1])
    close(x.grad, plain[0].grad, scale=10)
    same_gradients(layer, oracle)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_lone_cropped_sample_that_becomes_tokens(compiled):
    wb.set_backend("portable")
    layer, gradient = wb.BatchNorm2d(7), torch.randn(1, 9, 7)
    forward = torch.compile(layer, backend="aot_eager") if compiled else layer
    forward(torch.randn(1, 7, 5, 5)[..., 1:4, 1:4]).flatten(2).transpose(1, 2).backward(gradient)
    close(layer.bias.grad, gradient.double().sum((0, 1)))


@pytest.mark.parametrize("differentiate", [False, True])
def test_an_ensemble_under_vmap(differentiate):
    def ensemble(layer):
        def run(weights, buffers, x):
            return loss(torch.func.functional_call(layer, (weights, buffers), x))

        state = torch.func.stack_module_state([layer] * 3)
        return torch.vmap(torch.func.grad(run) if differentiate else run)(*state, x), state

    x = torch.stack(skewed([5] * 3, 4))
    layer, oracle = pair(nn.BatchNorm1d(4))
    torch.testing.assert_close(ensemble(layer), ensemble(oracle))
    with wb.paused(layer):
        assert not ensemble(layer)[1][1]["num_batches_tracked"].any()


def test_vmap_over_the_input_alone_is_refused_in_stocks_words():
    layer = wb.BatchNorm1d(4)
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match="Batch norm got a batched tensor as input"):
        torch.vmap(layer)(torch.randn(3, 5, 4))
    assert unchanged(layer, before)


@pytest.mark.parametrize(
    ("options", "x", "phrase"),
    [
        ({"eps": 0.0}, torch.ones(3, 4), "batch_norm eps must be positive during training"),
        (
            {},
            torch.ones(1, 4),
            "Expected more than 1 value per channel when training, got input size torch.Size([1, 4])",
        ),
        ({}, torch.ones(3, 4, 2, 2), "expected 2D or 3D input (got 4D input)"),
        ({}, torch.ones(3, 5), "running_mean should contain 5 elements not 4"),
        ({"track_running_stats": False}, torch.ones(3, 5), "weight should contain 5 elements not 4"),
        ({}, torch.ones(3, 4).double(), "mixed dtype"),
        ({}, torch.ones(3, 4).long(), '"batch_norm" not implemented for'),
    ],
)
def test_errors_have_stocks_type_and_phrase(options, x, phrase):
    with pytest.raises((ValueError, RuntimeError), match=re.escape(phrase)) as stock:
        nn.BatchNorm1d(4, **options)(x)
    with pytest.raises(ValueError if stock.type is ValueError else RuntimeError, match=re.escape(phrase)):
        wb.BatchNorm1d(4, **options)(x)


def test_empty_input_may_have_any_dtype():
    x = torch.empty(0, 4, dtype=torch.float64)
    torch.testing.assert_close(wb.BatchNorm1d(4)(x), nn.BatchNorm1d(4)(x))


class Ignored(torch.autograd.Function):
    @staticmethod
    def forward(ctx, used, ignored):
        return used + ignored

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize("masked", [False, True])
def test_an_output_that_the_loss_ignores_gives_no_gradient(place, masked):
    model, x = wb.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).to(place), torch.randn(5, 4, device=place)
    with wb.masked(model, lambda *_: torch.arange(5) < 4 if masked else None):
        Ignored.apply(x.requires_grad_(), model(x)).sum().backward()
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4


class Ghost(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = wb.BatchNorm1d(4)

    def forward(self, x):
        return torch.cat([self.bn(piece) for piece in x.split(4)])


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: wb.Exact(wb.revert(model), 2)])
def test_the_advice_for_one_value_works(prepare):
    with pytest.raises(ValueError, match=r"given 9 samples, .* no piece of 1") as caught:
        prepare(Ghost())(torch.randn(9, 4))
    assert "Exact" not in str(caught.value)
    prepare(Ghost())(torch.randn(10, 4))
    with pytest.raises(ValueError, match="Exact"):
        Ghost()(torch.randn(1, 4))
    wb.Exact(Ghost(), 1)(torch.randn(2, 4))


@pytest.mark.filterwarnings("ignore")
def test_quantising_names_revert_and_that_works():
    def quantised(model):
        model.eval().qconfig = torch.ao.quantization.get_default_qconfig()
        torch.ao.quantization.prepare(model, inplace=True)(x)
        return torch.ao.quantization.convert(model)(x)

    x, stubs = torch.randn(2, 3, 4, 4), torch.ao.quantization
    model = wb.convert(nn.Sequential(stubs.QuantStub(), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), stubs.DeQuantStub()))
    with pytest.raises(wb.WholebatchError, match=r"wholebatch\.revert"):
        quantised(copy.deepcopy(model))
    assert quantised(wb.revert(model)).shape == x.shape


def test_a_window_refuses_swapped_buffers_through_exact_too():
    model = wb.Exact(wb.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), 2)
    before, others = snapshot(model), {key: buffer.clone() for key, buffer in model.named_buffers()}
    with wb.accumulate(model), pytest.raises(wb.WholebatchError, match="replaced"):
        torch.func.functional_call(model, others, torch.randn(4, 4))
    with wb.accumulate(model), wb.paused(model):
        torch.func.functional_call(model, others, torch.randn(4, 4))
    assert unchanged(model, before)


def test_data_parallel_leaves_an_exact_model_whole(monkeypatch):
    replicate = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicate, "_broadcast_coalesced_reshape", lambda xs, *_, **__: [[x * 1 for x in xs]] * 2)
    model = nn.Sequential(wb.Exact(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(wb.WholebatchError, match="CUDA_VISIBLE_DEVICES"):
        replicate.replicate(model, [0, 1])
    torch.testing.assert_close(model.state_dict(), before)
