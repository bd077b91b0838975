"""What surrounds a block, or an operator in it: guards, flags, aliases and hooks. None may show the deferral."""

import contextlib
import copy
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.networks import Chain, images
from support.twins import FORMS, Small, agree, data, microbatches, whole_run
from wholebatch._exact.run.ledger import ledger_of
from wholebatch._torch import flags

each_form = pytest.mark.parametrize("form", FORMS)


def on_its_own_thread(function):
    """A failure here can leave the thread unable to run any operator."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize("settings", [{"microbatch": 8}, {"memory": "2MiB"}], ids=str)
@pytest.mark.parametrize("order", ["( [ ] )", "( [ ) ]", "[ ( ] )", "[ ( ) ]", "[ ( ] [ ) ]", "( [ ] [ ) ( ] )"])
def test_blocks_and_inference_mode_in_any_order(order, settings, mode):
    model, small, large = Chain(4).double(), images(size=2).double(), images(size=16).double()
    oracle, classes = copy.deepcopy(model), [dict(vars(x)) for x in (nn.Module, torch._C._InferenceMode)]

    def run():
        block, guard, is_open = wb.exact(model, **settings), torch.inference_mode(mode), False
        for sign in order.split():
            {"(": block.open, ")": block.close, "[": guard.__enter__, "]": partial(guard.__exit__, *[None] * 3)}[sign]()
            is_open = sign == "(" or (is_open and sign != ")")
            for x in (small, small, small, large, small):
                if torch.is_inference_mode_enabled():
                    torch.testing.assert_close(model.eval()(x), oracle.eval()(x))
                    continue
                with microbatches() as parts:
                    for each in (model, oracle):
                        each.train()(x).square().mean().backward()
                assert x is small or bool(parts) == is_open

    on_its_own_thread(run)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in oracle.parameters()])
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())
    assert classes == [dict(vars(x)) for x in (nn.Module, torch._C._InferenceMode)]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_the_model_and_its_copies_are_stocks_in_mid_block(steps):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(*Chain(2)), images(size=4)
    before = [set(vars(module)) for module in model.modules()]
    with wb.exact(model):
        for _ in range(steps):
            model(x).sum().backward()
        assert [set(vars(module)) for module in model.eval().modules()] == before
        twin = Doubled.__new__(Doubled)
        vars(twin).update(vars(model[0]))
        torch.testing.assert_close(twin(x), 2 * model[0](x))
        copies = [torch.jit.script(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)]
        for other in (*copies, torch.export.export(model, (x,)).module()):
            torch.testing.assert_close(other(x), model(x))


@pytest.mark.parametrize("microbatch", [None, 2])
def test_tensors_can_be_swapped_in_mid_block(microbatch):
    model = Small()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with wb.exact(model, microbatch):
            model.z.weight.grad = torch.ones_like(model.z.weight)
            for dtype in (torch.float64, torch.float32, torch.float64):
                model.to(dtype)(data().to(dtype)).sum().backward()
                with torch.no_grad():
                    model.eval()(data().to(dtype))
                model.train().load_state_dict(copy.deepcopy(model.state_dict()))
            torch.utils.swap_tensors(model.a.bias, nn.Parameter(torch.zeros(4) + 7))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert (model.a.bias.tolist(), model.bn.num_batches_tracked) == ([7] * 4, 3)


@contextlib.contextmanager
def switched(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def called(setter, value, before):
    setter(value)
    try:
        yield
    finally:
        setter(before)


SWITCHES = {
    "cuDNN's TF32": partial(switched, torch.backends.cudnn, "allow_tf32", False),
    "cuDNN": partial(switched, torch.backends.cudnn, "enabled", False),
    "cuBLAS's TF32": partial(switched, torch.backends.cuda.matmul, "allow_tf32", True),
    "16-bit sums": partial(switched, torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "oneDNN": partial(switched, torch.backends.mkldnn, "enabled", False),
    "one precision": partial(switched, torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "every precision": partial(switched, torch.backends, "fp32_precision", "ieee"),
    "products' precision": partial(called, torch.set_float32_matmul_precision, "medium", "highest"),
    "determinism": partial(called, torch.use_deterministic_algorithms, True, False),
}


@each_form
@pytest.mark.parametrize("switch", SWITCHES)
def test_an_operator_runs_under_the_flags_that_it_was_called_with(form, switch):
    class Flags(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.addmm.default and not args[1].is_meta:
                seen.add((len(args[0]), len(args[1]), flags.read(), tuple(flags._read_older())))
            return operator(*args, **kwargs or {})

    def rest(s, h):
        with SWITCHES[switch]():
            h = s.wide(h)
        return s.narrow(h)

    def loop(model, call):
        for _ in range(3):
            call(data()).sum().backward()

    with SWITCHES[switch]():
        inside = flags.read(), tuple(flags._read_older())
    seen, outside = set(), (flags.read(), tuple(flags._read_older()))
    with Flags():
        form(Small(rest, wide=nn.Linear(4, 5), narrow=nn.Linear(5, 4)).double(), loop)
    assert seen == {(4, 2, *outside), (5, 2, *inside)}
    assert inside != outside == (flags.read(), tuple(flags._read_older()))


@each_form
def test_the_default_dtype_travels_too(form):
    def rest(s, h):
        with called(torch.set_default_dtype, torch.float64, torch.float32):
            third = (h > 0).long() / 3
        return h + third

    agree(form, Small(rest), tolerance=1e-12)


@each_form
@pytest.mark.parametrize("share", [np.from_dlpack, torch.from_dlpack, lambda x: np.from_dlpack(x[:])])
@pytest.mark.parametrize("use", ["a frozen layer", "a sum", "no gradients"])
def test_a_batch_that_is_refilled_through_dlpack(form, share, use):
    def loop(model, call):
        x = data()
        alias, model.extra = share(x), x if use == "a sum" else 0
        model.a.requires_grad_(use != "a frozen layer")
        with torch.set_grad_enabled(use != "no gradients"):
            first = call(data() if use == "a sum" else x)
            alias *= -1
            total = (first * call(x * 1)).mean()
        total.backward() if total.requires_grad else None
        return first

    agree(form, Small(lambda s, h: s.z(h + s.extra).sin()), loop)


@each_form
def test_an_alias_stays_shared_when_pytorch_writes_to_the_batch(form):
    def loop(model, call):
        x = data()
        alias, results = np.from_dlpack(x), []
        for _ in range(2):
            results.append(call(x))
            x += 1
            alias *= 2
        return results, x, torch.tensor(alias)

    agree(form, Small(), loop)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("make", [lambda: Chain(2), lambda: nn.Linear(32, 4)], ids=["convolution", "linear"])
def test_a_batch_that_has_no_alias_is_not_copied(make, learns):
    model, x = make().requires_grad_(learns), images().clone()
    with wb.exact(model, 2):
        y = model(x)
        assert not ledger_of(model).copied
    assert y.isfinite().all()


def in_a_checkpoint(reentrant):
    return lambda s, h: s.last(checkpoint(s.z, h, use_reentrant=reentrant).tanh())


ORDERS = {
    "a chain": lambda s, h: s.last(s.z(h)),
    "a weight used twice": lambda s, h: s.z(s.last(s.z(h).tanh())),
    "many on one operator": lambda s, h: h @ torch.cat([s.z.weight, s.last.weight, s.a.weight, s.p, s.q]).T,
    "two results": lambda s, h: (s.last(h), s.z(h)),
    "a hook between": lambda s, h: s.last((y := s.z(h), y.register_hook(lambda g: g * 2))[0]),
    "a checkpoint": in_a_checkpoint(False),
    "a reentrant checkpoint": in_a_checkpoint(True),
}


@each_form
@pytest.mark.parametrize("name", ORDERS)
def test_an_optimizer_in_parameters_hooks_steps_in_stocks_order(device, form, name):
    def loop(model, call):
        order, before = [], nn.Linear(4, 4).double().to(device)

        def step(index, parameter):
            order.append(index)
            parameter.data -= 0.01 * len(order) * parameter.grad
            parameter.grad = None

        for index, parameter in enumerate(itertools.chain(model.parameters(), before.parameters())):
            parameter.register_post_accumulate_grad_hook(partial(step, index))
        for _ in range(2):
            found = call(before(data().to(device)))
            sum(y.sin().sum() for y in (found if type(found) is tuple else [found])).backward()
        return order

    members = {"last": nn.Linear(4, 4), "p": nn.Parameter(torch.randn(1, 4)), "q": nn.Parameter(torch.randn(2, 4))}
    agree(form, Small(ORDERS[name], **members).to(device), loop)


READS_ITSELF = """
import torch, wholebatch as wb
for register in (lambda a, hook: a.register_hook(hook), lambda a, hook: a.grad_fn.register_prehook(hook)):
    model, seen = torch.nn.Linear(4, 4), []
    with wb.exact(model, 2):
        a, b = model(x := torch.randn(6, 4)).chunk(2, 1)
        register(a, lambda _: seen.append(a.tolist()))
        register(b, lambda _: None)
        (a * b).sum().backward()
    torch.testing.assert_close(torch.tensor(seen), model(x)[None, :, :2])
"""


def test_a_hook_may_read_its_own_tensor():
    subprocess.run([sys.executable, "-c", READS_ITSELF], check=True)


def test_another_threads_model_is_left_alone_while_a_block_is_open():
    def loop(model, call):
        other, kinds = Small().double(), []
        other.bn.register_forward_hook(lambda *given: kinds.append(type(given[2]) is torch.Tensor))
        (thread := threading.Thread(target=other, args=(data(),))).start()
        thread.join()
        call(data()).sum().backward()
        return kinds

    agree(partial(whole_run, microbatch=None), Small(), loop, split=False)


@each_form
def test_a_weight_that_has_an_alias(form):
    def rest(s, h):
        h = s.z(h.tanh())
        s.alias += 0.1
        return s.z(h.tanh())

    def loop(model, call):
        model.alias = np.from_dlpack(model.z.bias.detach())
        y = call(data())
        model.z.bias.data.mul_(2)
        y.sin().sum().backward()
        return y, torch.tensor(model.alias)

    agree(form, Small(rest), loop)


@each_form
def test_inside_a_transform(form):
    agree(form, Small().eval(), lambda model, call: torch.func.grad(lambda x: call(x).sin().sum())(data()))
