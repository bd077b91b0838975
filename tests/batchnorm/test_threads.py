"""Work that is handed to another thread is still the same forward. Another thread's own work is not."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb

X = torch.tensor([[[1.0, 2, 3]], [[6, 99, 99]]])


def by_an_executor(function, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, x).result()


def by_map(function, x):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda x: x if x is None else function(x), [None, x]))[1]


def by_shutdown(function, x):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function, x)
    return future.result()


def by_a_thread(function, x):
    found = []
    (thread := threading.Thread(target=lambda: found.append(function(x)))).start()
    sum(range(10**6))  # it has work of its own first
    thread.join()
    return found[0]


def by_a_queue(function, x):
    answers = queue.Queue()
    threading.Thread(target=lambda: answers.put(function(x))).start()
    return answers.get(timeout=30)


def by_a_simple_queue(function, x):
    answers = queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(function(x))).start()
    return answers.get(timeout=30)


def by_two_executors(function, x):
    return by_an_executor(lambda x: by_an_executor(function, x), x)


def by_asyncio(function, x):
    return asyncio.run(asyncio.to_thread(function, x))


each_way = pytest.mark.parametrize("hand", [function for name, function in [*globals().items()] if name[:3] == "by_"])


def encoder():
    return wb.convert(nn.Sequential(nn.BatchNorm1d(1, momentum=1.0)))


@each_way
def test_a_mask_follows_the_model(hand):
    with wb.masked(model := encoder(), X[:, 0] < 99):
        hand(model, X)
    assert model[0].running_mean == 3


def test_each_worker_takes_the_mask_of_the_thread_that_waits_for_it():
    model, both = encoder().eval(), threading.Barrier(2, timeout=30)

    def owner(length):
        with wb.masked(model, torch.arange(3).expand(2, 3) < length):
            both.wait()
            counts = [int(by_an_executor(model, X).count_nonzero()) for _ in range(10)]
            both.wait()
        return counts

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(owner, (1, 2))) == [[2] * 10, [4] * 10]


@pytest.mark.parametrize("has_run_it", [True, False])
def test_a_thread_about_its_own_work_has_no_mask_or_is_told_that_this_is_unclear(has_run_it):
    model, done = encoder().eval(), threading.Event()
    with ThreadPoolExecutor(1) as pool, wb.masked(model, X[:, 0] < 99):
        model(X) if has_run_it else None
        future = pool.submit(model, X)
        future.add_done_callback(lambda _: done.set())
        done.wait(30)
    if has_run_it:
        assert future.result().all()
        return
    with pytest.raises(wb.WholebatchError, match=r"layer '0'.*lambda path, x: None"):
        future.result()
    with wb.masked(model, X[:, 0] < 99):
        assert by_an_executor(wb.masked(model, lambda path, x: None)(model), X).all()


@each_way
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_function_that_uses_a_thread_updates_once(hand, reentrant):
    model = encoder()
    checkpoint(lambda x: hand(model, x).sin(), X.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert model[0].num_batches_tracked == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_its_recomputation_has_the_same_mask_or_raises(reentrant):
    def forward(model, hand):
        return checkpoint(lambda x: hand(model, x).sin(), X.clone().requires_grad_(), use_reentrant=reentrant).sum()

    model, oracle = encoder(), encoder()
    for each, hand in ((model, by_an_executor), (oracle, lambda model, x: model(x))):
        with wb.masked(each, X[:, 0] < 99):
            forward(each, hand).backward()
    torch.testing.assert_close(model[0].weight.grad, oracle[0].weight.grad)
    with wb.masked(model, X[:, 0] < 99):
        total = forward(model, by_an_executor)
    with pytest.raises(wb.WholebatchError, match="first pass's mask"):
        total.backward()


@pytest.mark.parametrize("shared", [True, False])
def test_threads_that_checkpoint_side_by_side_lose_no_update(shared):
    models = [encoder()] * 2 if shared else [encoder(), encoder()]

    def train(model):
        for step in range(50):
            checkpoint(lambda x: model(x).sin(), X.clone().requires_grad_(), use_reentrant=step % 2).sum().backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, models))
    assert [model[0].num_batches_tracked for model in models] == [100 if shared else 50] * 2
