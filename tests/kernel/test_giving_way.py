"""The check before a kernel's first use, and the portable path that takes the place of one that fails it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import wholebatch as wb
from kernel.formulas import DEVICE, Builder
from support.launches import launches
from support.oracle import close, network, pair, same_buffers, same_step, skewed
from wholebatch._kernels import backends, trust

triton = pytest.importorskip("triton")
from wholebatch._kernels import fused, triton_passes  # noqa: E402
from wholebatch._kernels.fused import kernel, launch, operators  # noqa: E402

pytestmark = [pytest.mark.cuda] * (DEVICE.type == "cuda")
CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    for name, value in {"_verdicts": {}, "reported": {}, "unusable": False, "refusals": 0}.items():
        monkeypatch.setattr(trust, name, value)
    caches = triton_passes._prepared, kernel._totaller, backends._default_triton
    for cache in caches:
        cache.cache_clear()
    wb.set_backend("triton")
    yield
    for cache in caches:
        cache.cache_clear()


def prepare(name="relu"):
    builder = Builder()
    return fused.prepare(builder.formula(builder.apply(name, torch.float32)), (8, 8), False, DEVICE)


def raising(error):
    def call(*_, **__):
        raise error

    return call


def steps_are_right_with_one_warning(words):
    model, oracle = pair(network(), torch.float32, DEVICE)
    pieces, before = skewed([3, 2], 3, 4, 4, dtype=torch.float32, device=DEVICE), backends.state()

    def train():
        for x in pieces:
            same_step(model, oracle, x)
        with wb.accumulate(model):
            model[:2](pieces[0]), model[:2](pieces[1])
        oracle[:2](torch.cat(pieces).double())
        same_buffers(model, oracle)

    with pytest.warns(RuntimeWarning, match=words) as caught:
        train()
    assert len([warning for warning in caught if "wholebatch" in str(warning.message)]) == 1
    assert backends.state() != before


def test_a_kernel_that_differs_gives_way_alone(monkeypatch):
    monkeypatch.setitem(operators.EXPRESSIONS, "relu", ["tl.abs({self})"])
    before = backends.state()
    with pytest.warns(RuntimeWarning, match="differs from PyTorch's operators"):
        assert prepare() is None
    assert prepare() is None
    assert prepare("silu") is not None
    assert backends.state() != before
    assert backends.fused_on(DEVICE) is fused


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the interpreter has no registers")
def test_a_kernel_that_spills_heavily_gives_way(monkeypatch):
    monkeypatch.setattr(launch, "_MOST_SPILLED", -1)
    with pytest.warns(RuntimeWarning, match="spills its registers .* bytes for each thread"):
        assert prepare() is None


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("part < written", "part < 0"),
        ("(rows < M) & (columns < C)", "(rows < M - 1) & (columns < C)"),
        ("v1_own, exists)", "v1_own, exists & (columns < C - 1))"),
        ("tiles += 1", "tiles = tiles * 0 + 1"),
    ],
)
def test_the_check_sees_faults_in_tails_loops_and_sums_that_go_on(right, wrong, monkeypatch):
    function_of, builder = launch.function_of, Builder()
    monkeypatch.setattr(launch, "function_of", lambda x: function_of(x._replace(text=x.text.replace(right, wrong))))
    builder.sum_moments(result := builder.apply("relu", torch.bfloat16))
    with pytest.warns(RuntimeWarning, match="differs"):
        assert fused.prepare(builder.formula(result), (8, 64), False, DEVICE) is None


@pytest.mark.parametrize("name", ["moments", "normalise", "gradient_sums", "input_gradient", "merge", "update"])
@pytest.mark.parametrize("fault", ["differs", "could not be built"])
def test_each_of_a_layers_kernels_gives_way_by_itself(name, fault, monkeypatch):
    launcher = launch.launcher

    def faulty(function, *arguments, **constants):
        if function.fn.__name__ != name:
            return launcher(function, *arguments, **constants)
        if fault == "differs":
            return lambda _, __, *given: [x.zero_() for x in given if isinstance(x, torch.Tensor) and x.dim()][-1:]
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(launch, "launcher", faulty)
    steps_are_right_with_one_warning(fault)
    assert any(trust._verdicts.values())


@pytest.mark.parametrize("cause", ["Failed to find C compiler", "Not a directory"])
def test_with_no_compiler_or_no_cache_folder_everything_gives_way_at_once(cause, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setattr(launch, "INTERPRETED", False)
    target = raising(RuntimeError(cause))
    if cause == "Not a directory":
        (tmp_path / "file").touch()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
        monkeypatch.setattr(launch, "function_of", lambda _: triton.JITFunction(_empty))
        target = lambda: GPUTarget("cuda", 80, 32)  # noqa: E731
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=target)))
    steps_are_right_with_one_warning(cause)
    assert len(trust._verdicts) == 1
    assert backends.fused_on(DEVICE) is None


def _empty():
    pass


def test_with_no_triton_the_default_is_portable_and_silent(monkeypatch):
    wb.set_backend("auto")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backends, "_triton_passes", raising(ModuleNotFoundError(name="triton")))
    assert backends.fused_on(CUDA) is None
    backends._default_triton.cache_clear()
    monkeypatch.setattr(backends, "_triton_passes", raising(ImportError("undefined symbol")))
    with pytest.warns(RuntimeWarning, match="undefined symbol"):
        assert backends.fused_on(CUDA) is None


@pytest.mark.parametrize("interpreted", [False, True])
def test_which_choices_use_the_kernels(interpreted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(triton_passes, "INTERPRETED", interpreted)
    states = set()
    for choice, on_gpu, on_cpu in [("auto", not interpreted, 0), ("triton", 1, interpreted), ("portable", 0, 0)]:
        wb.set_backend(choice)
        states.add(backends.state())
        assert backends.fused_on(CUDA) is (fused if on_gpu else None)
        assert backends.kernels_on(CUDA, torch.float16) is (triton_passes if on_gpu else None)
        assert backends.fused_on(torch.device("cpu")) is (fused if on_cpu else None)
    assert len(states) == 3


def test_nothing_is_checked_during_a_capture_and_nothing_is_lost(monkeypatch):
    layer, oracle = pair(nn.BatchNorm1d(3), torch.float32, DEVICE)
    x, known = torch.randn(4, 3, device=DEVICE), prepare()
    with monkeypatch.context() as patch:
        patch.setattr(trust, "is_capturing", lambda _: True)
        assert prepare().compiled is known.compiled
        close(layer(x), oracle(x.double()))
        assert len(trust._verdicts) == 1
    layer(x)
    assert launches(lambda: layer(x))["normalise"] == 1


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fused.check, "mismatches", raising(torch.OutOfMemoryError()))
        with pytest.raises(torch.OutOfMemoryError):
            prepare()
    assert prepare() is not None


def test_the_check_is_unseen_and_draws_no_random_number():
    seen, builder = [], Builder()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return seen.append(function) or function(*args, **kwargs or {})

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (function is not torch.device and seen.append(function)) or function(*args, **kwargs or {})

    builder.sum_moments(builder.apply("normalise", torch.float32))
    before = torch.get_rng_state()
    with torch.autocast(DEVICE.type), torch.inference_mode(), torch.device("meta"), Operators(), Functions():
        assert fused.prepare(builder.formula(), (8, 8), False, DEVICE) is not None
    assert not seen
    assert torch.equal(torch.get_rng_state(), before)


def test_long_compiling_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(launch, "_seconds", 0.0)
    monkeypatch.setattr(launch, "_told", False)
    for from_the_cache in (5, 0.01, 0.01):
        launch._note_time(from_the_cache)
    assert not caplog.records
    for _ in range(20):
        launch._note_time(1)
    assert [(record.levelname, "compiling" in record.message) for record in caplog.records] == [("WARNING", True)]
