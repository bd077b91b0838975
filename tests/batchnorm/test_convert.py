"""Conversion loses nothing, or is refused."""

import copy
import functools
import io
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from fairscale.nn.pipe.batchnorm import DeferredBatchNorm as FairscaleDeferred
from timm.layers import BatchNormAct2d, SplitBatchNorm2d, SyncBatchNormAct
from torch import nn
from torch.nn.functional import batch_norm as renamed
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.oracle import close, network, pair, same_buffers, same_step, skewed, step, updates


def checkpointed(model):
    return functools.partial(checkpoint, model, use_reentrant=False)


def batch():
    return torch.randn(4, 3, 2, 2).double() + 1


class Scaled(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.group, self.sync = 3, nn.Tanh()  # names that a converted layer has too

    def forward(self, x, gain=2):
        return self.sync.forward(super().forward(x)) * gain * self.group


class ThroughHelper(Scaled):
    def _train(self, x):
        return super().forward(x, gain=5)

    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self._train(x) + self.running_mean.shape[0]


class SkipsItsParent(nn.BatchNorm2d):
    def forward(self, x):
        return super(nn.BatchNorm2d, self).forward(x).abs()


class AnyRank(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, x):
        pass


class OnTimm(BatchNormAct2d):
    def forward(self, x):
        return super().forward(x) - 1


class AlwaysFrozen(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.eval()


def timm_sync(width):
    layer = SyncBatchNormAct(width)
    layer.act = nn.ReLU()
    return layer


CONVERTIBLE = [
    nn.BatchNorm2d,
    nn.SyncBatchNorm,
    Scaled,
    ThroughHelper,
    SkipsItsParent,
    AnyRank,
    AlwaysFrozen,
    BatchNormAct2d,
    OnTimm,
    timm_sync,
    SplitBatchNorm2d,
]


@pytest.mark.parametrize("make", CONVERTIBLE)
def test_the_same_function_as_before(make):
    layer, oracle = pair(make(3))
    assert isinstance(layer, type(oracle))
    assert type(layer).__name__ == type(oracle).__name__
    same_step(layer, oracle, batch(), checkpointed(layer))
    same_step(layer.eval(), oracle.eval(), batch())


@pytest.mark.parametrize("make", CONVERTIBLE)
def test_copies_are_independent_and_revert_leaves_no_trace(make):
    layer, oracle = pair(make(3))
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), torch.load(file, weights_only=False)):
        assert type(twin) is type(layer)
        same_step(twin, copy.deepcopy(oracle), batch(), checkpointed(twin))
    same_buffers(layer, oracle)
    layer.load_state_dict(oracle.state_dict())
    oracle.load_state_dict(layer.state_dict())
    assert type(wb.revert(wb.convert(layer))) is type(oracle)
    assert vars(layer).keys() == vars(oracle).keys()
    assert b"wholebatch" not in pickle.dumps(layer)


class OwnKernel(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, None, None, self.training)


class OwnArithmetic(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean(0)


class Sometimes(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) if len(x) > 2 else helper(self, x)


def helper(layer, x):
    return renamed(x, layer.running_mean, layer.running_var, training=True)


class ImportsInside(nn.BatchNorm2d):
    def forward(self, x):
        from torch.nn import functional

        if len(x) > 2:
            return super().forward(x)
        return functional.batch_norm(x, self.running_mean, self.running_var, training=True)


class NamesItsParent(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x) if len(x) > 2 else super().forward(x)


class Decays(nn.BatchNorm2d):
    def forward(self, x):
        self.running_var.data.mul_(0.9)
        return super().forward(x)


class Counts(nn.BatchNorm2d):
    def forward(self, x):
        self.num_batches_tracked += 1
        return super().forward(x)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)


class ThroughFunction(nn.BatchNorm2d):
    def forward(self, x):
        return Kernel.apply(x, self.running_mean, self.running_var) if self.training else super().forward(x)


class AssignsItems(nn.BatchNorm2d):
    def forward(self, x):
        self.running_mean[:] = 0
        return super().forward(x)


class Final(nn.BatchNorm2d):
    def __init_subclass__(cls, key):
        pass


class AboveOwnKernel(OwnKernel):
    def forward(self, x):
        return super().forward(x).relu()


def patched_instance(width):
    layer = nn.BatchNorm2d(width)
    layer.forward = types.MethodType(OwnKernel.forward, layer)
    return layer


def scripted(width):
    return torch.jit.script(nn.BatchNorm2d(width))


