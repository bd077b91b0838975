"""What we assume of PyTorch's private names. A failure here says that PyTorch has changed."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from wholebatch._torch import dispatch, internals, regions


def observed(question, run):
    answers = []

    def function(x):
        answers.append(question())
        return x.sin()

    run(function, torch.ones(2, requires_grad=True))
    return answers


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replay_is_recognised(reentrant):
    def run(function, x):
        checkpoint(function, x, use_reentrant=reentrant).sum().backward()

    assert observed(internals.is_replaying, run) == [False, True]


def test_other_saved_tensor_hooks_are_no_replay():
    with torch.autograd.graph.save_on_cpu():
        assert not internals.is_replaying()


def test_compiling_is_not_exporting():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    x = torch.zeros(1)
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    assert all(torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1 for strict in (True, False))


def test_a_reentrant_first_pass_differs_from_no_grad():
    def run(function, x):
        checkpoint(function, x, use_reentrant=True)
        torch.no_grad()(function)(x)
        torch.inference_mode()(function)(x)

    assert observed(internals.is_inside_autograd_function, run) == [True, False, False]


def test_transforms_are_recognised():
    def run(function, x):
        function(x)
        torch.func.vmap(function)(x)
        with torch.autograd.forward_ad.dual_level():
            function(x)

    assert observed(internals.is_transforming, run) == [False, True, True]


def test_batched_gradients_are_recognised():
    x, answers = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: answers.append(internals.is_batched(gradient)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert answers == [False, True]


def test_bookkeeping_raises_no_version_and_ignores_autocast():
    a, b = torch.zeros(2, 2), torch.ones(2, 2)
    with torch.autocast("cpu"), internals.bookkeeping():
        internals.copy_all([a], [b])
        a.add_(1)
        assert (a @ b).dtype == torch.float32
    assert (a._version, a.sum()) == (0, 8)


def test_an_assertion_on_the_device():
    internals.assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")


def test_a_modules_tables():
    module, child, other = torch.nn.Module(), torch.nn.Tanh(), torch.nn.ReLU()
    module.a, module.b, module.c = child, child, 3
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert [list(table.values()) for table in internals.forward_hook_tables(module)] == [[min], [max]]
    assert {"a", "b", "c"} <= {key for table in internals.member_tables(module) for key in table}
    internals.replace_child(module, child, other)
    assert module.a is module.b is other


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replay_finds_the_region_that_enclosed_its_first_pass(reentrant):
    def run(function, x):
        checkpoint(function, x, use_reentrant=reentrant).sum().backward()

    first, second = observed(regions.position, run)
    assert (first.replaying, second.enclosing) == (None, [])
    assert first.enclosing == [second.replaying]


def test_the_clock_and_versions():
    x, before = torch.ones(2, requires_grad=True), regions.clock()
    y = x * 2
    assert not regions.is_known_or_older(y.grad_fn, before)
    assert regions.is_known_or_older(y.grad_fn, regions.clock())
    assert regions.version(y) + 1 == regions.version(y.add_(1))


def test_fake_tensors_are_recognised():
    with FakeTensorMode():
        assert internals.is_fake(torch.ones(2))
        with dispatch.aside():
            assert not internals.is_fake(torch.ones(2))


def test_a_modules_call_can_be_swapped_and_put_back():
    module, x = torch.nn.ReLU(), -torch.ones(())
    assert internals.swap_call(module, torch.abs) is None
    assert (module(x), internals.plain_call(module)(x), internals.swapped_call(module)) == (1, 0, torch.abs)
    assert internals.swap_call(module, None) is torch.abs
    assert module(x) == 0


@pytest.mark.parametrize("count", [1, 2])
def test_flattening_copies(count):
    tensors = [torch.ones(2, 2) for _ in range(count)]
    joined = internals.flatten_all(tensors)
    tensors[0].zero_()
    assert joined.tolist() == [1] * 4 * count


def test_a_missing_name_says_which_version_is_needed():
    program = "import torch; del torch._C._current_graph_task_id; import wholebatch"
    assert "needs PyTorch 2." in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
