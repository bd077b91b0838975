"""What the recorder assumes of PyTorch's private names. A failure here says that PyTorch has changed."""

import weakref

import pytest
import torch

from wholebatch._torch import dispatch, nodes, schemas, storage

aten = torch.ops.aten


class Log(dispatch.Mode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_a_memory_tensor_has_views_and_no_address_and_can_be_given_data():
    cpu = torch.device("cpu")
    x, memory = storage.without_storage(storage.description((2, 3), (3, 1), torch.float32, cpu), cpu, 24, "the message")
    row = x[1]
    assert storage.storage_of(row) is memory
    assert storage.tensors_on(memory) == 2
    with pytest.raises(RuntimeError) as raised:
        row.data_ptr()
    assert storage.is_missing_storage(raised.value, "the message")
    storage.assign_data(row, torch.ones(3))
    assert (row.sum(), storage.tensors_on(memory)) == (3, 1)


def test_a_tensor_that_only_autograd_holds_is_told_from_one_that_python_does():
    x = torch.ones(2, requires_grad=True) * 2
    reference = weakref.ref(x)
    assert storage.is_held_by_python(reference)
    y = x.sin()
    assert storage.is_held_by_python(reference)
    del x
    assert not storage.is_held_by_python(reference)
    assert storage.alive(reference) is not None
    del y
    assert storage.alive(reference) is None


@pytest.mark.parametrize("prepare", [torch.clone, torch.Tensor.share_memory_, lambda x: x[:1].expand(4)])
def test_a_snapshot_survives_a_write_through_data(prepare):
    x = prepare(torch.ones(4))
    copy = storage.copy(x) if (lazy := storage.lazy_copy(x)) is None else lazy
    x.data[:1].zero_()
    assert copy.tolist() == [1] * 4


def test_a_snapshot_shares_memory_until_then():
    x = torch.ones(4)
    copy = storage.lazy_copy(x)
    assert torch._C._data_address(copy) == torch._C._data_address(x)


def test_an_alias_stays_with_the_memory():
    x = torch.nn.Parameter(torch.ones(4))
    alias, x.data = storage.alias(x), torch.zeros(4)
    assert alias.tolist() == [1] * 4
    assert not alias.requires_grad


def test_schemas():
    add = schemas.schema_of(aten.add_.Tensor)
    assert add[:5] == ("add", ("self", "other", "alpha"), {"alpha": 1}, ("self",), {"self", "other", "alpha"})
    views = [schemas.schema_of(op).is_view for op in (aten.t.default, aten.t_.default, aten.resize_.default)]
    assert views == [True, True, False]
    assert schemas.schema_of(aten.add.out).has_out
    assert schemas.is_pointwise(aten.relu_.default, "relu")
    assert [schemas.is_composite(op, "cpu") for op in (aten.linear.default, aten.addmm.default)] == [True, False]


def test_kernels_only_is_below_autograd_and_autocast():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), dispatch.kernels_only():
        y = (x @ x).add_(1)
    assert (y.dtype, y.requires_grad, y._version) == (torch.float32, False, 0)


def test_a_mode_pushed_in_an_early_hook_lasts_for_one_node_and_sees_retain_grad():
    log, x = Log(), torch.ones(2, requires_grad=True)
    y = x.cos().exp()
    y.retain_grad()
    nodes.early_hook(lambda _: dispatch.push(log))(y.grad_fn)
    y.backward(torch.ones(2))
    dispatch.remove(lambda mode: mode is log)
    assert {"clone", "mul"} <= set(log.names)
    assert "sin" not in log.names


def test_priority_decides_when_a_gradient_is_written_and_the_end_comes_after():
    order, (a, b), floor = [], (torch.ones((), requires_grad=True) for _ in range(2)), nodes.unused_priorities()[0]
    first = a.sin()
    y = first * b
    leaf = y.grad_fn.next_functions[1][0]
    assert nodes.accumulates(leaf)
    assert (nodes.priority(leaf), nodes.priority(first.grad_fn)) == (nodes.FIRST, floor + 1)
    nodes.set_priority(leaf, floor)
    b.register_hook(lambda _: order.append(nodes.running() is leaf))
    first.register_hook(lambda _: order.append("sin"))
    y.register_hook(lambda _: nodes.at_end_of_backward(lambda: order.append("end")))
    y.register_hook(lambda _: order.append(nodes.will_run(first.grad_fn)))
    y.backward()
    assert order == [True, "sin", True, "end"]


def test_a_backward_pass_says_whether_it_keeps_its_graph():
    y, answers = torch.ones((), requires_grad=True).sin(), []
    y.register_hook(lambda _: answers.append(nodes.keeps_graph()))
    y.backward(retain_graph=True), y.backward()
    assert answers == [True, False]


def test_the_address_to_read_is_the_tensors():
    x = torch.ones(4)[1:]
    assert storage.address_to_read(x) == x.data_ptr()


def test_onednn_convolves_float32_and_not_float64():
    options = [[1, 1], [0, 0], [1, 1], False, [0, 0], 1]
    weights = [torch.empty(8, 8, 3, 3, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    found = [schemas.convolves_by_onednn((4, 8, 32, 32), weight, options) for weight in weights]
    assert found == [torch.backends.mkldnn.is_available(), False]
