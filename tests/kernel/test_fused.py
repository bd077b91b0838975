"""The generated kernels against the oracle: on the GPU if there is one, and otherwise in Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wholebatch as wb
from kernel.formulas import BINARY, DEVICE, DTYPES, STOCK, Builder, random_formula
from kernel.test_kernels import HARD
from support.launches import launches
from support.oracle import close
from wholebatch._kernels.formula import ACTIVATION, CHANNEL, MOMENTS, NUMBER, OPERATORS

pytest.importorskip("triton")
from wholebatch._kernels import fused
from wholebatch._kernels.fused import tiling

pytestmark = [pytest.mark.cuda] * (DEVICE.type == "cuda")
# With `planar`. Wide and narrow loads in each layout, all with tails in rows and in channels.
CASES = [((5, 5, 8, 23), True), ((5, 9, 7, 7), True), ((5, 40, 5, 7), False), ((5, 37, 3, 5), False)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_case = pytest.mark.parametrize(("shape", "planar"), CASES, ids=str)


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check(builder, microbatch=None):
    """Holds each term to the oracle on that term's own inputs, so that no error hides behind another."""
    found, sums = builder.run(fused, builder.computed(), microbatch)
    for index, actual in found.items():
        term = builder.terms[index]
        close(actual, STOCK[term.name](*builder.operands(term, found)).expand(builder.shape))
    for term, totals in zip(builder.sums, sums, strict=True):
        expected = STOCK[term.name](*builder.operands(term, found))
        if term.name == "moments":
            assert totals[0].dtype is torch.float64
            assert torch.equal(totals[0][0].cpu(), expected[0][0])
            totals, expected = totals[0][1:], expected[0][1:]
        for actual, wanted in zip(totals, expected, strict=True):
            close(actual, wanted, torch.float32)
    return found, sums


@each_dtype
@each_case
def test_every_operator_and_sum_over_micro_batches_with_a_short_last_one(shape, planar, dtype):
    builder = Builder(shape, planar)
    x, dy = builder.activation(dtype), builder.activation(dtype)
    divisor = builder.activation(dtype, torch.rand(shape) + 0.1)  # a quotient past 65504 is rightly inf in float16
    for name in OPERATORS:
        builder.apply(name, dtype, lambda: x, dy=dy, grad_output=dy, other=divisor if name == "div" else dy)
    builder.sum_moments(x), builder.sum_gradients(dy, x)
    check(builder, 2)


@each_dtype
@pytest.mark.parametrize("size", [1, 7, 8, 2048, 4103])
def test_elementwise_formulas_take_tensors_flat(size, dtype):
    builder = Builder((size,))
    x, dy = builder.activation(dtype), builder.activation(dtype)
    found, _ = builder.run(fused, [result := builder.apply("add", dtype, self=x, other=dy)], min(size, 2051))
    same_bits(found[result], builder.values[x] + builder.values[dy])


@pytest.mark.parametrize("shape", [(2, 1), (70, 3), (300, 64), (3, 1, 700), (3, 8, 1, 1), (2, 5, 3, 4, 6)], ids=str)
@pytest.mark.parametrize("planar", [False, True])
def test_other_ranks_and_axes_of_one(shape, planar):
    builder = Builder(shape, planar)
    builder.sum_moments(builder.apply("mul", torch.float32, other=builder.gate(torch.float32)))
    check(builder)


@each_case
def test_gates_with_any_strides_and_constants_of_any_dtype(shape, planar):
    builder, (n, c) = Builder(shape, planar), shape[:2]
    x = builder.activation(torch.float32)
    for dtype, strides in zip(DTYPES * 2, [(c, 1), (1, n), (0, 1), (1, 0), (0, 0), (3 * c, 2)], strict=True):
        builder.apply("mul", torch.float32, self=x, other=builder.gate(dtype, strides))
    weight = builder.apply("cast", torch.bfloat16, self=builder.channel(torch.float16))
    found, _ = builder.run(fused, [weight])
    same_bits(found[weight].movedim(1, -1)[0].flatten()[:c], builder.values[weight - 1].bfloat16())
    builder.apply("normalise", torch.float32, x=x, moments=builder.moments(torch.float32), weight=weight, bias=None)
    builder.apply("normalise", torch.float32, x=x, weight=None, bias=builder.channel(torch.bfloat16))
    builder.apply("input_gradient", torch.float32, x=x, weight=None)
    check(builder, 2)


