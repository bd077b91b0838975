"""What waits between stages, for how long, and what happens when the disk fails."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import wholebatch as wb
from exact.test_steps import GRAPHS, Net, batch, check, residual, twins
from support.oracle import loss, snapshot, step, unchanged
from wholebatch._exact.rules import passes
from wholebatch._exact.run.offload.disk import File

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
VALUE = 6 * 64 * 8  # the bytes of one activation, for a batch of 6


def files(folder):
    """The status of each file that this process has open in `folder`."""
    found = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
                found.append(os.fstat(int(descriptor)))
    return found


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_directory_gives_the_same_results(device, graph, tmp_path):
    check(
        *twins(Net(GRAPHS[graph]), device=device, spill=tmp_path),
        batch(device=device),
        split=graph != "only a parameter",
    )
    assert not files(tmp_path)


def joined(m, x):
    features = [m.conv(x)]
    for layer in (m.a, m.b, m.c):
        features.append(F.adaptive_avg_pool2d(m.conv2(layer(torch.cat(features, 2)).relu()), 4))
    return features[-1]


@pytest.mark.parametrize(
    ("graph", "values"),
    [(residual, 4), (joined, 3), (lambda m, x: m.b(m.conv(m.a(x).relu())), 1), (lambda m, x: m.conv(x), 0)],
    ids=["three convolutions and a skip", "each feature once", "not the input", "nothing"],
)
def test_only_what_later_stages_need_is_spilled(graph, values, tmp_path):
    y = twins(Net(graph), spill=tmp_path)[0](batch(6))
    found = [(file.st_size, file.st_nlink, file.st_mode & 0o077) for file in files(tmp_path)]
    assert found == [(values * VALUE, 0, 0)] * bool(values)
    del y  # an abandoned forward
    assert not files(tmp_path)
    assert not os.listdir(tmp_path)


def test_the_file_shrinks_in_backward_and_stays_small_without_gradients(tmp_path, monkeypatch):
    sizes, put = [], File.put
    monkeypatch.setattr(File, "put", lambda *args: (put(*args), sizes.append(args[0].size / VALUE))[0])
    exact, _ = twins(
        nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(10))), spill=tmp_path
    )
    step(exact, batch(6))
    assert max(sizes) <= 11
    assert sizes[-1] <= 3
    sizes.clear()
    with torch.no_grad():
        exact(batch(6))
    assert max(sizes) <= 2


@contextmanager
def room_for(size):
    import resource

    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_gradients_and_buffers_alone(tmp_path):
    exact, oracle = twins(Net(residual), spill=tmp_path)
    x, before = batch(6), snapshot(exact)
    with room_for(3 * VALUE), pytest.raises(wb.WholebatchError, match=f"cannot spill to '{tmp_path}'"):
        exact(x)
    assert unchanged(exact, before)
    y, _ = exact(x), oracle(x)
    with room_for(VALUE), pytest.raises(wb.WholebatchError, match="cannot spill"):
        loss(y).backward()
    assert all(parameter.grad is None for parameter in exact.parameters())
    assert not files(tmp_path)
    check(exact, oracle, x)


def test_a_directory_is_made_if_it_can_be(tmp_path):
    check(*twins(Net(residual), spill=tmp_path / "new" / "folder"), batch())
    (tmp_path / "file").touch()
    with pytest.raises(wb.WholebatchError, match="cannot spill"):
        twins(Net(residual), spill=tmp_path / "file")[0](batch())


def test_an_interruption_frees_the_file_at_once(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        calls.append(None)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return passes_for(*args, **kwargs)

    calls, passes_for = [], passes.passes_for

    exact, _ = twins(Net(residual), spill=tmp_path)
    before = snapshot(exact)
    monkeypatch.setattr(passes, "passes_for", interrupt)
    with pytest.raises(KeyboardInterrupt) as held:
        exact(batch())
    assert not files(tmp_path), held  # while the traceback still holds the frames
    assert unchanged(exact, before)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 24)), max_size=40))
def test_the_file_returns_what_was_put_in(tmp_path, actions):
    def returns(waiting, tensor):
        waiting.copy_to(found := torch.empty_like(tensor)[None], len(tensor), 0).wait()
        return torch.equal(found[0], tensor)

    file, held = File(str(tmp_path)), {}
    for key, size in actions:
        if key in held:
            assert returns(*held.pop(key))
        else:
            tensor = torch.randn(size).bfloat16()
            held[key] = file.put(tensor), tensor
    assert all(returns(waiting, tensor) for waiting, tensor in held.values())
    held.clear()
    file.tidy()
    file.worker.submit(lambda _: None).result()
    assert files(tmp_path)[0].st_size == 0


def test_a_thread_can_spill_after_the_main_one_has_returned(tmp_path):
    program = f"""
import threading, torch, wholebatch as wb
from torch import nn
model = nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))))
def step():
    wb.Exact(model, 2, spill={str(tmp_path)!r})(torch.randn(8, 4)).sum().backward()
    print(wb.explain(model).spilled_bytes > 0)
step()
threading.Thread(target=lambda: (threading.main_thread().join(), step())).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True\nTrue\n"
