"""The block itself: what it leaves alone, what outlives it, and what it holds on to."""

import copy
import gc
import io
import itertools
import random
import sys
import threading
import weakref
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from exact.test_steps import Net, batch, check, long_skip, residual, twins
from support.interrupts import interrupted
from support.oracle import close, loss, network, same_buffers, same_gradients, snapshot, step, unchanged, updates
from support.twins import Kernels, Small, agree, data, two_steps, whole_run
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.record import cursor
from wholebatch._exact.run.values import Binding


def rows(run):
    with Kernels() as kernels:
        run()
    return set(kernels.rows["convolution"] + kernels.rows["convolution_backward"])


def test_open_and_close_nesting_and_several_models():
    models, x = nn.ModuleList([network(), network()]), torch.randn(6, 3, 2, 2)
    block = wb.exact(models, 3)

    def run():
        block.open()
        with pytest.raises(wb.WholebatchError, match="already open"):
            block.open()
        with wb.exact(other := network(), 1):
            step(other, x)
        step(models[0], x), step(wb.Exact(models[1], 2), x)
        block.close(), block.close()

    assert rows(run) == rows(run) == {3}
    assert rows(lambda: step(models[0], x)) == {6}


def test_a_batch_that_fits_and_other_models_run_as_they_are():
    model, other, x = network(), network(), torch.randn(6, 3, 2, 2)
    with wb.exact(model, 2):
        assert type(other(x)) is type(model(x[:2])) is torch.Tensor
        assert type(model(x)) is not torch.Tensor
        model.append(nn.Conv2d(3, 3, 1))
        assert type(model[-1](x)) is not torch.Tensor


@pytest.mark.filterwarnings("ignore")
def test_an_input_that_is_a_parameter_and_a_traced_model_are_split():
    model, x = network(), nn.Parameter(torch.randn(6, 3, 2, 2))
    assert rows(lambda: loss(wb.Exact(model, 2)(x)).backward()) == {2}
    traced = torch.jit.trace(model, x)
    with Kernels() as kernels:
        wb.Exact(traced, 2)(x)
    assert set(kernels.rows["_convolution"]) == {2}


def test_nothing_process_wide_changes_while_a_step_is_recorded():
    def state():
        flags = {key: value for key, value in vars(_python_dispatch).items() if key.startswith("_is_in")}
        hooks = nn.modules.module._has_any_global_hook()
        stance = torch._dynamo.eval_frame._stance.stance
        applies = dict(vars(torch.utils.checkpoint.CheckpointFunction))
        own = sys.getprofile(), torch._C._len_torch_dispatch_stack(), type(model.bn), type(model.z(data()))
        seen.append((flags, bool(hooks), stance, applies, torch.initial_seed(), own))

    def from_another_thread(*_):
        thread = threading.Thread(target=state)
        thread.start(), thread.join()

    def rest(s, h):
        h.register_hook(from_another_thread)
        from_another_thread()
        return checkpoint(s.z, F.dropout(h), use_reentrant=True)

    model, seen = Small(rest).double(), []
    exact = wb.Exact(model, 2)
    step(exact, data())
    from_another_thread()
    assert len(seen) == 3
    assert seen[0] == seen[1] == seen[2]
    assert (sys.getprofile(), torch._C._len_torch_dispatch_stack()) == (None, 0)


@pytest.mark.parametrize("converted", [False, True])
def test_copies_and_checkpoints_in_mid_step_are_stocks(converted):
    def loop(model, call):
        y, file = call(data()), io.BytesIO()
        twin = copy.deepcopy(model)
        call(data() + 1)
        torch.save([model.state_dict(), y], file)
        call(data() + 2)
        seen = model.bn.running_var.numpy().copy()
        assert b"wholebatch" not in file.getvalue()
        assert {type(buffer) for buffer in twin.buffers()} == {torch.Tensor}
        return twin.state_dict(), torch.load(io.BytesIO(file.getvalue())), seen

    agree(whole_run, wb.convert(Small()) if converted else Small(), loop)


def test_windows_inside_a_block():
    def loop(model, call):
        for _ in range(2):
            with wb.accumulate(model):
                for i in range(35):
                    call(data() + i)
            with wb.paused(model):
                call(data())

    agree(whole_run, wb.convert(Small()), loop)