@pytest.mark.parametrize("seed", range(24))
def test_random_formulas_are_right_and_no_bit_depends_on_what_is_fused(seed):
    builder = random_formula(seed, *CASES[seed % 4])
    found, sums = check(builder, 3)
    last = builder.computed()[-1]
    fewer, again = builder.run(fused, [last], 3)
    same_bits((fewer[last], again), (found[last], sums))
    for index in builder.computed()[-2:]:
        alone, term = Builder(builder.shape, builder.planar), builder.terms[index]
        kinds = [None if i is None else ACTIVATION if i in found else builder.terms[i].name for i in term.inputs]
        values = [(builder.values | found)[i] for i in term.inputs]
        inputs = tuple(kind and alone.given(kind, value) for kind, value in zip(kinds, values, strict=True))
        alone.terms.append(term._replace(inputs=inputs))
        same_bits(*alone.run(fused, alone.computed())[0].values(), found[index])


def special(dtype):
    """Every pair of the values at which operators turn, and then ordinary ones."""
    tiny, largest = torch.finfo(dtype).tiny, torch.finfo(dtype).max
    edges = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, tiny / 4, largest, -largest, 3, -3, 0.5, -0.75, 2.5])
    return torch.cat([torch.cartesian_prod(edges, edges), torch.randn(3000, 2) * 3]).unbind(1)


@each_dtype
def test_the_exact_operators_give_atens_bits(dtype):
    builder = Builder((3144,))
    x, dy = (builder.activation(dtype, values) for values in special(dtype))
    for name in ("add", "sub", "mul", "relu", "threshold_backward", "hardtanh"):
        builder.apply(name, dtype, self=x, grad_output=dy, other=dy)
    for name in BINARY[:3]:  # exact in 16 bits, to which ATen rounds a number on the CPU alone
        builder.apply(name, dtype, self=x, other=builder.given(NUMBER, 0.375))
    for other in DTYPES:
        builder.apply("cast", other, self=x)
    for index, actual in builder.run(fused, builder.computed())[0].items():
        term = builder.terms[index]
        same_bits(actual, STOCK[term.name](*(builder.values[i] for i in term.inputs)).to(term.dtype))


def test_nan_and_inf_go_where_atens_do():
    builder, edges = Builder((25,)), torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1.5])
    x, dy = (builder.activation(torch.float32, values) for values in torch.cartesian_prod(edges, edges).unbind(1))
    for name in sorted(OPERATORS.keys() - {"normalise", "input_gradient"}):
        builder.apply(name, torch.float32, lambda: x, grad_output=dy, other=dy)
    found, _ = builder.run(fused, builder.computed())
    for index, actual in found.items():
        term = builder.terms[index]
        operands = builder.operands(term, found)
        # One value at a time: ATen's vector loops on the CPU treat a NaN otherwise than its plain ones and CUDA's.
        rows = [[x.flatten()[i] if isinstance(x, torch.Tensor) else x for x in operands] for i in range(25)]
        expected = torch.stack([STOCK[term.name](*row) for row in rows]).float()
        torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, msg=lambda text, t=term: f"{t}: {text}")


@each_case
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_channels_sums(shape, planar, bad):
    builder, values = Builder(shape, planar), torch.randn(shape)
    values[2, 1, 0, 0] = bad
    x = builder.activation(torch.float32, values)
    builder.sum_moments(x), builder.sum_gradients(x, x)
    (moments,), sums = builder.run(fused, [], 2)[1]
    for row in (*moments[1:], *sums):
        assert row.isfinite().tolist() == [channel != 1 for channel in range(shape[1])]


@pytest.mark.parametrize("data", sorted(HARD.keys() - {"squares overflow"}))
@pytest.mark.parametrize("planar", [False, True])
def test_sums_that_go_on_keep_float32_accuracy_on_hard_data(data, planar):
    builder = Builder((25, 4, 20, 20), planar)
    x = builder.activation(torch.float32, HARD[data](torch.randn(builder.shape)))
    builder.sum_moments(builder.apply("cast", torch.float32, self=x))
    ((found,),), (expected,) = builder.run(fused, [], 3)[1], STOCK["moments"](builder.values[x].double())
    assert ((found[2] - expected[2]).abs() <= 2e-6 * expected[2] + 1e-15).all()
    assert ((found[1] - expected[1]).abs() <= 2e-6 * expected[2].sqrt() + 1e-12 * expected[1].abs()).all()


def summing(shape, planar, dtype=torch.float32):
    builder = Builder(shape, planar)
    x = builder.activation(dtype)
    builder.sum_moments(builder.apply("normalise", dtype, x=x)), builder.sum_gradients(x, x)
    return builder


