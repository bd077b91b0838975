"""One layer, one forward, against the oracle."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import wholebatch as wb
from support.oracle import STOCK, close, loss, network, pair, same_buffers, same_step, skewed, snapshot, step, unchanged

SHAPES = [(5, 3), (2, 3, 19), (3, 4, 5, 4), (2, 3, 2, 3, 4)]
OPTIONS = [{}, {"momentum": None}, {"momentum": 1.0}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.3}]
if "bias" in inspect.signature(nn.BatchNorm1d).parameters:
    OPTIONS.append({"bias": False})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_training_then_eval(place, dtype, shape, options):
    layer, oracle = pair(STOCK[len(shape)](shape[1], **options), dtype, place)
    for x in skewed([shape[0]] * 3, *shape[1:], dtype=dtype, device=place):
        same_step(layer, oracle, x)
    same_step(layer.eval(), oracle.eval(), x)


@pytest.mark.parametrize("half_model", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_input_whose_squares_overflow(place, dtype, half_model):
    layer, oracle = pair(nn.BatchNorm2d(3), dtype if half_model else torch.float32, place)
    x = (torch.randn(8, 3, 100, 100, device=place) * 20 + 300).to(dtype)
    assert not (x * x).sum().half().isfinite()
    y = layer(x)
    assert y.dtype == dtype
    close(y, oracle(x.double()))
    same_buffers(layer, oracle)


def test_autocast_gives_stock_dtypes(place):
    model, oracle = pair(network(), torch.float32, place)
    stock = copy.deepcopy(oracle).float()
    x = torch.randn(6, 3, 8, 8, device=place)
    with torch.autocast(place.type, torch.bfloat16):
        y, expected = model(x), stock(x)
    assert y.dtype == expected.dtype
    close(y, expected)
    same_buffers(model, stock, torch.bfloat16)
    assert model[1].running_var.dtype == torch.float32


def test_a_float16_model_under_bfloat16_autocast(place):
    layer, oracle = pair(nn.BatchNorm1d(3), torch.float16, place)
    x = torch.randn(6, 3, device=place).half()
    with torch.autocast(place.type, torch.bfloat16):
        close(layer(x), oracle(x.double()))
    same_buffers(layer, oracle)


LAYOUTS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[:, :, ::2, 1:],
    "sliced channels-last": lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, 1:],
    "transposed": lambda x: x.transpose(2, 3),
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "offset": lambda x: x[1:],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(place, layout):
    layer, oracle = pair(nn.BatchNorm2d(5), torch.float32, place)
    view = LAYOUTS[layout]
    x = torch.randn(4, 5, 6, 7, device=place)
    assert copy.deepcopy(layer)(view(x)).stride() == copy.deepcopy(oracle).float()(view(x)).stride()
    for actual, expected in zip(
        step(lambda x: layer(view(x)), x), step(lambda x: oracle(view(x)), x.double()), strict=True
    ):
        close(actual, expected)
    same_buffers(layer, oracle)


def test_the_portable_output_is_stock_bit_for_bit(device):
    wb.set_backend("portable")
    stock = nn.BatchNorm2d(5).to(device)
    x = torch.randn(4, 5, 6, 7, device=device)
    assert torch.equal(wb.convert(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_without_gradients_updates(place, mode):
    layer, oracle = pair(nn.BatchNorm1d(3), torch.float32, place)
    x = torch.randn(5, 3, device=place)
    with mode():
        layer(x)
    oracle(x.double())
    same_step(layer, oracle, x + 1)


def test_an_empty_batch_gives_zero_gradients_and_no_update(place):
    layer = wb.BatchNorm2d(3).to(place)
    before = snapshot(layer)
    y, dx = step(layer, torch.empty(0, 3, 2, 2, device=place))
    assert y.shape == dx.shape == (0, 3, 2, 2)
    assert not layer.weight.grad.any()
    assert unchanged(layer, before)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_update_is_dropped_and_the_output_flows_on(place, poison, momentum):
    layer, oracle = pair(nn.BatchNorm1d(3, momentum=momentum), torch.float32, place)
    good, bad = skewed([4, 4], 3, 20, dtype=torch.float32, device=place)
    bad[1, 2, 3] = poison
    stock = copy.deepcopy(oracle)
    stock(bad.double())
    assert not stock.running_var.isfinite().all()
    assert not layer(bad).isfinite().all()
    same_step(layer, oracle, good)


def test_overflow_is_judged_in_the_buffers_dtype(place):
    layer = wb.BatchNorm1d(2).to(place).half()
    before = snapshot(layer)
    assert layer((torch.randn(50, 2, device=place) * 5000).half()).isfinite().all()
    assert unchanged(layer, before)
    layer((torch.randn(50, 2, device=place) * 400).half())  # the variance overflows, but a tenth of it fits
    assert layer.num_batches_tracked == 1


def test_an_update_does_not_invalidate_an_earlier_graph(place):
    layer = wb.BatchNorm1d(3).to(place)
    x = torch.randn(5, 3, device=place, requires_grad=True)
    total = loss(layer.eval()(x)) + loss(layer.train()(x)) + loss(layer(x))
    total.backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("affine", [True, False])
def test_second_derivatives(place, affine):
    def penalty(layer, x):
        (dx,) = torch.autograd.grad(loss(layer(x)), x, create_graph=True)
        return dx.square()

    layer, oracle = pair(nn.BatchNorm2d(3, affine=affine), torch.float32, place)
    x = torch.randn(4, 3, 5, 5, device=place) + 2
    close(step(lambda x: penalty(layer, x), x)[1], step(lambda x: penalty(oracle, x), x.double())[1])
    if affine:
        close(layer.weight.grad, oracle.weight.grad)


@pytest.mark.not_emulated("the emulated kernels cannot take torch.func's wrappers")
def test_transforms(place):
    layer, oracle = pair(nn.BatchNorm1d(3), torch.float32, place)
    x = torch.randn(5, 3, device=place)
    expected = torch.autograd.functional.jacobian(oracle, x.double())
    close(torch.autograd.functional.jacobian(layer, x, vectorize=True), expected)
    layer, oracle = pair(nn.BatchNorm1d(3, track_running_stats=False), torch.float32, place)
    expected = torch.autograd.functional.jacobian(oracle, x.double())
    close(torch.autograd.functional.jacobian(layer, x, vectorize=True), expected)
    close(torch.func.jacrev(layer)(x), expected)
    close(torch.func.jacfwd(layer)(x), expected)
    close(torch.func.vmap(layer)(torch.stack((x, x * 2)))[1], oracle(x.double() * 2))


def test_functional_call_updates_the_buffers_that_it_is_given(place):
    layer, oracle = pair(nn.BatchNorm1d(3), torch.float32, place)
    before = snapshot(layer)
    buffers = {key: value.clone() for key, value in layer.named_buffers()}
    x = torch.randn(5, 3, device=place)
    dx = torch.func.grad(lambda x, buffers: loss(torch.func.functional_call(layer, buffers, x)))(x, buffers)
    close(dx, step(oracle, x.double())[1])
    close(buffers["running_var"], oracle.running_var)
    assert unchanged(layer, before)


def test_gradients_for_the_parameters_alone(place):
    layer, oracle = pair(nn.BatchNorm2d(3), torch.float32, place)
    x = torch.randn(4, 3, 5, 5, device=place)
    layer(x).pow(3).sum().backward()
    oracle(x.double()).pow(3).sum().backward()
    close(layer.weight.grad, oracle.weight.grad)
    close(layer.bias.grad, oracle.bias.grad)


def test_update_bn_and_averaged_models(device):
    model, oracle = pair(network(), device=device)
    model, oracle = AveragedModel(model), AveragedModel(oracle)
    batches = skewed([4, 3, 5], 3, 2, 2, device=device)
    update_bn(batches, model)
    update_bn(batches, oracle)
    same_buffers(model, oracle)


def test_tracking_can_be_switched_off_later():
    layer = wb.BatchNorm1d(3)
    before = snapshot(layer)
    layer.track_running_stats = False
    layer(torch.randn(4, 3))
    assert unchanged(layer, before)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_layer_with_no_counter(momentum):
    stock = nn.BatchNorm1d(3, momentum=momentum)
    stock.num_batches_tracked = None
    same_step(*pair(stock), torch.randn(4, 3).double())


def test_a_model_built_on_the_meta_device():
    with torch.device("meta"):
        layer = wb.BatchNorm1d(3)
        assert layer(torch.empty(4, 3)).shape == (4, 3)
    layer.to_empty(device="cpu").reset_parameters()
    same_step(layer, nn.BatchNorm1d(3).double(), torch.randn(4, 3))


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (torch.ones(1, 4), r"1 value per channel \(input shape \(1, 4\)\)"),
        (torch.ones(2, 5), "4 channels, not 5"),
        (torch.ones(2, 4, 2, 2), "expected 2D or 3D input"),
        (torch.ones(2, 4, dtype=torch.long), "torch.int64"),
        (torch.ones(2, 4, dtype=torch.float64), "holds torch.float32 and got torch.float64"),
    ],
)
def test_bad_input_names_the_layer_and_changes_nothing(x, words):
    model = wb.convert(nn.ModuleDict({"head": nn.BatchNorm1d(4)}))
    before = snapshot(model)
    with pytest.raises(wb.WholebatchError, match=f"layer 'head'.*{words}") as caught:
        model["head"](x)
    assert isinstance(caught.value, ValueError)
    assert unchanged(model, before)


def test_a_bad_eps():
    with pytest.raises(ValueError, match="eps=0"):
        wb.BatchNorm1d(3, eps=0)(torch.randn(4, 3))


def _narrower(layer):
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data = tensor.data[:2]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: [setattr(x, "data", x.data * 2) for x in (layer.weight, layer.running_var)],
        lambda layer: setattr(layer.weight, "data", torch.rand(6, dtype=layer.weight.dtype)[::2]),
        lambda layer: setattr(layer, "momentum", None),
        lambda layer: setattr(layer, "eps", 0.5),
        lambda layer: setattr(layer, "track_running_stats", False),
        lambda layer: layer.requires_grad_(False),
        _narrower,
    ],
)
def test_a_call_like_the_last_notices_what_has_changed(change):
    wb.set_backend("native")
    layer, oracle = pair(nn.BatchNorm2d(3), torch.float32)
    x = torch.randn(4, 3, 2, 2)
    same_step(layer, oracle, x)
    change(layer), layer.zero_grad()
    change(oracle), oracle.zero_grad()
    oracle.weight.data = layer.weight.data.double()
    for layout in (torch.contiguous_format, torch.channels_last):
        same_step(layer, oracle, x[:, : len(layer.weight)].contiguous(memory_format=layout))


@pytest.mark.parametrize("freed", ["weight", "running_var", "input", "weight, before backward"])
def test_a_call_like_the_last_never_reads_freed_memory(freed):
    wb.set_backend("native")
    layer, x = wb.BatchNorm1d(3), torch.randn(4, 3, requires_grad=True)
    layer(x).backward(x.detach())
    y = layer(x)
    getattr(layer, freed.partition(",")[0], x).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"allocated|storage"):
        y.backward(torch.ones(4, 3)) if "backward" in freed else layer(x)