def test_what_outlives_the_block_is_ordinary():
    model, kept = Small().double(), []
    model.bn.register_forward_hook(lambda layer, inputs, y: kept.extend([inputs[0], y, y[:, :2], y.detach()]))
    with wb.exact(model, 2):
        kept.append(model(data()))
    assert [type(x) for x in (*kept, *model.buffers())] == [torch.Tensor] * 8
    assert kept[2]._base is kept[1]
    assert kept[3].data_ptr() == kept[1].data_ptr()
    assert kept[-1].grad_fn.name() == "AddmmBackward0"


def test_an_exception_leaves_what_stock_would():
    def loop(model, call):
        with pytest.raises(ZeroDivisionError):
            call(data())
        return model.kept

    for form in (whole_run, lambda model, loop: loop(model, wb.Exact(model, 2))):
        agree(form, Small(lambda s, h: setattr(s, "kept", h) or 1 / 0), loop)


def test_an_error_in_an_operator_that_was_put_off_is_stocks():
    exact, oracle = twins(Net(lambda m, x, bad=0: F.embedding(m.a(x).argmax(1) + bad, m.linear.weight)))
    before = snapshot(exact)
    with pytest.raises(IndexError, match="out of range"):
        exact(batch(), 9)
    assert unchanged(exact, before)
    check(exact, oracle, batch())


def test_a_run_goes_on_after_an_error_that_it_catches():
    def loop(model, call):
        with suppress(IndexError):
            kept = call(data())
            F.embedding(kept.argmax(1) + 9, model.z.weight).sum().item()
        model.bn.reset_running_stats()
        return two_steps(model, call)

    agree(whole_run, Small(), loop)


def test_ctrl_c_anywhere_leaves_the_next_step_right():
    exact, oracle = twins(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 1)))
    x, chance, at = batch(), random.Random(0), 0
    step(exact, x)
    while interrupted(lambda: step(exact, x), at):
        assert type(exact.module(x)) is torch.Tensor
        oracle.load_state_dict(exact.state_dict())
        check(exact, oracle, x)
        at += chance.randrange(1, 12)
    assert at > 1000


def test_dropout_is_the_same_in_backward_whatever_other_threads_draw(tmp_path):
    def draw():
        while not done.is_set():
            torch.rand(3)

    def forward(m, x):
        mask = F.dropout((m.a(x)[:, :1] * 0 + 1).expand(-1, 4, -1, -1))
        return m.b(m.conv(x)) * 0 + x * mask + m.c(mask) * 0

    done, exact = threading.Event(), twins(Net(forward), spill=tmp_path)[0]
    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(5):
            x = batch(8).requires_grad_()
            y = exact(x)
            y.sum().backward()
            close(x.grad * x, y)
            assert 0.4 < (y == 0).double().mean() < 0.6
    finally:
        done.set(), thread.join()


def test_split_draws_follow_seeding_and_restoring(device):
    exact, x = twins(Net(lambda m, x: F.dropout(m.a(x))), device=device)[0], batch(device=device)
    found = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append(exact(x))
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        found.append(exact(x))
    found.append(exact(x))
    assert [torch.equal(*pair) for pair in itertools.pairwise(found)] == [True, False, False, True]


def test_each_image_size_is_planned_once():
    exact = wb.Exact(network(), 2)
    for turn in range(2):
        before = graphs.misses, cursor._memo.misses
        for size in range(31, 52):
            step(exact, torch.randn(3, 3, size, 2))
        assert (before == (graphs.misses, cursor._memo.misses)) == bool(turn)


def test_a_number_that_changes_at_every_step_makes_no_new_plan():
    exact, x = twins(Net(lambda m, x, i: F.leaky_relu(m.a(x) * i + i / 7, 1 / i)))[0], batch()
    for i in range(2, 12):
        before = graphs.misses, cursor._memo.misses
        loss(exact(x, i)).backward()
        assert i == 2 or before == (graphs.misses, cursor._memo.misses)