def test_micro_batches_may_grow_or_be_empty_and_scratch_needs_no_zeros(monkeypatch):
    builder = summing((12, 8, 100), False)
    kernel = fused.prepare(builder.formula(), (8, 8, 100), False, DEVICE)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda size, **options: torch.full((size,), torch.nan, **options))
        run = kernel.start(builder.of_kinds(CHANNEL, MOMENTS, NUMBER))
    assert not any(total.any() for totals in run.totals() for total in totals)
    for x in builder.values[0].split([1, 0, 8, 3]):
        run(len(x), [x])
    for actual, expected in zip(run.totals(), check(builder)[1], strict=True):
        close(torch.stack(actual), torch.stack(expected), torch.float32)
    with pytest.raises(wb.WholebatchError, match="up to 8 samples"):
        run(12, [builder.values[0]])


@each_case
def test_offsets_of_64_bits(shape, planar, monkeypatch):
    monkeypatch.setattr(tiling, "_LONGEST_32_BIT", 0)
    builder = summing(shape, planar)
    builder.apply("mul", torch.float32, other=builder.gate(torch.float32))
    check(builder, 3)


def test_offsets_are_long_wherever_32_bits_could_overflow():
    def long(*shape):
        formula = summing((2, 2), True).formula()
        return [tiling.tile_for(formula, tiling.sizes_of(formula, shape, planar)).long for planar in (False, True)]

    assert not any(long(1024, 1024, 1024))
    assert all(long(2**21, 1024) + long(2**31 - 1, 1) + long(1, 3, 2**30))


@pytest.mark.parametrize("narrow", [True, False], ids=["narrow loads", "copies"])
@pytest.mark.parametrize(("shape", "planar"), CASES[::2], ids=str)
def test_misaligned_tensors_never_reach_wide_loads(shape, planar, narrow, monkeypatch):
    builder = summing(shape, planar, torch.float16)
    (expected,), sums = (found := check(builder))[0].values(), found[1]
    x, y = (expected.new_empty(expected.numel() + 1)[1:].as_strided(shape, expected.stride()) for _ in range(2))
    kernel = fused.prepare(builder.formula(*builder.computed()), shape, planar, DEVICE)
    wide, seen = kernel.compiled.launch, []
    monkeypatch.setattr(kernel.compiled, "launch", lambda *args: (seen.extend(args[2:4]), wide(*args)))
    if not narrow:
        kernel.narrow = lambda: None
    run = kernel.start(builder.of_kinds(CHANNEL, MOMENTS, NUMBER))
    run(len(x), [x.copy_(builder.values[0]), y])
    assert [tensor.data_ptr() % 16 for tensor in seen] == ([] if narrow else [0, 0])
    same_bits(y, expected)
    close(run.totals()[0][0], sums[0][0], torch.float32)


def test_lazy_clones_stay_shared():
    builder = summing(*CASES[0])
    builder.apply("mul", torch.float32, other=builder.gate(torch.float32))
    expected, originals = builder.run(fused, builder.computed(), 2), dict(builder.values)
    tensors = [index for index, x in originals.items() if isinstance(x, torch.Tensor)]
    builder.values |= {index: torch._lazy_clone(originals[index]) for index in tensors}
    same_bits(builder.run(fused, builder.computed(), 2), expected)
    assert all(torch._C._is_cow_tensor(builder.values[index]) for index in tensors)


def test_a_micro_batch_is_one_launch_and_each_total_has_its_own_storage():
    builder = summing(*CASES[2])
    kernel, totals = fused.prepare(builder.formula(), builder.shape, False, DEVICE), []
    run = kernel.start(builder.of_kinds(CHANNEL, MOMENTS, NUMBER))
    assert launches(lambda: run(5, [builder.values[0]])) == {"normalise_moments_gradient_sums": 1}
    assert launches(lambda: totals.extend(run.totals())) == {"total_moments": 1, "total_gradient_sums": 1}
    assert all(x.untyped_storage().nbytes() == x.nbytes for results in totals for x in results)
    assert kernel.scratch == tuple(parts.nbytes for parts in run._parts)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("count", [1, 6])
def test_scratch_is_small(planar, count):
    builder = Builder()
    builder.sums = [builder.sum_moments(builder.activation(torch.bfloat16)) or builder.sums[0]] * count
    for shape in [(4096, 64, 112, 112), (512, 2048, 8, 8), (8, 512, 8, 8), (2, 64, 32, 32)]:
        scratch = sum(fused.prepare(builder.formula(), shape, planar, DEVICE).scratch)
        assert scratch <= min(2**20, count * 2 * torch.Size(shape).numel() / 25)


def test_threads_share_a_kernel_and_results_repeat():
    builder = summing(*CASES[3])
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: builder.run(fused, builder.computed(), 2), range(3))
    same_bits(others, [first] * 2)
