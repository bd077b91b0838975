"""How many Python functions a step calls, beyond the model's own. On a GPU those, and not the kernels, set its time."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torchvision
import transformers

import wholebatch as wb
from wholebatch._exact.record.cursor import Cursor

PACKAGE = str(Path(wb.__file__).parent)


def calls_of(step):
    """Ours. On the CPU, backward runs on this thread too."""
    counts, before = Counter(), sys.gettrace()
    sys.settrace(lambda frame, *_: counts.update([frame.f_code.co_filename.startswith((PACKAGE, "<wholebatch"))]))
    try:
        step()
    finally:
        sys.settrace(before)
    return counts[True]


def llama(layers):
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))

    def step(length=32):
        ids = torch.zeros(8, length, dtype=torch.long)
        with wb.exact(model, 4, memory="1GiB"):
            model(ids, labels=ids).loss.backward()
        model.zero_grad()

    return step


def resnet(blocks):
    model, x = (
        torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [blocks, 1, 1, 1]),
        torch.randn(4, 3, 8, 8),
    )

    def step():
        with wb.exact(model, 2, memory="1GiB"):
            model(x).square().mean().backward()
        model.zero_grad()

    return step


def known(step):
    for _ in range(5):
        step()
    return calls_of(step)


@pytest.mark.parametrize(("make", "most"), [(llama, 1600), (resnet, 1100)])
def test_each_block_of_a_known_step(make, most):
    assert (known(make(6)) - known(make(2))) / 4 <= most


def test_each_block_of_a_step_with_a_new_length_and_that_planning_is_linear_in_depth():
    def new(layers):
        known(step := llama(layers))
        return calls_of(lambda: step(33 + layers))

    shallow, deep, deeper = new(2), new(6), new(42)
    assert (deep - shallow) / 4 <= 22_500
    assert (deeper - deep) / 36 <= 1.2 * (deep - shallow) / 4


def test_only_the_first_blocks_of_a_step_with_a_new_length_are_looked_up(monkeypatch):
    def looked_up(layers):
        before = len(calls)
        llama(layers)(101 + layers)
        return len(calls) - before

    calls, branch = [], Cursor.branch
    monkeypatch.setattr(Cursor, "branch", lambda *args: calls.append(None) or branch(*args))
    assert (looked_up(14) - looked_up(4)) / 10 <= 8  # of some 100 in each block