@pytest.mark.parametrize("around_the_run", [False, True])
def test_replaced_weights_and_old_batches_are_freed_without_the_garbage_collector(around_the_run):
    model, old = network(), []
    step(wb.Exact(model, 2), torch.randn(5, 3, 2, 2))
    gc.collect()
    gc.disable()
    try:
        with wb.exact(model, 2) if around_the_run else nullcontext():
            for _ in range(20):
                step(wb.Exact(model, 2), torch.randn(5, 3, 2, 2))
                old.append(weakref.ref(model[0].weight))
                model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
            assert not any(weight() is not None for weight in old)
            assert not [item for item in gc.get_objects() if type(item) is Binding]
    finally:
        gc.enable()


@pytest.mark.parametrize("gradients", [False, True])
def test_a_loop_that_only_collects_results_does_not_keep_its_inputs(gradients):
    model, results = network().eval(), []
    with wb.exact(model, 2), torch.set_grad_enabled(gradients):
        for _ in range(40):
            results.append(model(torch.randn(5, 3, 2, 2)).detach())
        assert sum(type(y) is not torch.Tensor for y in results) <= (8 if gradients else 1)


@pytest.mark.parametrize("reads", [False, True])
def test_the_work_grows_linearly_with_depth(reads):
    class Layer(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x).tanh()
            return y if not reads or y.isfinite().all() else None

    counts = []
    for depth in (10, 20, 30):
        model = nn.Sequential(*(Layer(4, 4, 1) for _ in range(depth))).double()
        with Kernels() as kernels:
            step(wb.Exact(model, 2), batch(4))
        counts.append(len(kernels.rows["convolution"]))
    assert counts[2] - counts[1] == counts[1] - counts[0] <= 3 * 2 * 10


def test_a_thousand_layers():
    layers = [layer for _ in range(500) for layer in (nn.Linear(4, 4), nn.Tanh())]
    agree(whole_run, nn.Sequential(*layers, nn.BatchNorm1d(4)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_part_is_split_and_is_compiled_again_afterwards(fullgraph):
    def backend(graph, _):
        return lambda *args: calls.append(None) or graph(*args)

    torch.compiler.reset()
    (exact, oracle), calls, x = twins(nn.Sequential(Net(long_skip))), [], batch(6)
    model = exact.module
    model[0] = torch.compile(model[0], backend=backend, fullgraph=fullgraph)
    for _ in range(2):
        step(model, x), step(oracle, x)
        with profile(record_shapes=True, acc_events=True) as recording:
            step(exact, x)
        step(oracle, x)
        sizes = {event.input_shapes[0][0] for event in recording.events() if "slow_conv2d_forward" in event.name}
        assert sizes == {2}
    same_gradients(exact, oracle)
    same_buffers(exact, oracle)
    assert len(calls) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_data_loader_worker_is_left_alone():
    def collate(x):
        return type(model(x)) is torch.Tensor, sys.getprofile() is None

    model, x = network(), torch.randn(5, 3, 2, 2)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    with wb.exact(model, 2):
        y = model(x)
        assert list(torch.utils.data.DataLoader([x], None, collate_fn=collate, **options)) == [(True, True)]
    assert (y.shape[0], updates(model)) == (5, [1, 1])


def peak(model, x, form):
    from support.emulator import metered

    with metered() as meter:
        if form == "wrapper":
            wb.Exact(model, 2)(x).sum().backward()
        else:
            with wb.exact(model, 2) if form == "block" else nullcontext():
                model(x).sum().backward()
    return meter


class Segmenter(Net):
    def forward(self, x):
        y = self.b(self.conv2(F.dropout(residual(self, self.conv(x))))).relu()
        padded = torch.zeros(len(y), 8, *y.shape[2:], device=y.device)
        padded[:, 2:6] = checkpoint(self.conv, y, use_reentrant=False)
        scores = F.interpolate(padded, scale_factor=2, mode="bilinear")
        return F.cross_entropy(scores, scores.argmax(1)) + y.mean((2, 3))


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize("form", ["wrapper", "block"])
def test_device_memory_is_flat_in_the_batch_and_the_host_never_waits(form):
    model = Segmenter(None).cuda()
    batches = [torch.randn(n, 4, 32, 32) for n in (16, 16, 64)]
    _, small, large = (peak(model, x if form == "wrapper" else x.cuda(), form) for x in batches)
    copies = (batches[2].nbytes - batches[1].nbytes) * (form == "block")  # emulated memory cannot be cloned lazily
    assert large.peak - copies < 1.1 * small.peak < peak(model, batches[2].cuda(), "stock").peak / 8
    assert large.waits == 0