@pytest.mark.parametrize(
    "make",
    [
        OwnKernel,
        OwnArithmetic,
        Sometimes,
        ImportsInside,
        NamesItsParent,
        Decays,
        Counts,
        ThroughFunction,
        AssignsItems,
        Final,
        AboveOwnKernel,
        FairscaleDeferred,
        patched_instance,
        scripted,
    ],
)
def test_what_cannot_be_converted_is_refused_whole_and_can_be_skipped(make):
    model = nn.Sequential(nn.BatchNorm2d(3), make(3))
    classes = [type(layer) for layer in model]
    with pytest.raises(wb.WholebatchError, match=r"layer '1'.*skip=\['1'\]"):
        wb.convert(model)
    assert [type(layer) for layer in model] == classes
    wb.convert(wb.convert(model, skip=["1"]))
    assert [type(layer) for layer in model] == [wb.BatchNorm2d, classes[1]]
    with wb.accumulate(model), wb.paused(model):
        model(torch.randn(4, 3, 2, 2))
    assert updates(model) == [0, 0]


def test_objects_hooks_sharing_modes_and_optimizers_survive():
    shared, frozen = nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval().requires_grad_(False)
    model = nn.Sequential(shared, nn.Conv2d(3, 3, 1), frozen, shared).double()
    shared.register_forward_pre_hook(lambda layer, args: args[0].tanh())
    shared.register_forward_hook(lambda layer, args, y: y * 2)
    shared.register_full_backward_hook(lambda layer, dx, dy: (dx[0] * 3,))
    oracle = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, oracle)]
    objects = [*model.modules(), *model.parameters(), *model.buffers()]
    assert wb.convert(model) is model
    assert list(map(id, objects)) == list(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))
    for _ in range(2):
        same_step(model, oracle, batch())
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("rank", [2, 4, 5])
def test_lazy_layers(rank):
    lazy = {2: nn.LazyBatchNorm1d, 4: nn.LazyBatchNorm2d, 5: nn.LazyBatchNorm3d}[rank]
    assert type(wb.revert(wb.convert(lazy()))) is lazy
    model, oracle = wb.convert(nn.ModuleList([lazy(), lazy()])), lazy()
    pieces = skewed([3, 4], *[2] * (rank - 1), dtype=torch.float32)
    with wb.accumulate(model):
        for x in pieces:
            step(checkpointed(model[0]), x)
    oracle(torch.cat(pieces))
    same_buffers(model[0], oracle)
    assert type(wb.revert(model)[0]) is type(oracle)


def test_a_parametrised_layer():
    layer = nn.BatchNorm2d(3).double()
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())
    layer, oracle = pair(layer)
    same_step(layer, oracle, batch())
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    nn.utils.parametrize.remove_parametrizations(wb.revert(layer), "bias")
    assert type(layer) is nn.BatchNorm2d


def test_other_normalisation_layers_are_not_touched():
    model = nn.ModuleList([torch.ao.nn.quantized.BatchNorm2d(3), nn.InstanceNorm2d(3, track_running_stats=True)])
    classes = [type(layer) for layer in model]
    with wb.accumulate(wb.convert(model)):
        assert [type(layer) for layer in model] == classes


def test_skip_takes_containers_and_any_path_of_a_shared_layer():
    shared = nn.BatchNorm1d(3)
    model = nn.Sequential(shared, nn.Sequential(nn.BatchNorm1d(3)), shared, nn.BatchNorm1d(3))
    wb.convert(model, skip=["1", "2"])
    assert [isinstance(x, wb.BatchNorm1d) for x in (shared, model[1][0], model[3])] == [False, False, True]
    assert vars(wb.revert(model)[0]).keys() == vars(nn.BatchNorm1d(3)).keys()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"skip": ["9"]}, "'9'"),
        ({"skip": ["0"]}, "'0'"),
        ({"skip": None}, "None"),
        ({"sync": True}, "True"),
        ({"sync": "full", "group": 0}, "not 0"),
        ({"sync": "full", "group": "all"}, "'all'"),
        ({"group": 2}, "no effect"),
    ],
)
def test_bad_arguments_change_nothing(options, words):
    model = network()
    with pytest.raises(wb.WholebatchError, match=words):
        wb.convert(model, **options)
    assert type(model[1]) is nn.BatchNorm2d


def test_settings_are_kept_until_changed():
    model = wb.convert(
        nn.Sequential(nn.BatchNorm1d(3), nn.SyncBatchNorm(3), wb.BatchNorm1d(3, sync="running", group=2))
    )
    model = pickle.loads(pickle.dumps(wb.convert(model)))
    assert [(x.sync, x.group) for x in model] == [("off", None), ("full", None), ("running", 2)]
    assert [(x.sync, x.group) for x in wb.convert(model, sync="full")] == [("full", None)] * 3
    with pytest.raises(AttributeError, match="convert"):
        model[0].sync = "off"


@pytest.mark.parametrize("sync", ["running", "full"])
def test_with_no_process_group_sync_is_off(sync):
    same_step(*pair(network(), sync=sync, group=2), batch())


def test_a_class_built_on_ours_works_and_cannot_be_reverted():
    class Mine(wb.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) * 2

    layer, x = wb.convert(Mine(3).double()), batch()
    close(layer(x), nn.BatchNorm2d(3).double()(x) * 2)
    with pytest.raises(wb.WholebatchError, match="Mine"):
        wb.revert(layer)
